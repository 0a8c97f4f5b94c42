"""The `pipeline` study: the PSNR of each recipe against the stock pipeline, on MiniWan."""

import argparse

from attnproc.cli.bench.machine import resolve_device
from attnproc.cli.bench.pipeline import add_recipe_arguments, compare_recipes, resolve_recipes
from attnproc.cli.bench.prompts import check_integer_flags
from benchmarks.miniwan_prompts import add_miniwan_arguments, load_miniwan_prompts


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `pipeline` subcommand."""
    parser = commands.add_parser("pipeline", help="the PSNR of each recipe against the stock pipeline, on MiniWan")
    add_recipe_arguments(parser)
    parser.add_argument("--model", choices=["miniwan"], help="`attnproc bench pipeline` runs the other models")
    add_miniwan_arguments(parser)
    parser.set_defaults(run=run_study, steps=50)


def run_study(options: argparse.Namespace) -> None:
    """Generate MiniWan's prompts under each `--recipe`, and print the PSNR and time of each."""
    device, recipes = resolve_device(options.device), resolve_recipes(options.recipe)
    check_integer_flags(options, "steps", "prompts", "grid")
    # MiniWan has so few heads that the default `min_tokens` would keep it dense on a fast GPU.
    recipes = {name: x.with_changes(min_tokens=0) if x.is_sparse else x for name, x in recipes.items()}
    compare_recipes(options, device, recipes, load_miniwan_prompts)
    print("MiniWan tolerates step caches far better than a released model does, and is too small to show a speed-up.")
