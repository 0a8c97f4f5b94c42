"""Loads MiniWan and its prompts for the studies."""

import argparse
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from attnproc.cli.bench.prompts import PromptSet
from attnproc.cli.bench.shapes import get_compute_dtype

DEFAULT_DIRECTORY = Path(__file__).parents[1] / "miniwan"
DEFAULT_GRID, DEFAULT_NUM_STEPS, DEFAULT_NUM_PROMPTS = (20, 24, 40), 20, 8


def add_miniwan_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags `--miniwan`, `--prompts` and `--grid`."""
    add = parser.add_argument_group("MiniWan, the small trained video model").add_argument
    add("--miniwan", type=Path, metavar="DIRECTORY", help="another copy of examples/miniwan, with its weights")
    add("--prompts", type=int, help=f"the number of prompts; default: {DEFAULT_NUM_PROMPTS}")
    grid_help = f"in tokens; MiniWan's default: {' '.join(map(str, DEFAULT_GRID))}"
    add("--grid", type=int, nargs=3, metavar=("FRAMES", "ROWS", "COLUMNS"), help=grid_help)


def load_miniwan_prompts(options: argparse.Namespace, device: torch.device) -> PromptSet:
    """Load MiniWan on `device`, with one generation for each seed. The seed also selects the scene and the ball count.

    It reads `steps`, `seed` and the flags of `add_miniwan_arguments` from `options`.

    Raises:
        ValueError: If `--miniwan` is not a copy of MiniWan, or `--grid` is longer than its position embedding.
    """
    miniwan, dtype = _import_miniwan(options.miniwan or DEFAULT_DIRECTORY), get_compute_dtype(device)
    pipe = miniwan.load(device, dtype)
    grid, num_steps = tuple(options.grid or DEFAULT_GRID), options.steps or DEFAULT_NUM_STEPS
    if max(grid) > (max_length := pipe.transformer.config.rope_max_seq_len):
        raise ValueError(f"--grid: MiniWan takes at most {max_length} tokens along an axis, got {max(grid)}")
    seeds = range(options.seed, options.seed + (options.prompts or DEFAULT_NUM_PROMPTS))

    def make_kwargs(seed: int) -> dict[str, Any]:
        return miniwan.make_pipeline_kwargs(pipe, miniwan.SCENES[seed % 4], seed // 2 % 4 + 1, seed, grid, num_steps)

    title = f"MiniWan, grid {'x'.join(map(str, grid))}, {num_steps} steps, {str(dtype).removeprefix('torch.')}"
    return PromptSet(title, pipe, seeds, make_kwargs, miniwan.decode, "*.attn1")


def _import_miniwan(directory: Path) -> ModuleType:
    """Execute `directory/__init__.py` and return it as a module."""
    source = directory / "__init__.py"
    spec = importlib.util.spec_from_file_location("miniwan", source)
    if spec is None or spec.loader is None or not (source.is_file() and source.with_name("weights").is_dir()):
        raise ValueError(f"--miniwan must be a copy of examples/miniwan with its weights, got {directory}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
