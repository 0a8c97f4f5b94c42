"""Calls comfy-kitchen's sparse kernels, Sol-Attn and Spark-Attn, on tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnproc.call import Call
from attnproc.cli.bench.candidates import is_gpu_package_available
from attnproc.errors import BackendError
from attnproc.kernels.alignment import ensure_aligned
from attnproc.layout import TokenLayout
from attnproc.masks.blocks import count_blocks

BLOCK_SIZE = 64
# The fields of `SolAttention` for each method. "sol" matches ComfyUI's node. Spark-Attn does not support `token_aug`.
METHODS: dict[str, dict[str, Any]] = {"sol": {"token_aug": 256}, "spark": {"reorder_tokens": True}}


def is_available(device: torch.device) -> bool:
    """Return whether comfy-kitchen is installed and `device` is a CUDA device."""
    return is_gpu_package_available("comfy_kitchen", device)


@dataclass(frozen=True)
class SolAttention:
    """The settings of comfy-kitchen's `sol_attn`.

    Attributes:
        sparsity: The fraction of key blocks to skip, strictly between 0 and 1.
        token_aug: The number of individual keys that each query block may add to its selected blocks.
        reorder_tokens: Whether to sort the tokens by their keys first, which gives Spark-Attn.
    """

    sparsity: float
    token_aug: int = 0
    reorder_tokens: bool = False

    @property
    def density_note(self) -> str:
        """The text shown instead of a measured density, because the kernel does not return its mask."""
        extra_keys = f" and up to {self.token_aug} keys" if self.token_aug else ""
        return f"{1 - self.sparsity:.1%} requested, plus the diagonal{extra_keys}"

    def compute_attention(self, call: Call, layout: TokenLayout) -> Tensor:
        """Run `sol_attn`, computing the prefix and suffix tokens of `layout` exactly, as attnproc's methods do.

        The kernel needs those tokens at the start of the sequence, so the suffix is rolled to the front and back.

        Raises:
            BackendError: If `sparsity` is out of range, or if there is no kernel for the head dimension and device.
        """
        from comfy_kitchen import sol_attn, sol_attn_is_available

        if not 0 < self.sparsity < 1:  # With `topk_ratio=0` it would select blocks by a threshold instead.
            raise BackendError(f"sol_attn needs a sparsity above 0 and below 1, got {self.sparsity}")
        if not sol_attn_is_available(call.q.device, call.q.shape[3]):  # Its fallback ignores `token_aug`.
            raise BackendError(f"sol_attn has no kernel for head dim {call.q.shape[3]} on {call.q.device}")
        q, k, v = (ensure_aligned(x.roll(layout.suffix, 1) if layout.suffix else x) for x in (call.q, call.k, call.v))
        num_exact_blocks = count_blocks(layout.prefix + layout.suffix, BLOCK_SIZE)
        out = sol_attn(
            q, k, v, scale=call.scale, sink_blocks=[0, num_exact_blocks], sink_q=[0, num_exact_blocks],
            topk_ratio=1 - self.sparsity, token_aug=self.token_aug,
            key_order_from=num_exact_blocks * BLOCK_SIZE if self.reorder_tokens else None,
        )  # fmt: skip
        return out.roll(-layout.suffix, 1) if layout.suffix else out
