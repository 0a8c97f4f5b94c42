"""Backends for Ascend NPUs: fused dense attention from torch_npu, and the block-sparse operator from mindiesd."""

import importlib
from typing import Any

import torch
from torch import Tensor

from attnproc.backends.adapter_utils import (
    combine_masks,
    permute_to_plan_order,
    refine_block_mask,
    restore_query_order,
    zero_empty_rows,
)
from attnproc.backends.base import HALF_DTYPES, Backend, CallRequirements
from attnproc.call import Call, Precision, Result
from attnproc.internals.torch import get_op_schema
from attnproc.kernels.formats import FP8_MAX, MIN_SCALE
from attnproc.kernels.rotation import get_default_rotation
from attnproc.kernels.self_test import check_kernel
from attnproc.kernels.torch.operands import split_into_blocks

_BLOCK_SIZES = {"full": (128, 128), "fp8": (128, 256)}


def _attend_fused(call: Call) -> Result:
    """Run a dense call with `torch_npu.npu_fusion_attention`, in whose mask True masks a key."""
    batch, query_len, num_heads, _ = call.q.shape
    mask, inverted_mask = combine_masks(call, materialize_causal=True), None
    if mask is not None:
        mask_batch = len(mask) if mask.shape[1] == 1 else batch
        inverted_mask = mask.logical_not().expand(mask_batch, -1, query_len, call.k.shape[1]).contiguous()
    out = importlib.import_module("torch_npu").npu_fusion_attention(
        call.q.contiguous(), call.k.contiguous(), call.v.contiguous(), head_num=num_heads, input_layout="BSND",
        atten_mask=inverted_mask, scale=call.scale, keep_prob=1 - call.dropout_p,
        inner_precise=0 if mask is None else 2,
    )[0]  # fmt: skip
    return zero_empty_rows(out, mask), None


def _attend_sparse(call: Call) -> Result:
    """Run a sparse call with mindiesd's operator. At fp8, rotate q and k, center k, and quantize q, k and v first."""
    plan, block_size = call.plan, _BLOCK_SIZES[call.precision]
    assert plan is not None
    q, k, v = permute_to_plan_order(call, plan)
    batch, num_heads, query_len, head_dim = q.shape
    mask = refine_block_mask(call, plan, block_size)
    query_mask = mask.any(3, keepdim=True)
    mask = mask.to(torch.int8, copy=True)
    mask[..., :1] |= ~query_mask  # The operator crashes on an empty row. Its result is replaced below.
    scales: dict[str, Tensor] = {}
    lse_shift: Tensor | float = 0.0
    if call.precision == "fp8":
        rotation = get_default_rotation(head_dim, q.device) if call.rotation is None else call.rotation.float()
        k_mean = k.float().mean(2, keepdim=True)
        lse_shift = q.float() @ k_mean.mT * call.scale
        q, scales["q_dequant_scale"] = _quantize_blocks_to_fp8(q.float() @ rotation, block_size[0])
        k, scales["k_dequant_scale"] = _quantize_blocks_to_fp8((k - k_mean) @ rotation, block_size[1])
        v, scales["v_dequant_scale"] = _quantize_blocks_to_fp8(v.float(), block_size[1])
    out, lse = _load_sparse_operator()(
        q.contiguous(), k.contiguous(), v.contiguous(), block_sparse_mask=mask.contiguous(),
        block_shape=list(block_size), q_input_layout="BNSD", kv_input_layout="BNSD", num_key_value_heads=num_heads,
        scale_value=call.scale, inner_precise=4, actual_seq_lengths=[query_len] * batch,
        actual_seq_lengths_kv=[k.shape[2]] * batch, softmax_lse_flag=int(call.return_lse), **scales,
    )  # fmt: skip
    query_mask = query_mask.repeat_interleave(block_size[0], 2)[:, :, :query_len]
    out = restore_query_order(out.where(query_mask, 0), plan).transpose(1, 2).to(call.q.dtype)
    if not call.return_lse:
        return out, None
    return out, restore_query_order((lse + lse_shift).where(query_mask, -torch.inf), plan)[..., 0]


def _quantize_blocks_to_fp8(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Quantize fp32 [batch, num_heads, seq_len, head_dim] to e4m3, with scales [batch, num_heads, num_blocks, 1]."""
    blocks = split_into_blocks(x, block_size)
    scale = (blocks.abs().amax((3, 4), keepdim=True) / FP8_MAX).clamp(min=MIN_SCALE)
    return (blocks / scale).flatten(2, 3)[:, :, : x.shape[2]].to(torch.float8_e4m3fn), scale[..., 0]


def _load_sparse_operator() -> Any:
    """Import mindiesd and return its `block_sparse_attention` operator."""
    importlib.import_module("mindiesd")  # Loads the operator library.
    return torch.ops.mindiesd.block_sparse_attention


def _probe_sparse_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, precision: Precision) -> None:
    """Self-test one sparse call, because mindiesd can also be imported on NPUs that lack the operator."""
    check_kernel(_attend_sparse, device, dtype, head_dim, precision, ("sparse", "gqa"), _BLOCK_SIZES[precision])


def _get_sparse_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why the plan's blocks are too small for the operator at `precision`, or None."""
    min_size, size = _BLOCK_SIZES[precision], requirements.block_size
    if size is not None and (size[0] < min_size[0] or size[1] < min_size[1]):
        return f"needs blocks of at least {min_size} at precision {precision}: use plan.with_block_size({min_size})"
    return None


def _get_version_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why the installed mindiesd does not support `precision`, or None if it does."""
    if precision == "fp8" and "q_dequant_scale" not in str(get_op_schema(_load_sparse_operator().default)):
        return "has no FP8 in this version of mindiesd"
    return None


BACKENDS = [
    Backend(
        name="_native_npu",
        attend=_attend_fused,
        features=("dense", "key_mask", "mask", "causal", "dropout", "gqa", "grad"),
        devices=("npu",),
        dtypes=(*HALF_DTYPES, torch.float32),
        head_dims=range(1, 769),
        probe=lambda device: importlib.import_module("torch_npu").npu_fusion_attention,
        install="install Ascend's torch_npu",
    ),
    Backend(
        name="npu_block_sparse",
        attend=_attend_sparse,
        features=("sparse", "gqa", "lse"),
        devices=("npu",),
        dtypes=HALF_DTYPES,
        head_dims=(128,),
        precisions=("full", "fp8"),
        limits=_get_sparse_unsupported_reason,
        probe=lambda device: _load_sparse_operator(),
        probe_kernel=_probe_sparse_kernel,
        installed_limits=_get_version_unsupported_reason,
        install="install Ascend's mindiesd, on an Ascend 950",
    ),
]
