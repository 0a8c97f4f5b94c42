"""Infers the position of the target tokens in a model that is not in `FAMILIES`.

The latent's shape gives the candidate grids. To find the target's offset among other tokens, one real forward of each
input size is traced: every tensor that is computed from the latent is marked, and each concatenation of marked and
unmarked tensors gives an offset. Tracing needs no extra forward, changes no value and never synchronizes the device.
"""

import math
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from attnproc.internals.torch import get_current_function_mode, is_compiled_module, is_tracing, tree_leaves
from attnproc.layout import TokenLayout
from attnproc.models.token_spec import Grid, Inputs
from attnproc.patching.mixin import Mixin
from attnproc.runtime.layout_provider import Layouts

_LATENT_NAMES = ("hidden_states", "sample", "x", "latents")
_NON_LATENT_WORDS = ("encoder", "text", "txt", "prompt", "mask", "ids")
_CANDIDATE_PATCH_SIZES = [(1, n, n) for n in (1, 2, 4, 8, 16)]
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
_CASTS = (Tensor.to, Tensor.type_as, Tensor.expand_as)  # The result has no values from their second tensor.
_thread_state = threading.local()


def find_latents(inputs: Inputs) -> list[Tensor]:
    """Return the noisy latent among a forward's inputs: a list of one batch tensor, or of one tensor per sample.

    The list is empty if no input can be the latent.
    """
    named = [inputs[name] for name in _LATENT_NAMES if inputs.get(name) is not None]
    for x in named[:1] or [x for name, x in inputs.items() if not any(word in name for word in _NON_LATENT_WORDS)]:
        samples: list[Any] = list(x) if isinstance(x, (list, tuple)) else [x]
        if samples and all(isinstance(sample, Tensor) and sample.ndim >= 3 for sample in samples):
            return samples
    return []


def get_latent_shape(inputs: Inputs) -> tuple[int, ...] | None:
    """Return the shape of one sample of the latent, or None if `inputs` has no latent."""
    if not (samples := find_latents(inputs)):
        return None
    is_batch = any(x is samples[0] for x in inputs.values())
    return tuple(samples[0].shape[1:] if is_batch else samples[0].shape)


def encode_shape_signature(model: Any, inputs: Inputs) -> list[int]:
    """Flatten the input shapes into integers that a custom op can take. torch.compile may trace this function.

    The result is the patch size (three zeros if it is unknown), the number of axes of one latent sample, that sample's
    shape, and the sequence length of every other 3-D input.
    """
    samples = find_latents(inputs)
    first = samples[0] if samples else None
    shape = list(get_latent_shape(inputs) or ())
    config = getattr(model, "config", model)
    patch = getattr(config, "patch_size", None)
    if isinstance(patch, int):
        patch = (getattr(config, "patch_size_t", None) or 1, patch, patch)
    patch = [1, *patch][-3:] if isinstance(patch, (list, tuple)) and len(patch) > 1 else [0, 0, 0]
    other_inputs = [x for x in inputs.values() if isinstance(x, Tensor) and x.ndim == 3 and x is not first]
    return [*patch, len(shape), *shape, *[x.shape[1] for x in other_inputs]]


@dataclass(eq=False)
class InferredLayout:
    """The `LayoutProvider` of all forwards with one shape signature, for a model that is not in `FAMILIES`.

    Attributes:
        unknown_model_name: The name of the model's class.
        layouts_by_length: The layout for each sequence length, or None where two observations conflict.
        other_input_lengths: The sequence lengths of the other inputs, such as the text.
        concatenated_lengths: The sequence lengths that a traced concatenation produced.
        is_traced: A complete forward has been traced.
    """

    unknown_model_name: str
    layouts_by_length: dict[int, TokenLayout | None] = field(default_factory=dict)
    other_input_lengths: tuple[int, ...] = ()
    concatenated_lengths: set[int] = field(default_factory=set)
    is_traced: bool = False
    has_growing_keys = has_shared_mask = False

    @staticmethod
    def from_signature(model_name: str, signature: list[int]) -> "InferredLayout":
        """Create an untraced instance with the candidate layouts for the result of `encode_shape_signature`."""
        patch, ndim, rest = signature[:3], signature[3], signature[4:]
        shape, inferred_layout = rest[:ndim], InferredLayout(model_name, other_input_lengths=tuple(rest[ndim:]))
        if ndim == 2:  # The axes are tokens and channels, in either order.
            inferred_layout.layouts_by_length = {
                n: TokenLayout() for n in shape if n == shape[0] or n not in inferred_layout.other_input_lengths
            }
        patches = [(patch[0], patch[1], patch[2])] if all(patch) else _CANDIDATE_PATCH_SIZES
        for grid in _list_candidate_grids(shape, patches):
            is_new = math.prod(grid) not in inferred_layout.layouts_by_length
            inferred_layout.layouts_by_length[math.prod(grid)] = TokenLayout(grid if is_new else None)
        return inferred_layout

    def is_target_attention(self, num_queries: int, num_keys: int) -> bool:
        """Return whether a call of this size can be over the target, and is not over another input such as text."""
        if num_queries == num_keys:
            return num_queries in self.layouts_by_length or num_queries not in self.other_input_lengths
        return (
            num_keys > num_queries
            and num_keys in self.concatenated_lengths
            and self.get_layouts(num_queries, num_keys) is not None
        )

    def get_layouts(self, num_queries: int, num_keys: int) -> Layouts | None:
        """Return the recorded query and key layouts, or None if either is unknown or they conflict."""
        query_layout, key_layout = self.layouts_by_length.get(num_queries), self.layouts_by_length.get(num_keys)
        if (
            query_layout is None
            or key_layout is None
            or query_layout.count_target_tokens(num_queries) != key_layout.count_target_tokens(num_keys)
        ):
            return None
        return query_layout, key_layout

    def count_reference_tokens(self, layout: TokenLayout) -> tuple[int, int]:
        """Return (0, 0), because tracing cannot distinguish references from text."""
        return 0, 0

    def record_concatenation(self, lengths: list[int], is_from_latent: list[bool]) -> None:
        """Record the layout of a concatenation of tensors with these `lengths`, if exactly one holds the target."""
        target_indices = [
            i for i, length in enumerate(lengths) if is_from_latent[i] and length in self.layouts_by_length
        ]
        total = sum(lengths)
        if len(target_indices) != 1 or total == lengths[target_indices[0]]:
            return
        layout = self.layouts_by_length[lengths[target_indices[0]]]
        leading_lengths = lengths[: target_indices[0]]
        trailing_lengths = lengths[target_indices[0] + 1 :]
        if layout is not None:
            layout = TokenLayout(
                layout.grid, sum(leading_lengths) + layout.prefix, layout.suffix + sum(trailing_lengths)
            )
        self.layouts_by_length[total] = (
            None if total in self.concatenated_lengths and self.layouts_by_length[total] != layout else layout
        )
        self.concatenated_lengths.add(total)


def _list_candidate_grids(shape: list[int], patches: list[Grid]) -> list[Grid]:
    """Return every grid that one latent sample of this `shape` can have with one of the patch sizes in `patches`.

    Channels may be the first, second or last axis of a video, and are the first axis of an image.
    """
    if len(shape) == 3:
        sizes = {(1, shape[1], shape[2])}
    elif len(shape) == 4:
        sizes = {(shape[1], shape[2], shape[3]), (shape[0], shape[2], shape[3]), (shape[0], shape[1], shape[2])}
    else:
        return []
    combinations = [(*size, *patch) for size in sizes for patch in patches if all(size)]
    return list({(f // a, h // b, w // c) for f, h, w, a, b, c in combinations if f % a == h % b == w % c == 0})


class _LayoutTraceMode(TorchFunctionMode):
    """Tracks which tensors are computed from the latent, and records their concatenations in `inferred_layout`."""

    def __init__(self, inferred_layout: InferredLayout, latents: list[Tensor]) -> None:
        super().__init__()
        self.inferred_layout, self.latent_tensors = inferred_layout, WeakIdKeyDictionary()
        for sample in latents:
            self.latent_tensors[sample] = None
        self.has_seen_latent = False  # Stays false if tracing starts in the middle of a forward.

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if is_tracing():
            return out
        sources = args[:1] if func in _CASTS else tree_leaves((args, kwargs))
        if any(isinstance(x, Tensor) and x in self.latent_tensors for x in sources):
            if func in _CONCATENATIONS and args:
                axis = (args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))) % out.ndim
                tensors = [x for x in args[0] if x.ndim == out.ndim]
                if axis < out.ndim - 1:  # The last axis holds channels.
                    self.inferred_layout.record_concatenation(
                        [x.shape[axis] for x in tensors], [x in self.latent_tensors for x in tensors]
                    )
            for x in tree_leaves(args[0] if func is Tensor.__setitem__ else out):
                if isinstance(x, Tensor):
                    self.latent_tensors[x], self.has_seen_latent = None, True
        return out


def start_trace(inferred_layout: InferredLayout, model: nn.Module, inputs: Inputs) -> None:
    """Start tracing the forward that is beginning, unless `inferred_layout` is traced or the model is compiled."""
    stop_trace(is_complete=False)
    if inferred_layout.is_traced or any(map(is_compiled_module, model.modules())):
        return
    _thread_state.trace_mode = _LayoutTraceMode(inferred_layout, find_latents(inputs)).__enter__()


def stop_trace(is_complete: bool) -> None:
    """Stop this thread's trace, if there is one. An incomplete trace is repeated in the next forward."""
    if (mode := vars(_thread_state).pop("trace_mode", None)) is None:
        return
    mode.inferred_layout.is_traced = is_complete and mode.has_seen_latent
    mode.latent_tensors.clear()
    if get_current_function_mode() is mode:
        mode.__exit__(None, None, None)


class TraceCleanupMixin(Mixin):
    """Stops the trace when a model's call ends. `KeyboardInterrupt` skips the forward hook that normally does so."""

    kind = "guarded"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            if not is_tracing():
                stop_trace(is_complete=False)
