"""Splits a masked attention call into chunks of consecutive queries that attend to the same keys.

Block-causal video masks have this structure. Each chunk becomes a separate call that contains only its unmasked keys,
so masked keys cannot affect a plan or a summary.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc import tensor_checks
from attnproc.backends.padding import MASKED_BIAS_THRESHOLD
from attnproc.call import Call
from attnproc.layout import TokenLayout

MAX_CHUNKS, MIN_CHUNK_QUERIES = 256, 64
"""A mask is not split if it has more than `MAX_CHUNKS` chunks, or under `MIN_CHUNK_QUERIES` queries per chunk."""
_MAX_SLICE_NUMEL = 1 << 26
"""Mask rows are compared in slices of at most this many elements, which bounds the temporary memory."""


class Chunk(NamedTuple):
    """A range of queries and the range of keys that they attend to.

    Attributes:
        key_mask: Bool [batch or 1, key count], True for the keys in the range that are unmasked. None if all are.
    """

    queries: slice
    keys: slice
    key_mask: Tensor | None

    def slice_call(self, call: Call) -> Call:
        """Return `call` restricted to this chunk's queries and keys, with `key_mask` replacing its full mask."""
        key_mask = None if self.key_mask is None else self.key_mask.expand(len(call.q), -1)
        q, k, v = call.q[:, self.queries], call.k[:, self.keys], call.v[:, self.keys]
        return replace(call, q=q, k=k, v=v, mask=None, key_mask=key_mask)


def slice_layout(layout: TokenLayout, seq_len: int, span: slice) -> TokenLayout | None:
    """Return the layout of the tokens in `span`, or None if `span` contains no target token.

    `layout` describes the whole sequence of `seq_len` tokens. The result has a grid only if it covers whole frames.
    """
    start, end = max(span.start, layout.prefix), min(span.stop, seq_len - layout.suffix)
    if end <= start:
        return None
    grid = layout.grid
    if grid is not None:
        frame_len = math.prod(grid[1:])
        has_whole_frames = (start - layout.prefix) % frame_len == (end - start) % frame_len == 0
        grid = ((end - start) // frame_len, grid[1], grid[2]) if has_whole_frames else None
    return TokenLayout(grid, start - span.start, span.stop - end)


class MaskAnalysisCache:
    """Caches `find_chunks` during one forward pass, so that only the first layer synchronizes with the device."""

    def __init__(self) -> None:
        self._chunks: dict[tuple, list[Chunk]] = {}
        self._rejected_shapes: set[tuple] = set()

    def get_chunks(self, mask: Tensor, rows: slice) -> list[Chunk] | None:
        """Return the cached chunks for these `rows` of `mask`, or None if there are none or `mask` was modified."""
        return self._chunks.get((tensor_checks.get_version_key(mask), rows.start, rows.stop))

    def analyze_mask(self, mask: Tensor, rows: slice, *, skip_rejected_shapes: bool) -> list[Chunk] | None:
        """Return `find_chunks(mask, rows)` and cache the result.

        Args:
            skip_rejected_shapes: Return None without reading `mask` if an earlier mask of its shape and dtype had no
                chunks. This avoids a synchronization per layer in models that build a new mask in every layer.
        """
        if skip_rejected_shapes and (mask.shape, mask.dtype) in self._rejected_shapes:
            return None
        if (chunks := find_chunks(mask, rows)) is None:
            self._rejected_shapes.add((mask.shape, mask.dtype))
        else:
            self._chunks[tensor_checks.get_version_key(mask), rows.start, rows.stop] = chunks
        return chunks


def find_chunks(mask: Tensor, rows: slice) -> list[Chunk] | None:
    """Split the query `rows` of a mask into chunks of identical rows. This synchronizes with the device.

    Args:
        mask: Bool or additive [batch or 1, heads or 1, query_len or 1, key_len].
        rows: The range of queries to split.

    Returns:
        The chunks in query order, or None if chunks cannot represent the mask: it has a bias, differs between heads,
        masks every key of a query, requires gradients or has too many distinct rows.
    """
    if mask.shape[2] == 1 or (mask.requires_grad and torch.is_grad_enabled()):
        return None
    if tensor_checks.is_capturing(mask.device):
        return None
    mask, rows_per_slice = mask[:, :, rows], max(_MAX_SLICE_NUMEL // mask[:, :, :1].numel(), 1)
    pairs = zip(mask[:, :, 1:].split(rows_per_slice, 2), mask[:, :, :-1].split(rows_per_slice, 2), strict=True)
    row_changes = torch.cat([(current != previous).any((0, 1, 3)) for current, previous in pairs])
    starts = [0, *(row_changes.cpu().nonzero()[:, 0] + 1).tolist()]
    if len(starts) > min(max(mask.shape[2] // MIN_CHUNK_QUERIES, 1), MAX_CHUNKS):
        return None

    first_rows = torch.stack([mask[:, :, start] for start in starts])
    unmasked = first_rows if mask.dtype == torch.bool else first_rows == 0
    is_valid = (unmasked == unmasked[:, :, :1]).all() & unmasked.any(3).all()
    if mask.dtype != torch.bool:
        is_valid &= (unmasked | (first_rows <= MASKED_BIAS_THRESHOLD)).all()
    unmasked = unmasked[:, :, 0]
    is_used = unmasked.any(1).byte()
    key_starts, key_ends = is_used.argmax(1), is_used.shape[1] - is_used.flip(1).argmax(1)
    # One transfer brings all per-chunk values to the host.
    stats = torch.stack([key_starts, key_ends, unmasked.all(1).sum(1), is_valid.expand(len(starts))], 1).tolist()
    if not stats[0][3]:
        return None
    bounds = [rows.start + start for start in starts] + [rows.stop]
    chunks = []
    for index, (key_start, key_end, unmasked_count, _) in enumerate(stats):
        key_mask = None if unmasked_count == key_end - key_start else unmasked[index, :, key_start:key_end]
        chunks.append(Chunk(slice(bounds[index], bounds[index + 1]), slice(key_start, key_end), key_mask))
    return chunks
