"""The named recipes. docs/optimize.md describes them."""

from collections.abc import Mapping

from attnproc.checks import suggest_name
from attnproc.processors import SparseClusterProcessor
from attnproc.recipes.recipe import Recipe, StepCache

PRESET_NAMES = ("faithful", "balanced", "fast")


def build_presets() -> dict[str, Recipe]:
    """Return the presets by name. They are built on demand, since creating a processor patches `nn.Module`."""
    return {
        "faithful": Recipe(
            processors=SparseClusterProcessor(sparsity=(0.65, 0.8), warmup_precision="full"),
            fuse=True,
            compile=True,
            vae=True,
        ),
        "balanced": Recipe(
            processors=SparseClusterProcessor(sparsity=0.8, dense_steps=0.25),
            cache=StepCache(interval=0.105, first_steps=0.16),
            fuse=True,
            compile=True,
            vae=True,
            quantize="auto",
            quantize_warmup=False,
        ),
        "fast": Recipe(
            processors=SparseClusterProcessor(sparsity=0.85, dense_steps=0.12, references="sparse"),
            cache=StepCache(interval=0.11, first_steps=0.12),
            fuse=True,
            compile=True,
            vae=True,
            quantize="auto",
        ),
    }


def resolve_recipe(preset: object) -> Recipe:
    """Return the `Recipe` for a recipe, a preset's name or a calibration, or raise ValueError."""
    if isinstance(preset, Recipe):
        return preset
    if isinstance(preset, Mapping) and hasattr(preset, "max_error"):
        # A calibration bounds the error of its processors alone, so nothing else that changes the output is added.
        return Recipe(processors=preset, models=getattr(preset, "models", ()))
    if not isinstance(preset, str) or preset not in PRESET_NAMES:
        hint = suggest_name(preset, PRESET_NAMES) if isinstance(preset, str) else ""
        raise ValueError(
            f"expected {', '.join(map(repr, PRESET_NAMES))} or a Recipe, got {preset!r}{hint}. A file is read with "
            "attnproc.load, and a processor goes into Recipe(processors=...)."
        )
    return build_presets()[preset]
