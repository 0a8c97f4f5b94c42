"""The sampler of a generation, which the step cache needs in order to know how a model output is used."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch


class SamplerInfo(NamedTuple):
    """References to the caller's sampling objects. None of them is copied, modified or read from the device.

    Attributes:
        scheduler: The pipeline's scheduler or the `scheduler` argument of `steps`; None if there is neither.
        timesteps: The tensor or sequence that the loop iterates over, from its first step to its last; None if
            unknown. It has `scheduler.order` items per step.
        generators: The random generators from which the loop may draw noise.
        is_pipeline: The loop belongs to a pipeline, so `generators` is known to be complete.
    """

    scheduler: Any = None
    timesteps: Any = None
    generators: tuple[torch.Generator, ...] = ()
    is_pipeline: bool = False


def find_generators(values: Iterable[object]) -> tuple[torch.Generator, ...]:
    """Return the distinct `torch.Generator` objects in `values`, including those in a list or tuple of generators."""
    generators: dict[int, Any] = {}
    for value in values:
        # `isinstance` would read `__class__`, which runs arbitrary code on lazy proxies.
        items: Any = value if type(value) in (list, tuple) else (value,)
        if all(issubclass(type(item), torch.Generator) for item in items):
            generators.update({id(item): item for item in items})
    return tuple(generators.values())
