"""Run a custom mask generator on MiniWan: python examples/custom_generator.py"""

import miniwan
import torch

import attnproc
from attnproc import Plan, PlanContext, TokenLayout
from attnproc.masks.blocks import protect_


class Band:
    """A mask generator in which each block of 128 tokens attends to the blocks within `radius` of it."""

    def __init__(self, radius: int) -> None:
        self.radius = radius

    def plan(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: TokenLayout, context: PlanContext | None = None
    ) -> Plan:
        """Return the banded block mask for q of [batch, seq_len, num_heads, head_dim]."""
        seq_len = q.shape[1]
        block_index = torch.arange(-(-seq_len // 128), device=q.device)
        mask = (block_index[:, None] - block_index).abs() <= self.radius
        protect_(mask, (128, 128), seq_len, layout.prefix, layout.suffix)  # Keep all text rows and columns.
        return Plan(block_mask=mask[None, None])


def main(grid: tuple[int, int, int] = (12, 16, 24), steps: int = 8) -> None:
    """Generate one clip with stock attention and one with `Band`, and print the density and the PSNR."""
    pipe = miniwan.load("cuda", torch.bfloat16) if torch.cuda.is_available() else miniwan.load()
    dense = miniwan.generate(pipe, grid=grid, steps=steps)
    pipe.transformer.set_attn_processor(attnproc.SparseProcessor(Band(radius=6), min_tokens=1024))
    sparse = miniwan.generate(pipe, grid=grid, steps=steps)
    density = attnproc.report(pipe.transformer)["blocks.1.attn1"].density
    print(f"density {density:.2f}, PSNR against dense {miniwan.compute_psnr(sparse, dense):.1f} dB")


if __name__ == "__main__":
    main()
