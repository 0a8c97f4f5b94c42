"""Loads the preset or recipe file that ATTNPROC_RECIPE names."""

import functools
import logging
import os
from pathlib import Path
from typing import NamedTuple

from attnproc.checks import suggest_name
from attnproc.integrations.block_recipes import assign_block_processors
from attnproc.processors import Processor
from attnproc.recipes import Recipe, load
from attnproc.recipes.presets import PRESET_NAMES, resolve_recipe
from attnproc_plugins import RECIPE_VARIABLE

# An engine builds one layer at a time and does not say how many follow, so the recipe is resolved for this many blocks.
MAX_BLOCK_COUNT = 256


class ServingConfig(NamedTuple):
    """A recipe, its name in messages, and the self-attention processor that it gives each block index."""

    recipe: Recipe
    name: str
    block_processors: tuple[Processor | None, ...]


def get_config(logger: logging.Logger) -> ServingConfig:
    """Return the configuration that ATTNPROC_RECIPE names. It is read, and announced on `logger`, once.

    Raises:
        RuntimeError: The variable names neither a preset nor a valid recipe file. SGLang would treat a ValueError
            as a reason to select another backend.
    """
    source = os.environ.get(RECIPE_VARIABLE, "")
    try:
        return _load_config(source, logger)
    except (ValueError, OSError) as error:
        raise RuntimeError(f"attnproc: {RECIPE_VARIABLE}={source!r}: {error}") from None


@functools.cache
def _load_config(source: str, logger: logging.Logger) -> ServingConfig:
    """Load the preset or recipe file `source`, and log its name and the fields that the engines do not use."""
    if source not in PRESET_NAMES and not Path(source).is_file():
        hint = "" if Path(source).suffix else suggest_name(source, PRESET_NAMES)
        raise ValueError(f"expected {', '.join(PRESET_NAMES)} or the path of a recipe file{hint}")
    recipe, name = resolve_recipe(source) if source in PRESET_NAMES else load(source), Path(source).name
    config = ServingConfig(recipe, name, assign_block_processors(recipe, name, {"blocks": MAX_BLOCK_COUNT}))
    unused_parts = [part for part in ("cache", "compile", "fuse", "quantize", "vae") if getattr(recipe, part)]
    unused = f", without its {', '.join(unused_parts)}" if unused_parts else ""
    logger.info("attnproc: using the attention of %s%s.", name, unused)
    return config
