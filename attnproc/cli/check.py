"""`attnproc info --check`: tests every usable backend and precision against float64, and times it against SDPA."""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnproc.backends import CallRequirements, dispatch, get_registered_backends
from attnproc.call import Call
from attnproc.cli import isolation
from attnproc.cli.bench import candidates
from attnproc.cli.bench.timing import ResultRow, TimingConfig, benchmark_candidates, synchronize_device
from attnproc.errors import BackendError
from attnproc.kernels.self_test import MAX_RELATIVE_ERROR
from attnproc.masks.pooling import top_blocks
from attnproc.plan import Plan
from attnproc.saving import encode_float
from attnproc.tools.table import Table, format_number

DEFAULT_TIMEOUT_SECONDS = 50
DENSITY, BLOCK_SIZE = 0.25, 128
MAX_ERROR_BY_PRECISION = {**MAX_RELATIVE_ERROR, "fp4": 0.4, "auto": MAX_RELATIVE_ERROR["int8"]}
SINGLE_HEAD_BACKENDS = ("_native_math", "torch")
"""With all heads, `_native_math` needs more than 8 GB and `torch` takes seconds."""
SLOW_TO_COMPILE = ("triton", "flex")
"""These backends are checked last. Meanwhile, idle cores compile their kernels into the on-disk caches."""
HEADERS = ("backend", "precision", "call", "heads", "result", "error", "ms", "speed-up", "first call s")

CheckResult = list[ResultRow] | isolation.JobFailure


class BackendCheck(NamedTuple):
    """One backend and precision to check, with the size of its inputs. `kinds` holds "dense", "sparse" or both."""

    backend: str
    precision: str
    kinds: tuple[str, ...]
    device: torch.device
    dtype: torch.dtype
    seq_len: int
    num_heads: int
    head_dim: int


def check_backends(
    device: torch.device, dtype: torch.dtype, head_dim: int, names: Collection[str] | None, timeout: float
) -> tuple[list[BackendCheck], list[CheckResult]]:
    """Test and time the usable backends in child processes.

    Args:
        device: The device of the inputs.
        dtype: The dtype of the inputs.
        head_dim: The head dimension of the inputs.
        names: The backends to check, or None for all.
        timeout: The total time limit in seconds. Checks that have not finished by then are listed as "timeout".

    Returns:
        The checks and their results, for `format_results` or `serialize_results`.

    Raises:
        ValueError: If none of the backends in `names` supports the inputs.
    """
    deadline = time.monotonic() + timeout
    checks = [check for check in _list_checks(device, dtype, head_dim) if names is None or check.backend in names]
    if not checks:
        raise ValueError(f"no backend given to --backend supports head dim {head_dim} in {dtype} on {device}")
    results: list[CheckResult] = []
    with contextlib.ExitStack() as stack:
        for jobs in _partition_precompile_jobs(checks):
            stack.enter_context(isolation.start_worker(precompile_kernels, jobs))
        for check, result in zip(checks, isolation.run_jobs(run_check, checks, deadline), strict=True):
            results.append(result)
            print(f"[{len(results)}/{len(checks)}] {check.backend} {check.precision}", file=sys.stderr, flush=True)
    return checks, results


def run_check(check: BackendCheck) -> list[ResultRow]:
    """Measure the error and time of each call in `check.kinds`. Raises if a kernel left the device unusable."""
    dense, sparse = _make_calls(check.device, check.dtype, check.seq_len, check.num_heads, check.head_dim)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The rows state the same reasons.
        entries = [replace(candidates.make_sdpa_candidate("SDPA", dense), check_output=None)]
        for kind in check.kinds:
            call = dense if kind == "dense" else sparse
            entries.append(candidates.make_attnproc_candidate(kind, call, check.backend, check.precision))
        config = TimingConfig(device=check.device, min_round_seconds=0.02, warmup_seconds=0.05)
        rows = benchmark_candidates(entries, config)
    synchronize_device(check.device)
    return rows[1:]


def precompile_kernels(check: BackendCheck) -> None:
    """Fill the on-disk compiler caches with one dense and one sparse call.

    More calls would disturb the process that is timing. Failures are ignored, because that process reports them.
    """
    for call in _make_calls(check.device, check.dtype, check.seq_len, check.num_heads, check.head_dim):
        with contextlib.suppress(BackendError), torch.no_grad():
            dispatch.dispatch_attention(call, check.backend, check.precision)


def serialize_results(checks: list[BackendCheck], results: list[CheckResult]) -> tuple[list[dict[str, Any]], bool]:
    """Return a dict of JSON values for each call of each check, and whether no result is "FAILED" or "WRONG"."""
    entries = [
        {
            "backend": check.backend,
            "selected": row.note if check.backend == "auto" and row.note else None,
            "precision": check.precision,
            "call": row.name,
            "shape": {"tokens": check.seq_len, "heads": check.num_heads, "dim": check.head_dim},
            "result": _classify_result(row, check.precision),
            "error": encode_float(row.error),
            "ms": row.ms,
            "speedup": row.speedups.get("SDPA"),
            "first_call_seconds": row.first_call_s,
            "failure": row.failure,
        }
        for check, result in zip(checks, results, strict=True)
        for row in _get_result_rows(check, result)
    ]
    return entries, not any(entry["result"] in ("FAILED", "WRONG") for entry in entries)


def _get_result_rows(check: BackendCheck, result: CheckResult) -> list[ResultRow]:
    """Return one row for each of `check.kinds`, also if the job crashed or timed out."""
    if isinstance(result, isolation.JobFailure):
        return [ResultRow(kind, failure=result.reason if result.crashed else None) for kind in check.kinds]
    return result


def format_results(checks: list[BackendCheck], results: list[CheckResult]) -> tuple[str, bool]:
    """Return the table with its caption and failure messages, and whether no row is "FAILED" or "WRONG"."""
    entries, passed = serialize_results(checks, results)
    cells = [
        [
            f"auto: {x['selected']}" if x["selected"] else x["backend"], x["precision"], x["call"],
            str(x["shape"]["heads"]), x["result"], format_number(x["error"] and float(x["error"]), "{:.2g}"),
            format_number(x["ms"], "{:.2f}"), format_number(x["speedup"], "{:.2f}x"),
            format_number(x["first_call_seconds"], "{:.1f}"),
        ]
        for x in entries
    ]  # fmt: skip
    notes = [f"{x['backend']} {x['precision']} {x['call']}: {x['failure']}" for x in entries if x["failure"]]
    if any(x["result"] == "timeout" for x in entries):
        notes.append("Some checks timed out. Run the command again to reuse the compiled kernels, or raise --seconds.")
    first = checks[0]
    caption = (
        f"Gaussian inputs of {first.seq_len:,} tokens with head dim {first.head_dim} in {first.dtype}. Sparse calls "
        f"compute {DENSITY:.0%} of the blocks. The error is relative L2 against float64; the speed-up is against dense "
        "SDPA."
    )
    return "\n".join([Table(HEADERS, cells).to_text(), caption, *notes]), passed


def _classify_result(row: ResultRow, precision: str) -> str:
    """Return "ok", "WRONG" (the error exceeds the tolerance of `precision`), "FAILED" (it raised) or "timeout"."""
    if row.failure:
        return "FAILED"
    if row.error is None:
        return "timeout"
    return "ok" if row.error <= MAX_ERROR_BY_PRECISION[precision] else "WRONG"


def _list_checks(device: torch.device, dtype: torch.dtype, head_dim: int) -> Iterator[BackendCheck]:
    """Yield a check for "auto", and then one for each backend and precision that supports these inputs."""
    seq_len, num_heads = (16384, 8) if device.type == "cuda" else (2048, 2)
    auto = BackendCheck("auto", "auto", ("dense", "sparse"), device, dtype, seq_len, num_heads, head_dim)
    dense = CallRequirements(device, dtype, seq_len, seq_len, head_dim)
    sparse = dense._replace(features=frozenset({"sparse"}), block_size=(BLOCK_SIZE, BLOCK_SIZE))
    requirements = {"dense": dense, "sparse": sparse}
    yield auto
    for name, backend in sorted(get_registered_backends().items(), key=lambda item: item[0] in SLOW_TO_COMPILE):
        for precision in backend.precisions:
            kinds = tuple(
                kind for kind in requirements if backend.get_unsupported_reason(requirements[kind], precision) is None
            )
            if not kinds or backend.get_unavailable_reason(device):
                continue
            if not (backend.installed_limits and backend.installed_limits(requirements[kinds[0]], precision)):
                head_count = 1 if name in SINGLE_HEAD_BACKENDS else num_heads
                yield auto._replace(backend=name, precision=precision, kinds=kinds, num_heads=head_count)


def _partition_precompile_jobs(checks: list[BackendCheck]) -> list[list[BackendCheck]]:
    """Split small versions of the `SLOW_TO_COMPILE` checks into one list for each extra process.

    The number of processes is limited because each uses about 1 GB of host memory and 0.5 GB of GPU memory.
    """
    slow_checks = [check._replace(seq_len=512, num_heads=2) for check in checks if check.backend in SLOW_TO_COMPILE]
    if checks[0].device.type != "cuda":
        return []
    gpu_gigabytes = torch.cuda.get_device_properties(checks[0].device).total_memory >> 30
    num_processes = min(len(slow_checks), (os.cpu_count() or 1) // 2 - 1, gpu_gigabytes // 2)
    return [slow_checks[::-1][start::num_processes] for start in range(num_processes)]


@functools.lru_cache(maxsize=2)
def _make_calls(
    device: torch.device, dtype: torch.dtype, seq_len: int, num_heads: int, head_dim: int
) -> tuple[Call, Call]:
    """Return a dense call on seeded Gaussian inputs, and the same call with a random block mask of `DENSITY`."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, seq_len, num_heads, head_dim, device=device, dtype=dtype)
    num_blocks = seq_len // BLOCK_SIZE
    mask = top_blocks(torch.rand(1, num_heads, num_blocks, num_blocks, device=device), round(DENSITY * num_blocks))
    dense = Call(q=q, k=k, v=v, scale=head_dim**-0.5)
    return dense, replace(dense, plan=Plan(block_mask=mask))
