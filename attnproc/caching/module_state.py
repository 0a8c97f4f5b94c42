"""Reads the state that affects a model's output without being an argument of its forward.

Callbacks change such state in mid-run: an IP-Adapter's scale, a LoRA's strength, FreeU's factors, a forward hook.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc.internals.torch import get_forward_hook_tables, get_submodule_table
from attnproc.tensor_checks import get_version_key

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_EXACT_TYPES = frozenset([bool, int, str, type(None)])
_MAX_DEPTH = 3


class AttributeKey(NamedTuple):
    """Identifies an attribute of one module or processor. It prints as `Class.attribute`."""

    owner_id: int
    owner_class: type
    name: str

    def __str__(self) -> str:
        return f"{self.owner_class.__name__}.{self.name}"


def iterate_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Like `model.modules()` in another order, and several times as fast, since it builds no names."""
    modules, seen_ids = [model], {id(model)}
    for module in modules:
        yield module
        for child in get_submodule_table(module).values():
            if child is not None and id(child) not in seen_ids:
                seen_ids.add(id(child))
                modules.append(child)


class ModuleStateReader:
    """Reads the hooks and attributes of a model's modules and attention processors, without synchronizing the device.

    It runs in every forward, so it indexes the model once, and again only if a module or an attribute is added,
    removed or replaced. It holds the model strongly, and so must not outlive the run.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._index_model()

    def _index_model(self) -> None:
        """Store references to the model's submodule dicts, hook dicts and attributes, which `read_state` reads."""
        modules = list(iterate_modules(self._model))
        self._submodule_tables = [table for x in modules if (table := get_submodule_table(x))]
        self._hook_tables = [table for x in modules for table, _ in get_forward_hook_tables(x)]
        # The classes of torch.nn are most of a model, and have no settings that a callback would change.
        owners = [
            owner
            for x in modules
            if not type(x).__module__.startswith("torch.nn.")
            for owner in _list_attribute_owners(x)
        ]
        self._attribute_tables = [vars(x) for x in owners]
        self._slots = {
            AttributeKey(id(owner), type(owner), name): (vars(owner), name)
            for owner in owners
            for name in vars(owner)
            if name not in _MODULE_INTERNALS and not name.startswith("_attnproc")
        }
        self._structure = self._read_structure()

    def _read_structure(self) -> list[Any]:
        """Return a list that changes if a submodule or processor is replaced, or the number of attributes changes."""
        processors = [x["processor"] for x in self._attribute_tables if "processor" in x]
        submodules = chain.from_iterable(x.values() for x in self._submodule_tables)
        return [*map(id, processors), *map(id, submodules), *map(len, self._attribute_tables)]

    def read_state(self) -> tuple[dict[Any, Any], list[Tensor]]:
        """Return comparable copies of the state, and for each device the values of the scalar tensors in it."""
        if self._read_structure() != self._structure:
            self._index_model()
        scalars: list[Tensor] = []
        values = (table.get(name) for table, name in self._slots.values())
        frozen = (x if type(x) in _EXACT_TYPES else freeze_value(x, scalars) for x in values)
        state: dict[Any, Any] = dict(zip(self._slots, frozen, strict=True))
        state["a module's forward hook"] = list(chain.from_iterable(self._hook_tables))
        state["the set of modules and their attributes"] = self._structure
        devices = dict.fromkeys(x.device for x in scalars)
        # Casting to fp16 removes the rounding error of scaling a LoRA and back.
        return state, [torch.stack([x for x in scalars if x.device == device]).half() for device in devices]


def _list_attribute_owners(module: nn.Module) -> list[Any]:
    """Return `module` and its processor. For a `BoundProcessor`, return only the stock processor that it wraps."""
    attributes = vars(module)
    is_bound_processor = hasattr(type(module), "wraps_stock")
    owners = [attributes["original"]] if is_bound_processor else [module, attributes.get("processor")]
    return [x for x in owners if hasattr(x, "__dict__")]


def freeze_value(value: Any, scalars: list[Tensor] | None = None, depth: int = 0) -> Any:
    """Return a comparable copy of a bool, number, string or None, or of a list, tuple or dict of them.

    A scalar tensor is appended to `scalars`, if given. Any other tensor is reduced to its identity and version, and any
    other object to its type.
    """
    if type(value) in _EXACT_TYPES:
        return value
    if isinstance(value, float):
        return f"{value:.9g}"  # diffusers scales a LoRA and back in each forward, which changes the last bits.
    if isinstance(value, Tensor):
        if scalars is None or value.ndim or value.is_meta:
            return get_version_key(value)
        scalars.append(value.detach())
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [freeze_value(x, scalars, depth + 1) for x in value]
    if depth < _MAX_DEPTH and isinstance(value, dict):
        return {key: freeze_value(x, scalars, depth + 1) for key, x in value.items()}
    return type(value)
