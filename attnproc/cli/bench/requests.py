"""`attnproc bench requests`: the extra time of the first request, and of each request that differs from the last."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from attnproc.checks import check_integer
from attnproc.cli.bench import architectures
from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.output import build_table_from_columns, write_json
from attnproc.cli.bench.pipeline import COMPILED, RECIPE_NAMES, STOCK, resolve_recipes
from attnproc.cli.bench.timing import measure_seconds_per_call
from attnproc.recipes import optimize

_LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `requests` subcommand."""
    parser = commands.add_parser("requests", help="time what a new size, prompt length, batch or LoRA adds")
    add = parser.add_argument
    add("--model", choices=architectures.MODELS, default="z-image", help="a real architecture with random weights")
    add("--recipe", nargs="+", default=[COMPILED, "balanced"], help=f"{', '.join(RECIPE_NAMES)}, or saved recipe files")
    add("--layers", type=int, help="build only this many blocks")
    add("--steps", type=int, default=4, help="denoising steps of each request")
    add("--size", type=int, nargs="+", metavar="N", help="[FRAMES] HEIGHT WIDTH of the first request")
    add_device_argument(parser)
    add("--json", type=Path, metavar="FILE", help="also write the results to this file, after each column")
    parser.set_defaults(run=run_benchmark)


def run_benchmark(options: argparse.Namespace) -> None:
    """Run the requests under each recipe in two new processes: with empty compiler caches, and with the first's.

    Raises:
        ValueError: If a flag is invalid, or if a process fails.
    """
    device = resolve_device(options.device)
    for name in ("layers", "steps"):
        check_integer(f"--{name}", 1 if getattr(options, name) is None else getattr(options, name), 1, 10_000)
    settings = {name: getattr(options, name) for name in ("model", "layers", "steps", "size")}
    record: dict[str, Any] = {"machine": describe_machine(device), **settings, "results": {}}
    write_json(options.json, record)
    for name in resolve_recipes(options.recipe):
        with tempfile.TemporaryDirectory() as cache_directory:
            for cache_state in ("cold",) if name == STOCK else ("cold", "warm"):
                arguments = {**settings, "recipe": name, "device": str(device)}
                record["results"][f"{name}, {cache_state}"] = _run_child(arguments, Path(cache_directory))
                write_json(options.json, record)
    results = record["results"]
    columns = {"request": list(next(iter(results.values())))}
    columns |= {title: [f"{a - b:+.2f} ({b:.2f})" for a, b in times.values()] for title, times in results.items()}
    print(f"{options.model}, {record['machine']['device']}\n{build_table_from_columns(columns).to_text()}")
    print("Each request runs twice. A cell gives the extra seconds of the first run, and the second run's in brackets.")


def measure_requests(
    model: str, recipe: str, device: str, steps: int, layers: int | None, size: list[int] | None
) -> dict[str, tuple[float, float]]:
    """Return the seconds of the first and second run of each request. The very first includes `optimize`."""
    options = argparse.Namespace(model=model, size=size, layers=layers, steps=steps, seed=0, offload=False)
    prompt_set, resolved_recipe = (
        architectures.build_prompt_set(options, torch.device(device)),
        resolve_recipes([recipe]),
    )
    pipe, times = prompt_set.pipe, {}
    pipe.set_progress_bar_config(disable=True)

    def measure_seconds(function: Any, *args: Any, **kwargs: Any) -> float:
        """Return the wall-clock seconds of one call of `function`, including its work on the device."""
        return measure_seconds_per_call(lambda: function(*args, **kwargs), 1, torch.device(device))

    optimize_seconds = measure_seconds(optimize, pipe, resolved_recipe[recipe])
    for name, kwargs in _generate_requests(pipe.transformer, prompt_set.make_kwargs(0)):
        times[name] = measure_seconds(pipe, **kwargs) + optimize_seconds, measure_seconds(pipe, **kwargs)
        optimize_seconds = 0
    return times


def _generate_requests(transformer: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each request's name and the pipeline's arguments. Between them, it changes the LoRAs of `transformer`."""
    yield "first request", kwargs
    yield "new size", kwargs | {"height": kwargs["height"] // 64 * 48}
    prompts = {name: x for name, x in kwargs.items() if name in ("prompt_embeds", "negative_prompt_embeds")}
    shortened = {name: [x[0][:77]] if isinstance(x, list) else x[:, :77] for name, x in prompts.items()}
    yield "new prompt length", kwargs | shortened
    embeddings = {name: x for name, x in kwargs.items() if name.endswith("embeds")}
    doubled = {name: 2 * x if isinstance(x, list) else torch.cat([x, x]) for name, x in embeddings.items()}
    yield "batch of 2", kwargs | doubled
    if find_spec("peft") is None:
        return
    from peft import LoraConfig

    transformer.add_adapter(LoraConfig(r=32, target_modules=_LORA_TARGETS), "first")
    yield "first LoRA", kwargs
    transformer.set_adapters(["first"], [0.7])
    yield "new LoRA strength", kwargs
    transformer.add_adapter(LoraConfig(r=64, target_modules=_LORA_TARGETS), "second")
    yield "another LoRA", kwargs


def _run_child(arguments: dict[str, Any], cache_directory: Path) -> dict[str, list[float]]:
    """Return the result of `measure_requests` in a new process whose compiler caches are in `cache_directory`."""
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    environment = os.environ | {name: str(cache_directory / name) for name in names}
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if child.returncode:
        raise ValueError(f"the requests failed under {arguments['recipe']}: {child.stderr.strip()[-400:]}")
    return json.loads(child.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(measure_requests(**json.loads(sys.argv[1]))))
