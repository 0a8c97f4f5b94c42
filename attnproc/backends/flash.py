"""Backends for FlashAttention 2, 3 and 4, on batches and on packed sequences."""

import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from attnproc.backends import base
from attnproc.backends.adapter_utils import get_causal_unsupported_reason
from attnproc.backends.base import HALF_DTYPES, Backend, CallRequirements, Feature, PackedSequences
from attnproc.call import Call, Precision, Result
from attnproc.kernels.alignment import ensure_aligned
from attnproc.kernels.self_test import check_kernel

_DATACENTER_BLACKWELL = range(100, 120)
# The kernel first shipped in 4.0.0b11, but until this release it returned wrong results for non-contiguous inputs.
_MIN_FLASH_4_VERSION_FOR_HEAD_DIM_256 = "4.0.0b19"


@dataclass(frozen=True)
class FlashAttentionAdapter:
    """Calls one major version of FlashAttention. `module_names` are its possible import paths, in the order to try."""

    module_names: tuple[str, ...]

    def import_function(self, name: str) -> Callable[..., Any]:
        """Return the function `name` from the first of `module_names` that is installed."""
        for module_name in self.module_names[:-1]:
            try:
                return getattr(importlib.import_module(module_name), name)
            except ModuleNotFoundError:
                continue
        return getattr(importlib.import_module(self.module_names[-1]), name)

    def probe(self, device: torch.device) -> None:
        """Raise unless this version's functions can be imported."""
        # `import flash_attn` also succeeds if only version 4 is installed, so importing the module is not enough.
        self.import_function("flash_attn_func")
        self.import_function("flash_attn_varlen_func")

    def probe_kernel(self, device: torch.device, dtype: torch.dtype, head_dim: int, precision: Precision) -> None:
        """Self-test one dense call, because the installed build may lack a kernel for this GPU, dtype or head dim."""
        check_kernel(self.attend, device, dtype, head_dim, precision, features=("dense",))

    def get_version_unsupported_reason(self, requirements: CallRequirements, precision: Precision) -> str | None:
        """Return why the installed release cannot run a call, or None if it can."""
        function = self.import_function("flash_attn_func")
        if "lse" in requirements.features and _find_lse_keyword(function) is None:
            return "is too old to return the LSE"
        return None

    def attend(self, call: Call) -> Result:
        """Run a call with `flash_attn_func`, or as packed sequences if it has a key mask."""
        if call.key_mask is not None:
            return self.pack_and_attend(call)
        return self._call_function("flash_attn_func", call, call.q, call.k, call.v)

    def attend_packed(self, call: Call, sequences: PackedSequences) -> Result:
        """Run `flash_attn_varlen_func` on a call with a batch size of 1 that holds the packed `sequences`."""
        out, lse = self._call_function(
            "flash_attn_varlen_func", call, call.q[0], call.k[0], call.v[0],
            cu_seqlens_q=sequences.query_offsets, cu_seqlens_k=sequences.key_offsets,
            max_seqlen_q=sequences.max_query_len, max_seqlen_k=sequences.max_key_len,
        )  # fmt: skip
        if lse is not None and lse.ndim == 3:  # Before 2.6, the LSE is [num_sequences, num_heads, max_query_len].
            is_valid = torch.arange(lse.shape[2], device=lse.device) < sequences.query_offsets.diff()[:, None]
            lse = lse.transpose(0, 1)[:, is_valid]
        return out[None], None if lse is None else lse[None]

    def pack_and_attend(self, call: Call) -> Result:
        """Run a batch as packed sequences that hold only the unmasked keys. This does not synchronize with the GPU."""
        (batch, query_len, num_heads, _), key_len = call.q.shape, call.k.shape[1]
        sample_indices = torch.arange(batch + 1, dtype=torch.int32, device=call.q.device)
        q, k, v = (x.flatten(0, 1) for x in (call.q, call.k, call.v))
        key_offsets = sample_indices * key_len
        if call.key_mask is not None:
            key_mask = call.key_mask.flatten()
            order = key_mask.logical_not().argsort(stable=True)
            # Masked keys move past the last offset, where the backward leaves their gradients uninitialized.
            k, v = (x.where(key_mask[:, None, None], 0)[order] for x in (k, v))
            key_offsets = F.pad(call.key_mask.sum(1).cumsum(0), (1, 0)).int()
        sequences = PackedSequences(sample_indices * query_len, key_offsets, query_len, key_len)
        out, lse = self.attend_packed(replace(call, q=q[None], k=k[None], v=v[None], key_mask=None), sequences)
        out = out.reshape(batch, query_len, num_heads, -1)
        return out, None if lse is None else lse.reshape(num_heads, batch, query_len).transpose(0, 1)

    def _call_function(self, name: str, call: Call, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Result:
        """Call FlashAttention's function `name` with the options of `call`, and normalize its result to (out, LSE)."""
        function = self.import_function(name)
        if call.dropout_p:
            options["dropout_p"] = call.dropout_p
        if call.return_lse:
            options[str(_find_lse_keyword(function))] = True
        q, k, v = ensure_aligned(q), ensure_aligned(k), ensure_aligned(v)
        # Only q, k and v have the same argument positions in every version.
        result = function(q, k, v, softmax_scale=call.scale, causal=call.is_causal, **options)
        out, lse = (result, None) if isinstance(result, Tensor) else result[:2]
        if not call.return_lse or lse is None:
            return out, None
        return out, lse.masked_fill(lse == torch.inf, -torch.inf)  # Version 2 returns +inf for a row without keys.


@functools.lru_cache(maxsize=16)
def _find_lse_keyword(function: Callable[..., Any]) -> str | None:
    """Return the name of the keyword that makes `function` return the LSE, or None if it has none."""
    parameters = inspect.signature(function).parameters
    return next((name for name in ("return_lse", "return_attn_probs") if name in parameters), None)


def _get_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why no version of FlashAttention supports a call's combination of features, or None."""
    if "lse" in requirements.features and requirements.features & {"grad", "dropout"}:
        return "does not support returning the LSE together with gradients or dropout"
    return get_causal_unsupported_reason(requirements, precision)


def _get_flash_4_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why no release of FlashAttention-4 supports a call on its GPU, or None."""
    capability, head_dim = base.get_compute_capability(requirements.device), requirements.head_dim
    if head_dim > 128 and capability != 90 and not (head_dim == 256 and capability in _DATACENTER_BLACKWELL):
        return f"does not support head dim {head_dim} on compute capability {capability}"
    if "grad" in requirements.features and capability is not None and capability < 90:
        return f"needs compute capability 90 or later for gradients, not {capability}"
    return _get_unsupported_reason(requirements, precision)


def _get_flash_4_version_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why the installed release of FlashAttention-4 cannot run a call, or None if it can."""
    capability = base.get_compute_capability(requirements.device)
    if requirements.head_dim == 256 and capability in _DATACENTER_BLACKWELL:
        try:
            version = importlib.metadata.version("flash-attn-4")
        except importlib.metadata.PackageNotFoundError:
            version = None
        if version is None or TorchVersion(version) < _MIN_FLASH_4_VERSION_FOR_HEAD_DIM_256:
            return (
                f"needs flash-attn-4 {_MIN_FLASH_4_VERSION_FOR_HEAD_DIM_256} or later for head dim 256 on compute "
                f"capability {capability}, not {version or 'an unknown version'}"
            )
    return _FLASH_4.get_version_unsupported_reason(requirements, precision)


def _create_backend(
    name: str, adapter: FlashAttentionAdapter, *extra_features: Feature, supports_packing: bool = False, **fields: Any
) -> Backend:
    """Declare a FlashAttention backend. `fields` are further fields of `Backend`, and override the defaults."""
    defaults = {
        "limits": _get_unsupported_reason,
        "installed_limits": adapter.get_version_unsupported_reason,
        "head_dims": range(8, 257, 8),
    }
    packing_features: tuple[Feature, ...] = ("key_mask",) if supports_packing else ()
    return Backend(
        name=name,
        attend=adapter.pack_and_attend if "varlen" in name else adapter.attend,
        attend_packed=adapter.attend_packed if supports_packing else None,
        features=("dense", "causal", "gqa", "lse", "grad", *extra_features, *packing_features),
        devices=("cuda",),
        dtypes=HALF_DTYPES,
        probe=adapter.probe,
        probe_kernel=adapter.probe_kernel,
        **{**defaults, **fields},
    )


_create_flash_2_backend = functools.partial(
    _create_backend,
    capabilities=range(80, 130),
    head_dims=range(1, 257),
    install="pip install flash-attn --no-build-isolation, with nvcc, wheel and ninja installed",
)
_create_flash_3_backend = functools.partial(
    _create_backend,
    capabilities=(90,),
    install="install flash_attn_3 from the hopper directory of Dao-AILab/flash-attention",
)
_FLASH_2 = FlashAttentionAdapter(("flash_attn",))
_FLASH_3 = FlashAttentionAdapter(("flash_attn_3.flash_attn_interface", "flash_attn_interface"))
_FLASH_4 = FlashAttentionAdapter(("flash_attn.cute",))

BACKENDS = [
    _create_flash_2_backend("flash", _FLASH_2, "dropout"),
    _create_flash_2_backend("flash_varlen", _FLASH_2, "dropout", supports_packing=True),
    _create_flash_3_backend("_flash_3", _FLASH_3),
    _create_flash_3_backend("_flash_varlen_3", _FLASH_3, supports_packing=True),
    _create_backend(
        "flash_4",
        _FLASH_4,
        supports_packing=True,
        capabilities=range(80, 130),
        limits=_get_flash_4_unsupported_reason,
        installed_limits=_get_flash_4_version_unsupported_reason,
        install="pip install --pre flash-attn-4",
    ),
]
