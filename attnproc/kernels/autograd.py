"""Re-enables autograd in contexts where PyTorch has disabled it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from attnproc.internals.torch import include_autograd_dispatch_keys


@contextlib.contextmanager
def isolated_autograd() -> Iterator[None]:
    """Enable autograd, even inside a custom op or inference mode, and bypass any enclosing saved-tensor hooks.

    An enclosing activation checkpoint therefore does not see the tensors that this block saves for its backward pass.
    """
    with (
        include_autograd_dispatch_keys(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        yield
