"""The methods and settings that the `quality` study compares."""

import argparse
import itertools
from typing import Any, NamedTuple

import torch

from attnproc import masks
from attnproc.checks import check_number
from attnproc.cli.bench import comfy_kitchen
from attnproc.cli.bench.candidates import SPARSE_PROCESSORS
from attnproc.processors import DenseProcessor, Processor, SparseProcessor
from benchmarks.sol_processor import make_sol_processor

DENSE_PRECISIONS = ("int8_qk", "int8", "fp8")
METHODS = (*DENSE_PRECISIONS, *SPARSE_PROCESSORS, *comfy_kitchen.METHODS)
# These methods need no latent grid, so they support `references="sparse"`.
GRID_FREE_METHODS = ("sla", "cluster")


class MethodConfig(NamedTuple):
    """One method at one sparsity. `density_note` replaces the density of a kernel that does not return its mask."""

    method: str
    sparsity: float | None
    processor: Processor
    density_note: str = ""


def build_method_configs(options: argparse.Namespace, device: torch.device) -> list[MethodConfig]:
    """Return a config for each combination of `--method` and `--sparsity`, with `--backend` and `--precision`.

    Raises:
        ValueError: If a flag is invalid, or `--method` names a comfy-kitchen kernel that is unavailable on `device`.
    """
    available = [name for name in METHODS if name not in comfy_kitchen.METHODS or comfy_kitchen.is_available(device)]
    if missing := [name for name in options.method or () if name not in available]:
        raise ValueError(
            f"--method {' '.join(missing)} needs a CUDA device and comfy-kitchen: pip install comfy-kitchen"
        )
    kwargs: dict[str, Any] = {"backend": options.backend, "precision": options.precision}
    if options.checkpoint is None:
        kwargs["min_tokens"] = 0  # The default would keep a deliberately small MiniWan grid dense.

    def resolve_sparsities(default: float) -> list[float]:
        return sorted({default if x is None else check_number("--sparsity", x, 1) for x in options.sparsity})

    configs, has_reference = [], options.yardstick == "twin"
    for method in dict.fromkeys(options.method or (GRID_FREE_METHODS if has_reference else available)):
        if method in DENSE_PRECISIONS:
            configs.append(MethodConfig(method, None, DenseProcessor(backend=options.backend, precision=method)))
        elif method in comfy_kitchen.METHODS:
            SparseProcessor(masks.Cluster(), **kwargs)  # Validates the backend and precision of the warm-up steps.
            for sparsity in resolve_sparsities(masks.Cluster.sparsity):
                sol = comfy_kitchen.SolAttention(sparsity, **comfy_kitchen.METHODS[method])
                configs.append(MethodConfig(method, sparsity, make_sol_processor(sol, **kwargs), sol.density_note))
        elif (default := SPARSE_PROCESSORS[method].get_defaults().get("sparsity")) is None:
            configs.append(MethodConfig(method, None, SPARSE_PROCESSORS[method](**kwargs)))
        else:
            reference_modes = ("exact", "sparse") if has_reference and method in GRID_FREE_METHODS else ("exact",)
            for sparsity, references in itertools.product(resolve_sparsities(default), reference_modes):
                processor = SPARSE_PROCESSORS[method](sparsity=sparsity, references=references, **kwargs)
                configs.append(MethodConfig(method, sparsity, processor))
    return configs
