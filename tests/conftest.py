import functools
import gc
import logging
import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# Pytest puts its handlers on every logger that does not propagate. With one on this, torch.compile traces all it does.
logging.getLogger("torch.__trace").propagate = True

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Set the environment that the workers and their subprocesses read at startup."""
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"
        # glibc would hand every large tensor back to the system, and fault the next one in page by page.
        os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**28))
        os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collection, which would scan them repeatedly."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def pipe():
    from tests.models.tiny import build_wan_pipeline

    return build_wan_pipeline()


@pytest.fixture
def use_backend(monkeypatch):
    """A function that makes `torch.compile` use a given backend, since Inductor takes a minute on a CPU."""
    from attnproc.recipes import compiling

    def use(backend):
        torch.compiler.reset()
        compiling._get_compiled_forward.cache_clear()
        monkeypatch.setattr(torch, "compile", functools.partial(real, backend=backend))
        return backend

    real = torch.compile
    yield use
    compiling._get_compiled_forward.cache_clear()


@pytest.fixture
def compiler(use_backend):
    """A compile backend that runs graphs eagerly and counts them in `frame_count`."""
    from torch._dynamo.testing import CompileCounterWithBackend

    return use_backend(CompileCounterWithBackend("eager"))
