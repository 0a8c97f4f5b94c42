"""A script that compiles one small kernel for the compute capability in its argument. It needs no GPU and no torch.

If its assembler does not know the architecture, Triton may abort instead of raising, so this runs in a child process.
"""

import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def _sum_kernel(X: tl.tensor) -> None:
    """Store the sum of X, fp32 [128], in its first element."""
    tl.store(X, tl.sum(tl.load(X + tl.arange(0, 128))))


if __name__ == "__main__":
    triton.compile(triton.compiler.ASTSource(_sum_kernel, {"X": "*fp32"}), GPUTarget("cuda", int(sys.argv[1]), 32))
