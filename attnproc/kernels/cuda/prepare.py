"""Converts k and v into the tiles that the attention kernels read, by launching statistics.cu and pack.cu."""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from attnproc.call import Call
from attnproc.kernels import replay
from attnproc.kernels.cuda import driver
from attnproc.kernels.cuda.build import TILE_SIZE, KernelFamily, KernelVariant
from attnproc.kernels.cuda.structures import TensorView, declare_fields, get_pointer, make_view
from attnproc.kernels.formats import QUANTIZED_PV_PRECISIONS, get_sample_stride

NUM_THREADS = 256
NUM_FIELDS = 6  # of `PartialStatistics` in statistics.cu


class StatisticsParams(ctypes.Structure):
    """Mirrors `StatisticsParams` in statistics.cu."""

    __slots__ = ()
    _fields_ = (
        *declare_fields(TensorView, "q k v"),
        *declare_fields(ctypes.c_void_p, "key_mask partials statistics"),
        *declare_fields(ctypes.c_int, "query_len key_len num_kv_heads gqa_ratio num_splits"),
        *declare_fields(ctypes.c_int, "q_sample_stride k_sample_stride"),
    )


class PackParams(ctypes.Structure):
    """Mirrors `PackParams` in pack.cu."""

    __slots__ = ()
    _fields_ = (
        *declare_fields(TensorView, "k v key_order"),
        *declare_fields(ctypes.c_void_p, "key_mask statistics rotation"),
        *declare_fields(ctypes.c_void_p, "k_tiles v_tiles scales key_bias tile_masks work_counter"),
        *declare_fields(TensorView, "k_means v_means"),
        *declare_fields(ctypes.c_int, "key_len num_packed_heads num_tiles num_key_tiles heads_per_kv_head"),
        *declare_fields(ctypes.c_int, "summary_size is_summary_pass"),
    )


@dataclass(frozen=True)
class PackedKV:
    """The keys and values as the attention kernels read them. A tensor is None if the call does not need it.

    Attributes:
        k: [batch, rows, num_packed_heads, head_dim]. At 8 bits each tile has the kernel's own layout.
        v: The same for the values.
        num_tiles: The number of key tiles plus that of the summary tiles, which follow them.
        scales: A `SubtileScales` for each subtile.
        key_bias: The base-2 logit bias of each row.
        tile_masks: A `TileMask` for each tile.
        statistics: A `Statistics` for each sample and KV head.
        work_counter: A zeroed int32, from which the Hopper kernel's blocks claim the work tiles of a sparse call.
    """

    k: Tensor
    v: Tensor
    num_tiles: int
    scales: Tensor | None = None
    key_bias: Tensor | None = None
    tile_masks: Tensor | None = None
    statistics: Tensor | None = None
    work_counter: Tensor | None = None


def requires_gather(call: Call) -> bool:
    """Whether the keys are reordered, summarized or masked. If they are not, a 16-bit k or v is read without a copy."""
    plan = call.plan
    return call.key_mask is not None or (plan is not None and (plan.key_order is not None or plan.summary > 0))


def pack_kv(call: Call, family: KernelFamily) -> PackedKV:
    """Reorder, mask, summarize and quantize k and v as `call` requires, in the layout of the `family` kernel.

    The plan's orders must be int32, the key mask contiguous, and `call.rotation` transposed and in the dtype of k.
    """
    k, v, plan, device = call.k, call.v, call.plan, call.k.device
    batch_size, key_len, num_kv_heads, head_dim = k.shape
    num_key_tiles, needs_counter = -(-key_len // TILE_SIZE), plan is not None and family == 90
    if call.precision == "full" and not requires_gather(call):
        return PackedKV(k, v, num_key_tiles, work_counter=replay.allocate_counter(k) if needs_counter else None)

    key_order = None if plan is None else plan.key_order
    num_packed_heads = num_kv_heads if key_order is None else max(num_kv_heads, key_order.shape[1])
    summary_size = plan.summary if plan else 0
    num_summaries = -(-key_len // summary_size) if summary_size else 0
    num_tiles = num_key_tiles + -(-num_summaries // TILE_SIZE)
    quantize_k, quantize_v = call.precision != "full", call.precision in QUANTIZED_PV_PRECISIONS

    def allocate_per_head(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialized scratch tensor [batch, packed heads, *shape]."""
        return replay.allocate_scratch(k, batch_size, num_packed_heads, *shape, dtype=dtype)

    def allocate_tiles(dtype: torch.dtype) -> Tensor:
        """Return a scratch tensor for all tiles of k or v, viewed as [batch, slots, packed heads, head_dim]."""
        return allocate_per_head(num_tiles * TILE_SIZE, head_dim, dtype=dtype).transpose(1, 2)

    if quantize_v or requires_gather(call):
        v = allocate_tiles(torch.uint8 if quantize_v else v.dtype)
    packed = PackedKV(
        k=allocate_tiles(torch.uint8 if quantize_k else k.dtype),
        v=v,
        num_tiles=num_tiles,
        scales=allocate_per_head(2 * num_tiles, 8) if quantize_k else None,
        key_bias=allocate_per_head(num_tiles, TILE_SIZE) if summary_size or call.key_mask is not None else None,
        tile_masks=None if call.key_mask is None else allocate_per_head(num_tiles, dtype=torch.uint8),
        statistics=_compute_statistics(call, family) if quantize_k else None,
        work_counter=replay.allocate_scratch(k, 1, dtype=torch.int32) if needs_counter else None,
    )
    params = PackParams(
        k=make_view(k),
        v=make_view(call.v),
        key_order=make_view(key_order, token_axis=2),
        key_mask=get_pointer(call.key_mask),
        statistics=get_pointer(packed.statistics),
        rotation=get_pointer(call.rotation),
        k_tiles=get_pointer(packed.k),
        v_tiles=None if v is call.v else get_pointer(v),
        scales=get_pointer(packed.scales),
        key_bias=get_pointer(packed.key_bias),
        tile_masks=get_pointer(packed.tile_masks),
        work_counter=get_pointer(packed.work_counter),
        key_len=key_len,
        num_packed_heads=num_packed_heads,
        num_tiles=num_tiles,
        num_key_tiles=num_key_tiles,
        heads_per_kv_head=num_packed_heads // num_kv_heads,
        summary_size=summary_size,
    )

    def launch_pack(blocks_per_head: int) -> None:
        """Launch the kernel of pack.cu with `blocks_per_head` thread blocks for each sample and head."""
        variant = KernelVariant(family, "pack", head_dim, k.dtype, call.precision)
        grid = batch_size * num_packed_heads * blocks_per_head, 1
        replay.launch_cuda(variant, "pack_kv", device, grid, NUM_THREADS, params)

    if summary_size:
        means = allocate_per_head(num_summaries, 2, head_dim, dtype=k.dtype).transpose(1, 2).unbind(3)
        params.k_means, params.v_means = map(make_view, means)
    launch_pack(-(-key_len // max(TILE_SIZE, summary_size)))
    if summary_size:  # A second launch packs the means that the first one has written.
        params.k, params.v, params.key_order, params.key_mask = *map(make_view, means), TensorView(), None
        params.key_len, params.summary_size, params.is_summary_pass = num_summaries, 0, 1
        launch_pack(num_tiles - num_key_tiles)
    return packed


def _compute_statistics(call: Call, family: KernelFamily) -> Tensor:
    """Return an fp32 tensor that holds a `Statistics` of common.cuh for each sample and KV head."""
    (batch_size, key_len, num_kv_heads, head_dim), (_, query_len, num_heads, _) = call.k.shape, call.q.shape
    device, total_heads = call.k.device, batch_size * num_kv_heads
    num_splits = max(1, min(max(query_len, key_len) // 256, 4 * driver.get_sm_count(device) // total_heads, 64))
    partials = replay.allocate_scratch(call.k, batch_size, num_kv_heads, num_splits, NUM_FIELDS, head_dim + 1)
    statistics = replay.allocate_scratch(call.k, batch_size, num_kv_heads, 6 * head_dim + 4)
    params = StatisticsParams(
        q=make_view(call.q),
        k=make_view(call.k),
        v=make_view(call.v),
        key_mask=get_pointer(call.key_mask),
        partials=get_pointer(partials),
        statistics=get_pointer(statistics),
        query_len=query_len,
        key_len=key_len,
        num_kv_heads=num_kv_heads,
        gqa_ratio=num_heads // num_kv_heads,
        num_splits=num_splits,
        q_sample_stride=get_sample_stride(query_len),
        k_sample_stride=get_sample_stride(key_len) if call.key_mask is None else 1,
    )
    variant = KernelVariant(family, "statistics", head_dim, call.k.dtype, call.precision)
    replay.launch_cuda(variant, "reduce_statistics", device, (total_heads * num_splits, 3), NUM_THREADS, params)
    replay.launch_cuda(variant, "finalize_statistics", device, (total_heads, 1), NUM_FIELDS * head_dim, params)
    return statistics
