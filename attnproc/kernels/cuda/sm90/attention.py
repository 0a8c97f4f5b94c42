"""Launches sm90/attention.cu."""

import ctypes
from dataclasses import replace

import torch
from torch import Tensor

from attnproc.call import Call, Result
from attnproc.kernels import replay
from attnproc.kernels.cuda import driver
from attnproc.kernels.cuda.build import KernelVariant
from attnproc.kernels.cuda.params import AttentionParams, build_params, run_in_head_groups
from attnproc.kernels.cuda.prepare import pack_kv, requires_gather
from attnproc.kernels.cuda.structures import declare_fields, get_pointer
from attnproc.kernels.rotation import get_default_rotation

NUM_THREADS = 384
NUM_PRIORITY_TILES = 5
"""The last query tiles of each head, which are scheduled first. They cover at least 512 tokens.

A query order ends with the text tokens, whose rows of the mask are dense and would otherwise run alone at the end.
"""


class HopperParams(AttentionParams):
    """Mirrors `HopperParams` in pipeline.cuh."""

    __slots__ = ()
    _fields_ = (
        *declare_fields(driver.TensorMap, "k_map v_map"),
        *declare_fields(ctypes.c_void_p, "rotation work_counter"),
        *declare_fields(ctypes.c_int, "num_work_tiles use_multicast num_priority_query_tiles num_priority_work_tiles"),
        ("padding", ctypes.c_ubyte * 32),  # to a multiple of a tensor map's alignment
    )


def compute_attention(call: Call) -> Result:
    """Return the output and optional LSE of a dense or sparse `call` that the `hopper` backend supports."""
    packs_16_bit_tiles = call.plan is not None and call.precision in ("full", "int8_qk") and requires_gather(call)
    if call.precision == "fp8":
        call = replace(call, rotation=_transpose_rotation(call))
    return run_in_head_groups(call, _launch_kernels, blocks_per_sm=1 if packs_16_bit_tiles else None)


def _launch_kernels(call: Call, out: Tensor, lse: Tensor | None) -> None:
    """Pack k and v, and launch the attention kernel, which writes `out` and `lse`."""
    batch_size, _, num_heads, head_dim = out.shape
    packed = pack_kv(call, 90)
    params = build_params(HopperParams, call, packed, out, lse)
    params.rotation, params.work_counter = get_pointer(call.rotation), get_pointer(packed.work_counter)
    # This must agree with `is_multicast` in pipeline.cuh.
    params.use_multicast = call.plan is None and call.precision == "int8_qk" and head_dim == 128
    cluster_size = 2 if params.use_multicast else 1
    params.num_query_tiles += -params.num_query_tiles % cluster_size  # The padding tile has no queries.
    params.num_work_tiles = batch_size * num_heads * params.num_query_tiles
    if call.plan is not None and call.plan.query_order is not None:
        params.num_priority_query_tiles = min(NUM_PRIORITY_TILES, params.num_query_tiles)
        params.num_priority_work_tiles = batch_size * num_heads * params.num_priority_query_tiles
    tma_tensors = {name: x for name, x in (("k_map", packed.k), ("v_map", packed.v)) if x.dtype != torch.uint8}
    grid = min(params.num_work_tiles, driver.get_sm_count(out.device) // cluster_size * cluster_size), 1
    variant = KernelVariant(90, "attention", head_dim, call.q.dtype, call.precision)
    replay.launch_cuda(variant, "attention", out.device, grid, NUM_THREADS, params, cluster_size, **tma_tensors)


def _transpose_rotation(call: Call) -> Tensor:
    """Return the call's rotation, or the default one, as the kernels read it: transposed and in the dtype of q."""
    rotation = get_default_rotation(call.q.shape[3], call.q.device) if call.rotation is None else call.rotation
    return call.q.new_empty(rotation.shape).copy_(rotation.T)
