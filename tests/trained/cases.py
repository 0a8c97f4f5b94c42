"""A one-layer model, seeded branch weights in each published key format, and float64 reference implementations."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import attnproc
from tests.reference import randn

KEY_FORMATS = {
    "fastvideo": "blocks.{}.to_gate_compress",
    "turbodiffusion": "blocks.{}.self_attn.attn_op.local_attn.proj_l",
    "converted": "blocks.{}.attn1.attn_impl.proj_l",
}
VSA, SLA = "fastvideo", "turbodiffusion"


def make_checkpoint(key_format, blocks=2, width=32, dim=16, seed=0):
    size, state = width if key_format == VSA else dim, {}
    for block in range(blocks):
        stem, block_seed = KEY_FORMATS[key_format].format(block), 100 * seed + 2 * block
        state[f"{stem}.weight"] = randn(size, size, seed=block_seed + 10, dtype=torch.float32) * 2 / size**0.5
        state[f"{stem}.bias"] = randn(size, seed=block_seed + 11, dtype=torch.float32) / 2
    return state


class Attention(nn.Module):
    def __init__(self, heads, dim, key_heads):
        super().__init__()
        self.heads, self.dim = heads, dim
        self.to_q, self.to_k, self.to_v = (
            nn.Linear(heads * dim, n * dim, False) for n in (heads, key_heads, key_heads)
        )
        for seed, weight in enumerate(self.parameters(), 1):
            weight.data = randn(*weight.shape, seed=seed, dtype=torch.float32) / weight.shape[1] ** 0.5

    def project(self, x):
        """Return q, k and v as [batch, num_heads, seq_len, head_dim]."""
        return [part(x).unflatten(2, (-1, self.dim)).transpose(1, 2) for part in (self.to_q, self.to_k, self.to_v)]

    def forward(self, x, mask):
        return F.scaled_dot_product_attention(*self.project(x), mask, enable_gqa=True).transpose(1, 2).flatten(2)


class SingleLayerModel(nn.Module):
    def __init__(self, heads=2, dim=16, key_heads=None):
        super().__init__()
        self.blocks = nn.ModuleList([nn.ModuleDict({"self_attn": Attention(heads, dim, key_heads or heads)})])

    @property
    def layer(self):
        return self.blocks[0].self_attn

    def forward(self, video, mask=None):
        return self.layer(video.flatten(1, 3), mask)


attnproc.register_model(SingleLayerModel, grid=lambda model, inputs: inputs["video"].shape[1:4])


def make_video(grid, width=32, batch=1, seed=0):
    """Return noise around values that are constant over regions, so that the means of blocks differ."""
    regions = randn(batch, width, *(-(-n // 3) for n in grid), seed=seed + 50, dtype=torch.float32)
    return randn(batch, *grid, width, seed=seed, dtype=torch.float32) + F.interpolate(regions, grid).movedim(1, -1)


def _attend_top_blocks(q, k, v, query_blocks, key_blocks, key_mask, count_kept):
    """Return top-k block-sparse attention, and the attention between block means broadcast to the tokens.

    `query_blocks` and `key_blocks` give each token's block index.
    """
    query_members = F.one_hot(query_blocks).T
    key_members = F.one_hot(key_blocks).T * key_mask[:, None, None]
    scale = q.shape[3] ** -0.5

    def average_blocks(members, x):
        return members.to(x) / members.sum(-1, keepdim=True).clamp(min=1) @ x

    def score_blocks(q, k):
        return (average_blocks(query_members, q) @ average_blocks(key_members, k).mT * scale).masked_fill(
            key_members.sum(-1)[:, :, None] == 0, -torch.inf
        )

    block_scores = score_blocks(q.double(), k.double())
    is_kept = torch.zeros_like(block_scores, dtype=torch.bool).scatter(
        -1, block_scores.topk(count_kept(block_scores.shape[-1])).indices, True
    )
    is_kept = is_kept[:, :, query_blocks][..., key_blocks] & key_mask[:, None, None]
    sparse = (q @ k.mT * scale).masked_fill(~is_kept, -torch.inf).softmax(-1) @ v
    return sparse, (score_blocks(q, k).softmax(-1) @ average_blocks(key_members, v))[:, :, query_blocks]


def compute_reference(key_format, layer, video, weight, bias, sparsity, key_mask=None):
    """Compute the layer's output from full attention matrices."""
    x, grid = video.flatten(1, 3), video.shape[1:4]
    q, k, v = (part.repeat_interleave(layer.heads // part.shape[1], 1) for part in layer.project(x))
    key_mask = x.new_ones(x.shape[:2], dtype=torch.bool) if key_mask is None else key_mask
    if key_format == VSA:
        tiles = (torch.cartesian_prod(*map(torch.arange, grid)) // 4).unique(dim=0, return_inverse=True)[1].to(x.device)
        sparse, coarse = _attend_top_blocks(
            q, k, v, tiles, tiles, key_mask, lambda n: max(math.ceil((1 - sparsity) * n), 1)
        )
        return sparse.transpose(1, 2).flatten(2) + F.linear(x, weight, bias) * coarse.transpose(1, 2).flatten(2)
    index = torch.arange(x.shape[1], device=x.device)
    sparse, _ = _attend_top_blocks(
        q, k, v, index // 128, index // 64, key_mask, lambda n: max(int((1 - sparsity) * n + 1e-9), 1)
    )
    scores = q.softmax(-1) @ k.softmax(-1).mT * key_mask[:, None, None]
    linear = scores @ v / (1e-5 + scores.sum(-1, keepdim=True))
    return (sparse + F.linear(linear, weight, bias)).transpose(1, 2).flatten(2)


def sample_elements(x, count=24):
    """Return `count` evenly spaced elements of `x`, including the first and the last."""
    return x.flatten()[torch.arange(count) * (x.numel() - 1) // (count - 1)]
