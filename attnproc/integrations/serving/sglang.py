"""attnproc as an attention backend of SGLang, and the wrappers that pass it the step and the grid.

The `current_timestep` of SGLang's forward context is a step index in some stages, and a timestep or a constant in
others. The step is therefore taken from the arguments of the two stage methods that are wrapped here.
"""

import logging
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from sglang.multimodal_gen.runtime.distributed import get_sp_world_size
from sglang.multimodal_gen.runtime.layers.attention.backends import attention_backend, sdpa
from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum
from torch import Tensor

from attnproc.integrations.serving.layer import CallLocation, ServedLayer
from attnproc.internals.torch import unwrap_compiled

# SGLang's enum is closed. It treats this member as sparse, and has no special code for it. It therefore keeps its own
# cross-attention, and passes whole sequences under sequence parallelism.
_REPLACED_BACKEND = AttentionBackendEnum.SPARGE_ATTN

_logger = logging.getLogger("attnproc")
_location: ContextVar[CallLocation | str] = ContextVar(
    "attnproc_sglang_location", default="this stage of SGLang does not report its denoising step"
)


class SGLangBackend(attention_backend.AttentionBackend):
    """The backend's declaration. It declares no ring support, so SGLang rejects a ring when it builds the model."""

    @staticmethod
    def get_enum() -> AttentionBackendEnum:
        """Return the enum member of the SGLang backend that attnproc replaces."""
        return _REPLACED_BACKEND

    @staticmethod
    def get_impl_cls() -> type["SGLangAttention"]:
        """Return the class that SGLang instantiates for each attention layer."""
        return SGLangAttention

    @staticmethod
    def get_builder_cls() -> None:
        """Return None, because the backend needs no attention metadata."""


class SGLangAttention(attention_backend.AttentionImpl):
    """One layer's attention. SGLang calls it after the Ulysses exchange, and computes masked calls by itself."""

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
        self.layer = ServedLayer(prefix.removesuffix(".impl"), softmax_scale, causal, _logger)
        # SGLang aligns a causal mask bottom-right, for the KV caches of its language models. attnproc aligns top-left.
        self.causal_impl = sdpa.SDPAImpl(num_heads, head_size, True, softmax_scale) if causal else None

    @torch.compiler.disable
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: object = None) -> Tensor:
        """Attend over [batch, seq_len, num_heads, head_dim]. The output is contiguous, because callers `view` it."""
        if self.causal_impl is not None:
            return self.causal_impl.forward(query, key, value, attn_metadata).contiguous()
        return self.layer.compute_attention(query, key, value, None, _location.get()).contiguous()

    @torch.compiler.disable
    def forward_varlen(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        cu_seqlens: Tensor,
        max_seqlen: int,
        cu_seqlens_host: tuple[int, ...] | None = None,
    ) -> Tensor:
        """Attend within each of the sequences that are packed into [total_tokens, num_heads, head_dim]."""
        offsets = cu_seqlens_host or cu_seqlens.tolist()
        return self.layer.compute_packed_attention(query, key, value, offsets, _location.get())


def select_backend(
    original: Callable, head_size: int, dtype: torch.dtype, supported_backends: tuple, selected_backend: object
) -> type:
    """Wrap SGLang's lookup of a backend class, and return attnproc's for the replaced backend."""
    if selected_backend is _REPLACED_BACKEND:
        return SGLangBackend
    return original(head_size, dtype, supported_backends, selected_backend)


def run_denoising_step(original: Callable, stage: Any, ctx: Any, step: Any, batch: Any, server_args: Any) -> Any:
    """Wrap one step of SGLang's standard denoising loop, and publish its location to the attention layers."""
    return _call_at_location(_locate_wan_step(ctx, step, batch), original, stage, ctx, step, batch, server_args)


def _locate_wan_step(ctx: Any, step: Any, batch: Any) -> CallLocation | str:
    """Return the step, grid and sequence length of a Wan denoising step, or a reason if the model is not Wan."""
    model = unwrap_compiled(step.current_model)
    # FSDP gives a model a subclass with this prefix. Other subclasses may arrange their tokens differently.
    if (class_name := type(model).__name__.removeprefix("FSDP")) != "WanTransformer3DModel":
        return f"the token layout of {class_name} is not known"
    frames, rows, columns = (size // patch for size, patch in zip(ctx.latents.shape[2:], model.patch_size, strict=True))
    world_size = get_sp_world_size()
    if not batch.enable_sequence_shard:  # Each rank has some of the frames.
        frames *= world_size
    # Otherwise the model shards its tokens, after padding them to a multiple of the world size.
    seq_len = math.ceil(frames * rows * columns / world_size) * world_size
    grid = frames, rows, columns
    return CallLocation(batch, step.step_index, len(ctx.timesteps), grid, 0, seq_len, model.hidden_size)


def run_minimax_h3_forward(
    original: Callable, stage: Any, model: Any, call_kwargs: dict[str, Any], step_index: int, **kwargs: Any
) -> Any:
    """Wrap one forward pass of MiniMax-H3's own loop, and publish its location to the attention layers."""
    packing, num_steps = call_kwargs["packed_seq_params"], kwargs.get("num_steps")
    location: CallLocation | str
    if stage.server_args.enable_breakable_cuda_graph:
        location = "breakable CUDA graphs pad the prompt of MiniMax-H3, which may move its target tokens"
    elif num_steps is None or not packing.get("video_spans"):
        location = "SGLang does not report the step count and the grid of this MiniMax-H3 request"
    else:
        target_span = packing["video_spans"][-1]  # The others are reference videos.
        grid, start, seq_len = tuple(target_span["latent_shape"]), target_span["start"], packing["max_seqlen_q"]
        location = CallLocation(kwargs["batch"], step_index, num_steps, grid, start, seq_len, model.hidden_size)
    return _call_at_location(location, original, stage, model, call_kwargs, step_index, **kwargs)


def _call_at_location(location: CallLocation | str, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` while `location` applies to this thread's attention calls."""
    token = _location.set(location)
    try:
        return function(*args, **kwargs)
    finally:
        _location.reset(token)
