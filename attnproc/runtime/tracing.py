"""Keeps code that depends on Python state out of the graphs of torch.compile and torch.export."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def disable_tracing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `torch.compiler.disable(function)`, created on first use so that `import attnproc` does not load Dynamo.

    After a graph break, torch.compile would otherwise trace every function that the eager frame calls.
    """
    return torch.compiler.disable(function)


def raise_if_exporting(*arguments: object) -> None:
    """Raise RuntimeError under torch.export. Call it from an op's fake kernel, which strict export also executes."""
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "a model cannot be exported with attnproc's processors on it: they track the denoising step in Python, "
            "which an exported program does not run. Export inside `with attnproc.remove(model):`, or use "
            "torch.compile."
        )
