"""RMS norm of short rows. PyTorch's kernel uses one thread block per row, and reaches a quarter of the bandwidth."""

import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.replay import allocate_scratch, launch_triton, run_with_replay

_ELEMENTS_PER_PROGRAM = 4096


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, num_rows: tl.tensor, eps: tl.tensor,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Normalize TILE_ROWS rows. X, Out: contiguous [num_rows, DIM]. Weight: [DIM]."""
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    channels = tl.arange(0, PADDED_DIM)[None, :]
    offsets, in_bounds = rows * DIM + channels, (rows < num_rows) & (channels < DIM)
    x = tl.load(X + offsets, in_bounds, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    tl.store(Out + offsets, x * tl.load(Weight + channels, channels < DIM, 0.0).to(tl.float32), in_bounds)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMS norm of x over its last axis, computed in fp32 and rounded once. Both tensors are contiguous."""

    def launch_kernel() -> tuple[Tensor]:
        """Allocate the output, launch `rms_norm_kernel`, and return the output in a tuple."""
        dim, out = len(weight), allocate_scratch(x, *x.shape, dtype=x.dtype)
        num_rows, padded_dim = x.numel() // dim, triton.next_power_of_2(dim)
        tile_rows = _ELEMENTS_PER_PROGRAM // padded_dim
        launch_triton(
            rms_norm_kernel, (-(-num_rows // tile_rows),), x, weight, out, num_rows, eps,
            DIM=dim, PADDED_DIM=padded_dim, TILE_ROWS=tile_rows,
        )  # fmt: skip
        return (out,)

    return run_with_replay(launch_kernel, (x, weight), rms_norm, eps)[0]
