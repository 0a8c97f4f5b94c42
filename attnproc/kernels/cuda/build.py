"""Defines the variants of the CUDA sources in this package, and compiles them."""

import functools
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Literal, NamedTuple

import torch

from attnproc.call import Precision
from attnproc.kernels.cuda import nvrtc

PRECISIONS = ("full", "int8", "fp8", "int8_qk")
"""In the order of the values of the `PRECISION` macro."""
TILE_SIZE = 128
KernelFamily = Literal[80, 90]
"""The attention kernel in `sm80/` or in `sm90/`. It also determines the memory layout that pack.cu writes."""


class KernelVariant(NamedTuple):
    """The compile-time configuration of one source file. Sequence lengths, strides and masks are run-time arguments."""

    family: KernelFamily
    source: str  # the file name without ".cu"
    head_dim: int
    dtype: torch.dtype
    precision: Precision

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory to launch with. A `static_assert` in each source checks that it is enough."""
        attention = 227 * 1024 if self.family == 90 else 3 * TILE_SIZE * self.head_dim + 1024
        return {"attention": attention, "pack": 2 * TILE_SIZE * (2 * self.head_dim + 16) + 2816}.get(self.source, 0)

    @property
    def defines(self) -> dict[str, int]:
        """The preprocessor macros that common.cuh expects."""
        return {
            "FAMILY": self.family,
            "HEAD_DIM": self.head_dim,
            "FP16": int(self.dtype == torch.float16),
            "PRECISION": PRECISIONS.index(self.precision),
            "SHARED_BYTES": self.shared_bytes,
        }


def list_variants(family: KernelFamily, head_dim: int, dtype: torch.dtype, precision: Precision) -> list[KernelVariant]:
    """Return every variant that an attention call with this configuration can launch."""
    sources = ("attention", "pack") if precision == "full" else ("attention", "pack", "statistics")
    return [KernelVariant(family, source, head_dim, dtype, precision) for source in sources]


def compile_variants(variants: list[KernelVariant], capability: int) -> list[nvrtc.CompileResult]:
    """Run `compile_variant` on each of `variants` in parallel threads, which shortens the first call."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda variant: compile_variant(variant, capability), variants))


@functools.cache
def compile_variant(variant: KernelVariant, capability: int, extra_source: str = "") -> nvrtc.CompileResult:
    """Compile `variant` with NVRTC, and cache the result for the lifetime of the process.

    Args:
        variant: The source file and its configuration.
        capability: The target GPU's compute capability, as 10 * major + minor.
        extra_source: C++ to append to the source file.

    Raises:
        RuntimeError: NVRTC does not support the GPU, or the compilation fails.
    """
    root = resources.files(__package__)
    files = {file.name: file for directory in (root, root / f"sm{variant.family}") for file in directory.iterdir()}
    headers = {name: file.read_bytes() for name, file in files.items() if name.endswith(".cuh")}
    name = f"{variant.source}.cu"
    target = "90a" if variant.family == 90 else select_architecture(capability, nvrtc.get_supported_architectures())
    options = [f"-arch=sm_{target}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    options += [f"-D{key}={value}" for key, value in variant.defines.items()]
    return nvrtc.compile_source(name, files[name].read_bytes() + extra_source.encode(), headers, options)


def select_architecture(capability: int, supported: Collection[int]) -> int:
    """Return the newest of the `supported` architectures whose machine code runs on a GPU of `capability`.

    A GPU runs code for any earlier architecture with the same major version. Raises RuntimeError if there is none.
    """
    compatible = [other for other in supported if other // 10 == capability // 10 and other <= capability]
    if not compatible:
        raise RuntimeError(f"this NVRTC cannot compile for sm_{capability}; install a torch built for a newer CUDA")
    return max(compatible)
