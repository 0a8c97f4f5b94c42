"""Identifies the models that a recipe was made for."""

from typing import Any, NamedTuple

from torch import nn

from attnproc.models.layers import find_attention_layers
from attnproc.models.selection import find_denoisers, is_controlnet
from attnproc.processors.api import include_named_layers


class ModelSize(NamedTuple):
    """The class name and size of a denoiser, which LoRA, quantization and offloading do not change.

    `width` is the largest number of input features of any attention layer.
    """

    name: str
    attention_layers: int
    width: int

    def __str__(self) -> str:
        return f"a {self.name} with {self.attention_layers} attention layers of width {self.width}"


def get_model_sizes(target: Any) -> tuple[ModelSize, ...]:
    """Return the distinct sizes of the denoisers of `target`. ControlNets count only if there is no other model."""
    models = list(find_denoisers(target).values())
    return tuple(dict.fromkeys(map(_get_model_size, [x for x in models if not is_controlnet(x)] or models)))


def _get_model_size(model: nn.Module) -> ModelSize:
    """Return the model's class name, its number of attention layers and their largest input dimension."""
    layers = find_attention_layers(model).values()
    widths = [next((x.in_features for x in layer.modules() if hasattr(x, "in_features")), 0) for layer in layers]
    return ModelSize(type(model).__name__, len(layers), max(widths, default=0))


def check_model_sizes(expected_sizes: tuple[ModelSize, ...], target: Any, processors: Any) -> None:
    """Raise ValueError if `target` has a denoiser that is not in `expected_sizes`. An empty tuple allows any model.

    `processors` are the recipe's. In a model from outside diffusers, their keys identify the attention layers.
    """
    if not expected_sizes:
        return
    with include_named_layers(target, processors):
        mismatches = [size for size in get_model_sizes(target) if size not in expected_sizes]
    if mismatches:
        raise ValueError(
            f"this recipe was made for {' and '.join(map(str, expected_sizes))}, not for {mismatches[0]}. "
            "To use it anyway, pass dataclasses.replace(recipe, models=())."
        )
