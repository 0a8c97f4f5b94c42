"""`attnproc.plot_errors`: the measured attention errors, by layer and step."""

import math
from typing import TYPE_CHECKING, Any

from attnproc.tools.plotting import create_figure, escape_mathtext
from attnproc.tools.report import report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_STEP_LABELS = 25


def plot_errors(pipe_or_model: Any) -> "Figure":
    """Draw the errors that `record(error=True)` measured in the latest run, as a heatmap of layers by steps.

    A cell is gray if the layer has no finite error at that step, as when the step cache skipped it.

    Args:
        pipe_or_model: A pipeline or a model that has run inside `with attnproc.record(error=True):`.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If no error was measured in the latest run.
    """
    layers = report(pipe_or_model)
    errors = {name: row.errors for name, row in layers.items() if row.errors}
    if not errors:
        raise ValueError(
            "no error was measured in the latest run. Generate inside `with attnproc.record(error=True):`, and check "
            "with attnproc.report(...) that attnproc computed the attention."
        )
    measured_steps = {step for layer_errors in errors.values() for step in layer_errors}
    skipped_steps = {x.step for x in layers.steps if x.kind == "skipped"}
    steps = sorted(measured_steps | skipped_steps, key=lambda step: -1 if step is None else step)
    cells = [[layer_errors.get(step, math.nan) for step in steps] for layer_errors in errors.values()]

    figure, ((axis,),) = create_figure(figsize=(9, 1.6 + 0.18 * max(len(errors), 6)))
    image = axis.imshow(cells, cmap="YlOrRd", vmin=0, aspect="auto", interpolation="nearest")
    figure.colorbar(image, ax=axis, label="relative L2 error")
    stride = math.ceil(len(steps) / _MAX_STEP_LABELS)
    axis.set_xticks(range(0, len(steps), stride), ["unknown" if x is None else str(x) for x in steps[::stride]])
    axis.set_yticks(range(len(errors)), map(escape_mathtext, errors), fontsize="small")
    axis.set(xlabel="step", facecolor="0.85")
    axis.set_title(f"attention error, at most {layers.error:.3g}", fontsize="medium")
    return figure
