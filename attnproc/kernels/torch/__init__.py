"""Attention in PyTorch ops: differentiable, in bounded memory, and for any device, dtype and head dimension."""

from attnproc.kernels.torch.attention import compute_attention

__all__ = ["compute_attention"]
