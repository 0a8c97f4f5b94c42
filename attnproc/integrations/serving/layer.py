"""Runs a serving engine's attention calls through attnproc's runtime."""

import logging
import math
import re
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc.integrations.block_recipes import check_model_width
from attnproc.integrations.serving.config import get_config
from attnproc.layout import TokenLayout
from attnproc.ops.functional import attention
from attnproc.ops.varlen import varlen_attention
from attnproc.runtime.forward_context import ForwardContext, ModelState
from attnproc.runtime.layout_provider import ExplicitLayout, LayerInfo
from attnproc.runtime.run_state import RunState, StepPosition
from attnproc.runtime.runner import LayerRunner
from attnproc.tensor_checks import is_capturing
from attnproc.warn import should_warn

# Both engines' name for the self-attention of a block of Wan ("attn1") or MiniMax-H3 ("attn").
_BLOCK_LAYER_NAME = re.compile(r"blocks\.(\d+)\.attn1?")


class CallLocation(NamedTuple):
    """What an engine reports about a self-attention call.

    Attributes:
        request: An object that stays the same during one generation. Plans are never reused between two of them.
        step: The zero-based denoising step.
        num_steps: The number of steps in the schedule.
        grid: The (frames, rows, columns) of the target tokens.
        start: The index of the first target token. The tokens before and after the grid are computed exactly.
        seq_len: The length of the whole sequence, after any Ulysses exchange. A call of another length stays dense.
        width: The model's hidden size, or None if it is unknown.
    """

    request: object
    step: int
    num_steps: int
    grid: tuple[int, int, int]
    start: int
    seq_len: int
    width: int | None = None


class _ForwardTracker(threading.local):
    """Groups one thread's calls into forward passes and runs, whose boundaries the engines do not report."""

    def __init__(self, model_state: ModelState) -> None:
        self.model_state, self.run = model_state, RunState()
        self.request: weakref.ref | None = None
        self.last_block = -1

    def get_forward(self, block: int, location: CallLocation, layout: TokenLayout) -> ForwardContext:
        """Return the forward pass of a call. A new one begins unless the call comes from a later block of this one."""
        forward, provider = self.model_state.get_active_forward(), ExplicitLayout(layout)
        if self.request is None or self.request() is not location.request:
            self.request, self.run, forward = weakref.ref(location.request), RunState(), None
        is_later_block, self.last_block = block > self.last_block, block
        if (
            forward is None
            or not is_later_block
            or (forward.step_info.step, forward.layout_provider) != (location.step, provider)
        ):
            position = StepPosition(self.run, location.step, location.num_steps)
            forward = self.model_state.begin_forward(provider, find_position=lambda: position)
            forward.latents_version_key = (location.step,)  # The guidance branches of a step share their latent.
        return forward


_model_state = ModelState(None, {})
_tracker = _ForwardTracker(_model_state)


class ServedLayer:
    """One attention layer of an engine's model. torch.compile must not trace its methods.

    The recipe applies to the self-attention of a block, in calls with a `CallLocation`. Every other call is dense at
    full precision. Each reason for a dense call is logged once.

    Args:
        name: The layer's name in the engine.
        scale, is_causal: As for `attnproc.attention`.
        logger: A logger whose messages the engine shows.
    """

    def __init__(self, name: str, scale: float, is_causal: bool, logger: logging.Logger) -> None:
        self.name, self.scale, self.is_causal, self.logger = name, scale, is_causal, logger
        self.config, match = get_config(logger), _BLOCK_LAYER_NAME.fullmatch(name)
        self.block = None if match is None else int(match[1])
        self.runner: LayerRunner | None = None
        if self.block is not None and (processor := self.config.block_processors[self.block]) is not None:
            _model_state.layer_infos[name] = LayerInfo(True, self.block)
            self.runner = LayerRunner(processor.settings, _model_state, name)

    def compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, location: CallLocation | str
    ) -> Tensor:
        """Return the output of one call, [batch, query_len, num_heads, value_dim].

        Args:
            q, k, v: [batch, seq_len, num_heads, head_dim].
            mask: A 4-D mask as for `attnproc.attention`, or None.
            location: The call's step and grid, or the reason why the engine cannot give them.
        """
        if reason := self._get_fallback_reason(q, k, location):
            self._log_fallback(reason)
            output = attention(q, k, v, mask, is_causal=self.is_causal, scale=self.scale)
            assert isinstance(output, Tensor)
            return output
        assert self.runner is not None and self.block is not None and isinstance(location, CallLocation)
        check_model_width(self.config.recipe, self.config.name, location.width)
        suffix = location.seq_len - location.start - math.prod(location.grid)
        layout = TokenLayout(location.grid, location.start, suffix)
        record = _tracker.get_forward(self.block, location, layout).records[self.runner.key]
        previous_sparse_calls = record.sparse_calls
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        output = self.runner.compute_attention(q, k, v, mask, 0.0, self.is_causal, self.scale)
        if record.sparse_calls > previous_sparse_calls:
            self._log_once(
                logging.INFO,
                ("sparse", record.backend, record.precision),
                f"went sparse at step {location.step + 1} of {location.num_steps}, for {layout}, "
                f"on {record.backend} ({record.precision})",
            )
        for reason in record.reasons:
            self._log_once(logging.INFO, reason, f"ran dense: {reason}")
        return output

    def compute_packed_attention(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Sequence[int], location: CallLocation | str
    ) -> Tensor:
        """Attend within each packed sequence, and return [total_tokens, num_heads, value_dim].

        Args:
            q, k, v: [total_tokens, num_heads, head_dim].
            offsets: The cumulative sequence lengths, starting at 0. Tokens after the last sequence give zeros.
            location: As for `compute_attention`. It describes only the first sequence, so the others are dense.
        """
        first_len, outputs = offsets[1], []
        if reason := self._get_fallback_reason(q[None, :first_len], k[None, :first_len], location):
            self._log_fallback(reason)
        else:
            first_q, first_k, first_v = (x[None, :first_len] for x in (q, k, v))
            outputs.append(self.compute_attention(first_q, first_k, first_v, None, location)[0])
            q, k, v = (x[first_len:] for x in (q, k, v))
            offsets = [0, *(offset - first_len for offset in offsets[1:])]
        if len(q) or not outputs:
            cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device="cpu")
            output = varlen_attention(q, k, v, cu_seqlens, cu_seqlens, is_causal=self.is_causal, scale=self.scale)
            assert isinstance(output, Tensor)
            outputs.append(output)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _get_fallback_reason(self, q: Tensor, k: Tensor, location: CallLocation | str) -> str | None:
        """Return why the recipe does not apply to this call, or None if it does."""
        if self.block is None:
            return "not the self-attention of a Wan or MiniMax-H3 block"
        if self.runner is None:
            return "the recipe gives this block no processor"
        if isinstance(location, str):
            return location
        if not 0 <= location.step < location.num_steps:
            return "the reported step is outside the schedule"
        if not q.shape[1] == k.shape[1] == location.seq_len >= location.start + math.prod(location.grid):
            return "the call does not cover the sequence that the engine reported"
        if is_capturing(q.device):
            return "a CUDA graph is being captured, and it would repeat this step's decision at every step"
        return None

    def _log_fallback(self, reason: str) -> None:
        """Log why the recipe does not apply. It is a warning if the recipe has a processor for this layer."""
        self._log_once(logging.INFO if self.runner is None else logging.WARNING, reason, f"ran dense: {reason}")

    def _log_once(self, level: int, topic: object, message: str) -> None:
        """Log `message` unless some layer has already logged `topic`."""
        if should_warn(topic, scope=self.config.recipe):
            self.logger.log(level, "attnproc: %s %s.", self.name or "an unnamed layer", message)
