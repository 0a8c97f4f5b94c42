import pytest
import torch

from attnproc.kernels import fused_dispatch
from attnproc.quantization import int8


@pytest.fixture
def triton_ops(monkeypatch):
    """The Triton kernels: on the GPU if there is one, else in Triton's interpreter."""
    ops = pytest.importorskip("attnproc.kernels.triton.fused")
    if not torch.cuda.is_available():
        from tests.kernels import triton_interpreter

        triton_interpreter.patch_interpreter(monkeypatch)
    return ops


@pytest.fixture
def fused_device(monkeypatch):
    """The device on which blocks are fused: the GPU if there is one, else the CPU with the ops' PyTorch references."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    monkeypatch.setattr(fused_dispatch, "get_unsupported_reason", lambda device, op_names: None)
    monkeypatch.setattr(fused_dispatch, "load_triton_ops", lambda device: None)
    return torch.device("cpu")


@pytest.fixture
def quantize_short_inputs(monkeypatch):
    monkeypatch.setattr(int8, "MIN_ROWS", 16)
