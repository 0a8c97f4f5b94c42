"""Applies a recipe's layer names to another library's model, whose blocks are known only by their indices."""

import logging
from collections.abc import Mapping

from attnproc.models.names import match_names
from attnproc.processors import Processor
from attnproc.recipes import Recipe

# The block lists of ComfyUI's and the serving engines' models, in execution order. Each has the names that a recipe may
# use for its self-attention layers: those of diffusers, or those of Wan's original code.
LAYER_NAMES_BY_STACK = {
    "blocks": ("blocks.{}.attn1", "blocks.{}.self_attn", "transformer_blocks.{}.attn", "transformer_blocks.{}.attn1"),
    "double_blocks": ("transformer_blocks.{}.attn",),
    "content_mode_blocks.image": ("mode_blocks.image.{}.attn",),
    "transformer_blocks": ("transformer_blocks.{}.attn", "transformer_blocks.{}.attn1"),
    "visual_transformer_blocks": ("visual_transformer_blocks.{}.self_attention",),
    "layers": ("layers.{}.attention", "layers.{}.attn"),
    "single_blocks": ("single_transformer_blocks.{}.attn",),
}
# A recipe may also name these layers, but it is not applied to them.
_IGNORED_LAYER_NAMES = (
    *("blocks.{}.attn2", "blocks.{}.cross_attn", "vace_blocks.{}.attn1", "vace_blocks.{}.attn2", "face_adapter.{}"),
    *(f"transformer_blocks.{{}}.{x}" for x in ("attn2", "audio_attn1", "audio_attn2")),
    *(f"transformer_blocks.{{}}.{x}_attn" for x in ("audio_to_video", "video_to_audio")),
    *(f"{x}token_refiner.refiner_blocks.{{}}.attn" for x in ("", "context_embedder.")),
    *(f"{x}_refiner.{{}}.{y}" for x in ("context", "noise", "siglip") for y in ("attn", "attention")),
    *("mode_blocks.image_cond.{}.attn", "txt_mode_blocks.{}.attn"),
    *(f"text_fusion.{x}_blocks.{{}}.attn" for x in ("layerwise", "refiner")),
    *("text_transformer_blocks.{}.self_attention", "visual_transformer_blocks.{}.cross_attention"),
)


def assign_block_processors(recipe: Recipe, name: str, block_counts: Mapping[str, int]) -> tuple[Processor | None, ...]:
    """Return the self-attention processor of each block, in execution order.

    Args:
        name: The recipe's name in messages.
        block_counts: The length of each block list of the model, by its key in `LAYER_NAMES_BY_STACK`.

    Raises:
        ValueError: The recipe is for two transformers, or one of its keys matches no layer.
    """
    if any(key.startswith("transformer_2.") for key in recipe.processors_by_layer):
        raise ValueError(
            f"{name} names the layers of two transformers, but only one model's layer names apply here. Save each "
            "separately: attnproc.save(pipe.transformer_2, path)."
        )
    processors_by_layer = recipe.processors_by_layer
    names_by_block = [
        _format_layer_names(names, index)
        for stack, names in LAYER_NAMES_BY_STACK.items()
        for index in range(block_counts.get(stack, 0))
    ]
    known_names = {
        x
        for index, names in enumerate(names_by_block)
        for x in (*names, *_format_layer_names(_IGNORED_LAYER_NAMES, index))
    }
    for key in processors_by_layer:
        if key != "*" and not match_names(key, known_names):
            example = f", such as {names_by_block[0][0]}" if names_by_block else ""
            raise ValueError(f"{name}: {key!r} matches no attention layer of this model{example}")
    if "*" in list(processors_by_layer)[1:]:
        logging.getLogger("attnproc").warning(
            'attnproc: %s: later keys win, so "*" cancels those before it. Put it first.', name
        )
    return tuple(_find_last_match(processors_by_layer, x) for x in names_by_block)


def check_model_width(recipe: Recipe, name: str, width: int | None) -> None:
    """Raise ValueError if the recipe called `name` was made for models of another hidden size. None allows any."""
    if width and recipe.models and all(size.width != width for size in recipe.models):
        raise ValueError(
            f"{name} was made for {recipe.models[0]}, and this model's width is {width}. "
            'To use it anyway, set "models": [] in the file.'
        )


def _format_layer_names(patterns: tuple[str, ...], index: int) -> list[str]:
    """Fill the block `index` into each pattern, both with and without the `transformer.` prefix."""
    return [prefix + pattern.format(index) for pattern in patterns for prefix in ("", "transformer.")]


def _find_last_match(processors_by_layer: Mapping[str, Processor | None], names: list[str]) -> Processor | None:
    """Return the processor of the last key that matches any of `names`, or None if no key does."""
    return next(
        (processor for key, processor in reversed(list(processors_by_layer.items())) if match_names(key, names)), None
    )
