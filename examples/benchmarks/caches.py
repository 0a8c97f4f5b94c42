"""The `caches` study: the PSNR of the step cache, of fewer steps and of other caches, at equal compute."""

import argparse
import contextlib
import importlib.util
import io
import json
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.prompts import check_integer_flags
from attnproc.recipes import Recipe, StepCache, optimize
from attnproc.recipes.presets import build_presets
from attnproc.tools.table import Table
from benchmarks import cifar
from benchmarks.miniwan_prompts import DEFAULT_NUM_PROMPTS, add_miniwan_arguments, load_miniwan_prompts

_MAX_THRESHOLD, _NUM_BISECTIONS = 4.0, 7

CacheFactory = Callable[[float], contextlib.AbstractContextManager]
"""Takes a threshold, and returns a context in which another library's cache is enabled with it."""


class CacheBenchmark(NamedTuple):
    """A model and sampler on which caches are compared.

    Attributes:
        model: The denoiser that a recipe is applied to.
        counted_module: A submodule that runs exactly once in each forward that is not skipped.
        generate: Takes the number of steps and of seeds (None for all), and returns [num_seeds, ...] in [0, 1].
        pipe: The diffusers pipeline, if the model is a transformer.
    """

    model: nn.Module
    counted_module: nn.Module
    generate: Callable[[int, int | None], Tensor]
    pipe: Any = None


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `caches` subcommand."""
    parser = commands.add_parser("caches", help="the PSNR of the step cache, of fewer steps and of other caches")
    add = parser.add_argument
    add("--model", choices=("cifar", "miniwan"), default="cifar", help=f"default: cifar, which is {cifar.MODEL_ID}")
    add("--sampler", nargs="+", choices=cifar.SAMPLERS, help="default: all that the model supports")
    add("--steps", type=int, default=50, help="denoising steps; default: %(default)s")
    add("--seed", type=int, default=0, help="the seed of the first image or clip; --prompts sets their number")
    add_device_argument(parser)
    add_miniwan_arguments(parser)
    parser.set_defaults(run=run_study, prompts=DEFAULT_NUM_PROMPTS)


def run_study(options: argparse.Namespace) -> None:
    """Print one table of caches for each `--sampler`."""
    check_integer_flags(options, "steps", "prompts", "grid")
    device, is_cifar = resolve_device(options.device), options.model == "cifar"
    samplers = options.sampler or [name for name in cifar.SAMPLERS if is_cifar or name != "ddim"]
    if not is_cifar and "ddim" in samplers:
        raise ValueError("--sampler ddim cannot be used with MiniWan, which is a flow-matching model")
    for sampler in samplers:
        benchmark = (_load_cifar if is_cifar else _load_miniwan)(sampler, options, device)
        title = f"{options.model}, {sampler}, {options.steps} steps, {options.prompts} seeds from {options.seed}"
        table = Table(["", "computed steps", "PSNR dB", "min PSNR"], list(measure_rows(benchmark, options.steps)))
        print(f"{title}, {describe_machine(device)['device']}\n{table.to_text()}\n", flush=True)


def _load_cifar(sampler: str, options: argparse.Namespace, device: torch.device) -> CacheBenchmark:
    """Load the pretrained CIFAR-10 UNet with the scheduler `sampler`."""
    generate = cifar.CifarSampler(sampler, range(options.seed, options.seed + options.prompts), device)
    unet: Any = getattr(generate.model, "unet", generate.model)
    return CacheBenchmark(generate.model, unet.mid_block, lambda num_steps, _: generate(num_steps))


def _load_miniwan(sampler: str, options: argparse.Namespace, device: torch.device) -> CacheBenchmark:
    """Load MiniWan with the scheduler `sampler`, which is "euler" or "unipc"."""
    from diffusers import UniPCMultistepScheduler

    prompt_set = load_miniwan_prompts(options, device)
    pipe = prompt_set.pipe
    pipe.set_progress_bar_config(disable=True)
    if sampler == "unipc":
        pipe.scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
        )

    def generate(num_steps: int, num_seeds: int | None) -> Tensor:
        """Call the pipeline once for each seed, because the other caches skip steps for a whole batch at once."""
        seeds = prompt_set.seeds[:num_seeds]
        outputs = (pipe(**prompt_set.make_kwargs(seed) | {"num_inference_steps": num_steps}) for seed in seeds)
        return torch.cat([prompt_set.decode(output.frames) for output in outputs])

    return CacheBenchmark(pipe.transformer, pipe.transformer.blocks[-1].ffn, generate, pipe)


def measure_rows(benchmark: CacheBenchmark, num_steps: int) -> Iterator[list[str]]:
    """Yield the table cells for each cache: its name, its computed steps, and its mean and minimum PSNR.

    The reference is the uncached output at `num_steps`. A step on which a cache runs only the first block counts as
    skipped.
    """
    reference, num_reference_forwards = _generate_and_count_forwards(benchmark, num_steps)

    def measure_row(name: str, row_steps: int = num_steps) -> list[str]:
        samples, num_forwards = _generate_and_count_forwards(benchmark, row_steps)
        psnr_values = (-10 * (samples - reference).flatten(1).square().mean(1).log10()).tolist()
        computed_steps = num_steps * num_forwards / num_reference_forwards
        return [name, f"{computed_steps:.1f}", f"{statistics.fmean(psnr_values):.1f}", f"{min(psnr_values):.1f}"]

    caches = {"StepCache(interval=0.08)": StepCache(interval=0.08)}
    caches |= {f"the cache of {name}": preset.cache for name, preset in build_presets().items() if preset.cache}
    for name, cache in caches.items():
        with optimize(benchmark.model, Recipe(cache=cache)):
            yield measure_row(name)
    num_computed_steps = len(caches["the cache of balanced"].get_computed_steps(num_steps))
    yield measure_row(f"stock at {num_computed_steps} steps", num_computed_steps)
    if benchmark.pipe is None:  # The remaining rows need transformer blocks.
        return
    with optimize(benchmark.model, "balanced", compile=False, min_tokens=0):
        yield measure_row("balanced, with its sparse attention")
    for name, enable_cache in _list_external_caches(benchmark, num_steps).items():
        threshold = _search_threshold(benchmark, num_steps, enable_cache, num_computed_steps)
        with enable_cache(threshold):
            yield measure_row(f"{name}, threshold {threshold:.3f}")


def _generate_and_count_forwards(
    benchmark: CacheBenchmark, num_steps: int, num_seeds: int | None = None
) -> tuple[Tensor, int]:
    """Return the output of `benchmark.generate`, and the number of forwards that were not skipped."""
    calls: list[None] = []
    with benchmark.counted_module.register_forward_pre_hook(lambda *_: calls.append(None)):
        return benchmark.generate(num_steps, num_seeds), len(calls)


def _search_threshold(
    benchmark: CacheBenchmark, num_steps: int, enable_cache: CacheFactory, min_computed_steps: int
) -> float:
    """Bisect for the highest threshold at which the cache computes at least `min_computed_steps` on the first seed."""
    low, high = 0.0, _MAX_THRESHOLD**0.5  # Square roots of thresholds, which resolve small thresholds more finely.
    num_uncached_forwards = _generate_and_count_forwards(benchmark, num_steps, 1)[1]
    for _ in range(_NUM_BISECTIONS):
        middle = (low + high) / 2
        with enable_cache(middle**2):
            num_forwards = _generate_and_count_forwards(benchmark, num_steps, 1)[1]
        computes_enough = num_forwards * num_steps >= min_computed_steps * num_uncached_forwards
        low, high = (middle, high) if computes_enough else (low, middle)
    return low**2


def _list_external_caches(benchmark: CacheBenchmark, num_steps: int) -> dict[str, CacheFactory]:
    """Return the caches of diffusers and cache-dit that are installed, by row name. Calibrates MagCache on one seed."""
    import diffusers

    model: Any = benchmark.model

    @contextlib.contextmanager
    def enable_diffusers_cache(config: Any) -> Iterator[None]:
        model.enable_cache(config)
        try:
            yield
        finally:
            model.disable_cache()

    @contextlib.contextmanager
    def enable_cache_dit(threshold: float, use_taylorseer: bool) -> Iterator[None]:
        import cache_dit

        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1, max_warmup_steps=4, residual_diff_threshold=threshold, enable_separate_cfg=True
        )
        calibrator = cache_dit.TaylorSeerCalibratorConfig() if use_taylorseer else None
        cache_dit.enable_cache(benchmark.pipe, config, calibrator)
        try:
            yield
        finally:
            cache_dit.disable_cache(benchmark.pipe)

    caches: dict[str, CacheFactory] = {
        "FirstBlockCache": lambda threshold: enable_diffusers_cache(diffusers.FirstBlockCacheConfig(threshold))
    }
    if mag_config_class := getattr(diffusers, "MagCacheConfig", None):
        calibration_config = mag_config_class(calibrate=True, num_inference_steps=num_steps)
        with enable_diffusers_cache(calibration_config), contextlib.redirect_stdout(io.StringIO()) as stdout:
            benchmark.generate(num_steps, 1)
        mag_kwargs = {
            "mag_ratios": json.loads(re.findall(r"^\[[-\d].*\]$", stdout.getvalue(), re.MULTILINE)[0]),
            "num_inference_steps": num_steps,
            "retention_ratio": 0.16,
            "max_skip_steps": num_steps,
        }
        caches["MagCache"] = lambda x: enable_diffusers_cache(mag_config_class(threshold=x, **mag_kwargs))
    if importlib.util.find_spec("cache_dit"):
        caches["cache-dit DBCache"] = lambda threshold: enable_cache_dit(threshold, use_taylorseer=False)
        caches["cache-dit with TaylorSeer"] = lambda threshold: enable_cache_dit(threshold, use_taylorseer=True)
    return caches
