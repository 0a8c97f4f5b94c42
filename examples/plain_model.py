"""Add sparse attention to a plain `nn.Module` with three lines: python examples/plain_model.py

The model does not use diffusers. It has the structure of the model in Wan's repository, and random weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnproc  # 1


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(dim, dim) for _ in range(4))
        self.norm_q, self.norm_k = nn.RMSNorm(dim), nn.RMSNorm(dim)

    def forward(self, x: Tensor, context: Tensor | None = None, freqs: Tensor | None = None) -> Tensor:
        """Attend from `x` to `context`, or to `x` itself if that is None. `freqs` are the RoPE angles."""
        context = x if context is None else context
        projections = self.norm_q(self.q(x)), self.norm_k(self.k(context)), self.v(context)
        q, k, v = (projection.unflatten(2, (self.heads, -1)) for projection in projections)
        if freqs is not None:
            q, k = apply_rotary_emb(q, freqs), apply_rotary_emb(k, freqs)
        return self.o(self.compute_attention(q, k, v).flatten(2))

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Call SDPA on tensors of shape [batch, seq_len, num_heads, head_dim]."""
        return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def apply_rotary_emb(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate the channel pairs of x [batch, seq_len, num_heads, head_dim] by `angles` [seq_len, head_dim // 2]."""
    a, b = x.chunk(2, 3)
    cos, sin = angles.cos()[:, None].to(x), angles.sin()[:, None].to(x)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], 3)


class Block(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim, elementwise_affine=False)
        self.self_attn, self.cross_attn = Attention(dim, heads), Attention(dim, heads)
        self.ffn = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor) -> Tensor:
        """Apply self-attention, cross-attention to `context` and the FFN, modulated by the timestep embedding `e`."""
        x = x + self.self_attn(self.norm(x) * (1 + e), freqs=freqs)
        x = x + self.cross_attn(self.norm(x), context)
        return x + self.ffn(self.norm(x) * (1 + e))


class VideoModel(nn.Module):
    """Takes and returns a list of latents, each [channels, frames, height, width]."""

    def __init__(self, channels: int = 4, dim: int = 96, heads: int = 2, layers: int = 3) -> None:
        super().__init__()
        self.patch_size, self.head_dim = (1, 2, 2), dim // heads
        self.patch_embedding = nn.Conv3d(channels, dim, self.patch_size, self.patch_size)
        self.text_embedding, self.time_embedding = nn.Linear(32, dim), nn.Linear(1, dim)
        self.blocks = nn.ModuleList(Block(dim, heads) for _ in range(layers))
        self.head = nn.ConvTranspose3d(dim, channels, self.patch_size, self.patch_size)

    def forward(self, x: list[Tensor], t: Tensor, context: list[Tensor]) -> list[Tensor]:
        """Predict the velocity of each latent in `x` at timestep `t`, given the text embeddings `context`."""
        patches = self.patch_embedding(torch.stack(x))
        grid, tokens = patches.shape[2:], patches.flatten(2).transpose(1, 2)
        positions = torch.cartesian_prod(*(torch.arange(n, device=t.device) for n in grid))
        freqs = (positions[:, :, None] * torch.logspace(0, -2, self.head_dim // 6, device=t.device)).flatten(1)
        e, text = self.time_embedding(t[:, None, None] / 1000), self.text_embedding(torch.stack(context))
        for block in self.blocks:
            tokens = block(tokens, e, freqs, text)
        return list(self.head(tokens.transpose(1, 2).unflatten(2, grid)))


@torch.no_grad()
def main(latent_shape: tuple[int, ...] = (4, 8, 64, 64), steps: int = 5) -> None:
    """Denoise one latent with classifier-free guidance under SVG attention, and print the report."""
    model, latent = VideoModel(), torch.randn(latent_shape)
    prompt, negative = [torch.randn(20, 32)], [torch.zeros(20, 32)]
    timesteps = torch.linspace(1000, 0, steps + 1)[:-1, None]

    attnproc.apply(model, attnproc.SparseSVGProcessor(), layers="blocks.*.self_attn")  # 2
    for t in attnproc.steps(model, timesteps):  # 3, in place of `for t in timesteps`
        cond, uncond = (model([latent], t=t, context=context)[0] for context in (prompt, negative))
        latent = latent - (uncond + 5 * (cond - uncond)) / steps

    print(attnproc.report(model))


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    main()
