"""Host code that both attention kernels share: splits a call by heads, and fills in its `AttentionParams`."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from attnproc.call import Call, Result
from attnproc.kernels import replay
from attnproc.kernels.alignment import ensure_aligned
from attnproc.kernels.cuda import driver
from attnproc.kernels.cuda.build import TILE_SIZE
from attnproc.kernels.cuda.prepare import PackedKV
from attnproc.kernels.cuda.structures import TensorView, declare_fields, get_pointer, make_view

MAX_HEAD_GROUPS = 4
MIN_WAVES_PER_GROUP = 7
"""A head group has enough work tiles to fill the GPU this many times, so that its last, partial wave costs little."""


class AttentionParams(ctypes.Structure):
    """Mirrors `AttentionParams` in params.cuh."""

    __slots__ = ()
    _fields_ = (
        *declare_fields(TensorView, "q out lse query_order block_mask"),
        *declare_fields(ctypes.c_void_p, "k_tiles v_tiles scales key_bias tile_masks statistics"),
        *declare_fields(ctypes.c_int, "num_query_tiles query_len num_heads num_kv_heads num_packed_heads"),
        *declare_fields(ctypes.c_int, "key_len num_key_tiles num_tiles log2_block_q log2_block_k summary_size"),
        ("scale", ctypes.c_float),
    )


ParamsT = TypeVar("ParamsT", bound=AttentionParams)
LaunchFunction = Callable[[Call, Tensor, Tensor | None], None]


def run_in_head_groups(call: Call, launch: LaunchFunction, blocks_per_sm: int | None) -> Result:
    """Allocate the results of `call`, and compute them with `launch` through `replay.run_with_replay`.

    A large call is split into groups of heads, so that only a part of k and v exists as a packed copy at a time.

    Args:
        call: The attention call. Tensors with a layout that the kernels cannot read are copied.
        launch: `launch(group_call, out, lse)` writes one group's results into those slices of the output and the LSE.
        blocks_per_sm: The number of work tiles that an SM computes at once, or None to never split the call.

    Returns:
        The output, and the LSE if `call.return_lse` is set.
    """
    call = _ensure_supported_layouts(call)
    q, k = call.q, call.k
    batch_size, query_len, num_heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty(batch_size, num_heads, query_len, dtype=torch.float32) if call.return_lse else None
    num_waves = count_work_tiles(call) // (blocks_per_sm * driver.get_sm_count(q.device)) if blocks_per_sm else 0
    num_groups = min(MAX_HEAD_GROUPS, k.shape[2], num_waves // MIN_WAVES_PER_GROUP)
    if num_groups < 2:
        _launch_with_replay(launch, call, out, lse)
    else:
        for group_call, heads in _split_by_heads(call, num_groups):
            _launch_with_replay(launch, group_call, out[:, :, heads], None if lse is None else lse[:, heads])
    return out, lse


def _ensure_supported_layouts(call: Call) -> Call:
    """Return `call` with aligned q, k and v, int32 orders and masks with contiguous rows, copying only as needed."""
    if (plan := call.plan) is not None:
        mask = plan.block_mask if plan.block_mask.stride(3) == 1 else plan.block_mask.contiguous()
        query_order, key_order = (None if x is None else x.int() for x in (plan.query_order, plan.key_order))
        if mask is not plan.block_mask or query_order is not plan.query_order or key_order is not plan.key_order:
            plan = replace(plan, block_mask=mask, query_order=query_order, key_order=key_order, trusted=True)
    q, k, v = map(ensure_aligned, (call.q, call.k, call.v))
    key_mask = None if call.key_mask is None else call.key_mask.contiguous()
    is_unchanged = q is call.q and k is call.k and v is call.v and key_mask is call.key_mask and plan is call.plan
    return call if is_unchanged else replace(call, q=q, k=k, v=v, key_mask=key_mask, plan=plan)


def _launch_with_replay(launch: LaunchFunction, call: Call, out: Tensor, lse: Tensor | None) -> None:
    """Run `launch(call, out, lse)`, or replay it if a call with the same signature has been recorded."""
    inputs, plan = (call.q, call.k, call.v, out, lse, call.key_mask, call.rotation), call.plan
    plan_inputs = () if plan is None else (plan.block_mask, plan.query_order, plan.key_order)
    settings = launch, call.scale, call.precision, plan and (plan.block_size, plan.summary)
    replay.run_with_replay(lambda: launch(call, out, lse), inputs + plan_inputs, *settings)


def count_work_tiles(call: Call) -> int:
    """Return the number of tiles of `TILE_SIZE` queries over all samples and heads."""
    batch_size, query_len, num_heads, _ = call.q.shape
    return batch_size * num_heads * -(-query_len // TILE_SIZE)


def build_params(params_type: type[ParamsT], call: Call, packed: PackedKV, out: Tensor, lse: Tensor | None) -> ParamsT:
    """Return a `params_type` whose `AttentionParams` fields describe `call`, its packed k and v, and its results."""
    (_, query_len, num_heads, _), (_, key_len, num_kv_heads, _) = call.q.shape, call.k.shape
    params = params_type(
        q=make_view(call.q),
        out=make_view(out),
        lse=make_view(lse, token_axis=2),
        k_tiles=get_pointer(packed.k),
        v_tiles=get_pointer(packed.v),
        scales=get_pointer(packed.scales),
        key_bias=get_pointer(packed.key_bias),
        tile_masks=get_pointer(packed.tile_masks),
        statistics=get_pointer(packed.statistics),
        num_query_tiles=-(-query_len // TILE_SIZE),
        query_len=query_len,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        num_packed_heads=packed.k.shape[2],
        key_len=key_len,
        num_key_tiles=-(-key_len // TILE_SIZE),
        num_tiles=packed.num_tiles,
        scale=call.scale,
    )
    if (plan := call.plan) is not None:
        params.block_mask = make_view(plan.block_mask, token_axis=2)
        params.query_order = make_view(plan.query_order, token_axis=2)
        params.log2_block_q, params.log2_block_k = (size.bit_length() - 1 for size in plan.block_size)
        params.summary_size = plan.summary
    return params


def _split_by_heads(call: Call, num_groups: int) -> Iterator[tuple[Call, slice]]:
    """Yield `num_groups` calls on consecutive KV heads of `call`, each with the slice of its query heads."""
    num_heads, num_kv_heads, plan = call.q.shape[2], call.k.shape[2], call.plan
    for group in range(num_groups):
        kv_heads = slice(group * num_kv_heads // num_groups, (group + 1) * num_kv_heads // num_groups)
        heads = slice(kv_heads.start * num_heads // num_kv_heads, kv_heads.stop * num_heads // num_kv_heads)
        group_plan = None
        if plan is not None:
            tensors = {name: getattr(plan, name) for name in ("block_mask", "query_order", "key_order")}
            tensors = {name: x[:, heads] for name, x in tensors.items() if x is not None and x.shape[1] > 1}
            group_plan = replace(plan, **tensors, trusted=True)
        q, k, v = call.q[:, :, heads], call.k[:, :, kv_heads], call.v[:, :, kv_heads]
        yield replace(call, q=q, k=k, v=v, plan=group_plan), heads
