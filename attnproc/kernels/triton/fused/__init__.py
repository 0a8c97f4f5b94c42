"""Triton kernels of the fused block ops. `kernels/torch/fused.py` has their references and documents their arguments.

No kernel is specialized on the batch size or the sequence length, so a new size never compiles anything.
"""

from attnproc.kernels.triton.fused.activation import activate
from attnproc.kernels.triton.fused.gemm import multiply_int8
from attnproc.kernels.triton.fused.heads import normalize_heads
from attnproc.kernels.triton.fused.residual import add_and_normalize
from attnproc.kernels.triton.fused.self_check import check_and_repair

__all__ = ["activate", "add_and_normalize", "check_and_repair", "multiply_int8", "normalize_heads"]
