"""Replaces `F.rms_norm` inside an uncompiled sparse attention layer with attnproc's faster kernel.

Stock processors apply this norm to each head's queries and keys. Once attention is sparse, PyTorch's kernel for it
takes a significant part of the layer's time.
"""

from typing import Any

from torch import Tensor

from attnproc.internals.torch import is_tracing
from attnproc.kernels import norm
from attnproc.runtime.settings import Settings
from attnproc.runtime.tracing import disable_tracing


def should_override_rms_norm(settings: Settings) -> bool:
    """Return whether a layer with these `settings` uses `compute_rms_norm`.

    Dense processors keep PyTorch's kernel, and so its exact result. Under torch.compile, Inductor fuses the norm.
    """
    return not is_tracing() and settings.generator is not None


def compute_rms_norm(*args: Any, **kwargs: Any) -> Tensor:
    """Compute `F.rms_norm(*args, **kwargs)` to within the last bit, on the Triton kernel where that is faster."""
    return disable_tracing(norm.rms_norm)(*args, **kwargs)
