"""The attention backward in 16 bits. It is deterministic: one program writes each element, with no atomics."""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from attnproc.call import Call, Gradients
from attnproc.kernels.alignment import ensure_aligned
from attnproc.kernels.triton.backward.keys import compute_key_gradients, compute_summary_gradients
from attnproc.kernels.triton.backward.queries import compute_query_gradients
from attnproc.kernels.triton.common import pad_head_dim
from attnproc.kernels.triton.hardware import Hardware, get_hardware
from attnproc.kernels.triton.prepare_kv import prepare_kv
from attnproc.plan import Plan


def compute_gradients(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, hardware: Hardware | None = None
) -> Gradients:
    """Compute the gradients of the call's q, k and v.

    Args:
        call: The forward call, at full precision.
        out: Its output [batch, num_queries, num_heads, head_dim].
        lse: Its fp32 log-sum-exp [batch, num_heads, num_queries].
        d_out: The gradient of `out`.
        d_lse: The gradient of `lse`.
        hardware: The architecture to choose tiles and code paths for. The default is that of q's device.

    Returns:
        The gradients of q, k and v, each with the shape of its tensor.
    """
    hardware = hardware or get_hardware(call.q.device)
    call = replace(call, q=ensure_aligned(call.q), k=ensure_aligned(call.k), v=ensure_aligned(call.v))
    (_, _, num_heads, head_dim), num_kv_heads = call.q.shape, call.k.shape[2]
    plan, padded_dim = call.plan or _make_expanded_dense_plan(call), pad_head_dim(head_dim)
    dq_tiles, dkv_tiles = hardware.get_backward_tiles(plan.block_size, padded_dim)

    kv = prepare_kv(call, plan, None, None, hardware, dq_tiles.tile_k, padded_dim)
    outputs_and_gradients = ensure_aligned(out), lse.contiguous(), ensure_aligned(d_out), d_lse.contiguous()
    d_q, row_stats = compute_query_gradients(call, plan, kv, *outputs_and_gradients, hardware, dq_tiles)
    summary_gradients = (
        compute_summary_gradients(call, plan, kv, row_stats, hardware, dkv_tiles) if plan.summary else (None, None)
    )
    del kv  # Free the copies of k and v before their gradients are allocated.
    d_k, d_v = compute_key_gradients(call, plan, row_stats, summary_gradients, hardware, dkv_tiles)
    if num_heads > num_kv_heads:  # The kernel writes one gradient per query head, as each may have its own key order.
        d_k, d_v = (x.unflatten(2, (num_kv_heads, -1)).sum(3) for x in (d_k, d_v))
    return d_q, d_k, d_v


def _make_expanded_dense_plan(call: Call) -> Plan:
    """Return a plan that keeps every block. Its mask is one element, expanded to the call's numbers of blocks."""
    block_counts = (triton.cdiv(x.shape[1], 128) for x in (call.q, call.k))
    return Plan(block_mask=call.q.new_ones(1, dtype=torch.int8).expand(1, 1, *block_counts))
