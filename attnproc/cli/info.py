"""`attnproc info`: prints the device, the backends that are usable on it, and the backend that "auto" selects."""

import argparse
import json
import os
import sys
import warnings
from typing import Any

import torch

from attnproc.backends import Backend, CallRequirements, Feature, check_backend, dispatch, get_registered_backends
from attnproc.backends.base import get_compute_capability
from attnproc.cli import check
from attnproc.cli.bench.machine import add_device_argument, resolve_device
from attnproc.cli.system import DTYPES, format_system_info, get_default_dtype_name, get_system_info
from attnproc.tools.table import Table

FEATURES_BY_CALL: dict[str, frozenset[Feature]] = {
    "dense": frozenset({"dense"}),
    "dense, padded": frozenset({"dense", "key_mask"}),
    "dense, gradients": frozenset({"dense", "grad"}),
    "sparse": frozenset({"sparse"}),
    "sparse, gradients": frozenset({"sparse", "grad"}),
}


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `info` subcommand."""
    parser = commands.add_parser("info", help="show the device, the usable backends and the one that auto selects")
    add_device_argument(parser)
    add = parser.add_argument
    add("--tokens", type=_parse_positive_int, default=32760, help="query sequence length (default: %(default)s)")
    add("--keys", type=_parse_positive_int, help="key sequence length (default: --tokens)")
    add("--dim", type=_parse_positive_int, default=128, help="head dimension (default: %(default)s)")
    add("--dtype", choices=DTYPES, help="default: bf16; with --check, fp32 on a CPU and fp16 before Ampere")
    add("--json", action="store_true", help="print one JSON object, with the package versions, instead of tables")
    add = parser.add_argument_group("checking this machine").add_argument
    add("--check", action="store_true", help="test and time every usable backend, for a bug report")
    add("--backend", nargs="+", metavar="NAME", help="check only these backends")
    add("--seconds", type=_parse_positive_int, help=f"total timeout (default: {check.DEFAULT_TIMEOUT_SECONDS})")
    parser.set_defaults(run=_print_info)


def _parse_positive_int(text: str) -> int:
    """Parse a flag's value, or raise `ArgumentTypeError` unless it is a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _print_info(options: argparse.Namespace) -> None:
    """Print the table of backends and the selections of "auto", or with `--check` the results of the checks."""
    device = resolve_device(options.device)
    if options.check:
        return _print_check_results(device, options)
    if options.backend or options.seconds:
        raise ValueError("--backend and --seconds require --check")
    dtype, key_len = options.dtype or "bf16", options.keys or options.tokens
    requirements = CallRequirements(device, DTYPES[dtype], options.tokens, key_len, options.dim)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tables state the same reasons.
        selections = {name: _describe_selections(requirements, x) for name, x in FEATURES_BY_CALL.items()}
        backends = {name: _describe_backend(x, device) for name, x in get_registered_backends().items()}
    if options.json:
        call = {"tokens": options.tokens, "keys": key_len, "dim": options.dim, "dtype": dtype}
        return _print_json(device, backends=backends, call=call, auto=selections)
    backend_rows = [
        [name, "yes" if x["usable"] else "no", ", ".join(x["precisions"]), x["reason"] or ""]
        for name, x in backends.items()
    ]
    selection_rows = [
        [name, *map(_format_selection, x.values()), x["full"]["reason"] or ""] for name, x in selections.items()
    ]
    print(f"torch {torch.__version__}, {_describe_device(device)}")
    _print_backend_env_var()
    print(f"\n{Table(['backend', 'usable', 'precisions', 'reason'], backend_rows).to_text()}")
    print(f"\nauto, for {options.tokens} queries and {key_len} keys of dim {options.dim} in {dtype}:")
    headers = ["call", 'precision="auto"', 'precision="full"', "rejected at full precision"]
    print(Table(headers, selection_rows).to_text())


def _print_check_results(device: torch.device, options: argparse.Namespace) -> None:
    """Run `attnproc info --check`, and exit with status 1 if a backend fails or gives a wrong result.

    Only child processes launch the backends' kernels, so a crash cannot end this process.
    """
    names = options.backend and [check_backend(name) for name in options.backend]
    if not options.json:
        print(_describe_device(device), format_system_info(get_system_info(device)), sep="\n", flush=True)
        _print_backend_env_var()
    dtype, timeout = options.dtype or get_default_dtype_name(device), options.seconds or check.DEFAULT_TIMEOUT_SECONDS
    checks, results = check.check_backends(device, DTYPES[dtype], options.dim, names, timeout)
    unavailable_reasons = {
        name: reason
        for name, backend in get_registered_backends().items()
        if (names is None or name in names) and not backend.get_unsupported_device_reason(device)
        if (reason := backend.get_unavailable_reason(device))
    }
    if options.json:
        entries, passed = check.serialize_results(checks, results)
        _print_json(device, dtype=dtype, passed=passed, checks=entries, unavailable=unavailable_reasons)
    else:
        text, passed = check.format_results(checks, results)
        print(f"\n{text}", *map(" ".join, unavailable_reasons.items()), sep="\n")
    if not passed:
        sys.exit(1)


def _print_json(device: torch.device, **values: Any) -> None:
    """Print `values` as one JSON object, after the description of the system."""
    print(json.dumps({"system": get_system_info(device), **values}, indent=1))


def _print_backend_env_var() -> None:
    """Print the environment variable that sets the preferred backend, if it is set."""
    if preferred := os.environ.get(dispatch.BACKEND_ENV_VAR):
        print(f"{dispatch.BACKEND_ENV_VAR}={preferred}")


def _describe_device(device: torch.device) -> str:
    """Return one line that names `device` and, for a GPU, its model and compute capability."""
    if device.type != "cuda":
        return f"device {device}"
    capability = get_compute_capability(device)
    suffix = f", compute capability {capability}" if capability else ""
    return f"device {device}: {torch.cuda.get_device_name(device)}{suffix}"


def _describe_backend(backend: Backend, device: torch.device) -> dict[str, Any]:
    """Return whether `backend` is usable on `device`, its precisions, and the reason if it is not usable."""
    if reason := backend.get_unsupported_device_reason(device):
        reason += f"; {backend.install}" if backend.install else ""
    else:
        reason = backend.get_unavailable_reason(device)
    return {"usable": not reason, "precisions": list(backend.precisions), "reason": _join_lines(reason)}


def _describe_selections(requirements: CallRequirements, features: frozenset[Feature]) -> dict[str, dict[str, Any]]:
    """Return the backend and precision selected for `features` at precision "auto" and "full", with the rejections."""
    requirements = requirements._replace(features=features, block_size=(128, 128) if "sparse" in features else None)
    selections = {name: dispatch.select_backend(requirements, "auto", name) for name in ("auto", "full")}
    return {
        name: {
            "backend": x.backend and x.backend.name,
            "precision": x.backend and x.precision,
            "reason": _join_lines(x.reason),
        }
        for name, x in selections.items()
    }


def _format_selection(selection: dict[str, Any]) -> str:
    """Return "backend (precision)", or "none" if no backend was selected."""
    return f"{selection['backend']} ({selection['precision']})" if selection["backend"] else "none"


def _join_lines(text: str | None) -> str | None:
    """Return `text` on one line, or None if it is empty."""
    return " ".join(text.split()) if text else None
