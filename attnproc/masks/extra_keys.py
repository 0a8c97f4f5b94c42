"""Applies the methods that need as many keys as queries to calls with additional text or reference keys."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.masks import SVG, Neighborhood, Radial, RainFusion
from attnproc.masks.blocks import count_blocks, protect_rows_
from attnproc.plan import Plan, PlanContext


def supports_extra_keys(generator: object, layout: TokenLayout, key_layout: TokenLayout) -> bool:
    """Return whether `plan_with_extra_keys` applies: the keys have the queries' grid and at least their other tokens.

    Subclasses of the built-in generators are excluded, because they have not opted in to such calls.
    """
    contains_queries = key_layout.prefix >= layout.prefix and key_layout.suffix >= layout.suffix
    has_same_grid = layout.grid is not None and key_layout.grid == layout.grid
    return type(generator) in (SVG, RainFusion, Neighborhood, Radial) and contains_queries and has_same_grid


def plan_with_extra_keys(
    generator: Any, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext
) -> Plan:
    """Return the generator's plan for the keys that correspond to the queries, extended by the other keys.

    The other keys move to the end of the key order and are computed exactly. `context.key_layout` must be set.
    """
    assert context.key_layout is not None
    num_queries, num_keys, start = q.shape[1], k.shape[1], context.key_layout.prefix - layout.prefix
    shared = slice(start, start + num_queries)
    key_mask = None if context.key_mask is None else context.key_mask[:, shared]
    context = replace(context, key_mask=key_mask, key_layout=None)
    square_plan: Plan = generator.plan(q, k[:, shared], v[:, shared], layout, context)

    indices = torch.arange(num_keys, dtype=torch.int32, device=q.device)[None, None]
    order = indices[..., shared] if square_plan.key_order is None else square_plan.key_order + start
    indices = indices.expand(*order.shape[:2], -1)
    order = torch.cat([order, indices[..., :start], indices[..., shared.stop :]], -1)
    keys_per_block = square_plan.block_size[1]
    mask = F.pad(square_plan.block_mask, (0, count_blocks(num_keys, keys_per_block) - square_plan.block_mask.shape[3]))
    protect_rows_(mask.mT, keys_per_block, num_keys, suffix=num_keys - num_queries)
    return replace(square_plan, block_mask=mask, key_order=order, trusted=True)
