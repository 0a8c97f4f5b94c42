"""Cluster's error bound in PyTorch. `attnproc.kernels.error_bound` describes the stages."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.kernels import error_bound
from attnproc.kernels.cluster import GROUP_SIZE, get_shuffle_step
from attnproc.kernels.error_bound import NUM_LEVELS, SKETCH_SIZE, TILE_SIZE, BoundInputs, TileProbes

EPSILON = 1e-30


def probe_tiles(inputs: BoundInputs, scale: float) -> TileProbes:
    """Return the attention of the probe rows (sampled queries) to each tile of sorted keys, in fp32."""
    q, k, v, key_mask, query_order, key_order, *_ = inputs
    (batch_size, _, num_heads, _), (num_keys, num_kv_heads, value_dim) = q.shape, v.shape[1:]
    positions, num_chunks = _get_probe_positions(q), -(-value_dim // SKETCH_SIZE)
    chunk_indices = torch.arange(num_chunks, device=q.device)
    signs = (_hash_integers(_hash_probe_rows(q)[..., None] + chunk_indices) >> 30) * 2.0 - 1
    num_rows, num_tiles, padding = positions.shape[1], -(-num_keys // TILE_SIZE), -num_keys % TILE_SIZE
    outputs = q.new_empty(batch_size, num_heads, num_rows, num_tiles, 2, SKETCH_SIZE, dtype=torch.float32)
    lse = outputs.new_empty(*outputs.shape[:4], 2)
    for sample in range(batch_size):
        for head in range(num_heads):  # One head at a time, to keep the fp32 copies small.
            kv_head, tokens = head // (num_heads // num_kv_heads), key_order[sample, head].clamp(0, num_keys - 1)
            valid = torch.ones_like(tokens, dtype=torch.bool) if key_mask is None else key_mask[sample, tokens]
            keys, values = (x[sample, tokens, kv_head].float().where(valid[:, None], 0) for x in (k, v))
            keys = F.pad(keys, (0, 0, 0, padding))
            values = F.pad(values, (0, -value_dim % SKETCH_SIZE, 0, padding)).unflatten(0, (-1, TILE_SIZE))
            valid = F.pad(valid, (0, padding)).view(num_tiles, 1, -1, GROUP_SIZE)
            queries = q[sample, query_order[sample, head, positions[head]].clamp(0, q.shape[1] - 1), head].float()
            logits = (queries * scale @ keys.T).view(num_rows, num_tiles, -1, GROUP_SIZE).transpose(0, 1)
            group_logits = logits.sum(3, keepdim=True) / valid.sum(3, keepdim=True).clamp(min=1)
            for index, x in enumerate((logits, group_logits)):
                x = x.where(valid, -torch.inf).flatten(2)
                tile_lse = x.logsumexp(2, keepdim=True)
                chunks = ((x - tile_lse.clamp(min=-1 / EPSILON)).exp() @ values).unflatten(2, (-1, SKETCH_SIZE))
                outputs[sample, head, :, :, index] = torch.einsum("trcs,rc->rts", chunks, signs[head].float())
                lse[sample, head, ..., index] = tile_lse[..., 0].T * math.log2(math.e)
    return TileProbes(outputs, lse)


def compute_thresholds(scores: Tensor, num_kept: int) -> Tensor:
    """Return the score thresholds of NUM_LEVELS nested block masks, the levels, as int32 [batch, NUM_LEVELS].

    `scores` holds each block's estimated error, and the original mask keeps `num_kept` blocks. A level also keeps the
    blocks that reach its threshold, which is the bit pattern of a bf16 score.

    The added density grows with the square of the level, so each level is only a few percent denser than the last.
    """
    num_blocks, device = scores.shape[1:].numel(), scores.device
    num_samples = min(num_blocks, error_bound.NUM_SCORE_SAMPLES)
    indices = torch.arange(num_samples, device=device) * get_shuffle_step(num_blocks) % num_blocks
    ranks = scores.flatten(1)[:, indices].view(torch.int16).int().sort(1, descending=True).values
    min_count, levels = num_samples * num_kept // num_blocks, torch.arange(NUM_LEVELS, device=device)
    counts = min_count + (num_samples - min_count) * levels**2 // (NUM_LEVELS - 1) ** 2
    thresholds = ranks[:, counts.clamp(min=1) - 1]
    return thresholds.masked_fill(levels == 0, 1 << error_bound.RANK_BITS).masked_fill(levels == NUM_LEVELS - 1, 0)


def measure_rows(inputs: BoundInputs, probes: TileProbes, thresholds: Tensor, block_size: tuple[int, int]) -> Tensor:
    """Return the squared output error of each probe row (a sampled query) under each level (a candidate mask).

    The result is fp32 [batch, num_heads, probe rows, NUM_LEVELS].

    The last level has no error, so its entry holds the squared norm of the exact output instead.
    """
    ranks = _get_block_ranks(inputs)
    query_blocks = _get_probe_positions(inputs.q) // block_size[0]
    key_blocks = torch.arange(probes.lse.shape[3], device=ranks.device) // (block_size[1] // TILE_SIZE)
    errors = probes.lse.new_empty(*probes.lse.shape[:3], NUM_LEVELS)
    for sample in range(len(ranks)):
        for head in range(ranks.shape[1]):
            lse, tile_ranks = probes.lse[sample, head], ranks[sample, head, query_blocks[head]][:, key_blocks]
            is_kept = (tile_ranks[:, None] >= thresholds[sample, :, None]).float()
            weights = (lse - lse.amax((1, 2), keepdim=True).clamp(min=-1 / EPSILON)).exp2()[..., None]
            terms = F.pad(probes.outputs[sample, head].float(), (0, 1), value=1) * weights
            sums = is_kept @ terms[:, :, 0] + (1 - is_kept) @ terms[:, :, 1]
            outputs = sums[..., :-1] / sums[..., -1:].clamp(min=EPSILON)
            outputs[:, :-1] -= outputs[:, -1:]
            errors[sample, head] = outputs.square().sum(2)
    return errors


def select_level(
    inputs: BoundInputs, row_errors: Tensor, thresholds: Tensor, max_error: float
) -> tuple[Tensor, Tensor]:
    """Return the int8 mask of each sample's sparsest level within `max_error`, and all levels' relative errors.

    The errors are fp32 [batch, NUM_LEVELS]. A level whose error is NaN is not within the bound.
    """
    sums = torch.stack([x.sum((0, 1)) for x in row_errors])  # The order of additions is independent of the batch size.
    errors = F.pad((sums[:, :-1] / sums[:, -1:]).sqrt().where(sums[:, :-1] != 0, 0), (0, 1))
    threshold = thresholds.where(errors <= max_error, 0).amax(1)
    return (_get_block_ranks(inputs) >= threshold[:, None, None, None]).to(torch.int8), errors


def _get_block_ranks(inputs: BoundInputs) -> Tensor:
    """Return each block's rank as int32 in the shape of the mask. The mask's own blocks reach every threshold."""
    mask, scores = inputs.block_mask, inputs.scores
    padding = 0, mask.shape[3] - scores.shape[3], 0, mask.shape[2] - scores.shape[2]
    return F.pad(scores.view(torch.int16).int(), padding).masked_fill(mask != 0, 1 << error_bound.RANK_BITS)


def _hash_integers(x: Tensor) -> Tensor:
    """Return a pseudorandom int64 below 2 ** HASH_BITS for each non-negative int64 below 2 ** 32."""
    for multiplier in error_bound.HASH_MULTIPLIERS:
        x = (x + 1) * multiplier % (1 << error_bound.HASH_BITS)
        x = x ^ (x >> 15)
    return x


def _hash_probe_rows(q: Tensor) -> Tensor:
    """Return the hash of each probe row's index among those of all heads, [num_heads, probe rows]."""
    num_heads = q.shape[2]
    indices = torch.arange(num_heads * error_bound.count_probe_rows(num_heads), device=q.device)
    return _hash_integers(indices).view(num_heads, -1)


def _get_probe_positions(q: Tensor) -> Tensor:
    """Return the positions of the probe rows in each head's query order, [num_heads, probe rows]."""
    hashes, num_queries = _hash_probe_rows(q), q.shape[1]
    return (torch.arange(hashes.shape[1], device=q.device) * num_queries + hashes % num_queries) // hashes.shape[1]
