"""Finds a pipeline's denoisers, and selects their attention layers by name, glob or block index."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from torch import nn

from attnproc.internals.torch import get_submodule_table, unwrap_compiled
from attnproc.models.families import UNKNOWN_FAMILY, get_family
from attnproc.models.layers import find_attention_layers, get_layer_infos
from attnproc.models.names import match_names

Layers = str | int | Iterable[str | int]


class LayerRef(NamedTuple):
    """An attention layer, the model that contains it, and its qualified name in that model."""

    model: nn.Module
    name: str
    layer: Any


def find_denoisers(target: Any) -> dict[str, nn.Module]:
    """Return the denoisers of `target` by name, without torch.compile's wrappers.

    A pipeline gives its transformers, UNets and ControlNets under their component names. A list gives its models under
    their indices, and a single model has the name "".

    Raises:
        ValueError: `target` is none of those, or it is a pipeline without a denoiser.
    """
    if isinstance(target, nn.Module):
        denoisers = {"": unwrap_compiled(target)}
    elif isinstance(target, list | tuple) and target and all(isinstance(x, nn.Module) for x in target):
        denoisers = {
            str(index) if len(target) > 1 else "": unwrap_compiled(model) for index, model in enumerate(target)
        }
    elif isinstance(components := getattr(target, "components", None), dict):
        models = {name: unwrap_compiled(model) for name, model in components.items() if isinstance(model, nn.Module)}
        denoisers = {name: model for name, model in models.items() if is_denoiser(name, model)}
        if not denoisers:
            raise ValueError(f"{type(target).__name__} has no transformer or UNet; pass one of {list(models)} itself")
    else:
        raise ValueError(f"expected a diffusers pipeline or a torch module, got {type(target).__name__}")
    return {
        f"{name}.{suffix}".strip("."): net
        for name, model in denoisers.items()
        for suffix, net in _split_multi_controlnet(model).items()
    }


def is_denoiser(name: str, model: nn.Module) -> bool:
    """Return whether the pipeline component `name` is a transformer, a UNet or a ControlNet."""
    return (
        any(word in name.lower() for word in ("transformer", "unet", "controlnet"))
        or get_family(model) is not UNKNOWN_FAMILY
    )


def is_controlnet(model: nn.Module) -> bool:
    """Return whether the model is a standalone ControlNet. A UNet with a built-in ControlNet is not."""
    return "ControlNet" in type(model).__name__ and not type(model).__name__.startswith("UNet")


def _split_multi_controlnet(model: nn.Module) -> dict[str, nn.Module]:
    """Return the ControlNets in a multi-ControlNet wrapper, each with its own forward, or else {"": model}."""
    nets = get_submodule_table(model).get("nets")
    if isinstance(nets, nn.ModuleList) and is_controlnet(model):
        return {f"nets.{index}": unwrap_compiled(net) for index, net in enumerate(nets)}
    return {"": model}


def find_layer_refs(target: Any) -> dict[str, LayerRef]:
    """Return every attention layer of a pipeline or model. In a pipeline, each key starts with the component name."""
    return {
        f"{component}.{name}" if component else name: LayerRef(model, name, layer)
        for component, model in find_denoisers(target).items()
        for name, layer in find_attention_layers(model).items()
    }


def attention_layers(target: Any) -> dict[str, nn.Module]:
    """Return the attention modules of a pipeline or model.

    Args:
        target: A diffusers pipeline, a model, or a list of models.

    Returns:
        The modules, under the names that `apply` and `report` use.

    Raises:
        ValueError: `target` is none of those, or it is a pipeline without a transformer or UNet.
    """
    return {name: ref.layer for name, ref in find_layer_refs(target).items()}


def find_main_model(layer_refs: dict[str, LayerRef]) -> nn.Module | None:
    """Return the only model, or the only one that is not a ControlNet, or else None.

    Users may name that model's layers without the component prefix.
    """
    models = {ref.model for ref in layer_refs.values()}
    main_models = {model for model in models if not is_controlnet(model)}
    return next((next(iter(candidates)) for candidates in (models, main_models) if len(candidates) == 1), None)


def get_layer_aliases(layer_refs: dict[str, LayerRef]) -> dict[str, str]:
    """Map every name that a user may give for a layer to its key in `layer_refs`."""
    main_model = find_main_model(layer_refs)
    return {ref.name: name for name, ref in layer_refs.items() if ref.model is main_model} | {x: x for x in layer_refs}


def resolve_selectors(layer_refs: dict[str, LayerRef], selectors: Iterable[object]) -> list[list[str]]:
    """Return the matching keys of `layer_refs` for each name, glob or block index in `selectors`.

    Raises:
        ValueError: A selector has another type, or matches no layer.
    """
    aliases = get_layer_aliases(layer_refs)
    get_blocks = functools.cache(lambda: _group_by_block(layer_refs))
    matches = []
    for selector in selectors:
        if isinstance(selector, str):
            names = list(dict.fromkeys(aliases[name] for name in match_names(selector, aliases)))
        elif isinstance(selector, Integral) and not isinstance(selector, bool):
            names = get_blocks()[int(selector)]
        else:
            raise ValueError(f"layers takes names, globs and block indices, got {selector!r}")
        if not names:
            raise ValueError(f"{selector!r} matches no attention layer. The layers are: {', '.join(layer_refs)}")
        matches.append(names)
    return matches


def _group_by_block(layer_refs: dict[str, LayerRef]) -> defaultdict[int, list[str]]:
    """Map each block index, both non-negative and negative, to the keys of that block's layers."""
    layer_infos = {model: get_layer_infos(model) for model in {ref.model for ref in layer_refs.values()}}
    block_counts = {
        model: 1 + max(info.block_index or 0 for info in infos.values()) for model, infos in layer_infos.items()
    }
    names_by_block = defaultdict(list)
    for name, ref in layer_refs.items():
        if (block := layer_infos[ref.model][ref.name].block_index) is not None:
            names_by_block[block].append(name)
            names_by_block[block - block_counts[ref.model]].append(name)
    return names_by_block


def select_layers(layer_refs: dict[str, LayerRef], layers: Layers | None) -> list[str]:
    """Return the keys of `layer_refs` that the `layers` argument selects, without duplicates. None selects all.

    Raises:
        ValueError: `layers` is empty, or one of its selectors matches no layer.
    """
    if layers is None:
        return list(layer_refs)
    selectors = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    if not selectors:
        raise ValueError(f"layers is empty. The layers are: {', '.join(layer_refs)}")
    return list(dict.fromkeys(name for names in resolve_selectors(layer_refs, selectors) for name in names))
