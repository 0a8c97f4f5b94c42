"""`attnproc.plot_masks`: the latest block masks, and the keys that one query attends to in each frame."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.checks import check_integer
from attnproc.layout import TokenLayout
from attnproc.models.selection import Layers, find_layer_refs, select_layers
from attnproc.plan import Plan
from attnproc.tools.plotting import create_figure, escape_mathtext
from attnproc.tools.report import report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_NUM_LAYERS, _MAX_ROWS = 4, 48
_IMAGE_STYLE = {"cmap": "Blues", "vmin": -0.12, "vmax": 1.2, "interpolation": "nearest"}


def plot_masks(
    pipe_or_model: Any,
    layers: Layers | None = None,
    heads: int | Iterable[int] = 0,
    query: tuple[int, int, int] | None = None,
) -> "Figure":
    """Draw the last sparse call of some layers for the first sample, with one row for each layer and head.

    The left column shows the block mask, in the kernel's token order. The right column shows the video's frames, dark
    where the query (a red dot) attends exactly. It is omitted for a model without a known grid.

    Args:
        pipe_or_model: A pipeline or a model that has made sparse calls.
        layers: Globs or block indices, as for `apply`. The default is up to four layers, evenly spaced.
        heads: The index or indices of the heads to draw.
        query: The query's (frame, row, column) on the token grid. The default is the center.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If none of the layers has a recorded mask for those heads, or if there would be over 48 rows.
    """
    plans = _collect_plans(pipe_or_model, layers)
    heads = list(islice(heads, _MAX_ROWS + 1)) if isinstance(heads, Iterable) else [heads]
    if not 0 < len(plans) * len(heads) <= _MAX_ROWS:
        raise ValueError(f"a figure holds 1 to {_MAX_ROWS} rows, one for each head of the {len(plans)} layers")
    rows = [
        (name, _select_head(plan, head), head, layouts) for name, (plan, *layouts) in plans.items() for head in heads
    ]
    has_grid = any(key_layout.grid is not None for *_, (_, key_layout) in rows)

    widths = [2.8, 7.2] if has_grid else [3.6]
    figure, axes = create_figure(len(rows), len(widths), figsize=(sum(widths), 2.8 * len(rows)), width_ratios=widths)
    for (name, plan, head, (query_layout, key_layout)), (left, *right) in zip(rows, axes, strict=True):
        left.imshow(plan.block_mask[0, 0].cpu().numpy(), aspect=plan.block_size[0] / plan.block_size[1], **_IMAGE_STYLE)
        left.set_title(escape_mathtext(f"{name}\nhead {head}, {plan.density:.0%} kept"), fontsize="medium")
        left.set(xlabel="key block", ylabel="query block")
        if has_grid:
            right[0].set_axis_off()
        if query_layout.grid is not None and key_layout.grid is not None:
            _draw_frames(right[0], plan, query_layout, key_layout, query)
    return figure


def _collect_plans(target: Any, layers: Layers | None) -> dict[str, tuple[Plan, TokenLayout, TokenLayout]]:
    """Return the recorded plan, query layout and key layout of each selected layer that made a sparse call."""
    names, rows = select_layers(find_layer_refs(target), layers), report(target)
    plans = {
        name: (row.plan, row.layout, row.key_layout or row.layout)
        for name in names
        if (row := rows.get(name)) and row.plan is not None and row.layout is not None
    }
    if not plans:
        raise ValueError(
            "none of these layers made a sparse call in the latest run; attnproc.report(...) shows what they did"
        )
    if layers is not None:
        return plans
    indices = torch.linspace(0, len(plans) - 1, _DEFAULT_NUM_LAYERS).round().int().tolist()
    return {name: value for index, (name, value) in enumerate(plans.items()) if index in indices}


def _select_head(plan: Plan, head: int) -> Plan:
    """Return `plan` restricted to one head, or raise ValueError if that head was not recorded."""
    check_integer("heads", head, 0, 2**31 - 1)
    tensors = {"block_mask": plan.block_mask, "query_order": plan.query_order, "key_order": plan.key_order}
    num_heads = max(x.shape[1] for x in tensors.values() if x is not None)
    if 1 < num_heads <= head:
        raise ValueError(
            f"masks were recorded for heads 0 to {num_heads - 1}. If the model has a head {head}, "
            f"generate inside `with attnproc.record(heads={head + 1}):`"
        )
    head_tensors: dict[str, Any] = {
        name: x if x is None or x.shape[1] == 1 else x[:, head, None] for name, x in tensors.items()
    }
    return replace(plan, **head_tensors, trusted=True)


def get_exact_keys(plan: Plan, token_index: int) -> Tensor:
    """Return a bool mask, in the caller's key order, of the keys that query `token_index` attends to exactly.

    It is for the plan's first sample and head. Without a key order the length is rounded up to whole blocks.
    """
    position = token_index if plan.query_order is None else int((plan.query_order[0, 0] == token_index).nonzero())
    is_exact = plan.block_mask[0, 0, position // plan.block_size[0]].bool().repeat_interleave(plan.block_size[1])
    return is_exact if plan.key_order is None else is_exact[plan.key_order[0, 0].argsort()]


def _draw_frames(axis: Any, plan: Plan, query_layout: TokenLayout, key_layout: TokenLayout, query: Any) -> None:
    """Draw on `axis` which keys of each frame the query at the grid position `query` attends to exactly.

    The queries of a causal chunk are the last of the keys' frames, and `query` counts from the chunk's first frame.
    """
    assert query_layout.grid is not None and key_layout.grid is not None
    grid, prefix = key_layout.grid, key_layout.prefix
    query = tuple(n // 2 for n in query_layout.grid) if query is None else query
    if not isinstance(query, tuple | list) or len(query) != 3:
        raise ValueError(f"query must be (frame, row, column), got {query!r}")
    for name, index, size in zip(("frame", "row", "column"), query, query_layout.grid, strict=True):
        check_integer(f"the query's {name}", index, 0, size - 1)
    (frames, rows, columns), (frame, row, column) = grid, query
    is_exact = get_exact_keys(plan, query_layout.prefix + (frame * rows + row) * columns + column)
    frame += frames - query_layout.grid[0]
    is_exact = is_exact[prefix : prefix + math.prod(grid)].view(grid).float().cpu()

    # Arrange the frames in a grid about three times as wide as it is high, with a one-pixel gap between them.
    num_tile_rows = max(round(math.sqrt(frames * columns / rows / 3)), 1)
    num_tile_columns = -(-frames // min(num_tile_rows, frames))
    num_tile_rows = -(-frames // num_tile_columns)
    tiles = F.pad(is_exact, (0, 1, 0, 1, 0, num_tile_rows * num_tile_columns - frames), value=math.nan)
    axis.imshow(
        tiles.unflatten(0, (num_tile_rows, num_tile_columns)).transpose(1, 2).flatten(2).flatten(0, 1).numpy(),
        **_IMAGE_STYLE,
    )
    axis.plot(
        frame % num_tile_columns * (columns + 1) + column,
        frame // num_tile_columns * (rows + 1) + row,
        "o",
        color="red",
        mec="white",
    )
    summary_note = "; the rest enters as means" if plan.summary else ""
    coverage = f"query {tuple(query)} attends to {is_exact.mean():.0%} exactly{summary_note}"
    axis.set_title(f"frames 0 to {frames - 1}, in reading order\n{coverage}", fontsize="medium")
