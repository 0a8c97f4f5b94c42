"""The recipes that `tune` tries, and their order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from attnproc.processors import DenseProcessor, SparseClusterProcessor, SparseProcessor
from attnproc.recipes import Recipe, StepCache
from attnproc.recipes.presets import build_presets

_INTERVAL_INCREMENT, _DENSITY_FACTOR, _WARMUP_FACTOR = 0.02, 0.75, 0.6


def _build_recipe(
    processor: Any, interval: float | None, warmup_fraction: float = 0.2, is_beyond_fast: bool = False
) -> Recipe:
    """Return a fused recipe with a processor, or with Cluster if `processor` is a sparsity, and a cache `interval`.

    `is_beyond_fast` adds the 8-bit linear layers and sparse references of the "fast" preset.
    """
    quantize, references = ("auto", "sparse") if is_beyond_fast else (None, "exact")
    if isinstance(processor, float):
        processor = SparseClusterProcessor(sparsity=processor, dense_steps=warmup_fraction, references=references)
    cache = None if interval is None else StepCache(interval=interval, first_steps=warmup_fraction)
    return Recipe(processors=processor, cache=cache, fuse=True, compile=True, quantize=quantize, vae=True)


def _build_search_space() -> tuple[Recipe, ...]:
    """Return recipes in the expected order of increasing speed and increasing error."""
    return (
        _build_recipe(DenseProcessor(), None),
        _build_recipe(DenseProcessor(), 0.04, 0.4),
        _build_recipe(DenseProcessor(precision="auto"), 0.04, 0.3),
        _build_recipe(0.6, 0.04),
        _build_recipe(0.75, 0.06),
        build_presets()["balanced"],
        build_presets()["fast"],
        _build_recipe(0.9, 0.13, 0.08, is_beyond_fast=True),
        _build_recipe(0.93, 0.16, 0.04, is_beyond_fast=True),
    )


def search_recipes(meets_bound: Callable[[Recipe], bool], get_best: Callable[[], Recipe | None]) -> None:
    """Try the presets, bisect the search space, and then vary the best recipe one setting at a time.

    Args:
        meets_bound: Runs a recipe, or looks up its earlier trial, and returns whether it meets the PSNR bound. It
            raises when the time budget is spent.
        get_best: Returns the fastest recipe that has met the bound so far.
    """
    recipes = _build_search_space()
    balanced, fast = (recipes.index(build_presets()[name]) for name in ("balanced", "fast"))
    results = {index: meets_bound(recipes[index]) for index in (balanced, fast)}
    if not any(results.values()):
        meets_bound(build_presets()["faithful"])
    last_passed = max((index for index, passed in results.items() if passed), default=-1)
    first_failed = min((index for index, passed in results.items() if index > last_passed), default=len(recipes))
    while first_failed - last_passed > 1:
        middle = (last_passed + first_failed) // 2
        last_passed, first_failed = (middle, first_failed) if meets_bound(recipes[middle]) else (last_passed, middle)

    while True:
        previous_best = get_best()
        for vary in (
            _use_sparse_references,
            _lengthen_cache_interval,
            _use_dense_attention,
            _toggle_quantization,
            _increase_sparsity,
            _shorten_warmup,
        ):
            for recipe in vary(get_best() or recipes[0]):
                meets_bound(recipe)
        if get_best() == previous_best:
            return


def _use_sparse_references(recipe: Recipe) -> Iterator[Recipe]:
    """Yield `recipe` with sparse references. Where a model has references, they are most of the remaining work."""
    if isinstance(processor := recipe.processors, SparseProcessor) and processor.settings.references == "exact":
        yield recipe.with_changes(references="sparse")


def _lengthen_cache_interval(recipe: Recipe) -> Iterator[Recipe]:
    """Yield `recipe` with a longer interval between computed steps, up to a quarter of the run."""
    cache, processor = recipe.cache or StepCache(interval=_INTERVAL_INCREMENT), recipe.processors or DenseProcessor()
    if cache.interval < 0.25:
        longer_cache = replace(cache, interval=round(cache.interval + _INTERVAL_INCREMENT, 3))
        yield replace(recipe, processors=processor, cache=longer_cache)


def _use_dense_attention(recipe: Recipe) -> Iterator[Recipe]:
    """Yield `recipe` with dense attention. On short sequences and narrow models, planning costs more than it saves."""
    if isinstance(recipe.processors, SparseProcessor):
        yield replace(recipe, processors=DenseProcessor(precision="auto"))


def _toggle_quantization(recipe: Recipe) -> Iterator[Recipe]:
    """Yield `recipe` with `quantize` switched from None to "auto", or from any format to None."""
    yield replace(recipe, quantize=None if recipe.quantize else "auto")


def _increase_sparsity(recipe: Recipe) -> Iterator[Recipe]:
    """Yield `recipe` with a quarter less density, or with Cluster if it is dense."""
    if not isinstance(processor := recipe.processors, SparseProcessor):
        yield replace(recipe, processors=SparseClusterProcessor(sparsity=0.6))
        return
    sparsity = processor.arguments["sparsity"]
    sparsities = tuple(
        round(1 - (1 - x) * _DENSITY_FACTOR, 2) for x in (sparsity if isinstance(sparsity, tuple) else (sparsity,))
    )
    yield replace(
        recipe, processors=processor.replace_arguments(sparsity=sparsities if len(sparsities) > 1 else sparsities[0])
    )


def _shorten_warmup(recipe: Recipe) -> Iterator[Recipe]:
    """Yield `recipe` with `dense_steps` and the cache's `first_steps` multiplied by `_WARMUP_FACTOR`."""
    processor, cache = recipe.processors, recipe.cache
    if isinstance(processor, SparseProcessor):
        processor = processor.replace_arguments(dense_steps=round(processor.settings.dense_steps * _WARMUP_FACTOR, 2))
    if cache is not None:
        cache = replace(cache, first_steps=round(cache.first_steps * _WARMUP_FACTOR, 2))
    yield replace(recipe, processors=processor, cache=cache)


def describe_recipe(recipe: Recipe) -> str:
    """Return a short description of `recipe` for a table or a plot."""
    processor, cache = recipe.processors, recipe.cache
    if isinstance(processor, SparseProcessor):
        parts = [f"sparsity {processor.arguments['sparsity']} after {processor.settings.dense_steps:.0%}"]
        parts += ["sparse references"] * (processor.settings.references == "sparse")
    elif isinstance(processor, DenseProcessor):
        parts = [
            "dense" if processor.settings.precision is None else f"dense, {processor.settings.precision} precision"
        ]
    else:
        parts = ["stock attention"]
    if cache is not None:
        parts.append(f"cache every {cache.interval:.0%} after {cache.first_steps:.0%}")
    return ", ".join(parts + ["8-bit linears"] * bool(recipe.quantize) + ["faster VAE"] * recipe.vae)
