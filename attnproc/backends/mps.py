"""The backend for mps-flash-attn, on Apple silicon."""

import importlib

import torch

from attnproc.backends.adapter_utils import combine_masks, zero_empty_rows
from attnproc.backends.base import HALF_DTYPES, Backend
from attnproc.call import Call, Result


def _attend_with_mps_flash(call: Call) -> Result:
    """Run a dense call with `mps_flash_attn.flash_attention`."""
    # The kernel does not document how it aligns a causal mask on unequal lengths, so that case gets an explicit mask.
    mask = combine_masks(call, materialize_causal=call.q.shape[1] != call.k.shape[1])
    out = importlib.import_module("mps_flash_attn").flash_attention(
        *(x.transpose(1, 2).contiguous() for x in (call.q, call.k, call.v)),
        is_causal=call.is_causal and mask is None,
        scale=call.scale,
        attn_mask=None if mask is None else ~mask & mask.any(3, keepdim=True),  # In this kernel, True masks a key.
    )
    return zero_empty_rows(out.transpose(1, 2), mask), None


def _probe_package(device: torch.device) -> None:
    """Raise unless mps-flash-attn is installed and supports this machine."""
    if not importlib.import_module("mps_flash_attn").is_available():
        raise RuntimeError("mps_flash_attn.is_available() is false")


BACKENDS = [
    Backend(
        name="mps_flash",
        attend=_attend_with_mps_flash,
        features=("dense", "key_mask", "mask", "causal", "gqa", "grad"),
        devices=("mps",),
        dtypes=(*HALF_DTYPES, torch.float32),
        probe=_probe_package,
        install="pip install mps-flash-attn, on macOS 14 or later",
    )
]
