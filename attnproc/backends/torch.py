"""The backend for attnproc's PyTorch reference kernel, which supports every call and is the last fallback."""

from attnproc.backends.base import FEATURES, Backend
from attnproc.kernels.torch import compute_attention

BACKENDS = [
    Backend(
        name="torch", attend=compute_attention, features=tuple(FEATURES), precisions=("full", "int8", "fp8", "int8_qk")
    )
]
