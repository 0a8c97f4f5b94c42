"""Times candidates against each other. A GPU throttles under load, so it is warmed up and rounds are interleaved."""

import contextlib
import math
import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch

TimedCall = Callable[[], Any]


@dataclass(frozen=True, kw_only=True)
class TimingConfig:
    """The settings of one run of `attnproc bench`.

    Attributes:
        device: The device that the candidates run on.
        num_rounds: How often each candidate is timed.
        min_round_seconds: The minimum duration of one candidate's round.
        warmup_seconds: How long the first candidate runs, untimed, before the first round.
        densities: The fractions of blocks that the random masks keep.
        only: Glob patterns of the candidate names to run, besides the baseline.
        skip: Glob patterns of the candidate names to omit.
    """

    device: torch.device
    num_rounds: int = 3
    min_round_seconds: float = 0.1
    warmup_seconds: float = 1.0
    densities: Sequence[float] = (1.0, 0.25, 0.1)
    only: Sequence[str] = ("*",)
    skip: Sequence[str] = ()

    def is_selected(self, name: str, *, is_baseline: bool = False) -> bool:
        """Return whether `name` matches `only` and does not match `skip`. A baseline need not match `only`."""
        is_included = is_baseline or any(fnmatchcase(name, pattern) for pattern in self.only)
        return is_included and not any(fnmatchcase(name, pattern) for pattern in self.skip)


@dataclass
class ResultRow:
    """The measurements of one candidate. The field names are the keys in the `--json` file.

    Attributes:
        name: The candidate's name.
        ms: The median of `rounds_ms`.
        rounds_ms: The time per call in each round.
        speedups: For the name of another row, that row's `ms` divided by this row's.
        error: The relative L2 error of the output.
        density: The fraction of attention blocks that were computed.
        extra_memory: A call's peak allocation, output included, as a multiple of the size of q, k and v together.
        host_ms: The time that the host takes to launch one call on an accelerator.
        first_call_s: The time of setup and the first call, including any compilation that was not cached.
        note: Free text, such as the selected backend.
        failure: The exception that the candidate raised, if any.
    """

    name: str
    ms: float | None = None
    rounds_ms: list[float] = field(default_factory=list)
    speedups: dict[str, float] = field(default_factory=dict)
    error: float | None = None
    density: float | None = None
    extra_memory: float | None = None
    host_ms: float | None = None
    first_call_s: float | None = None
    note: str = ""
    failure: str | None = None

    @property
    def spread(self) -> float | None:
        """The range of `rounds_ms` as a fraction of its median, or None with fewer than two rounds."""
        return (max(self.rounds_ms) - min(self.rounds_ms)) / self.ms if self.ms and len(self.rounds_ms) > 1 else None


@dataclass(frozen=True)
class ResultTable:
    """Candidates that were timed together. The first row is the baseline."""

    title: str
    caption: str
    rows: list[ResultRow]


OutputCheck = Callable[[ResultRow, Any], None]
"""Takes a candidate's row and its output, and sets the row's `error`, `density` and `note`."""


@dataclass(frozen=True)
class BenchmarkCandidate:
    """One implementation to time.

    Attributes:
        name: The name of its row.
        build: Does the untimed setup and returns the call to time.
        check_output: Called once with the row and the result of the first call.
        compare_with: The name of a row to compute a speed-up against, besides the baseline.
    """

    name: str
    build: Callable[[], TimedCall]
    check_output: OutputCheck | None = None
    compare_with: str | None = None


def benchmark_candidates(
    candidates: Sequence[BenchmarkCandidate], config: TimingConfig, input_bytes: int | None = None
) -> list[ResultRow]:
    """Time the candidates that `config` selects, in interleaved rounds.

    Args:
        candidates: The implementations to compare. The first is the baseline.
        config: The device, the number and length of the rounds, and the name filters.
        input_bytes: The size of q, k and v together. If it is given, peak memory is measured on CUDA.

    Returns:
        One row for each selected candidate. If a candidate raises, its row has `failure` set and no time.
    """
    if not any(config.is_selected(candidate.name) for candidate in candidates):
        return []
    selected = [x for x in candidates if config.is_selected(x.name, is_baseline=x is candidates[0])]
    rows, prepared = [ResultRow(candidate.name) for candidate in selected], []
    for candidate, row in zip(selected, rows, strict=True):
        with record_failure(row):
            prepared.append((row, *_prepare_candidate(candidate, row, config, input_bytes)))

    deadline = time.perf_counter() + config.warmup_seconds
    for row, timed_call, num_calls in prepared[:1]:
        with record_failure(row):
            while time.perf_counter() < deadline:
                measure_seconds_per_call(timed_call, num_calls, config.device)
    rng = random.Random(0)
    for _ in range(config.num_rounds):
        # Shuffled, so that no candidate always runs at the clock speed that one particular predecessor leaves.
        for row, timed_call, num_calls in rng.sample(prepared, len(prepared)):
            if row.failure is None:
                with record_failure(row):
                    row.rounds_ms.append(1e3 * measure_seconds_per_call(timed_call, num_calls, config.device))

    for row, timed_call, num_calls in prepared if config.device.type != "cpu" else ():
        if row.failure is None:
            with record_failure(row):
                row.host_ms = 1e3 * _measure_launch_seconds(timed_call, num_calls, config.device)

    for row in rows:
        row.ms = statistics.median(row.rounds_ms) if row.failure is None else None
    for candidate, row in zip(selected, rows, strict=True):
        record_speedups(row, rows, candidates[0].name, candidate.compare_with)
    return rows


def record_speedups(row: ResultRow, rows: Sequence[ResultRow], *names: str | None) -> None:
    """Add to `row.speedups` its speed-up against each row in `rows` that is listed in `names` and has a time."""
    ms_by_name = {other.name: other.ms for other in rows}
    for name in names:
        if name is not None and row.ms and (ms := ms_by_name.get(name)):
            row.speedups[name] = ms / row.ms


def measure_seconds_per_call(timed_call: TimedCall, num_calls: int, device: torch.device) -> float:
    """Return the mean wall-clock time of `num_calls` calls, which includes host overhead that stalls the device."""
    synchronize_device(device)
    start = time.perf_counter()
    for _ in range(num_calls):
        timed_call()
    synchronize_device(device)
    return (time.perf_counter() - start) / num_calls


def synchronize_device(device: torch.device) -> None:
    """Wait for the work that is queued on `device`. Does nothing on a CPU."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextlib.contextmanager
def record_failure(row: ResultRow) -> Iterator[None]:
    """Suppress any exception raised in the context, and store its type and message in `row.failure`."""
    try:
        yield
    except Exception as error:  # Third-party kernels and compilers raise exceptions of any type.
        row.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _measure_launch_seconds(timed_call: TimedCall, num_calls: int, device: torch.device) -> float:
    """Return the median host time of one call, over at most 9 calls so that the device's launch queue does not fill."""
    synchronize_device(device)
    return statistics.median(timeit.repeat(timed_call, repeat=min(num_calls, 9), number=1))


def _prepare_candidate(
    candidate: BenchmarkCandidate, row: ResultRow, config: TimingConfig, input_bytes: int | None
) -> tuple[TimedCall, int]:
    """Build the candidate and call it twice, recording its first-call time, error and memory in `row`.

    Returns:
        The call to time, and the number of calls that fill one round.
    """
    device, start = config.device, time.perf_counter()
    timed_call = candidate.build()
    output = timed_call()
    synchronize_device(device)
    row.first_call_s = time.perf_counter() - start
    if candidate.check_output is not None:
        candidate.check_output(row, output)
        if row.error is not None and not math.isfinite(row.error):
            row.error = None
            raise FloatingPointError("the output is not finite")
    del output
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    seconds = measure_seconds_per_call(timed_call, 1, device)
    if device.type == "cuda" and input_bytes:
        row.extra_memory = (torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)) / input_bytes
    return timed_call, max(math.ceil(config.min_round_seconds / seconds), 1)
