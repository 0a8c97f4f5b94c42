"""Descriptions of a model's attention sequence: `Family` for a model class, and `TokenSpec` for one forward.

The target tokens are the patches of the latent that is being generated. The latent stream is the target tokens together
with any reference tokens next to them. An attention sequence is the latent stream, with text before or after it in
models that use joint attention.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.runtime.layout_provider import Layouts

Grid = tuple[int, int, int]
"""The frames, rows and columns of tokens."""
Inputs = Mapping[str, Any]
"""The arguments that the caller passed to the model's `forward`, by name."""
Spans = tuple[tuple[int, int], ...]
"""Half-open (start, end) ranges of token indices, in ascending order."""
TextPosition = Literal["cross", "first", "last"]
ExtraKeysPosition = Literal["first", "last", "past"]


class TokenSpec(NamedTuple):
    """The position of the target tokens in the attention sequences of one forward.

    Attributes:
        grid: The grid of the target tokens, or None if it is unknown.
        start: The index of the first target token in the latent stream.
        stream_length: The length of the latent stream. It may be 0 if the stream ends with the target tokens.
        text_length: The padded length of the text, or -1 if it is unknown.
        target_length: The number of target tokens, used only if `grid` is None. It is 0 if it is unknown too.
        is_text_flipped: In this forward, the text is at the opposite end from the one that `Family.text` names.
        trailing_length: The number of tokens that follow the latent stream when the text precedes it.
        key_length: For a layer that makes several attention calls, the key count of the call over the target tokens.
            It is -1 if there is no such call, and 0 if the key count need not be checked.
        segment_lengths: The length of each input in `Family.segment_inputs`.
        reference_spans: The reference tokens that text or audio separates from the target tokens.
    """

    grid: Grid | None = None
    start: int = 0
    stream_length: int = 0
    text_length: int = -1
    target_length: int = 0
    is_text_flipped: bool = False
    trailing_length: int = 0
    key_length: int = 0
    segment_lengths: tuple[int, ...] = ()
    reference_spans: Spans = ()

    def is_target_attention(self, family: "Family", num_queries: int, num_keys: int) -> bool:
        """Return whether a target layer's call of this size can be self-attention over the target tokens."""
        return self.key_length in (0, num_keys) and (
            num_queries == num_keys or (num_keys > num_queries and family.extra_keys is not None)
        )

    def get_layouts(self, family: "Family", num_queries: int, num_keys: int) -> Layouts | None:
        """Return the layouts of a call's queries and keys, or None if `num_queries` contradicts this spec."""
        if (layout := self.get_query_layout(family, num_queries)) is None:
            return None
        if num_queries == num_keys:
            return layout, layout
        if family.extra_keys == "past":
            return layout, TokenLayout(None, layout.prefix, layout.suffix)
        extra_count = num_keys - num_queries
        leading_count = extra_count if family.extra_keys == "first" else 0
        return layout, TokenLayout(
            layout.grid, layout.prefix + leading_count, layout.suffix + extra_count - leading_count
        )

    def get_query_layout(self, family: "Family", seq_len: int) -> TokenLayout | None:
        """Return the layout of a sequence of `seq_len` queries, or None if that length contradicts this spec."""
        grid = self.grid
        while family.is_multiscale and grid is not None and math.prod(grid) > max(seq_len, 1):
            grid = (grid[0], -(-grid[1] // 2), -(-grid[2] // 2))
        target_length = self.target_length if grid is None else math.prod(grid)
        if not target_length:
            return TokenLayout() if family.text == "cross" else None
        if seq_len == target_length:
            return TokenLayout(grid)
        text_length = seq_len - max(self.stream_length, target_length + self.start)
        is_text_first = (family.text == "first") != self.is_text_flipped
        if family.has_doubled_layers and grid is not None and text_length == target_length != self.text_length:
            return TokenLayout((2 * grid[0], grid[1], grid[2]))
        # Refiner layers see no text, and a call that `key_length` has identified needs no further check.
        if text_length == 0 or self.key_length:
            is_valid = True
        elif family.text == "cross" or text_length < 0:
            is_valid = False
        elif self.text_length < 0:
            is_valid = True
        else:  # Trailing text may be shorter than its input, because Mochi drops the padding.
            is_valid = text_length == self.text_length if is_text_first else text_length <= self.text_length
        prefix = self.start + (text_length - self.trailing_length if is_text_first and text_length else 0)
        is_valid = is_valid and 0 <= prefix <= seq_len - target_length
        return TokenLayout(grid, prefix, seq_len - prefix - target_length) if is_valid else None


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a model class orders its tokens: one entry of `families.FAMILIES`.

    Attributes:
        grid: Reads the grid, or a whole `TokenSpec`, from the shapes of the model's inputs. None for an unknown model.
        position_input: The name of an input whose values locate the target tokens, where shapes are not enough.
        locate_target: Refines a `TokenSpec` from the values of that input. It runs once for each new tensor.
        config_keys: The integer entries of `model.config` that `locate_target` takes as further arguments.
        text: The position of the text among the queries, or "cross" if the text enters by cross-attention.
        text_inputs: The inputs whose lengths add up to the text's length. Empty if no such inputs exist.
        segment_inputs: The inputs whose tokens precede the target tokens, which are the end of `hidden_states`. VSA
            tiles each of these segments separately.
        extra_keys: The position of keys that are not also queries. "first" and "last" keys stay exact, and "past" keys
            are cached earlier frames.
        layers: Globs that match the target layers, one for each stack of blocks that is indexed from 0. With None,
            layers are classified by name.
        is_packed: `hidden_states` is [batch, seq_len, channels], and may include reference tokens.
        count_references: Counts the reference tokens directly before and after the target tokens. With None, the
            whole rest of the latent stream counts.
        find_reference_keys: Finds reference keys that precede the target's keys, and that either are not queries or
            are not adjacent to the target tokens.
        is_multiscale: The model is a UNet, whose grid halves at each resolution level.
        has_doubled_layers: Some layers attend over two concatenated copies of the video.
        has_shared_mask: All target layers of a forward receive the same attention mask.
        rising_timestep_limit: The value toward which the timestep increases during a generation, or 0 if it decreases.
    """

    grid: Callable[[Any, Inputs], Grid | TokenSpec | None] | None = None
    position_input: str | None = None
    locate_target: Callable[..., TokenSpec] | None = None
    config_keys: tuple[str, ...] = ()
    text: TextPosition = "cross"
    text_inputs: tuple[str, ...] = ("encoder_hidden_states",)
    segment_inputs: tuple[str, ...] = ()
    extra_keys: ExtraKeysPosition | None = None
    layers: tuple[str, ...] | None = None
    is_packed: bool = False
    count_references: Callable[[TokenSpec, TokenLayout], tuple[int, int]] | None = None
    find_reference_keys: Callable[[TokenSpec, TokenLayout, TokenLayout], Spans] | None = None
    is_multiscale: bool = False
    has_doubled_layers: bool = False
    has_shared_mask: bool = False
    rising_timestep_limit: float = 0

    def encode_shape_signature(self, model: Any, inputs: Inputs, with_grid: bool) -> list[int]:
        """Read a `TokenSpec` from the shapes of `inputs`, and flatten it into integers that a custom op can take.

        torch.compile traces this method. `self.grid` is called only if `with_grid` is true.
        """
        result = self.grid(model, inputs) if with_grid and self.grid is not None else None
        spec = result if isinstance(result, TokenSpec) else TokenSpec(result)
        stream_length = inputs["hidden_states"].shape[1] if self.is_packed else spec.stream_length
        text_lengths = [x.shape[1] for x in [inputs.get(name) for name in self.text_inputs] if isinstance(x, Tensor)]
        return [
            spec.start,
            stream_length,
            sum(text_lengths) if text_lengths else -1,
            stream_length if self.is_packed else spec.target_length,
            int(spec.is_text_flipped),
            spec.trailing_length,
            spec.key_length,
            *[inputs[name].shape[1] for name in self.segment_inputs],
            *[model.config[key] for key in self.config_keys],
            *(() if spec.grid is None else spec.grid),
        ]

    def decode_shape_signature(self, signature: list[int]) -> tuple[TokenSpec, list[int]]:
        """Invert `encode_shape_signature`, and return the `TokenSpec` and the values of `config_keys`.

        Raises:
            ValueError: The grid is not three positive integers.
        """
        start, stream_length, text_length, target_length, is_flipped, trailing_length, key_length, *rest = map(
            int, signature
        )
        segment_lengths, rest = tuple(rest[: len(self.segment_inputs)]), rest[len(self.segment_inputs) :]
        config_values, sizes = rest[: len(self.config_keys)], rest[len(self.config_keys) :]
        if sizes and (len(sizes) != 3 or min(sizes) < 1):
            raise ValueError(f"a model's grid must be three positive integers (frames, rows, columns), got {sizes}")
        grid = (sizes[0], sizes[1], sizes[2]) if sizes else None
        spec = TokenSpec(
            grid, start, stream_length, text_length, target_length, bool(is_flipped), trailing_length, key_length,
            segment_lengths,
        )  # fmt: skip
        return spec, config_values
