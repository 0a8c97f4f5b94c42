"""Per-step reports: whether each denoising step was dense, sparse or skipped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, get_args

from attnproc.runtime.run_state import StepLog

StepKind = Literal["dense", "sparse", "skipped"]


@dataclass(frozen=True)
class StepReport:
    """What happened in one denoising step.

    Attributes:
        step: The zero-based step index, or None if it is unknown.
        kind: "skipped" if the step cache replaced all forward passes of a model, otherwise "sparse" if any layer made
            a sparse call, and otherwise "dense".
        compiled: Whether the transformer blocks ran compiled. It is False for a skipped step.
        fused: Whether any block ran on fused kernels.
    """

    step: int | None
    kind: StepKind
    compiled: bool
    fused: bool = False

    @staticmethod
    def from_log(step_log: StepLog) -> "StepReport":
        """Build the report of the step that `step_log` describes."""
        if step_log.skipped_models - step_log.computed_models:
            return StepReport(step_log.step, "skipped", False)
        kind: StepKind = "sparse" if step_log.has_sparse_call else "dense"
        return StepReport(step_log.step, kind, step_log.is_compiled, step_log.is_fused)


def summarize_steps(steps: Sequence[StepReport]) -> str:
    """Return a one-line summary, such as "4 steps: 1 dense (0), 3 sparse (1-3); blocks compiled."."""
    if not steps:
        return "Nothing has run yet."
    by_kind = {kind: [step for step in steps if step.kind == kind] for kind in get_args(StepKind)}
    counts = [f"{len(group)} {kind}{_format_step_ranges(group)}" for kind, group in by_kind.items() if group]
    computed = [step for step in steps if step.kind != "skipped"]
    compiled = [step for step in computed if step.compiled]
    status = "not compiled" if not compiled else "compiled" if compiled == computed else f"compiled in {len(compiled)}"
    if any(step.fused for step in computed):
        status = "fused" if not compiled else f"fused, and some {status}"
    return f"{len(steps)} step{'s' * (len(steps) > 1)}: {', '.join(counts)}; blocks {status}."


def _format_step_ranges(steps: Iterable[StepReport]) -> str:
    """Format the known step indices as in " (0, 2-4)", or return an empty string if there are none."""
    indices = sorted({step.step for step in steps if step.step is not None})
    groups = [[index for _, index in group] for _, group in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    ranges = [str(group[0]) if len(group) == 1 else f"{group[0]}-{group[-1]}" for group in groups]
    return f" ({', '.join(ranges)})" if ranges else ""
