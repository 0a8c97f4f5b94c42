"""The `quality` study: compares each method with exact attention, by PSNR and by the error of single calls."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import torch

from attnproc.call import Call
from attnproc.checks import check_integer
from attnproc.cli.bench import prompts
from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.output import write_json
from attnproc.layout import TokenLayout
from attnproc.saving import replace_atomically
from attnproc.tools.plotting import create_figure
from benchmarks import activations, generations, synthetic_heads, vit
from benchmarks.checkpoint_prompts import add_checkpoint_arguments, load_checkpoint_prompts
from benchmarks.errors import MissingDependencyError
from benchmarks.method_configs import METHODS, MethodConfig, build_method_configs
from benchmarks.miniwan_prompts import add_miniwan_arguments, load_miniwan_prompts

# For each metric (the value of `--yardstick`), the flags that it reads and that some other metric ignores.
_FLAGS_BY_METRIC = {
    "psnr": ("steps", "seed", "plot", "miniwan", "prompts", "grid", "checkpoint", "prompt", "size", "offload"),
    "vit": ("vit", "vit_grid"),
    "twin": ("vit", "vit_grid"),
    "vjepa": ("vjepa",),
    "heads": ("grid", "seed"),
}
_DEFAULT_METRICS = ("psnr", "vit")


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `quality` subcommand."""
    parser = commands.add_parser("quality", help="each method's PSNR on a whole model, and its error in single calls")
    add = parser.add_argument
    add("--yardstick", choices=_FLAGS_BY_METRIC, help="the metric; default: psnr and vit, or psnr with --checkpoint")
    add("--method", nargs="+", choices=METHODS, help="default: all that are installed; a precision is a dense method")
    sparsity_help = "fractions of blocks to skip, or 'default' for the method's default; default: 0.75 0.9"
    add("--sparsity", nargs="+", type=_parse_sparsity, default=[0.75, 0.9], help=sparsity_help)
    add("--precision", default="auto", help="the precision of the sparse methods")
    add("--backend", default="auto", help="the backend of every method")
    add("--steps", type=int, help="denoising steps; default: 20 for MiniWan, else the pipeline's default")
    add("--seed", type=int, default=0, help="the seed of the first prompt, or of the synthetic heads")
    add_device_argument(parser)
    add("--json", type=Path, metavar="FILE", help="also write the results to this file, after each row")
    add("--plot", type=Path, metavar="FILE", help="plot PSNR against attention time, as .png, .svg or .pdf")
    add_miniwan_arguments(parser)
    add_checkpoint_arguments(parser)
    add = parser.add_argument_group("a pretrained vision transformer").add_argument
    add(
        "--vit", metavar="NAME", help=f"its name on the Hugging Face Hub, or its directory; default: {vit.VIT_MODEL_ID}"
    )
    add("--vit-grid", type=int, nargs=2, metavar=("ROWS", "COLUMNS"), help="in patches; default: 72 112, twin: 64 64")
    add("--vjepa", metavar="NAME", help=f"like --vit, for --yardstick vjepa; default: {vit.VJEPA_MODEL_ID}")
    parser.set_defaults(run=run_study)


def run_study(options: argparse.Namespace) -> None:
    """Measure every selected method with the metric that `--yardstick` names, and print a table."""
    _check_flags(options)
    device = resolve_device(options.device)
    configs = build_method_configs(options, device)
    record: dict[str, Any] = {"machine": describe_machine(device), "results": [], "skipped": {}}
    write_json(options.json, record)
    if options.yardstick == "heads":
        _report_synthetic_heads(options, record, configs, device)
    elif options.yardstick == "twin":
        grid = options.vit_grid or vit.EDITING_GRID
        fixture = vit.load_vit(options.vit or vit.VIT_MODEL_ID, grid, device, with_edited_copy=True)
        _report_layer_errors(options, record, configs, fixture)
    elif options.yardstick == "vjepa":
        _report_layer_errors(options, record, configs, vit.load_vjepa(options.vjepa or vit.VJEPA_MODEL_ID, device))
    else:
        _report_default_metrics(options, record, configs, device)


def _report_default_metrics(
    options: argparse.Namespace, record: dict, configs: list[MethodConfig], device: torch.device
) -> None:
    """Report "vit", "psnr" or both. If the ViT cannot be loaded and no flag selects it, only "psnr" is reported."""
    metrics = (options.yardstick,) if options.yardstick else _DEFAULT_METRICS
    if options.checkpoint and not _list_given_flags(options, "vit"):
        metrics = ("psnr",)
    prompt_set = _load_prompt_set(options, device) if "psnr" in metrics else None
    if "vit" in metrics:
        try:
            fixture = vit.load_vit(options.vit or vit.VIT_MODEL_ID, options.vit_grid or vit.VIT_GRID, device)
        except MissingDependencyError as error:
            if options.vit or prompt_set is None:
                raise
            record["skipped"]["vit"] = str(error)
            print(f"Skipping --yardstick vit: {error}", flush=True)
        else:
            _report_layer_errors(options, record, configs, fixture)
    if prompt_set is not None:
        _report_psnr(options, record, configs, prompt_set, device)


def _load_prompt_set(options: argparse.Namespace, device: torch.device) -> prompts.PromptSet:
    """Load `--checkpoint` if it is given and MiniWan otherwise, and reject the flags of the other."""
    if options.checkpoint is None:
        prompts.reject_flags(options, ("prompt", "size", "offload"), "requires --checkpoint")
        return load_miniwan_prompts(options, device)
    prompts.reject_flags(options, ("grid", "prompts", "miniwan"), "cannot be used with --checkpoint")
    return load_checkpoint_prompts(options, device)


def _report_layer_errors(
    options: argparse.Namespace, record: dict, configs: list[MethodConfig], fixture: vit.VisionModelFixture
) -> None:
    """Measure and report the errors in the layers of `fixture`. Without `--method`, omit methods that stay dense."""
    configs = [x for x in configs if options.method or activations.supports_layout(x, fixture.layout)]
    _report_errors(options, record, fixture.title, activations.measure_model(configs, fixture))


def _report_synthetic_heads(
    options: argparse.Namespace, record: dict, configs: list[MethodConfig], device: torch.device
) -> None:
    """Measure and report each method's error on each synthetic head."""
    grid = options.grid or synthetic_heads.GRID
    named_calls = (
        (name, Call(q=q.to(device), k=k.to(device), v=v.to(device), scale=q.shape[3] ** -0.5))
        for name, (q, k, v) in synthetic_heads.iterate_heads(grid, options.seed)
    )
    rows = activations.measure_calls(configs, named_calls, TokenLayout(grid))
    _report_errors(options, record, f"Synthetic RoPE heads, grid {'x'.join(map(str, grid))}", rows)


def _report_errors(options: argparse.Namespace, record: dict, title: str, rows: list[activations.MethodErrors]) -> None:
    """Print `rows` as a table, add them to `record` under the metric's name, and write the `--json` file."""
    record[options.yardstick or "vit"] = {"model": title, "results": [dataclasses.asdict(row) for row in rows]}
    write_json(options.json, record)
    table = activations.build_table(rows).to_text()
    print(f"{title}, {record['machine']['device']}\n{table}\n{activations.CAPTION}\n", flush=True)


def _report_psnr(
    options: argparse.Namespace,
    record: dict,
    configs: list[MethodConfig],
    prompt_set: prompts.PromptSet,
    device: torch.device,
) -> None:
    """Measure each method's PSNR on `prompt_set`, print the table, and write the `--json` and `--plot` files."""
    prompt_set.pipe.set_progress_bar_config(leave=False, disable=options.checkpoint is None)
    record |= {"model": prompt_set.title, "seeds": list(prompt_set.seeds)}
    scores = []
    for score in generations.measure_generations(configs, prompt_set, device):
        scores.append(score)
        record["results"].append(dataclasses.asdict(score))
        write_json(options.json, record)
    title = f"{prompt_set.title}, {len(prompt_set.seeds)} prompts, {record['machine']['device']}"
    print(f"{title}\n{generations.build_table(scores).to_text()}")
    if options.checkpoint is None:
        print("MiniWan only ranks methods. Its PSNR is not a released model's, and it is too small to show a speed-up.")
    if options.plot:
        with replace_atomically(options.plot) as temporary_path:
            generations.plot_scores(scores, title).savefig(temporary_path)


def _parse_sparsity(text: str) -> float | None:
    """Parse a value of `--sparsity`. "default" gives None, which selects each method's default."""
    return None if text == "default" else float(text)


def _list_given_flags(options: argparse.Namespace, metric: str) -> list[str]:
    """Return the flags in `_FLAGS_BY_METRIC[metric]` that were given on the command line."""
    return [f"--{name.replace('_', '-')}" for name in _FLAGS_BY_METRIC[metric] if getattr(options, name)]


def _check_flags(options: argparse.Namespace) -> None:
    """Raise `ValueError` now for flags that would otherwise be ignored, or would fail only after the generations."""
    prompts.check_integer_flags(options, "steps", "prompts", "grid", "size")
    for num_patches in options.vit_grid or ():
        if check_integer("--vit-grid", num_patches, 2, 512) % 2:
            raise ValueError(f"--vit-grid takes even numbers, because the image is a 2 x 2 collage; got {num_patches}")
    metrics = [options.yardstick] if options.yardstick else _DEFAULT_METRICS
    given_flags = {flag for metric in _FLAGS_BY_METRIC for flag in _list_given_flags(options, metric)}
    used_flags = {flag for metric in metrics for flag in _list_given_flags(options, metric)}
    if unused_flags := sorted(given_flags - used_flags):
        raise ValueError(f"{', '.join(unused_flags)}: cannot be used with --yardstick {' or '.join(metrics)}")
    if options.plot:
        if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
            raise ValueError(f"--plot must be a .png, .svg or .pdf file in an existing directory, got {options.plot}")
        try:
            create_figure()
        except ImportError as error:
            raise ValueError(f"--plot: {error}") from None
