"""Builds the patches for each field of a recipe."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from attnproc.blocks import sources
from attnproc.blocks.eligibility import VerificationCache
from attnproc.blocks.registry import describe_missing_spec, find_spec
from attnproc.internals.diffusers import get_execution_device
from attnproc.internals.torch import is_compiled_module
from attnproc.models.selection import is_controlnet
from attnproc.patching import Patch, UnsupportedPatchError
from attnproc.processors import SparseProcessor
from attnproc.quantization.int8 import INT8_WEIGHT_REASON
from attnproc.quantization.selection import MIN_FAST_FEATURES, find_int8_layers
from attnproc.recipes import cache, compiling, linears
from attnproc.recipes.fusion import CompiledFallback, FusedBlock
from attnproc.recipes.recipe import Recipe, StepCache

PatchList = list[tuple[nn.Module, Patch]]
_NO_BLOCKS_REASON = "the model has no repeated blocks"


class Optimization(NamedTuple):
    """One field of a recipe, for one component of a pipeline.

    Attributes:
        field: The name of the field in `Recipe`.
        title: Its name in messages.
        build_patches: Returns each module to patch with its patch, or raises `UnsupportedPatchError`.
        is_optional: Whether it applies only where it helps, so that leaving it out is reported without a warning.
    """

    field: str
    title: str
    build_patches: Callable[[], PatchList]
    is_optional: bool = False


def list_optimizations(recipe: Recipe, target: Any, name: str, model: nn.Module) -> Iterator[Optimization]:
    """Yield what `recipe` asks for on the denoiser `model`, which is `target` itself or its component `name`."""
    component = target if isinstance(target, nn.Module) else getattr(target, name, model)
    is_model_compiled = is_compiled_module(component) or is_compiled_module(model)
    blocks = compiling.find_repeated_blocks(model) if recipe.fuse or recipe.compile or recipe.quantize else []
    is_compiled_by_user = is_model_compiled or any(map(is_compiled_module, blocks))
    fused_blocks: list[nn.Module] = []
    if recipe.fuse:
        fused_blocks, reason = _select_fused_blocks(recipe, model, blocks, is_compiled_by_user)
        yield Optimization("fuse", "fused blocks", partial(_build_fusion_patches, fused_blocks, reason), True)
    if recipe.compile and not is_compiled_by_user:
        yield Optimization("compile", "compiled blocks", partial(_build_compile_patches, blocks, fused_blocks))
    if recipe.quantize is not None:
        arguments = recipe, model, blocks, fused_blocks, _get_run_device(target, model)
        build_patches = partial(_build_quantization_patches, *arguments)
        yield Optimization("quantize", "8-bit linear layers", build_patches, recipe.quantize == "auto")
    if recipe.cache is not None:
        yield Optimization("cache", "step cache", partial(_build_cache_patches, model, recipe.cache, is_model_compiled))


def _select_fused_blocks(
    recipe: Recipe, model: nn.Module, repeated_blocks: list[nn.Module], is_compiled_by_user: bool
) -> tuple[list[nn.Module], str]:
    """Return the blocks of `model` to fuse, and the reason to give if there are none."""
    if is_compiled_by_user:
        return [], "the model or its blocks are compiled already"
    if recipe.quantize == "fp8" and recipe.compile:
        return [], "FP8 linear layers are fast only in compiled blocks"
    sources.clear_cache()
    # Only the items of module lists are blocks. Reading the source of every other class would take longer.
    items = (x for module in model.modules() if isinstance(module, nn.ModuleList) for x in module if x is not None)
    reason = describe_missing_spec(repeated_blocks[0]) if repeated_blocks else _NO_BLOCKS_REASON
    return [block for block in dict.fromkeys(items) if find_spec(block) is not None], reason


def _build_fusion_patches(blocks: list[nn.Module], reason_if_empty: str) -> PatchList:
    """Return a `FusedBlock` for each of `blocks`. Raises `UnsupportedPatchError` if there are none."""
    if not blocks:
        raise UnsupportedPatchError(reason_if_empty)
    verification_cache = VerificationCache()
    return [(block, FusedBlock(verification_cache)) for block in blocks]


def _build_compile_patches(blocks: list[nn.Module], fused_blocks: list[nn.Module]) -> PatchList:
    """Return a `CompiledBlock` for each of `blocks`, or a `CompiledFallback` for those in `fused_blocks`.

    Raises `UnsupportedPatchError` if there are no blocks, or if an unfused one is offloaded layer by layer.
    """
    if not blocks:
        raise UnsupportedPatchError(_NO_BLOCKS_REASON)
    if fused_blocks:  # These take almost no time, and would be all that a new prompt length has to compile.
        blocks = [block for block in blocks if not re.search("TokenRefiner|PatchEmbed", type(block).__name__)]
    if any(compiling.is_offloaded_by_layer(block) for block in blocks if block not in fused_blocks):
        raise UnsupportedPatchError(compiling.LEAF_OFFLOADING_REASON)
    failures = compiling.CompileFailureCache()
    return [(x, CompiledFallback(failures) if x in fused_blocks else compiling.CompiledBlock(failures)) for x in blocks]


def _build_quantization_patches(
    recipe: Recipe, model: nn.Module, blocks: list[nn.Module], fused_blocks: list[nn.Module], device: torch.device
) -> PatchList:
    """Return a `QuantizationPatch` for each linear layer of the blocks that supports `recipe.quantize`.

    Raises `UnsupportedPatchError` if no layer does, or if `device` or the offloading does not support the format.
    """
    assert recipe.quantize is not None
    if not blocks and not fused_blocks:
        raise UnsupportedPatchError(_NO_BLOCKS_REASON)
    config = linears.select_quantization(recipe.quantize, device)
    if config.format == "fp8":
        if any(map(compiling.is_offloaded_by_layer, blocks)):
            raise UnsupportedPatchError(compiling.LEAF_OFFLOADING_REASON)
        layers = [*dict.fromkeys(layer for block in blocks for layer in linears.find_fp8_layers(block))]
        reason = linears.FP8_WEIGHT_REASON
    else:
        min_features = MIN_FAST_FEATURES if recipe.quantize == "auto" else 0
        layers = find_int8_layers(model, {*blocks, *fused_blocks}, set(fused_blocks), min_features)
        reason = INT8_WEIGHT_REASON + f", with at least {min_features} features" * bool(min_features)
    if not layers:
        raise UnsupportedPatchError(reason)
    sparse_processors = [x for x in recipe.processors_by_layer.values() if isinstance(x, SparseProcessor)]
    warmup_processors = None if recipe.quantize_warmup else tuple(sparse_processors)
    return [(layer, linears.QuantizationPatch(config, warmup_processors)) for layer in layers]


def _build_cache_patches(model: nn.Module, settings: StepCache, is_model_compiled: bool) -> PatchList:
    """Return the `CachedModel` patch for `model`, or raise `UnsupportedPatchError` if it cannot be cached."""
    if cache.has_other_cache(model):
        raise UnsupportedPatchError(cache.OTHER_CACHE_REASON)
    if is_model_compiled:
        raise UnsupportedPatchError("the model is compiled as a whole; let optimize compile its blocks instead")
    if is_controlnet(model):
        raise UnsupportedPatchError("a ControlNet's outputs are too large to cache")
    return [(model, cache.CachedModel(settings))]


def _get_run_device(target: Any, model: nn.Module) -> torch.device:
    """Return the device on which `model` will run. One on the CPU or offloaded is assumed to move to the GPU."""
    device = get_execution_device(target) or next((parameter.device for parameter in model.parameters()), None)
    if device is None or device.type in ("cpu", "meta"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return device
