"""The problem sizes that the benchmarks measure, and random inputs of those sizes."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from attnproc.layout import TokenLayout


@dataclass(frozen=True)
class BenchmarkShape:
    """The size of an attention call and of the model that makes it.

    Attributes:
        name: The name that `--shape` takes.
        grid: The latent grid in tokens, as (frames, rows, columns).
        num_heads: The number of attention heads.
        head_dim: The dimension of each head.
        batch_size: The number of samples.
        text_seq_len: The number of text tokens before the grid.
        ffn_dim: The inner dimension of Wan's feed-forward layers. None means `4 * num_heads * head_dim`.
        num_layers: The number of transformer blocks.
        num_references: The number of reference images after the grid, each of the grid's size.
    """

    name: str
    grid: tuple[int, int, int]
    num_heads: int
    head_dim: int
    batch_size: int = 1
    text_seq_len: int = 0
    ffn_dim: int | None = None
    num_layers: int = 40
    num_references: int = 0

    @property
    def seq_len(self) -> int:
        """The number of text, target and reference tokens together."""
        return self.text_seq_len + (1 + self.num_references) * math.prod(self.grid)

    @property
    def layout(self) -> TokenLayout:
        """The token layout: the text, then the target's grid, then the references."""
        return TokenLayout(self.grid, prefix=self.text_seq_len, suffix=self.num_references * math.prod(self.grid))

    def __str__(self) -> str:
        heads = f"{self.num_heads} heads of dim {self.head_dim}"
        return f"{self.name} (batch {self.batch_size}, {self.seq_len:,} tokens, {heads})"


SHAPES = {
    shape.name: shape
    for shape in (
        BenchmarkShape("wan-480p", (21, 30, 52), 12, 128, ffn_dim=8960, num_layers=30),
        BenchmarkShape("wan-720p", (21, 45, 80), 40, 128, ffn_dim=13824),
        BenchmarkShape("cogvideox", (13, 30, 45), 30, 64, batch_size=2, text_seq_len=226),
        BenchmarkShape("flux-1024", (1, 16, 32), 24, 128, text_seq_len=512, num_layers=57),
        BenchmarkShape("flux-4608", (1, 64, 64), 24, 128, text_seq_len=512, num_layers=57),
        BenchmarkShape("flux-9728", (1, 96, 96), 24, 128, text_seq_len=512, num_layers=57),
        BenchmarkShape("flux-16896", (1, 128, 128), 24, 128, text_seq_len=512, num_layers=57),
        BenchmarkShape("qwen-edit", (1, 64, 64), 24, 128, text_seq_len=512, num_layers=60, num_references=2),
        BenchmarkShape("small-video", (8, 32, 32), 4, 64),
        BenchmarkShape("small-training", (4, 32, 32), 2, 64, num_layers=2),
        BenchmarkShape("small-image", (1, 16, 32), 4, 64, text_seq_len=512),
    )
}


def parse_shape(text: str) -> BenchmarkShape:
    """Parse a value of `--shape`: a key of `SHAPES`, or FRAMESxROWSxCOLUMNS:HEADSxDIM. Otherwise raise ValueError."""
    if text in SHAPES:
        return SHAPES[text]
    if not (match := re.fullmatch("NxNxN:NxN".replace("N", "([1-9][0-9]{0,3})"), text)):
        raise ValueError(f"--shape must be one of {', '.join(SHAPES)}, or of the form 21x30x52:12x128; got {text!r}")
    num_frames, num_rows, num_columns, num_heads, head_dim = map(int, match.groups())
    return BenchmarkShape(text, (num_frames, num_rows, num_columns), num_heads, head_dim)


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype that the benchmarks use on `device`: float32 on a CPU, and bfloat16 elsewhere."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def make_random_tensor(device: torch.device, *size: int) -> Tensor:
    """Call `torch.randn` with the compute dtype of `device`."""
    return torch.randn(size, device=device, dtype=get_compute_dtype(device))


def make_random_qkv(
    shape: BenchmarkShape, device: torch.device, kv_seq_len: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Gaussian q, k and v as [batch, seq_len, num_heads, head_dim]. `kv_seq_len` defaults to `shape.seq_len`."""
    lengths = (shape.seq_len, kv_seq_len or shape.seq_len, kv_seq_len or shape.seq_len)
    q, k, v = (
        make_random_tensor(device, shape.batch_size, length, shape.num_heads, shape.head_dim) for length in lengths
    )
    return q, k, v
