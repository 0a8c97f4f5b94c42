"""Lets a checkpointed block find its original forward pass when it is recomputed during the backward pass.

A forward pass stores a value in the metadata of the autograd nodes that it created. Checkpointing recomputes a block
from within one of that block's nodes, so the value is available on any thread and lives exactly as long as the graph.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from attnproc.internals.torch import get_current_autograd_node, get_node_number

_METADATA_KEY = "attnproc"


def get_node_metadata() -> Mapping[int, Any] | None:
    """Return the values that `set_node_metadata` stored on the executing autograd node; None outside a backward."""
    node: Any = get_current_autograd_node()
    return None if node is None else node.metadata.get(_METADATA_KEY, {})


def set_node_metadata(output: object, first_node_number: int, key: int, value: object) -> None:
    """Store `value` under `key` on each autograd node that leads to `output`, from `first_node_number` onward."""
    nodes: list[Any] = [tensor.grad_fn for tensor in _iterate_tensors(output)]
    while nodes:
        node = nodes.pop()
        # A parameter's accumulation node has no edges and is shared by all forward passes, so it is skipped.
        if node is not None and get_node_number(node) >= first_node_number and (edges := node.next_functions):
            metadata = node.metadata.setdefault(_METADATA_KEY, {})
            if key not in metadata:
                metadata[key] = value
                nodes += [edge[0] for edge in edges]


def _iterate_tensors(output: object) -> Iterator[Tensor]:
    """Yield the tensors in a nested structure of lists, tuples, mappings and dataclasses."""
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _iterate_tensors(item)
    elif isinstance(output, Mapping):
        yield from _iterate_tensors(list(output.values()))
    elif hasattr(output, "__dataclass_fields__"):
        yield from _iterate_tensors([getattr(output, name) for name in output.__dataclass_fields__])
