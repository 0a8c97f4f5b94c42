"""The `samplers` study: the step cache against fewer steps, under schedulers of several kinds."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import miniwan
import torch
from torch import Tensor, nn

from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.prompts import check_integer_flags
from attnproc.recipes import Recipe, optimize
from attnproc.recipes.presets import build_presets
from attnproc.runtime.dense_warnings import suppress_warnings
from attnproc.tools.table import Table
from benchmarks import cifar
from benchmarks.schedulers import (
    SCHEDULERS,
    ConvertedModel,
    Denoise,
    denoise_with_flow,
    denoise_with_unet,
    run_sampling_loop,
)

_HEADINGS = ["sampler", "calls", "PSNR dB", "fewer steps", "unnamed: calls", "PSNR dB", "fewer steps"]


class Denoiser(NamedTuple):
    """A network, the shape of one of its samples, and a function that maps samples to images in [0, 1]."""

    network: nn.Module
    denoise: Denoise
    shape: tuple[int, ...]
    decode: Callable[[Tensor], Tensor]


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `samplers` subcommand."""
    parser = commands.add_parser("samplers", help="the PSNR of the step cache and of fewer steps, for each scheduler")
    add = parser.add_argument
    add("--model", choices=("cifar", "miniwan"), default="cifar", help=f"default: cifar, which is {cifar.MODEL_ID}")
    add("--sampler", nargs="+", choices=SCHEDULERS, default=list(SCHEDULERS), help="default: all")
    add("--steps", type=int, default=50, help="denoising steps; default: %(default)s")
    add("--seed", type=int, default=0, help="the seed of the first image or clip")
    add("--prompts", type=int, default=4, help="the number of images or clips; default: %(default)s")
    add("--grid", type=int, nargs=3, default=[2, 8, 8], metavar=("FRAMES", "ROWS", "COLUMNS"), help="MiniWan's tokens")
    add_device_argument(parser)
    parser.set_defaults(run=run_study)


def run_study(options: argparse.Namespace) -> None:
    """Print one row for each `--sampler`."""
    check_integer_flags(options, "steps", "prompts", "grid")
    device, seeds = resolve_device(options.device), range(options.seed, options.seed + options.prompts)
    denoiser = _load_cifar(device) if options.model == "cifar" else _load_miniwan(seeds, options.grid, device)
    noise = torch.stack([torch.randn(denoiser.shape, generator=torch.Generator().manual_seed(x)) for x in seeds])
    rows = [[name, *measure_sampler(denoiser, name, noise.to(device), options.steps)] for name in options.sampler]
    print(f"{options.model}, {options.steps} steps, {options.prompts} seeds from {options.seed}, ", end="")
    print(f"{describe_machine(device)['device']}\n{Table(_HEADINGS, rows).to_text()}")


def _load_cifar(device: torch.device) -> Denoiser:
    unet = cifar.load_unet(device)
    return Denoiser(unet, functools.partial(denoise_with_unet, unet), (3, 32, 32), lambda x: (x / 2 + 0.5).clamp(0, 1))


def _load_miniwan(seeds: range, grid: list[int], device: torch.device) -> Denoiser:
    transformer, indices = miniwan.load(str(device)).transformer, torch.tensor(seeds)
    prompts = miniwan.embed_prompt(indices % len(miniwan.SCENES), indices % 3 + 1).to(device)
    shape = miniwan.CONFIG["in_channels"], grid[0], 2 * grid[1], 2 * grid[2]
    return Denoiser(transformer, functools.partial(denoise_with_flow, transformer, prompts), shape, miniwan.decode)


def measure_sampler(denoiser: Denoiser, name: str, noise: Tensor, num_steps: int) -> list[str]:
    """Return the cells of one row, for the cache of "balanced" in a loop with and without `scheduler=`.

    Each loop has its model calls, its mean PSNR against the uncached run, and that of stock with as many calls.
    """
    import diffusers

    calls: list[None] = []
    class_name, config = SCHEDULERS[name]

    def denoise_and_count(x: Tensor, alpha: float, sigma: float) -> Tensor:
        calls.append(None)
        return denoiser.denoise(x, alpha, sigma)

    model = ConvertedModel(denoiser.network, denoise_and_count, getattr(diffusers, class_name)(**config)).eval()
    run_stock = functools.cache(functools.partial(run_sampling_loop, model, noise))

    def format_psnr(samples: Tensor) -> str:
        errors = denoiser.decode(samples) - denoiser.decode(run_stock(num_steps))
        return f"{-10 * errors.flatten(1).square().mean(1).log10().mean():.1f}"

    cells = []
    for names_scheduler in (True, False):
        calls.clear()
        with optimize(model, Recipe(cache=build_presets()["balanced"].cache)), suppress_warnings():
            samples, num_calls = run_sampling_loop(model, noise, num_steps, names_scheduler), len(calls)
        cells += [str(num_calls), format_psnr(samples), format_psnr(run_stock(num_calls))]
    return cells
