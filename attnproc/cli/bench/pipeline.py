"""`attnproc bench pipeline`: times whole generations with the stock pipeline and under each recipe."""

import argparse
import copy
import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnproc.checks import check_integer, check_number
from attnproc.cli.bench import architectures, prompts
from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.output import build_table_from_columns, write_json
from attnproc.cli.bench.prompts import PromptSet
from attnproc.cli.bench.shapes import get_compute_dtype
from attnproc.cli.bench.timing import ResultRow, record_failure
from attnproc.internals.accelerate import get_accelerate_hook
from attnproc.internals.diffusers import get_execution_device
from attnproc.models.selection import find_denoisers
from attnproc.processors import SparseClusterProcessor, SparseSVGProcessor
from attnproc.recipes import Recipe, load, optimize
from attnproc.recipes.compiling import find_repeated_blocks
from attnproc.recipes.presets import PRESET_NAMES, build_presets
from attnproc.recipes.setup import Setup
from attnproc.runtime.steps import summarize_steps
from attnproc.tools.frames import compute_psnr, convert_to_frames
from attnproc.tools.pipelines import Generation
from attnproc.tools.report import report
from attnproc.tools.table import MISSING, Table, format_number
from attnproc.tools.timing import adapt_for_untimed_run, run_untimed, time_generation

STOCK, COMPILED, FEWER_STEPS = "stock", "compiled", "fewer"
RECIPE_NAMES = (STOCK, COMPILED, "svg", "cluster", *PRESET_NAMES, FEWER_STEPS)


@dataclasses.dataclass
class PipelineResult:
    """The measurements of one recipe, with times averaged over the prompts. The field names are the `--json` keys.

    Attributes:
        name: The recipe's name.
        seconds: The time of one generation.
        full_seconds: With `--layers`, `seconds` extrapolated to the model with all its blocks.
        vae_seconds: The part of either time that is spent in `vae.decode`.
        block_seconds: The total time in each transformer block, by block index.
        forwards: The number of transformer forwards that ran the blocks, which excludes those that the cache skipped.
        set_up_seconds: The extra time of the first generation, including any compilation that was not cached. It is
            known only if the untimed run did not have to be shortened.
        peak_memory: The peak number of bytes allocated on the accelerator.
        psnr: The PSNR against the stock pipeline for each prompt, or None where the outputs are equal.
        ran: A summary of the dense, sparse and skipped steps and of the sparse backends.
        note: The optimizations that were not applied, or the exception if the recipe failed.
    """

    name: str
    seconds: float | None = None
    full_seconds: float | None = None
    vae_seconds: float | None = None
    block_seconds: list[float] = dataclasses.field(default_factory=list)
    forwards: int | None = None
    set_up_seconds: float | None = None
    peak_memory: int | None = None
    psnr: list[float | None] = dataclasses.field(default_factory=list)
    ran: str = ""
    note: str = ""


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `pipeline` subcommand."""
    parser = commands.add_parser("pipeline", help="time whole generations, VAE included, stock and under each recipe")
    add_recipe_arguments(parser)
    add = parser.add_argument_group("a real architecture with random weights").add_argument
    add("--model", choices=architectures.MODELS, help="default: wan-1.3b, or small on a CPU")
    add("--layers", type=int, help="build only this many blocks (at least 2), and extrapolate the time to all")
    prompts.add_size_arguments(parser)
    parser.set_defaults(run=run_benchmark)


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that do not depend on which model `compare_recipes` runs."""
    add, default_recipes = parser.add_argument, [COMPILED, "svg", *PRESET_NAMES, FEWER_STEPS]
    add("--recipe", nargs="+", default=default_recipes, help=f"{', '.join(RECIPE_NAMES)}, or saved recipe files")
    add("--steps", type=int, help="denoising steps; default: set by the model, 50 for most")
    add("--guidance", type=float, help="the guidance scale; 1 disables guidance, except for z-image, where 0 does")
    add("--seed", type=int, default=0, help="the seed of the first prompt")
    add_device_argument(parser)
    add("--json", type=Path, metavar="FILE", help="also write the results to this file, after each row")


def run_benchmark(options: argparse.Namespace) -> None:
    """Validate the flags, and compare the recipes on a `--model` with random weights."""
    device, recipes = resolve_device(options.device), resolve_recipes(options.recipe)
    prompts.check_integer_flags(options, "steps", "size")
    options.model = options.model or ("small" if device.type == "cpu" else "wan-1.3b")
    if options.layers is not None:
        if options.model == "flux":
            raise ValueError("--layers: cannot be used with --model flux, which has two types of block")
        check_integer("--layers", options.layers, 2, architectures.MODELS[options.model].shape.num_layers)
    compare_recipes(options, device, recipes, architectures.build_prompt_set)


def resolve_recipes(names: list[str]) -> dict[str, Recipe]:
    """Return the stock recipe, followed by the recipe for each of `names`, which are `RECIPE_NAMES` or file paths.

    Raises:
        ValueError: If a name is neither.
    """
    builtin_recipes = build_presets() | {
        STOCK: Recipe(processors=None),
        COMPILED: Recipe(processors=None, compile=True),
        FEWER_STEPS: Recipe(processors=None),
        "svg": Recipe(processors=SparseSVGProcessor()),
        "cluster": Recipe(processors=SparseClusterProcessor()),
    }
    try:
        return {name: builtin_recipes.get(name) or load(name) for name in (STOCK, *names)}
    except OSError as error:
        raise ValueError(f"--recipe takes {', '.join(RECIPE_NAMES)} or a file: {error}") from None


def compare_recipes(
    options: argparse.Namespace,
    device: torch.device,
    recipes: dict[str, Recipe],
    load_prompt_set: Callable[[argparse.Namespace, torch.device], PromptSet],
) -> None:
    """Generate every prompt under each recipe, print the table, and write the `--json` file.

    Args:
        options: The parsed flags, including those of `add_recipe_arguments`.
        device: The device to generate on.
        recipes: The result of `resolve_recipes`.
        load_prompt_set: Loads the pipeline. It is called after the flags are validated, because it can be slow.

    Raises:
        ValueError: If a flag is invalid or the stock pipeline fails. Any other recipe's failure is shown in its row.
    """
    if options.guidance is not None:
        check_number("--guidance", options.guidance)
    record: dict[str, Any] = {"machine": describe_machine(device), "results": []}
    write_json(options.json, record)
    prompt_set = load_prompt_set(options, device)
    prompt_set.pipe.set_progress_bar_config(leave=False, disable=None)
    record |= {"model": prompt_set.title, "seeds": list(prompt_set.seeds)}
    guidance = {} if options.guidance is None else {prompt_set.guidance_argument: options.guidance}
    generations = [Generation(prompt_set.pipe, prompt_set.make_kwargs(seed) | guidance) for seed in prompt_set.seeds]

    results: list[PipelineResult] = []
    reference_frames = None if prompt_set.has_random_weights else list[Tensor]()
    for name, recipe in recipes.items():
        recipe_generations = _reduce_steps(generations, results) if name == FEWER_STEPS else generations
        if recipe_generations is None:
            continue
        if name == FEWER_STEPS:
            name = f"stock at {recipe_generations[0].get_num_steps()} steps"
        result, row = PipelineResult(name), ResultRow(name)
        vae_dtype = get_compute_dtype(device) if name == COMPILED else None
        with record_failure(row), _cast_vae(prompt_set.pipe, vae_dtype):
            _measure_recipe(result, recipe, prompt_set, recipe_generations, reference_frames)
        if row.failure and name == STOCK:
            raise ValueError(f"the stock pipeline failed: {row.failure}")
        if row.failure:
            result = PipelineResult(name, note=f"FAILED: {row.failure}")
        elif prompt_set.layer_counts and result.seconds:
            result.full_seconds = result.seconds + _estimate_missing_seconds(result, *prompt_set.layer_counts)
        results.append(result)
        record["results"].append(dataclasses.asdict(result))
        write_json(options.json, record)
        gc.collect()
    _print_results(results, prompt_set, record["machine"]["device"])


def build_table(results: list[PipelineResult], num_full_layers: int | None) -> Table:
    """Return the results as a table without empty columns. `num_full_layers` labels the extrapolated columns."""

    def format_time_columns(field: str, prefix: str) -> dict[str, list[str]]:
        """Return a column with `field` of each result, and columns with its speed-ups against the two baselines."""
        seconds = {x.name: getattr(x, field) for x in results}
        columns = {f"{prefix}s": [format_number(x, "{:.2f}") for x in seconds.values()]}
        for baseline in (STOCK, COMPILED):
            speedups = [seconds[baseline] / x if x and seconds.get(baseline) else None for x in seconds.values()]
            columns[f"{prefix}vs {baseline}"] = [format_number(x, "{:.2f}x") for x in speedups]
        return columns

    psnr_values = [[math.inf if x is None else x for x in result.psnr] for result in results]
    columns = {
        "recipe": [x.name for x in results],
        **format_time_columns("seconds", ""),
        **format_time_columns("full_seconds", f"{num_full_layers} layers: "),
        "without VAE s": [
            format_number(x.vae_seconds and (x.full_seconds or x.seconds or 0) - x.vae_seconds, "{:.2f}")
            for x in results
        ],
        "VAE s": [format_number(x.vae_seconds, "{:.2f}") for x in results],
        "forwards": [format_number(x.forwards, "{}") for x in results],
        "setup s": [format_number(x.set_up_seconds, "{:.1f}") for x in results],
        "peak GB": [format_number(x.peak_memory and x.peak_memory / 1e9, "{:.2f}") for x in results],
        "PSNR dB": [format_number(statistics.fmean(x) if x else None, "{:.1f}") for x in psnr_values],
        "min PSNR": [format_number(min(x, default=None), "{:.1f}") for x in psnr_values],
        "note": [x.note or MISSING for x in results],
    }
    return build_table_from_columns(columns)


def _print_results(results: list[PipelineResult], prompt_set: PromptSet, device_name: str) -> None:
    """Print the table, each recipe's step summary, and notes on random weights and extrapolated columns."""
    num_full_layers = prompt_set.layer_counts[1] if prompt_set.layer_counts else None
    print(f"{prompt_set.title}, {device_name}\n{build_table(results, num_full_layers).to_text()}")
    for result in results:
        if result.ran:
            print(f"{result.name}: {result.ran}")
    if prompt_set.has_random_weights:
        print(
            "Random weights, no text encoder. The step cache has a fixed schedule, so its time holds for any weights."
        )
    if num_full_layers:
        print(
            f"The {num_full_layers}-layer columns are calculated: each missing block counts as the mean time of the "
            "measured blocks after the first."
        )


def _estimate_missing_seconds(result: PipelineResult, num_built_layers: int, num_full_layers: int) -> float:
    """Estimate the time of the blocks that were not built, from the mean of the built ones after the first."""
    later_block_seconds = result.block_seconds[1 - num_built_layers :]  # Refiner blocks may precede the main stack.
    return (num_full_layers - 1 - len(later_block_seconds)) * statistics.fmean(later_block_seconds)


def _measure_recipe(
    result: PipelineResult,
    recipe: Recipe,
    prompt_set: PromptSet,
    generations: list[Generation],
    reference_frames: list[Tensor] | None,
) -> None:
    """Compile `recipe` in an untimed run, time `generations` under it, and store the measurements in `result`.

    `reference_frames` holds the stock output for each generation, and is filled by the first call. If it is None, no
    PSNR is computed.
    """
    pipe, seconds, peak_bytes = prompt_set.pipe, [], []
    with Setup(pipe, adapt_for_untimed_run(recipe)):
        untimed_run_seconds = getattr(run_untimed(generations[0], result.name), "seconds", None)
    with optimize(pipe, recipe) as setup, _record_timestamps(pipe) as (block_timestamps, vae_timestamps):
        for index, generation in enumerate(generations):
            timing = time_generation(generation, result.name)
            seconds.append(timing.seconds)
            peak_bytes.append(timing.peak_memory or 0)
            if reference_frames is not None:
                frames = convert_to_frames(prompt_set.decode(timing.output))
                if index == len(reference_frames):
                    reference_frames.append(frames)
                else:
                    psnr_db = compute_psnr(frames, reference_frames[index])
                    result.psnr.append(None if psnr_db == math.inf else psnr_db)
            del timing
        layers = report(pipe)
    if layers.steps:
        backends = dict.fromkeys(x.backend for x in layers.values() if x.sparse_calls)
        result.ran = summarize_steps(layers.steps) + "".join(f" Sparse layers ran on {x}." for x in backends)
        if layers.density is not None:
            result.ran += f" Their mean density in the last generation was {layers.density:.1%}."
    if untimed_run_seconds is not None and not generations[0].get_short_run_arguments():
        result.set_up_seconds = max(untimed_run_seconds - seconds[0], 0)
    result.seconds, result.peak_memory = statistics.fmean(seconds), max(peak_bytes) or None
    result.note = "; ".join(setup.skipped)
    result.vae_seconds = _sum_interval_seconds(vae_timestamps) / len(generations) or None
    result.block_seconds = [_sum_interval_seconds(timestamps) / len(generations) for timestamps in block_timestamps]
    result.forwards = len(block_timestamps[0]) // 2 // len(generations) if block_timestamps else None


def _reduce_steps(generations: list[Generation], results: list[PipelineResult]) -> list[Generation] | None:
    """Return `generations` with as many steps as "balanced" computed, or else as the last result that skipped steps.

    Returns None if no result skipped a step, or if the pipeline's number of steps cannot be changed.
    """
    stock_forwards = results[0].forwards or 0
    forward_counts = {x.name: x.forwards for x in results if x.forwards and x.forwards < stock_forwards}
    if not forward_counts or not (num_steps := generations[0].get_num_steps()):
        return None
    num_steps = round(num_steps * forward_counts.get("balanced", list(forward_counts.values())[-1]) / stock_forwards)
    return [Generation(x.pipe, x.arguments | {"num_inference_steps": num_steps}) for x in generations]


@contextmanager
def _cast_vae(pipe: Any, dtype: torch.dtype | None) -> Iterator[None]:
    """Temporarily replace `pipe.vae` with a copy in `dtype`, unless `dtype` is None or the VAE is offloaded."""
    vae = getattr(pipe, "vae", None)
    if vae is None or dtype in (None, vae.dtype) or get_accelerate_hook(vae):
        yield
        return
    pipe.vae = copy.deepcopy(vae).to(dtype)
    try:
        yield
    finally:
        pipe.vae = vae


@contextmanager
def _record_timestamps(pipe: Any) -> Iterator[tuple[list[list[Any]], list[Any]]]:
    """Record a timestamp before and after each call of a transformer block and of `vae.decode`.

    A timestamp is a float on a CPU and a `torch.Event` on an accelerator.

    Yields:
        A list of timestamps for each block index, shared by all denoisers of `pipe`, and the list for the VAE.
    """
    device, block_timestamps, vae_timestamps = get_execution_device(pipe) or pipe.device, list[list[Any]](), list[Any]()

    def take_timestamp() -> Any:
        """Return `time.perf_counter()` on a CPU, and a recorded timing event on any other device."""
        if device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(device, enable_timing=True)
        event.record()
        return event

    with ExitStack() as hooks:
        for model in find_denoisers(pipe).values():
            for index, block in enumerate(find_repeated_blocks(model)):
                if index == len(block_timestamps):
                    block_timestamps.append([])
                for register in (block.register_forward_pre_hook, block.register_forward_hook):
                    hooks.enter_context(register(lambda *_, i=index: block_timestamps[i].append(take_timestamp())))
        if (vae := getattr(pipe, "vae", None)) is not None:

            def decode(*args: Any, **kwargs: Any) -> Any:
                """Call the VAE's original `decode` between two timestamps."""
                vae_timestamps.append(take_timestamp())
                output = type(vae).decode(vae, *args, **kwargs)
                vae_timestamps.append(take_timestamp())
                return output

            vae.decode = decode
            hooks.callback(delattr, vae, "decode")
        yield block_timestamps, vae_timestamps


def _sum_interval_seconds(timestamps: list[Any]) -> float:
    """Return the total duration of the intervals in `timestamps`, in which starts and ends alternate."""
    intervals = zip(timestamps[::2], timestamps[1::2], strict=False)
    return sum(end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3 for start, end in intervals)
