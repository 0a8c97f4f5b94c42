"""Builds each forward's `LayoutProvider` from the model's inputs."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn

from attnproc.internals.torch import is_tracing
from attnproc.layout import TokenLayout
from attnproc.models import layout_inference, references
from attnproc.models.families import UNKNOWN_FAMILY
from attnproc.models.layout_inference import InferredLayout
from attnproc.models.token_spec import Family, Inputs, Spans, TokenSpec
from attnproc.runtime.layout_provider import LayoutProvider, Layouts
from attnproc.tensor_checks import get_version_key

_MAX_INFERRED_LAYOUTS = 32


@dataclass(frozen=True)
class FamilyLayout:
    """The `LayoutProvider` of one forward of a model in `FAMILIES`. Instances are equal if their layouts are.

    Attributes:
        cache_key: The version key of the position tensor that `token_spec` was read from, and the `TokenSpec` that
            shapes gave. None if no tensor was read.
    """

    family: Family
    token_spec: TokenSpec
    cache_key: tuple | None = field(default=None, compare=False)
    unknown_model_name = None

    @property
    def has_growing_keys(self) -> bool:
        """Whether a cache of earlier frames adds keys from one forward to the next."""
        return self.family.extra_keys == "past"

    @property
    def has_shared_mask(self) -> bool:
        """Whether all target layers of a forward receive the same attention mask."""
        return self.family.has_shared_mask

    @property
    def segment_lengths(self) -> tuple[int, ...]:
        """The length of each non-empty segment, such as text or audio, that precedes the target tokens."""
        target_length = math.prod(self.token_spec.grid or [0])
        lengths = zip(self.family.segment_inputs, self.token_spec.segment_lengths, strict=False)
        return tuple(n for name, length in lengths if (n := length - target_length * (name == "hidden_states")) > 0)

    def is_target_attention(self, num_queries: int, num_keys: int) -> bool:
        """Return whether a target layer's call of this size can be self-attention over the target tokens."""
        return self.token_spec.is_target_attention(self.family, num_queries, num_keys)

    def get_layouts(self, num_queries: int, num_keys: int) -> Layouts | None:
        """Return the layouts of a call's queries and keys, or None if the call's size contradicts the inputs."""
        return self.token_spec.get_layouts(self.family, num_queries, num_keys)

    def count_reference_tokens(self, layout: TokenLayout) -> tuple[int, int]:
        """Return the numbers of reference tokens directly before and directly after the target in `layout`."""
        return (self.family.count_references or references.count_in_stream)(self.token_spec, layout)

    def get_reference_key_spans(self, layout: TokenLayout, key_layout: TokenLayout) -> Spans:
        """Return the key ranges of the references that can be sparse as keys but not as queries."""
        find_keys = self.family.find_reference_keys
        spans = () if find_keys is None else find_keys(self.token_spec, layout, key_layout)
        return tuple((start, end) for start, end in spans if start < end <= key_layout.prefix)


class LayoutReader:
    """Creates the `LayoutProvider` of each forward of one model. It holds no reference to the model."""

    def __init__(self, family: Family, model_name: str) -> None:
        self.family = family
        self.unknown_model_name = model_name if family == UNKNOWN_FAMILY else None
        self._inferred_layouts: dict[tuple[int, ...], InferredLayout] = {}

    def read_shape_signature(
        self, model: nn.Module, inputs: Inputs, has_sparse_layers: bool
    ) -> tuple[list[int], Tensor | None]:
        """Return the shape signature and the position tensor that `create_provider` takes.

        torch.compile traces this method when the whole model is compiled. For a model that is not in `FAMILIES`, it
        also starts tracing the forward.
        """
        family = self.family
        if self.unknown_model_name is None:
            positions = (
                inputs.get(family.position_input) if has_sparse_layers and family.position_input is not None else None
            )
            return family.encode_shape_signature(model, inputs, has_sparse_layers), positions
        signature = layout_inference.encode_shape_signature(model, inputs if has_sparse_layers else {})
        if has_sparse_layers and not is_tracing():
            layout_inference.start_trace(self._get_inferred_layout(signature), model, inputs)
        return signature, None

    def create_provider(
        self, signature: list[int], positions: Tensor | None, previous: LayoutProvider
    ) -> LayoutProvider:
        """Return the provider for the result of `read_shape_signature`.

        `previous` is the provider of this thread's previous forward. If it was read from the same `positions`, its
        result is reused, which avoids synchronizing with the device.
        """
        if self.unknown_model_name is not None:
            return self._get_inferred_layout(signature)
        family = self.family
        spec, config_values = family.decode_shape_signature(signature)
        if positions is None or family.locate_target is None:
            return FamilyLayout(family, spec)
        # The text length differs between guidance branches, which must not cause `positions` to be read again.
        cache_key = get_version_key(positions), spec._replace(text_length=-1)
        if isinstance(previous, FamilyLayout) and previous.cache_key == cache_key:
            return FamilyLayout(family, previous.token_spec._replace(text_length=spec.text_length), cache_key)
        return FamilyLayout(family, family.locate_target(spec, positions, *config_values), cache_key)

    def create_default_provider(self) -> LayoutProvider:
        """Return a provider with no known grid, for a layer that is called outside the model's forward."""
        return (
            FamilyLayout(self.family, TokenSpec())
            if self.unknown_model_name is None
            else InferredLayout(self.unknown_model_name)
        )

    def _get_inferred_layout(self, signature: list[int]) -> InferredLayout:
        """Return the cached `InferredLayout` for `signature`, or create it and evict the oldest one."""
        key = tuple(signature)
        if (layout := self._inferred_layouts.get(key)) is None:
            layout = InferredLayout.from_signature(str(self.unknown_model_name), signature)
            self._inferred_layouts = dict(
                [*list(self._inferred_layouts.items())[-_MAX_INFERRED_LAYOUTS:], (key, layout)]
            )
        return layout
