"""`attnproc compare`: generates with the stock pipeline and under each recipe, and saves the results and a report."""

import argparse
import functools
import gc
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from attnproc.checks import check_integer, check_number, suggest_name
from attnproc.cli.bench.machine import add_device_argument, resolve_device
from attnproc.cli.compare import inputs, loading
from attnproc.cli.compare.output import REPORT_NAME, OutputDirectory
from attnproc.cli.system import DTYPES, get_system_info
from attnproc.errors import summarize_error
from attnproc.recipes import Recipe, load
from attnproc.recipes.presets import PRESET_NAMES, build_presets
from attnproc.tools.compare import STOCK, CandidateRunner, Comparison
from attnproc.tools.pipelines import Generation


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `compare` subcommand."""
    parser = commands.add_parser("compare", help="generate with a model, stock and under each recipe, and compare")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a diffusers pipeline or modular pipeline: its Hub name or its directory")
    recipe_help = f"{', '.join(PRESET_NAMES)}, or files from attnproc.save (default: balanced)"
    add("--recipe", nargs="+", action="extend", help=recipe_help)
    add("--set", help="change every recipe, as in sparsity=0.9 compile=false", **inputs.ASSIGNMENT_FLAG_OPTIONS)
    add("--skip-errors", action="store_true", help="do not measure attention errors, which takes one more generation")
    inputs.add_arguments(parser)
    loading.add_arguments(parser)
    add_device_argument(parser)
    add = parser.add_argument_group("output").add_argument
    add("--output", type=Path, default=Path("results"), metavar="DIRECTORY", help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace the files of an earlier run")
    add("--fps", type=float, default=16, help="the frame rate of the saved videos (default: %(default)s)")
    parser.set_defaults(run=run_comparison)


def run_comparison(options: argparse.Namespace) -> None:
    """Validate the flags, load the model, and measure stock and each recipe. The files are updated after each.

    Raises:
        ValueError: If a flag is invalid, or if the model cannot be loaded or fails without attnproc.
        SystemExit: With status 1 after the last recipe, if a recipe failed.
    """
    check_integer("--seed", options.seed, 0, 2**64 - 1)
    if not check_number("--fps", options.fps, 1000):
        raise ValueError("--fps must be positive, got 0")
    device, recipe_names = resolve_device(options.device), options.recipe or ["balanced"]
    recipes = _resolve_recipes(recipe_names, dict(options.set))
    arguments = inputs.read_arguments(options)
    output = OutputDirectory(options.output, [STOCK, *recipes], options.fps)
    output.check_writable(options.overwrite, [*recipe_names, *options.image, *filter(None, [options.tensors])])

    warnings_by_stage: dict[str, list[str]] = {}
    with _record_warnings(warnings_by_stage, "loading"):
        pipe = loading.load_pipeline(options, device)
        generation = Generation(pipe, inputs.adapt_arguments(pipe, arguments, options.seed, device))
        decode = functools.partial(inputs.move_latent_channels, pipe)
        runner = CandidateRunner(generation, decode, measure_error=not options.skip_errors)
        for name, recipe in recipes.items():
            with loading.convert_errors(f"--recipe {name}"):
                runner.check_candidate(recipe)

    results, failures = Comparison(), dict[str, str]()
    report = _describe_run(options, pipe, device) | {"warnings": warnings_by_stage, "failures": failures}
    for index, (name, recipe) in enumerate({STOCK: Recipe(processors=None), **recipes}.items(), 1):
        label = f"{index}/{len(recipes) + 1} {name}"
        print(label, file=sys.stderr, flush=True)
        try:
            with _record_warnings(warnings_by_stage, name):
                results[name] = runner.measure_candidate(recipe, label, results.get(STOCK))
        except Exception as error:
            if name == STOCK:
                raise ValueError(f"the stock pipeline failed: {summarize_error(error)}") from None
            failures[name] = traceback.format_exc()
            print(f"attnproc: {name} failed: {summarize_error(error)}", file=sys.stderr)
        gc.collect()
        if name == STOCK:  # Another run may have written to the directory in the meantime.
            output.check_writable(options.overwrite)
        output.save_results(results, report)
    _print_results(results, options.output)
    if failures:
        sys.exit(f"attnproc: {', '.join(failures)} failed. {options.output / REPORT_NAME} has the traceback.")


def _resolve_recipes(names: list[str], changes: dict[str, Any]) -> dict[str, Recipe]:
    """Return each preset or recipe file in `names` with `changes`, under the preset's name or the file's stem."""
    presets, recipes = build_presets(), dict[str, Recipe]()
    for name in names:
        if name not in presets and not Path(name).is_file():
            hint = "" if Path(name).suffix else suggest_name(name, presets)
            raise ValueError(f"--recipe: {name!r} is neither a preset nor a file{hint}")
        with loading.convert_errors("--recipe"):
            recipe = presets.get(name) or load(name)
        if (stem := Path(name).stem) in (STOCK, "loading", *recipes):
            raise ValueError(f"--recipe: the name {stem!r} is already in use. Rename the file, or list it only once.")
        with loading.convert_errors(f"--set, for the recipe {name}"):
            recipes[stem] = recipe.with_changes(**changes)
    return recipes


def _describe_run(options: argparse.Namespace, pipe: Any, device: torch.device) -> dict[str, Any]:
    """Return the part of the report that describes the machine, the flags and the pipeline."""
    flags = {name: value for name, value in vars(options).items() if name != "run"}
    flags |= {"set": dict(options.set), "argument": dict(options.argument), "output": str(options.output)}
    dtype_names: dict[object, str] = {dtype: name for name, dtype in DTYPES.items()}
    components = {
        name: {"class": type(component).__name__, "dtype": dtype_names.get(getattr(component, "dtype", None))}
        for name, component in pipe.components.items()
        if component is not None
    }
    pipeline = {"class": type(pipe).__name__, "components": components}
    return {"system": get_system_info(device), "flags": flags, "pipeline": pipeline}


@contextmanager
def _record_warnings(warnings_by_stage: dict[str, list[str]], stage: str) -> Iterator[None]:
    """List the distinct warnings of this context, including those that diffusers logs, in `warnings_by_stage[stage]`.

    Python warnings are printed on one line each.
    """
    messages = warnings_by_stage[stage] = []

    def add_message(text: str, should_print: bool) -> None:
        """Store `text` on one line unless it is a duplicate, and print it to stderr if `should_print` is set."""
        if (text := " ".join(text.split())) not in messages:
            messages.append(text)
            if should_print:
                tqdm.write(f"warning: {text}", sys.stderr)

    class LogHandler(logging.Handler):
        """Adds the messages of diffusers' logger to the recorded warnings."""

        def emit(self, record: logging.LogRecord) -> None:
            """Store the message of `record` without printing it."""
            add_message(record.getMessage(), should_print=False)

    logger, handler = logging.getLogger("diffusers"), LogHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: add_message(str(message), should_print=True)
            yield
    finally:
        logger.removeHandler(handler)


def _print_results(results: Comparison, output_directory: Path) -> None:
    """Print the table, and what ran under each recipe."""
    print(results)
    for name, result in results.items():
        if name != STOCK and result.setup is not None:
            print(f"\n{name}:{result.setup['summary'].removeprefix('attnproc:')}")
    print(f"\nSaved the results and {REPORT_NAME} in {output_directory}.")
