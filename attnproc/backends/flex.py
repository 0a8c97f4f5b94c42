"""The backend for PyTorch's FlexAttention, which is block-sparse and, on a GPU, differentiable.

Every call is converted to one canonical form, with heads folded into the batch, lengths padded to whole tiles and a
single mask function. Calls with different lengths, head counts, block sizes and padding then share a compiled kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.backends.adapter_utils import permute_to_plan_order, refine_block_mask, restore_query_order
from attnproc.backends.backward import probe_triton
from attnproc.backends.base import HALF_DTYPES, Backend, CallRequirements
from attnproc.call import Call, Precision, Result
from attnproc.errors import KernelError, summarize_error
from attnproc.internals.torch import check_cpp_compiler, disable_duck_sizing, get_dynamo_exception, patch_dynamo_config
from attnproc.kernels.torch.operands import gather_tokens, pad_tokens
from attnproc.plan import Plan

_TILE_SIZE = 128
_SUBTILE_SIZE = 64  # The smallest block size of a plan.
_RECOMPILE_LIMIT = 256


def _attend_with_flex(call: Call) -> Result:
    """Run a call on compiled FlexAttention. Raises KernelError if Inductor fails to compile it."""
    (batch, query_len, num_heads, _), key_len = call.q.shape, call.k.shape[1]
    plan = call.plan or _make_dense_plan(call)
    q, k, v = permute_to_plan_order(call, plan)
    key_mask = torch.ones(batch, num_heads, key_len, 1, dtype=torch.bool, device=q.device)
    if call.key_mask is not None:
        key_mask = gather_tokens(key_mask & call.key_mask[:, None, :, None], plan.key_order)
        k, v = k.where(key_mask, 0), v.where(key_mask, 0)
    # Pad to a multiple of two tiles, because Dynamo would specialize on a tile count of 1.
    q, k, v, key_mask = (pad_tokens(x, 2 * _TILE_SIZE).flatten(0, 1)[:, None].contiguous() for x in (q, k, v, key_mask))
    subtile_mask = refine_block_mask(call, plan, (_SUBTILE_SIZE, _SUBTILE_SIZE)).flatten(0, 1)
    num_rows, num_columns = q.shape[2] // _SUBTILE_SIZE, k.shape[2] // _SUBTILE_SIZE
    subtile_mask = F.pad(subtile_mask, (0, num_columns - subtile_mask.shape[2], 0, num_rows - subtile_mask.shape[1]))
    block_mask = _build_flex_block_mask(subtile_mask.contiguous(), key_mask[:, 0, :, 0], call.needs_grad)
    # The scale is a compile-time constant, and head_dim**-0.5 differs from 1 / sqrt(head_dim) in the last bit.
    scale = float(f"{call.scale:.9g}")

    with (
        patch_dynamo_config(recompile_limit=_RECOMPILE_LIMIT),
        # With duck sizing, sizes that are equal in the first call would be compiled as one symbol.
        disable_duck_sizing(),
    ):
        try:
            out, lse = _compile_flex_attention(dynamic=q.is_cuda)(q, k, v, block_mask, scale)
        except get_dynamo_exception("BackendCompilerFailed") as error:
            raise KernelError(f"torch.compile failed with {summarize_error(error)}") from error

    def restore_layout(x: Tensor) -> Tensor:
        """Unfold the heads, remove the padded queries and restore the caller's query order."""
        return restore_query_order(x.reshape(batch, num_heads, q.shape[2], -1)[:, :, :query_len], plan)

    return restore_layout(out).transpose(1, 2), restore_layout(lse)[..., 0] if call.return_lse else None


def _make_dense_plan(call: Call) -> Plan:
    """Return a plan that keeps every block of `call`."""
    block_counts = (-(-x.shape[1] // _TILE_SIZE) for x in (call.q, call.k))
    return Plan(block_mask=torch.ones(1, 1, *block_counts, dtype=torch.int8, device=call.q.device))


def _build_flex_block_mask(subtile_mask: Tensor, key_mask: Tensor, needs_backward: bool) -> Any:
    """Build a FlexAttention `BlockMask` that evaluates its mask function only on partly masked tiles.

    `subtile_mask` is bool [batch, query subtiles, key subtiles], and `key_mask` is bool [batch, key_len].
    """
    from torch.nn.attention.flex_attention import BlockMask

    def is_kept(batch_index: Tensor, head_index: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        """Return whether the plan keeps the block of this query and key, and the key is unmasked."""
        is_block_kept = subtile_mask[batch_index, query_index // _SUBTILE_SIZE, key_index // _SUBTILE_SIZE]
        return is_block_kept & key_mask[batch_index, key_index]

    subtiles_by_tile = subtile_mask.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    keys_by_tile = key_mask.unflatten(1, (1, -1, _TILE_SIZE))
    full_tiles = subtiles_by_tile.all((2, 4)) & keys_by_tile.all(3)
    partial_tiles = subtiles_by_tile.any((2, 4)) & keys_by_tile.any(3) & ~full_tiles
    return BlockMask.from_kv_blocks(
        *_to_counts_and_indices(partial_tiles), *_to_counts_and_indices(full_tiles), BLOCK_SIZE=_TILE_SIZE,
        mask_mod=is_kept, compute_q_blocks=needs_backward,
    )  # fmt: skip


def _to_counts_and_indices(tile_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Convert bool [batch, query tiles, key tiles] to `BlockMask`'s `kv_num_blocks` and `kv_indices`."""
    tile_mask = tile_mask[:, None]
    return tile_mask.sum(3, dtype=torch.int32), tile_mask.logical_not().argsort(dim=3, stable=True).int()


@functools.cache
def _compile_flex_attention(dynamic: bool) -> Callable[..., Any]:
    """Return FlexAttention compiled as a function of (q, k, v, block_mask, scale) that returns (output, LSE).

    Pass `dynamic=False` for a CPU, where the C++ that Inductor generates for dynamic sizes does not always compile.
    """
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def run_flex(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, scale: float) -> tuple[Tensor, Tensor | None]:
        """Return the output of `flex_attention`, and its LSE on a GPU or else None."""
        out, aux = flex_attention(q, k, v, block_mask=block_mask, scale=scale, return_aux=AuxRequest(lse=q.is_cuda))
        return out, aux.lse  # type: ignore[union-attr]

    # Without `fullgraph`, a compilation failure would fall back to materializing the whole score matrix.
    return torch.compile(run_flex, fullgraph=True, dynamic=dynamic)


def _get_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why FlexAttention cannot run a call on its device, or None if it can."""
    if requirements.device.type == "cpu" and requirements.features & {"grad", "lse"}:
        return "supports neither gradients nor returning the LSE on a CPU"
    return None


def _probe_compiler(device: torch.device) -> None:
    """Raise unless Inductor has a compiler for `device`: a C++ compiler for a CPU, or Triton for a GPU."""
    if device.type == "cpu":
        check_cpp_compiler()
    else:
        probe_triton(device)


BACKENDS = [
    Backend(
        name="flex",
        attend=_attend_with_flex,
        features=("dense", "sparse", "key_mask", "gqa", "lse", "grad"),
        devices=("cuda", "cpu"),
        capabilities=range(80, 130),
        dtypes=(*HALF_DTYPES, torch.float32),
        head_dims=range(16, 257),
        limits=_get_unsupported_reason,
        probe=_probe_compiler,
        install="it compiles with Triton on a GPU and with a C++ compiler on a CPU",
    )
]
