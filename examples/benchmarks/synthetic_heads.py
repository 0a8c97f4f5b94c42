"""Synthetic attention heads that attend by position, as many heads of a video model do."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

GRID, NOISE_LEVELS = (11, 30, 52), (0.3, 1.0)
# The scales of the RoPE channels for frames, rows and columns. A "local" head attends to near neighbours, a "temporal"
# head to one position in all frames, and a "spatial" head to one frame.
KINDS = {"local": (2.0, 2.0, 2.0), "temporal": (0.0, 2.4, 2.4), "spatial": (3.0, 1.0, 1.0)}
# The number of channels that Wan's RoPE assigns to each of those three axes.
ROPE_DIMS = (44, 42, 42)


def make_rotary_head(
    grid: tuple[int, int, int], kind: str, noise: float, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Create one head whose q and k are a shared vector plus noise, rotated by Wan's RoPE, and whose v is smooth.

    Args:
        grid: The latent grid in tokens, as (frames, rows, columns).
        kind: A key of `KINDS`.
        noise: The standard deviation of the noise that is added to q and k.
        generator: The random number generator.

    Returns:
        q, k and v as float32 [1, seq_len, 1, 128].
    """
    from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed

    head_dim = sum(ROPE_DIMS)
    rotary_emb = WanRotaryPosEmbed(head_dim, (1, 1, 1), max(grid))(torch.empty(1, 1, *grid))
    cos, sin = (x[..., ::2].float() for x in rotary_emb)
    channel_scales = torch.tensor(KINDS[kind]).repeat_interleave(torch.tensor(ROPE_DIMS))
    shared_vector = torch.randn(head_dim, generator=generator).sign() * channel_scales

    def sample_rotated_vectors() -> Tensor:
        x = shared_vector + noise * torch.randn(1, cos.shape[1], 1, head_dim, generator=generator)
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    coarse = torch.randn(1, head_dim, *(max(2, n // 4) for n in grid), generator=generator)
    smooth = F.interpolate(coarse, grid, mode="trilinear").flatten(2).mT[:, :, None]
    q, k = sample_rotated_vectors(), sample_rotated_vectors()
    return q, k, (2 * smooth + 0.5 * torch.empty_like(smooth).normal_(generator=generator)).contiguous()


def iterate_heads(grid: tuple[int, int, int], seed: int) -> Iterator[tuple[str, tuple[Tensor, Tensor, Tensor]]]:
    """Yield a name and (q, k, v) for each combination of `KINDS` and `NOISE_LEVELS`."""
    generator = torch.Generator().manual_seed(seed)
    for kind, noise in itertools.product(KINDS, NOISE_LEVELS):
        yield f"{kind}, noise {noise:g}", make_rotary_head(grid, kind, noise, generator)
