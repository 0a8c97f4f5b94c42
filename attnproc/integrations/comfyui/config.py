"""The node's configuration: a processor for each block of a ComfyUI model, and the step cache."""

import functools
from collections.abc import Sized
from typing import NamedTuple

from attnproc.integrations.block_recipes import LAYER_NAMES_BY_STACK, assign_block_processors, check_model_width
from attnproc.processors import Processor
from attnproc.recipes import Recipe, StepCache


class NodeConfig(NamedTuple):
    """What the node applies to a model.

    Attributes:
        label: The description of this config in the log.
        default_processor: The processor of every block beyond `block_processors`.
        cache: The step cache's settings, or None for no cache.
        block_processors: The processor of each known block, in execution order.
        log_error: Whether to measure the error of the attention calls and log the largest.
    """

    label: str
    default_processor: Processor | None
    cache: StepCache | None = None
    block_processors: tuple[Processor | None, ...] = ()
    log_error: bool = False

    @staticmethod
    def from_recipe(recipe: Recipe, name: str, network: object) -> "NodeConfig":
        """Map the layer names of the recipe from the file `name` to the blocks of `network`.

        Raises:
            ValueError: The recipe is for another model, or one of its keys matches no layer.
        """
        widths = (getattr(network, key, None) for key in ("dim", "hidden_size", "inner_dim"))
        check_model_width(recipe, name, next((x for x in widths if isinstance(x, int)), None))
        block_counts = {stack: _count_blocks(network, stack) for stack in LAYER_NAMES_BY_STACK}
        block_processors = assign_block_processors(recipe, name, block_counts)
        unused = [part for part in ("fuse", "compile", "quantize", "vae") if getattr(recipe, part)]
        label = f"{name} without its {' and '.join(unused)}" if unused else name
        return NodeConfig(label, recipe.processors_by_layer.get("*"), recipe.cache, block_processors)

    def get_processor(self, index: int) -> Processor | None:
        """Return the processor of the block with this index, or None if ComfyUI keeps that block."""
        return self.block_processors[index] if index < len(self.block_processors) else self.default_processor


def count_early_blocks(network: object) -> int:
    """Count the blocks that run before the single-stream ones, whose `block_index` option restarts at 0."""
    return _count_blocks(network, "double_blocks") + _count_blocks(network, "content_mode_blocks.image")


def _count_blocks(network: object, stack: str) -> int:
    """Return the length of the block list at the dotted attribute path `stack`, or 0 if the model has none."""
    blocks = functools.reduce(lambda module, name: getattr(module, name, None), stack.split("."), network)
    return len(blocks) if isinstance(blocks, Sized) else 0
