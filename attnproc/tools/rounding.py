"""Perturbs a model's rounding and nothing else, which gives the scale for every PSNR against that model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.internals.torch import tree_map_only
from attnproc.models.layers import find_attention_layers
from attnproc.models.selection import find_denoisers

_FACTOR = 0.75  # Below 1, so that nothing overflows. It changes one value in seven by one ulp.


@contextmanager
def perturb_rounding(models: Any) -> Iterator[None]:
    """In this context, multiply each attention layer's output by a constant and divide it again, in its own dtype.

    The error is 1.1 times that of rounding the output once, whichever kernel and mask the model uses. Compiled code
    would ignore the hooks, so it runs eagerly.
    """
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for model in find_denoisers(models).values():
            # A model from outside diffusers may have no known attention layers until the user names them.
            for layer in find_attention_layers(model).values() or [
                x for x in model.modules() if isinstance(x, nn.Linear)
            ]:
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, out: tree_map_only(Tensor, _add_rounding_error, out))
                )
        yield


def _add_rounding_error(x: Tensor) -> Tensor:
    """Return `x` with one more rounding error if it is a floating-point tensor."""
    return (x * _FACTOR).div_(_FACTOR) if x.is_floating_point() else x
