"""A pipeline together with the prompts that a benchmark generates, and the flags for their size."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

from attnproc.checks import check_integer


class PromptSet(NamedTuple):
    """A pipeline and the generations to run with it.

    Attributes:
        title: Describes the model and size in the printed table.
        pipe: The diffusers pipeline.
        seeds: One seed for each generation.
        make_kwargs: Returns the pipeline's keyword arguments for a seed, with a new generator.
        decode: Converts the pipeline's output to frames in [0, 1].
        layers: A glob over the attention layers that get a processor, or None for the default selection.
        guidance_argument: The pipeline's name for the classifier-free guidance scale.
        has_random_weights: Whether the output is meaningless, so that no PSNR is computed.
        layer_counts: If only some of the model's blocks were built, their number and the full model's.
    """

    title: str
    pipe: Any
    seeds: range
    make_kwargs: Callable[[int], dict[str, Any]]
    decode: Callable[[Any], Any] = lambda output: output
    layers: str | None = None
    guidance_argument: str = "guidance_scale"
    has_random_weights: bool = False
    layer_counts: tuple[int, int] | None = None


def add_size_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags `--size` and `--offload`."""
    add = parser.add_argument
    add("--size", type=int, nargs="+", metavar="N", help="[FRAMES] HEIGHT WIDTH; default: set by the model")
    add("--offload", action="store_true", help="keep idle models in host memory")


def check_integer_flags(options: argparse.Namespace, *names: str) -> None:
    """Raise `ValueError` unless `--seed` is valid and every value given for the flags `names` is from 1 to 10,000."""
    check_integer("--seed", options.seed, 0, 2**31)
    for name in names:
        given = getattr(options, name)
        for value in [] if given is None else given if isinstance(given, list) else [given]:
            check_integer(f"--{name}", value, 1, 10_000)


def reject_flags(options: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    """Raise `ValueError` with `reason` if any of the flags `names` was given."""
    values = {name: getattr(options, name) for name in names}
    if given := [f"--{name}" for name, value in values.items() if value is not None and value is not False]:
        raise ValueError(f"{', '.join(given)}: {reason}")
