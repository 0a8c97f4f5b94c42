"""attnproc as an attention backend of vLLM-Omni.

It replaces the SDPA backend and keeps that backend's declared capabilities. The engine therefore passes all padding as
a mask, and runs requests separately instead of packing them into one sequence.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm_omni.diffusion import forward_context
from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none

from attnproc.integrations.serving.layer import CallLocation, ServedLayer
from attnproc.ops.functional import attention, unsqueeze_mask_to_4d

_logger = logging.getLogger("vllm_omni.attnproc")  # The engine shows only the loggers below its own.


class VllmOmniBackend(SDPABackend):
    """The backend's declaration."""

    @staticmethod
    def get_impl_cls() -> type["VllmOmniAttention"]:
        """Return the class that vLLM-Omni instantiates for each attention layer."""
        return VllmOmniAttention


class VllmOmniAttention(SDPAImpl):
    """One layer's attention. The engine calls it after the Ulysses exchange.

    Raises:
        RuntimeError: The engine is configured for ring attention, which bypasses every backend.
    """

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        num_kv_heads: int | None = None,
        prefix: str = "",
        **extra_impl_args: Any,
    ) -> None:
        super().__init__(num_heads, head_size, softmax_scale, causal, num_kv_heads, prefix, **extra_impl_args)
        parallel_config = getattr(get_current_diffusion_config_or_none(), "parallel_config", None)
        if (ring_degree := getattr(parallel_config, "ring_degree", 1)) > 1:
            raise RuntimeError(
                f"attnproc: with ring_degree={ring_degree}, vLLM-Omni does not call the attention backend. "
                "Use ulysses_degree instead."
            )
        _report_step_counts()
        self.is_cross_attention = extra_impl_args.get("role") == "cross"
        self.layer = ServedLayer(prefix, softmax_scale, causal, _logger)
        # In Wan, the heads of all tensor-parallel ranks add up to the hidden size. In MiniMax-H3 they do not.
        inner_dim = num_heads * head_size * getattr(parallel_config, "tensor_parallel_size", 1)
        self.width = inner_dim if prefix.endswith(".attn1") else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        """Attend over [batch, seq_len, num_heads, head_dim], on any platform."""
        mask = None if attn_metadata is None else attn_metadata.attn_mask
        if mask is not None and mask.shape == key.shape[:2]:  # Key padding, in any dtype.
            mask = mask.bool()[:, None, None]
        mask = unsqueeze_mask_to_4d(mask)
        if not self.is_cross_attention:
            return self._compute_self_attention(query, key, value, mask, attn_metadata)
        output = attention(query, key, value, mask, is_causal=self.causal, scale=self.softmax_scale)
        assert isinstance(output, Tensor)
        return output

    @torch.compiler.disable
    def _compute_self_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, metadata: Any) -> Tensor:
        """Run a self-attention call through `layer`, with the step and grid that the engine reports."""
        return self.layer.compute_attention(q, k, v, mask, self._locate_call(metadata, k.shape[1]))

    def _locate_call(self, metadata: Any, seq_len: int) -> CallLocation | str:
        """Read the step from the forward context and the grid from `metadata`, or return what is missing."""
        layout = getattr(metadata, "video_layout", None)
        if (
            layout is None or metadata.joint_key is not None
        ):  # The engine adds joint tokens without updating the layout.
            return "vLLM-Omni does not report the token grid of this model"
        spans = [(span.latent_grid, span.start) for span in layout.video_spans if span.role == "target"]
        if not layout.video_spans and layout.latent_grid is not None and layout.prefix_len is not None:
            spans = [(layout.latent_grid, layout.prefix_len)]
        if len(spans) != 1:
            return "the sequence does not have exactly one target video"
        context = forward_context.get_forward_context() if forward_context.is_forward_context_available() else None
        if context is None or context.denoise_step_idx is None or context.total_denoise_steps is None:
            return "vLLM-Omni does not report the denoising step and the step count of this call"
        grid, start = spans[0]
        step, num_steps = context.denoise_step_idx, context.total_denoise_steps
        return CallLocation(context, step, num_steps, grid, start, seq_len, self.width)


@functools.cache
def _report_step_counts() -> None:
    """Patch Wan's pipelines to store their step count in the forward context, where they store only the index."""
    mixin = forward_context.DenoiseProgressMixin
    original: Callable[..., None] = mixin.record_denoise_step

    @functools.wraps(original)
    def record_denoise_step(pipeline: Any, *args: Any, **kwargs: Any) -> None:
        """Call the original method, and then set `total_denoise_steps` in the forward context if it is missing."""
        original(pipeline, *args, **kwargs)
        if forward_context.is_forward_context_available():
            context = forward_context.get_forward_context()
            context.total_denoise_steps = context.total_denoise_steps or getattr(pipeline, "num_timesteps", None)

    mixin.record_denoise_step = record_denoise_step
