"""The only module that imports matplotlib, which is an optional dependency."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def create_figure(rows: int = 1, columns: int = 1, **options: Any) -> tuple["Figure", Any]:
    """Return a figure and its [rows, columns] array of axes. `options` are passed to `pyplot.subplots`."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError(
            "plots need matplotlib, from attnproc's `plot` extra: install it with `pip install matplotlib`"
        ) from None
    # pyplot registers the notebook's figure display. Closing the figure keeps the notebook from showing it twice.
    figure, axes = pyplot.subplots(rows, columns, squeeze=False, layout="constrained", **options)
    pyplot.close(figure)
    return figure, axes


def escape_mathtext(text: str) -> str:
    """Escape `text` so that matplotlib does not parse it as a formula."""
    return text.replace("$", r"\$")
