"""The default orthogonal matrix that spreads outlier channels of q and k before they are quantized."""

import functools

import torch
from torch import Tensor


@functools.cache  # Never evicted, because a CUDA graph may hold the tensor's address.
def get_default_rotation(head_dim: int, device: torch.device) -> Tensor:
    """Return a cached orthogonal fp32 matrix of shape [head_dim, head_dim].

    It is Sylvester's Hadamard matrix if `head_dim` is a power of two, and otherwise the Q factor of a seeded Gaussian.
    """
    with torch.inference_mode(False):
        if head_dim & (head_dim - 1):
            generator = torch.Generator("cpu").manual_seed(0)
            gaussian = torch.randn(head_dim, head_dim, generator=generator, dtype=torch.float64, device="cpu")
            return torch.linalg.qr(gaussian).Q.float().contiguous().to(device)
        matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(matrix) < head_dim:
            matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        return matrix * head_dim**-0.5
