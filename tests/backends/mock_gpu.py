"""Backend selection for a mocked GPU of any compute capability."""

import pytest
import torch

from attnproc.backends import CallRequirements, base, dispatch, get_registered_backends
from tests.backends.cases import patch_backend


@pytest.fixture
def select_on_gpu(monkeypatch):
    """Return a function that gives the selected (backend name, precision), or the reason why there is none.

    Only attnproc's own kernels and PyTorch's count as installed.
    """

    def raise_import_error(device):
        raise ImportError("not installed")

    for name, backend in get_registered_backends().items():
        if backend.probe is not None:
            probe = None if name in ("hopper", "mma", "triton", "flex") else raise_import_error
            patch_backend(monkeypatch, name, probe=probe, probe_kernel=None, probe_backward=None)
    patch_backend(monkeypatch, "triton", limits=None)

    def select(capability, *features, seq_len=32768, key_len=None, head_dim=128, backend="auto", precision=None):
        monkeypatch.setattr(base, "get_compute_capability", lambda device: capability)
        dispatch._select_backend_cached.cache_clear()
        requirements = CallRequirements(
            torch.device("cuda", 0), torch.bfloat16, seq_len, key_len or seq_len, head_dim, frozenset(features)
        )
        selection = dispatch.select_backend(requirements, backend, precision)
        return (selection.backend.name, selection.precision) if selection.backend else selection.reason

    return select
