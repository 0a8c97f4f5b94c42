"""Runs jobs in child processes, because a faulty kernel can abort or hang its process or corrupt its CUDA context."""

import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from attnproc.errors import summarize_error


class JobFailure(NamedTuple):
    """Replaces the result of a job that returned none.

    Attributes:
        reason: The exception, the worker's exit code or the timeout, as text.
        crashed: True if the job raised or its process died, and False if it did not finish before the deadline.
    """

    reason: str
    crashed: bool


def run_jobs(function: Callable[[Any], Any], jobs: Sequence[Any], deadline: float) -> Iterator[Any]:
    """Call `function(job)` for each job, in order, in a child process.

    If a job raises or kills the process, a new process runs the remaining jobs.

    Args:
        function: A picklable function with a picklable result.
        jobs: The picklable argument of each call.
        deadline: The value of `time.monotonic()` at which unfinished jobs are abandoned.

    Yields:
        The result of each job, or a `JobFailure`.
    """
    pending = list(jobs)
    while pending and time.monotonic() < deadline:
        with start_worker(function, pending) as (process, pipe):
            result = None
            while pending and not isinstance(result, JobFailure) and pipe.poll(max(deadline - time.monotonic(), 0)):
                try:
                    result = pipe.recv()
                except (EOFError, OSError):
                    process.join(5)
                    result = JobFailure(f"the worker process died with exit code {process.exitcode}", crashed=True)
                pending.pop(0)
                yield result
    yield from (JobFailure("timed out", crashed=False) for _ in pending)


@contextlib.contextmanager
def start_worker(function: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Spawn a process that calls `function(job)` for each job, and kill it when the context exits.

    Yields:
        The process, and the connection on which its results arrive.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_worker, args=(function, list(jobs), sender))
    process.start()
    sender.close()
    try:
        yield process, receiver
    finally:
        process.kill()
        process.join()
        receiver.close()


def _run_worker(function: Callable[[Any], Any], jobs: Sequence[Any], sender: Connection) -> None:
    """Send `function(job)` for each job. On the first exception, send a `JobFailure` and stop."""
    with contextlib.redirect_stdout(sys.stderr):  # Compilers print their errors to stdout.
        try:
            for job in jobs:
                sender.send(function(job))
        except Exception as error:
            sender.send(JobFailure(summarize_error(error), crashed=True))
