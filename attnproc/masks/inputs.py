"""Validation of a mask generator's settings and inputs."""

from typing import Any

import torch
from torch import Tensor

from attnproc.checks import check_number
from attnproc.layout import TokenLayout
from attnproc.plan import PlanContext, check_block_size
from attnproc.warn import warn_once


def check_settings(generator: Any) -> None:
    """Validate and normalize, in place, a frozen dataclass's `block_size` and, if it has one, its `sparsity`."""
    object.__setattr__(generator, "block_size", check_block_size(generator.block_size))
    if hasattr(generator, "sparsity"):
        sparsity = check_number("sparsity (the fraction of blocks to skip)", generator.sparsity, 1)
        object.__setattr__(generator, "sparsity", sparsity)


def check_inputs(
    q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None, *, rectangular: bool = False
) -> tuple[Tensor | None, float]:
    """Validate the arguments of a generator's `plan` method.

    With `rectangular`, keys may differ from the queries in number and layout if `context.key_layout` describes them.

    Returns:
        The key mask expanded to [batch, num_keys], or None, and the softmax scale.

    Raises:
        ValueError: If the shapes or devices do not match each other, or a layout does not describe its tensor.
    """
    rectangular = rectangular and context is not None and context.key_layout is not None
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[0] == k.shape[0]
        and (rectangular or q.shape[1] == k.shape[1])
        and k.shape[:3] == v.shape[:3]
        and q.shape[3] == k.shape[3]
        and min(q.numel(), k.numel(), v.numel()) > 0
        and q.shape[2] % k.shape[2] == 0
    ):
        raise ValueError(
            "mask generators need self-attention on non-empty [batch, seq_len, num_heads, head_dim] tensors, where k's "
            f"num_heads divides q's; got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}. "
            "SLA and Cluster accept a different number of keys if PlanContext.key_layout describes them"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must share a device, got {q.device}, {k.device} and {v.device}")
    key_layout = get_key_layout(layout, context)
    for name, x, x_layout in (("layout", q, layout), ("key_layout", k, key_layout)):
        if not isinstance(x_layout, TokenLayout):
            raise ValueError(f"{name} must be a TokenLayout, got {x_layout!r}")
        x_layout.count_target_tokens(x.shape[1])
    if key_layout != layout and not rectangular:
        raise ValueError(
            f"this method needs one layout for queries and keys, got layout={layout} and key_layout={key_layout}; "
            "SLA and Cluster accept a different key_layout"
        )
    batch_size, num_keys, _, head_dim = k.shape
    key_mask, scale = (None, None) if context is None else (context.key_mask, context.scale)
    if key_mask is not None:
        has_valid_shape = key_mask.shape in ((batch_size, num_keys), (1, num_keys))
        if key_mask.dtype != torch.bool or not has_valid_shape or key_mask.device != q.device:
            raise ValueError(
                f"key_mask must be bool [{batch_size}, {num_keys}] on {q.device}, "
                f"got {key_mask.dtype} {list(key_mask.shape)} on {key_mask.device}"
            )
        key_mask = key_mask.expand(batch_size, num_keys)
    return key_mask, head_dim**-0.5 if scale is None else float(scale)


def get_key_layout(layout: TokenLayout, context: PlanContext | None) -> TokenLayout:
    """Return `context.key_layout` if it is set, and otherwise `layout`, that of the queries."""
    return layout if context is None or context.key_layout is None else context.key_layout


def get_frame_shape(layout: TokenLayout) -> tuple[int, int]:
    """Return the number of frames and the tokens per frame. Raise ValueError if `layout` has no grid."""
    if layout.grid is None:
        raise ValueError("this method needs TokenLayout(grid=(frames, rows, columns)); SLA and Cluster need no grid")
    return layout.grid[0], layout.grid[1] * layout.grid[2]


def warn_if_single_frame(generator: object, layout: TokenLayout) -> bool:
    """Return whether the grid has one frame, and if so warn, once per generator, that `generator` skips nothing."""
    if get_frame_shape(layout)[0] > 1:
        return False
    warn_once(
        f"{type(generator).__name__} keeps the whole first frame, so on a one-frame grid it skips nothing. "
        "Use SLA or Cluster for images.",
        scope=generator,
    )
    return True
