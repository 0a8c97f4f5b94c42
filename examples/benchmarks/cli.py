"""The command line of the studies."""

import argparse
from collections.abc import Sequence

from attnproc.cli.main import run_subcommand
from benchmarks import caches, error_bound, int8_error, pipeline, quality, samplers, warmup_bound


def main(argv: Sequence[str] | None = None) -> None:
    """Run the study that `argv` names. `argv` defaults to `sys.argv[1:]`."""
    parser = argparse.ArgumentParser(prog="python examples/benchmarks", description="Studies of output quality.")
    commands = parser.add_subparsers(required=True, metavar="study")
    quality.add_command(commands)
    pipeline.add_command(commands)
    caches.add_command(commands)
    samplers.add_command(commands)
    int8_error.add_command(commands)
    error_bound.add_command(commands)
    warmup_bound.add_command(commands)
    run_subcommand(parser, argv)
