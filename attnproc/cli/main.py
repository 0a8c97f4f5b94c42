"""The entry point of the `attnproc` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from attnproc import __version__
from attnproc.cli import bench, comfyui, compare, info
from attnproc.errors import BackendError


class CommandParser(argparse.ArgumentParser):
    """An argument parser whose errors take one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        """Print `message` on one line, and exit with status 2."""
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `attnproc` command with the arguments `argv`, which default to `sys.argv[1:]`."""
    parser = CommandParser(prog="attnproc", description="Fast dense and sparse attention.")
    parser.add_argument("--version", action="version", version=f"attnproc {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    compare.add_command(commands)
    info.add_command(commands)
    bench.add_command(commands)
    comfyui.add_command(commands)
    run_subcommand(parser, argv)


def run_subcommand(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> None:
    """Parse `argv` and call the function that the selected subcommand registered with `set_defaults(run=...)`.

    Raises:
        SystemExit: With status 2 and a one-line message if the subcommand raises `ValueError` or `BackendError`, and
            with status 1 if stdout is a closed pipe.
    """
    options = parser.parse_args(argv)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # For example under `| head`. Python flushes stdout again at exit, so redirect it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        parser.exit(1)
    except (ValueError, BackendError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
