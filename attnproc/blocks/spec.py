"""The description of one kind of fused block."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

PROBE_SEQ_LEN = 32
Arguments = dict[str, Any]


class BlockSpec(NamedTuple):
    """A fused forward, with what its first-call comparison needs.

    Attributes:
        forward: takes the block and the arguments of its original forward.
        processor_name: the class of the block's stock attention processor.
        shorten_arguments: given a call's arguments by name, returns replacements for some, which leave `PROBE_SEQ_LEN`
            image tokens and no reference to a cache or other state.
    """

    forward: Callable[..., Any]
    processor_name: str
    shorten_arguments: Callable[[Arguments], Arguments]


def truncate(value: Any, axis: int, length: int = PROBE_SEQ_LEN) -> Any:
    """Keep at most `length` entries along `axis` of a tensor, or of each tensor in a sequence. None stays None."""
    if isinstance(value, Tensor):
        return value.narrow(axis, 0, min(length, value.shape[axis]))
    return None if value is None else tuple(truncate(x, axis, length) for x in value)


def truncate_arguments(arguments: Arguments, **axes: int) -> Arguments:
    """Truncate each named argument that exists along its token axis."""
    return {name: truncate(arguments[name], axis) for name, axis in axes.items() if name in arguments}
