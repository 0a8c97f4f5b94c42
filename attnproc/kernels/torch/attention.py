"""Computes a call in groups of heads and chunks of query rows, so that its memory use is bounded."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnproc.call import Call, Result
from attnproc.errors import BackendError
from attnproc.kernels.torch.operands import Operands, gather_tokens, prepare_operands, split_into_blocks
from attnproc.kernels.torch.softmax import compute_chunk_attention
from attnproc.plan import Plan

# Scores per chunk. On a CPU the gathered keys should fit in the cache; on an accelerator there should be few launches.
MAX_CPU_SCORES = 2**22
MAX_ACCELERATOR_SCORES = 2**26
MIN_CHUNK_ROWS = 256
MAX_PADDING_FRACTION = 1 / 8
"""Block rows share a chunk only if padding them to the longest one wastes at most this fraction of it."""

OutputAndLse = tuple[Tensor, Tensor]


def compute_attention(call: Call) -> Result:
    """Compute dense or sparse attention with PyTorch ops. The 8-bit precisions are emulated in fp32.

    To skip blocks, a sparse call reads its block counts on the host, which synchronizes with the device.

    Returns:
        The output [batch, query_len, num_heads, head_dim of v], and the fp32 LSE [batch, num_heads, query_len] if
        `call.return_lse` is set.

    Raises:
        BackendError: The call has both a plan and a general or causal mask.
    """
    if call.plan is not None and (call.is_causal or call.mask is not None):
        raise BackendError("a plan can be combined with a key mask, but not with a general or causal mask")
    batch_size, query_len, num_heads, _ = call.q.shape
    out = call.q.new_zeros(batch_size, query_len, num_heads, call.v.shape[3])
    lse = torch.full((batch_size, num_heads, query_len), -torch.inf, dtype=torch.float32, device=out.device)
    if lse.numel() and call.k.shape[1]:
        with torch.autocast(out.device.type, enabled=False):
            for samples, heads in _iterate_head_groups(call):
                group_out, group_lse = _compute_head_group(_slice_call(call, samples, heads))
                out[samples, :, heads], lse[samples, heads] = group_out.transpose(1, 2), group_lse[..., 0]
    return out, lse if call.return_lse else None


def _get_max_chunk_scores(call: Call) -> int:
    """Return the maximum number of attention scores that one chunk may hold on the device of `call`."""
    return MAX_CPU_SCORES if call.q.device.type == "cpu" else MAX_ACCELERATOR_SCORES


def _split_range(length: int, step: int) -> list[slice]:
    """Return consecutive slices of at most `step` elements that cover `range(length)`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _iterate_head_groups(call: Call) -> Iterator[tuple[slice, slice]]:
    """Yield slices of (samples, heads) whose scores fit in one chunk together, or single heads if none does."""
    batch_size, query_len, num_heads, head_dim = call.q.shape
    scores_per_head = max(query_len, head_dim) * max(call.k.shape[1], head_dim)
    group_size = max(1, _get_max_chunk_scores(call) // scores_per_head)
    sample_slices = _split_range(batch_size, max(1, group_size // num_heads))
    return itertools.product(sample_slices, _split_range(num_heads, group_size))


def _slice_call(call: Call, samples: slice, heads: slice) -> Call:
    """Return `call` restricted to these samples and query heads, with one KV head for each query head."""

    def slice_tensor(x: Tensor | None) -> Tensor | None:
        """Slice the first two axes of `x` to `samples` and `heads`, except where they broadcast. None stays None."""
        return None if x is None else _slice_unless_broadcast(_slice_unless_broadcast(x, 0, samples), 1, heads)

    gqa_ratio = call.q.shape[2] // call.k.shape[2]
    kv_heads = heads if gqa_ratio == 1 else torch.arange(heads.start, heads.stop, device=call.k.device) // gqa_ratio
    plan = call.plan
    if plan is not None:
        tensors = {name: slice_tensor(getattr(plan, name)) for name in ("block_mask", "query_order", "key_order")}
        plan = replace(plan, **tensors, trusted=True)  # type: ignore[arg-type]
    key_mask = None if call.key_mask is None else _slice_unless_broadcast(call.key_mask, 0, samples)
    q, k, v = call.q[samples, :, heads], call.k[samples, :, kv_heads], call.v[samples, :, kv_heads]
    return replace(call, q=q, k=k, v=v, key_mask=key_mask, mask=slice_tensor(call.mask), plan=plan)


def _slice_unless_broadcast(x: Tensor, axis: int, indices: slice) -> Tensor:
    """Return `x` sliced along `axis`, or `x` itself if that axis has size 1."""
    return x if x.shape[axis] == 1 else x.narrow(axis, indices.start, indices.stop - indices.start)


def _compute_head_group(call: Call) -> OutputAndLse:
    """Return the output and LSE of a call from `_slice_call`, with heads before tokens and in the caller's order."""
    operands = prepare_operands(call)
    out, lse = _compute_dense(call, operands) if call.plan is None else _compute_sparse(call, call.plan, operands)
    if operands.out_shift is not None and operands.lse_shift is not None:
        out, lse = out + operands.out_shift, lse + operands.lse_shift
        if not call.dropout_p:  # Quantization error can push a weighted mean of v past the range of its dtype.
            out = out.clamp(torch.finfo(call.v.dtype).min, torch.finfo(call.v.dtype).max) + 0 * out.detach()
    out = out.masked_fill(lse == -torch.inf, 0)
    if call.plan is not None and call.plan.query_order is not None:
        inverse = call.plan.query_order.argsort(-1)
        out, lse = gather_tokens(out, inverse), gather_tokens(lse, inverse)
    return out, lse


def _map_chunks(
    call: Call, compute_chunk: Callable[[slice], OutputAndLse], chunks: list[slice], axis: int
) -> OutputAndLse:
    """Concatenate the results of `compute_chunk` along `axis`. Chunks are checkpointed, so no scores are saved."""
    use_checkpoint = call.needs_grad and len(chunks) > 1
    results = (
        checkpoint(compute_chunk, chunk, use_reentrant=False) if use_checkpoint else compute_chunk(chunk)
        for chunk in chunks
    )
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, axis), torch.cat(lses, axis)


def _compute_dense(call: Call, operands: Operands) -> OutputAndLse:
    """Compute dense attention on `operands` in chunks of query rows."""
    q, k, v = operands.q, operands.k, operands.v

    def compute_chunk(rows: slice) -> OutputAndLse:
        """Return the output and LSE of the query `rows`."""
        keys = slice(0, min(rows.stop, k.shape[2]) if call.is_causal else k.shape[2])
        bias = _build_dense_bias(call, operands, rows, keys)
        return compute_chunk_attention(call, q[:, :, rows], k[:, :, keys], v[:, :, keys], bias)

    chunks = _split_range(q.shape[2], max(MIN_CHUNK_ROWS, _get_max_chunk_scores(call) // k.shape[2]))
    return _map_chunks(call, compute_chunk, chunks, axis=2)


def _build_dense_bias(call: Call, operands: Operands, rows: slice, keys: slice) -> Tensor | None:
    """Combine the key mask, the general mask and the causal mask into one additive bias, or return None without any."""
    if operands.key_bias is None and call.mask is None and not call.is_causal:
        return None
    device = call.q.device
    if operands.key_bias is None:
        bias = torch.zeros(1, 1, 1, keys.stop, dtype=torch.float32, device=device)
    else:
        bias = operands.key_bias[:, :1, None, keys]
    if call.mask is not None:
        mask = _slice_unless_broadcast(_slice_unless_broadcast(call.mask, 2, rows), 3, keys)
        bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    if call.is_causal:
        causal = torch.arange(keys.stop, device=device) <= torch.arange(rows.start, rows.stop, device=device)[:, None]
        bias = bias.where(causal, -torch.inf)
    return bias


def _compute_sparse(call: Call, plan: Plan, operands: Operands) -> OutputAndLse:
    """Compute block-sparse attention: each block row gathers its kept blocks and becomes one sample of a dense call."""
    assert operands.key_bias is not None
    batch_size, num_heads, query_len, _ = operands.q.shape
    block_q, block_k = plan.block_size
    q = split_into_blocks(operands.q, block_q).flatten(0, 2)
    k, v = (split_into_blocks(x, block_k).flatten(0, 2).contiguous() for x in (operands.k, operands.v))
    key_bias = split_into_blocks(operands.key_bias[..., None], block_k, -torch.inf).flatten(0, 2)[..., 0]
    block_mask = plan.block_mask.bool().expand(batch_size, num_heads, -1, -1).flatten(0, 2)
    is_kept = torch.cat([block_mask.new_ones(len(block_mask), operands.num_summary_blocks), block_mask], 1)
    counts, row_order = is_kept.sum(1).clamp(min=1).sort(stable=True)
    is_capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
    block_counts = [is_kept.shape[1]] * len(is_kept) if is_capturing else counts.tolist()

    def compute_chunk(chunk: slice) -> OutputAndLse:
        """Return the output and LSE of the block rows `row_order[chunk]`, over their kept blocks and the summaries."""
        rows, num_blocks = row_order[chunk], block_counts[chunk.stop - 1]
        is_valid, blocks = (x[:, :num_blocks] for x in is_kept[rows].to(torch.int8).sort(descending=True, stable=True))
        blocks = (blocks + (rows // plan.block_mask.shape[2] * is_kept.shape[1])[:, None]).flatten()
        bias = key_bias[blocks].masked_fill(is_valid.reshape(-1, 1) == 0, -torch.inf).view(len(rows), -1)
        if plan.summary:  # A summary counts only where its block is skipped.
            is_group_kept = block_mask[rows].repeat_interleave(block_k // plan.summary, 1)
            bias[:, : is_group_kept.shape[1]].masked_fill_(is_group_kept, -torch.inf)
        keys, values = (x.index_select(0, blocks).view(len(rows), 1, num_blocks * block_k, -1) for x in (k, v))
        return compute_chunk_attention(call, q.index_select(0, rows)[:, None], keys, values, bias[:, None, None])

    max_blocks = _get_max_chunk_scores(call) // (max(block_q, q.shape[2]) * block_k)
    chunks = sorted(_group_rows_by_length(block_counts, max_blocks), key=lambda chunk: chunk.start)
    inverse = row_order.argsort()
    out, lse = (
        x.index_select(0, inverse).view(batch_size, num_heads, -1, x.shape[-1])[:, :, :query_len]
        for x in _map_chunks(call, compute_chunk, chunks, axis=0)
    )
    return out, lse


def _group_rows_by_length(block_counts: list[int], max_blocks: int) -> Iterator[slice]:
    """Split ascending `block_counts` into slices of similar counts, each of one row or up to `max_blocks` blocks."""
    stop = len(block_counts)
    while stop:
        longest = block_counts[stop - 1]
        first_similar = bisect.bisect_left(block_counts, longest * (1 - MAX_PADDING_FRACTION))
        start = max(first_similar, stop - max(1, max_blocks // longest))
        yield slice(start, stop)
        stop = start
