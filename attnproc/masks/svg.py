"""Sparse VideoGen: classifies each head as spatial or temporal, and reorders its tokens so that one band fits both."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attnproc.checks import check_integer
from attnproc.kernels.triton_support import run_with_torch_fallback
from attnproc.layout import TokenLayout
from attnproc.masks.blocks import add_text_blocks, count_blocks, make_dense_plan, make_text_last_order
from attnproc.masks.cache import cached
from attnproc.masks.inputs import check_inputs, check_settings, get_frame_shape, warn_if_single_frame
from attnproc.plan import Plan, PlanContext

PROFILE_BLOCK_SIZE = 128
"""The tokens per block of the spatial and temporal masks that heads are profiled with."""


@dataclass(frozen=True)
class SVG:
    """Keeps a diagonal band, and as many leading keys as one frame has, in frame-major or position-major token order.

    Each head's order is chosen by profiling a sample of queries. The sample depends only on the settings and the grid,
    so it is the same in every process.

    Args:
        sparsity: The nominal fraction of blocks to skip. The leading keys and text are computed in addition.
        block_size: The (queries, keys) per block, each 64, 128 or 256.
        sample_rows: The number of queries to profile, at most 1,024.
        sample_limit: The queries are sampled from this many leading target tokens.
        seed: The seed of that sample.

    Raises:
        ValueError: If an argument has an invalid type or value.
    """

    sparsity: float = 0.75
    block_size: tuple[int, int] = (128, 128)
    sample_rows: int = 64
    sample_limit: int = 10_000
    seed: int = 0

    needs_grid: ClassVar[bool] = True
    protects_first_frame: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_settings(self)
        for name, *bounds in (("sample_rows", 1, 1024), ("sample_limit", 1, 2**63 - 1), ("seed", 0, 2**63 - 1)):
            object.__setattr__(self, name, check_integer(name, getattr(self, name), *bounds))

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None = None) -> Plan:
        """Profile each head of each sample, and give it the token order whose mask has the lower error.

        Args:
            q: [batch, seq_len, num_heads, head_dim].
            k: [batch, seq_len, num_kv_heads, head_dim].
            v: [batch, seq_len, num_kv_heads, value dim].
            layout: The layout of the sequence, with a grid.
            context: Its `key_mask` and `scale` are used.

        Returns:
            A plan with one mask, and a token order for each head. At sparsity 0 or on one frame, the dense plan.

        Raises:
            ValueError: If `layout` has no grid, or the tensors, the layout and the key mask do not match each other.
        """
        key_mask, scale = check_inputs(q, k, v, layout, context)
        if self.sparsity == 0 or warn_if_single_frame(self, layout):
            return make_dense_plan(q, self.block_size)
        num_frames, frame_size = get_frame_shape(layout)
        num_samples, limit = min(self.sample_rows, q.shape[1]), min(self.sample_limit, num_frames * frame_size)
        query_indices = cached(sample_query_indices, q.device, num_samples, limit, layout.prefix, self.seed)
        profile_blocks, window = cached(build_profile_blocks, q.device, layout), 2 * frame_size // PROFILE_BLOCK_SIZE
        errors = compute_candidate_errors(q, k, v, query_indices, profile_blocks, window, key_mask, scale)
        spatial_order, temporal_order = cached(build_head_orders, q.device, layout)
        order = torch.where(errors[..., 1:] < errors[..., :1], temporal_order, spatial_order)
        mask = cached(build_band_mask, q.device, layout, self.sparsity, self.block_size).clone()
        return Plan(block_mask=mask, block_size=self.block_size, query_order=order, key_order=order, trusted=True)


def build_band_mask(layout: TokenLayout, sparsity: float, block_size: tuple[int, int]) -> Tensor:
    """Return the int8 mask [1, 1, query blocks, key blocks] of the diagonal band, the leading keys and the text."""
    num_frames, frame_size = get_frame_shape(layout)
    num_blocks = count_blocks(num_frames * frame_size, min(block_size))
    radius = round(round(num_blocks * (1 - sparsity) / 2, 9))
    indices = torch.arange(num_blocks)
    target_mask = ((indices[:, None] - indices).abs() <= radius) | (indices <= num_blocks // num_frames)
    return add_text_blocks(target_mask, layout, block_size)


def build_head_orders(layout: TokenLayout) -> Tensor:
    """Return int32 [2, 1, 1, seq_len]: frame-major order for spatial heads, and position-major for temporal heads."""
    num_frames, frame_size = get_frame_shape(layout)
    position_major = torch.arange(num_frames * frame_size, dtype=torch.int32).view(num_frames, frame_size).T
    return torch.stack([make_text_last_order(layout), make_text_last_order(layout, position_major.reshape(1, 1, -1))])


def sample_query_indices(count: int, limit: int, prefix: int, seed: int) -> Tensor:
    """Draw `count` token indices from [prefix, prefix + limit) with replacement, without the global generator."""
    return prefix + torch.randint(limit, (count,), generator=torch.Generator().manual_seed(seed))


def build_profile_blocks(layout: TokenLayout) -> Tensor:
    """Return each token's block index for profiling, as fp32 [2, 3, seq_len].

    The first axis is (as a query, as a key), and the second is (dense, spatial, temporal). A key that every query
    attends to has the index NaN, whose distance never compares as too large. Those are the leading keys and the text,
    and all keys of the dense variant.
    """
    num_frames, frame_size = get_frame_shape(layout)
    positions = build_head_orders(layout)[[0, 0, 1], 0, 0].argsort(-1)
    is_global = (positions < frame_size) | (positions >= num_frames * frame_size)
    is_global[0] = True
    blocks = (positions // PROFILE_BLOCK_SIZE).float()
    return torch.stack([blocks, blocks.masked_fill(is_global, torch.nan)])


def compute_candidate_errors(
    q: Tensor, k: Tensor, v: Tensor, query_indices: Tensor, profile_blocks: Tensor, window: int,
    key_mask: Tensor | None, scale: float,
) -> Tensor:  # fmt: skip
    """Measure the squared error of the spatial and the temporal mask against dense attention, on sampled queries.

    Args:
        q: [batch, seq_len, num_heads, head_dim].
        k: [batch, seq_len, num_kv_heads, head_dim].
        v: [batch, seq_len, num_kv_heads, value dim].
        query_indices: The queries to measure.
        profile_blocks: The result of `build_profile_blocks`.
        window: Each mask excludes the keys whose block index differs from the query's by this much or more.
        key_mask: bool [batch, seq_len], or None.
        scale: The softmax scale.

    Returns:
        fp32 [batch, num_heads, 2], summed over the queries and channels.
    """
    q, k, v = q.detach(), k.detach(), v.detach()
    arguments = query_indices, profile_blocks, window, key_mask, scale

    def compute_with_triton() -> Tensor:
        from attnproc.kernels.triton import svg_profile

        return svg_profile.compute_candidate_errors(q, k, v, *arguments)

    def matches_torch(errors: Tensor) -> Tensor:
        """Return whether the first head of `errors` matches the PyTorch implementation, as a bool scalar."""
        expected = _compute_errors_with_torch(q[:, :, :1], k[:, :, :1], v[:, :, :1], *arguments)
        # The kernel rounds probabilities to 16 bits, which adds an absolute error.
        atol = 1e-4 * len(query_indices) * v[:, :, 0].float().nan_to_num(0, 0, 0).square().sum(-1).max()
        return (((errors[:, :1] - expected).abs() <= 0.2 * expected + atol) | ~expected.isfinite()).all()

    if not (q.dtype == k.dtype == v.dtype and q.itemsize == 2 and q.shape[3] == v.shape[3] <= 256):
        return _compute_errors_with_torch(q, k, v, *arguments)
    return run_with_torch_fallback(
        "SVG", q.device, compute_with_triton, lambda: _compute_errors_with_torch(q, k, v, *arguments), matches_torch
    )


def _compute_errors_with_torch(
    q: Tensor, k: Tensor, v: Tensor, query_indices: Tensor, profile_blocks: Tensor, window: int,
    key_mask: Tensor | None, scale: float,
) -> Tensor:  # fmt: skip
    """Return the errors [batch, num_heads, 2] that `compute_candidate_errors` specifies, without Triton."""
    is_masked = ((profile_blocks[0][:, query_indices, None] - profile_blocks[1][:, None]).abs() >= window)[:, None]
    if key_mask is not None:
        is_masked = is_masked | ~key_mask[:, None]
    is_empty_row, errors = is_masked.all(-1, keepdim=True), []
    with torch.autocast(q.device.type, enabled=False):
        for head in range(q.shape[2]):  # One head at a time, to keep the fp32 copies small.
            keys, values = (x[:, :, head * k.shape[2] // q.shape[2]].float() for x in (k, v))
            if key_mask is not None:
                values = values.where(key_mask[..., None], 0)
            logits = (q[:, query_indices, head].float() * scale) @ keys.mT
            out = (torch.where(is_masked, -torch.inf, logits).softmax(-1) @ values).masked_fill(is_empty_row, 0)
            errors.append((out[1:] - out[0]).square().sum((2, 3)).T)
    return torch.stack(errors, 1)
