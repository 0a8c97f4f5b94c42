"""The `warmup` study: MiniWan's warm-up density and PSNR under `"balanced"`, without and with error bounds."""

import argparse
import dataclasses
import math
import statistics
from pathlib import Path
from typing import Any

from torch import Tensor

import attnproc
from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.output import write_json
from attnproc.cli.bench.prompts import PromptSet, check_integer_flags
from attnproc.recipes.presets import build_presets
from attnproc.runtime import dense_warnings
from attnproc.tools.frames import compute_psnr, convert_to_frames
from attnproc.tools.table import Table, format_number
from benchmarks.miniwan_prompts import add_miniwan_arguments, load_miniwan_prompts


@dataclasses.dataclass
class RecipeResult:
    """One recipe's results, with one entry for each prompt. The field names are the keys in the `--json` file."""

    name: str
    warmup_density: list[float] = dataclasses.field(default_factory=list)
    psnr: list[float] = dataclasses.field(default_factory=list)


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `warmup` subcommand."""
    parser = commands.add_parser("warmup", help="MiniWan's warm-up density and PSNR under warmup_max_error")
    add = parser.add_argument
    add("--warmup-max-error", type=float, nargs="+", default=[0.01], help="the bounds of the warm-up")
    add("--max-error", type=float, help="the bound of the later steps, in the runs with a warm-up bound")
    add("--density-only", action="store_true", help="stop after the warm-up steps, and compute no PSNR")
    add("--steps", type=int, help="denoising steps; default: 20")
    add("--seed", type=int, default=0, help="the seed of the first prompt")
    add("--json", type=Path, metavar="FILE", help="also write the results to this file, after each prompt")
    add_device_argument(parser)
    add_miniwan_arguments(parser)
    parser.set_defaults(run=run_study)


def run_study(options: argparse.Namespace) -> None:
    """Generate each prompt with the attention and the step cache of "balanced" under each bound, and print a table."""
    device = resolve_device(options.device)
    check_integer_flags(options, "steps", "prompts", "grid")
    balanced = build_presets()["balanced"].with_changes(
        min_tokens=0, fuse=False, compile=False, quantize=None, vae=False, max_error=None, warmup_max_error=None
    )
    recipes = {} if options.density_only else {"no bound": balanced}
    for bound in options.warmup_max_error:
        recipes[f"{bound:g}"] = balanced.with_changes(warmup_max_error=bound, max_error=options.max_error)
    prompts, results = load_miniwan_prompts(options, device), [RecipeResult(name) for name in recipes]
    prompts.pipe.set_progress_bar_config(leave=False, disable=None)
    record = {"machine": describe_machine(device), "model": prompts.title, "seeds": list(prompts.seeds)}
    for seed in prompts.seeds:
        expected = None if options.density_only else _generate_frames(prompts, seed)
        for result, recipe in zip(results, recipes.values(), strict=True):
            _measure_generation(result, recipe, prompts, seed, expected)
        write_json(options.json, record | {"results": [dataclasses.asdict(x) for x in results]})
    print(f"{prompts.title}, {len(prompts.seeds)} prompts\n{build_table(results).to_text()}")


def build_table(results: list[RecipeResult]) -> Table:
    """Return each recipe's means, and its paired change of PSNR against the first recipe with the standard error."""
    rows = []
    for result in results:
        changes = [x - baseline for x, baseline in zip(result.psnr, results[0].psnr, strict=True)]
        standard_error = statistics.stdev(changes) / math.sqrt(len(changes)) if len(changes) > 1 else None
        psnr, change = (statistics.fmean(x) if x else None for x in (result.psnr, changes))
        numbers = [format_number(x, "{:.2f}") for x in (psnr, change, standard_error)]
        rows.append([result.name, f"{statistics.fmean(result.warmup_density):.1%}", *numbers])
    return Table(["warmup_max_error", "warm-up density", "PSNR dB", "change", "standard error"], rows)


def _generate_frames(prompts: PromptSet, seed: int, **arguments: Any) -> Tensor:
    return convert_to_frames(prompts.decode(prompts.pipe(**prompts.make_kwargs(seed), **arguments).frames))


def _measure_generation(
    result: RecipeResult, recipe: attnproc.Recipe, prompts: PromptSet, seed: int, expected: Tensor | None
) -> None:
    """Append one generation's results to `result`. Without the `expected` frames, it stops after the warm-up steps."""
    assert isinstance(recipe.processors, attnproc.SparseProcessor)
    settings = recipe.processors.settings

    def record_warmup_density(pipe: Any, step: int, timestep: Tensor, tensors: dict[str, Any]) -> dict[str, Any]:
        if step + 1 == settings.count_warmup_steps(pipe.num_timesteps):
            densities = [row.density or 1 for name, row in attnproc.report(pipe).items() if name.endswith("attn1")]
            result.warmup_density.append(statistics.fmean(densities))
            pipe._interrupt = expected is None
        return tensors

    with attnproc.optimize(prompts.pipe, recipe), dense_warnings.suppress_warnings():
        frames = _generate_frames(prompts, seed, callback_on_step_end=record_warmup_density)
    if expected is not None:
        result.psnr.append(compute_psnr(frames, expected))
