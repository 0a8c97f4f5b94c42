"""Locates the target tokens in the attention sequences of one forward of a ComfyUI model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnproc.integrations.comfyui.families import get_sequence_order
from attnproc.layout import TokenLayout
from attnproc.runtime.layout_provider import Layouts

_ZERO_TOLERANCE = 0.1  # Zeros are no longer exact after a 16-bit round trip through the latent's scale and shift.


class LatentLayout:
    """The `LayoutProvider` of one forward. A call has a layout only if the `SequenceOrder` accounts for its length.

    Args:
        network: ComfyUI's diffusion model.
        latent_shape: The shape of the sampler's latent.
        text_length: The length of `c_crossattn`, or 0 if it is None.
        inputs: The keyword arguments of `apply_model`.

    Attributes:
        options: The `transformer_options` of the latest attention call. The model adds entries during its forward.
        prefix_reference_length: The token count of `SequenceOrder.prefix_inputs`.
        suffix_reference_length: The token count of `SequenceOrder.suffix_inputs`.
        latent_reference_length: The token count of the reference frames at the start of the latent.
        auxiliary_lengths: The sequence lengths of the text and of the audio.
    """

    unknown_model_name = None
    has_growing_keys = has_shared_mask = False

    def __init__(
        self, network: object, latent_shape: Sequence[int], text_length: int, inputs: Mapping[str, Any]
    ) -> None:
        self.sequence_order = order = get_sequence_order(type(network))
        self.options: Mapping[str, Any] = {}
        self.patch_size = _get_patch_size(network)
        # For a model with audio, the sampler packs the video and audio latents into one flat tensor.
        latent_shape, *audio_shapes = inputs.get("latent_shapes") or [latent_shape]
        self.grid = self._compute_grid(latent_shape)
        if self.grid is not None and (guides := inputs.get(order.guide_input)) is not None:
            frames, rows, columns = self.grid
            frames -= -(-guides.shape[2] // (rows * columns))
            self.grid = (frames, rows, columns) if frames > 0 else None
        self.latent_reference_length = 0
        if self.grid is not None and (control := inputs.get(order.control_input)) is not None:
            frames, rows, columns = self.grid
            reference_frames = _count_leading_zero_frames(control[:, :, latent_shape[1] :])
            self.grid = (frames - reference_frames, rows, columns)
            self.latent_reference_length = reference_frames * rows * columns
        self.target_length = math.prod(self.grid or (0,))

        # Each reference before the target is padded separately, and those after it are padded together with it.
        multiple = getattr(network, order.padding_attribute, None) or 1
        self.prefix_reference_length = sum(n + -n % multiple for n in self._count_tokens(inputs, order.prefix_inputs))
        self.suffix_reference_length = sum(self._count_tokens(inputs, order.suffix_inputs))
        self.padding_length = -(self.target_length + self.suffix_reference_length) % multiple

        if (text := inputs.get(order.text_input)) is not None:
            text_length = text.shape[1]
        self.leading_text_length = text_length if order.text_position == "first" else 0
        self.trailing_text_length = text_length if order.text_position == "last" else 0
        reference_audio_length = inputs["ref_audio"]["tokens"].shape[1] if inputs.get("ref_audio") else 0
        self.auxiliary_lengths = {text_length, *(shape[2] + reference_audio_length for shape in audio_shapes)}

    def _compute_grid(self, latent_shape: Sequence[int]) -> Any:
        """Return the (frames, rows, columns) of an image or video latent's tokens, or None for another shape."""
        size = (1, *latent_shape[2:])[-3:]
        if len(size) != len(self.patch_size):
            return None
        return tuple(-(-length // patch) for length, patch in zip(size, self.patch_size, strict=True))

    def _count_tokens(self, inputs: Mapping[str, Any], names: tuple[str, ...]) -> list[int]:
        """Return the token count of each latent in the named inputs, each of which is one latent or a list of them."""
        values = [inputs.get(name) for name in names]
        latents = [latent for x in values for latent in ([x] if isinstance(x, Tensor) else x or [])]
        return [math.prod(self._compute_grid(latent.shape) or (0,)) for latent in latents]

    @property
    def _is_in_refiner(self) -> bool:
        """Whether a refiner layer is running: the model has refiners, and ComfyUI reports no `block_type`."""
        return self.sequence_order.has_refiners and "block_type" not in self.options

    def is_target_attention(self, num_queries: int, num_keys: int) -> bool:
        """Return whether a call of this size is self-attention over the target tokens.

        A call does not identify the source of its keys, so one with the text's or the audio's length is excluded.
        """
        if self._is_in_refiner:
            return False
        if self.sequence_order.has_key_only_prefix:
            key_length = self.leading_text_length + self.prefix_reference_length + self.target_length
            return num_queries == self.target_length and num_keys == key_length
        return num_queries == num_keys and num_keys not in self.auxiliary_lengths

    def get_fallback_reason(self, num_queries: int, num_keys: int) -> str:
        """Return why `is_target_attention` rejected a call, or "" if it is ordinary cross-attention or text."""
        if self._is_in_refiner:
            return "refiner layers"
        if num_queries != self.target_length or self.sequence_order.text_position == "first":
            return ""
        if num_keys in self.auxiliary_lengths:
            return "the latent has as many tokens as the text or the audio" if num_keys == num_queries else ""
        return "the latent and its references attend in separate calls" if num_keys > num_queries else ""

    def get_layouts(self, num_queries: int, num_keys: int) -> Layouts | None:
        """Return the layouts of a call's queries and keys, or None if the target cannot be located in them."""
        if self.grid is None or (prefix := self._find_target_start(num_keys)) is None:
            return None
        key_layout = TokenLayout(self.grid, prefix, num_keys - prefix - self.target_length)
        return TokenLayout(self.grid) if self.sequence_order.has_key_only_prefix else key_layout, key_layout

    def _find_target_start(self, seq_len: int) -> int | None:
        """Return the index of the first target token in a sequence of `seq_len`, or None if the inputs rule it out."""
        order = self.sequence_order
        if (table := self.options.get(order.segment_option)) is not None:
            starts = [
                start for start, end, kind in table.segments if kind == "video" and end - start == self.target_length
            ]
            return starts[0] if len(starts) == 1 and table.seq_len == seq_len else None
        start = self.leading_text_length + self.latent_reference_length
        remainder = seq_len - start - self.target_length - self.suffix_reference_length - self.padding_length
        if remainder < 0 or (order.unlisted_position is None and remainder not in (0, self.prefix_reference_length)):
            return None
        return start if order.unlisted_position == "after" else start + remainder

    def count_reference_tokens(self, layout: TokenLayout) -> tuple[int, int]:
        """Return the numbers of reference tokens directly before and directly after the target in `layout`."""
        prefix_count = self.prefix_reference_length + self.latent_reference_length
        if layout.prefix < self.leading_text_length + prefix_count:  # The model ignored `prefix_inputs`.
            prefix_count = self.latent_reference_length
        # Flux 3's first blocks attend over the target alone, so their suffix has no text to subtract.
        return prefix_count, max(layout.suffix - self.padding_length - self.trailing_text_length, 0)


def _get_patch_size(network: object) -> tuple[int, ...]:
    """Return the model's patch size in (frames, rows, columns), or (1, 1, 1) if it has no attribute for it."""
    values = (getattr(network, name, None) for name in ("patch_size", "patch_spatial", "patch"))
    patch = next((x for x in values if x and isinstance(x, int | list | tuple)), 1)
    return (1, patch, patch) if isinstance(patch, int) else (1, *patch)[-3:]


def _count_leading_zero_frames(controls: Tensor) -> int:
    """Return the largest number of leading all-zero frames in any one control. This synchronizes with the device.

    `controls` is [batch, num_controls, channels, frames, height, width]. A control that is all zeros counts as 0.
    """
    peaks = torch.linalg.vector_norm(controls, math.inf, (0, 2, 4, 5)).tolist()
    return max(next((frame for frame, peak in enumerate(row) if peak > _ZERO_TOLERANCE), 0) for row in peaks)
