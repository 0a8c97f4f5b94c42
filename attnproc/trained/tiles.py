"""Splits a sequence into VSA's regions, and runs sparse attention with each region padded to whole tiles."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from attnproc.call import Call
from attnproc.layout import TokenLayout
from attnproc.masks.vsa import TILE_SIZE, Region
from attnproc.runtime import routing
from attnproc.runtime.forward_context import LayerContext
from attnproc.runtime.runner import LayerRunner


def get_regions(context: LayerContext, num_queries: int, num_keys: int) -> list[Region]:
    """Return one region for each segment before the target, such as text or audio, and then the target's region.

    Raises:
        ValueError: The call has no known grid, or has tokens that belong to no known segment.
    """
    provider = context.forward.layout_provider
    layouts = (
        provider.get_layouts(num_queries, num_keys)
        if num_queries == num_keys and provider.is_target_attention(num_queries, num_keys)
        else None
    )
    segment_lengths = getattr(provider, "segment_lengths", ())  # Only a `FamilyLayout` distinguishes segments.
    if layouts is None or (grid := layouts[0].grid) is None or layouts[0] != TokenLayout(grid, sum(segment_lengths)):
        raise ValueError(
            f"{context.name}: VSA needs a known grid and, except on MiniMax-H3, no other tokens in the sequence. This "
            f"call has {num_queries} queries and {num_keys} keys in {layouts[0] if layouts else 'an unknown layout'}. "
            "Call model(...) rather than model.forward(...), specify the grid with attnproc.register_model or "
            "attnproc.steps, or use SparseSLAProcessor(linear_branch=True)."
        )
    return [*(Region((1, 1, length), (1, 1, TILE_SIZE)) for length in segment_lengths), Region(grid)]


def map_regions(
    function: Callable[[Region, Tensor], Tensor], x: Tensor, regions: list[Region], get_length: Callable[[Region], int]
) -> Tensor:
    """Split `x` along axis 1 by each region's `get_length`, apply `function` to each part, and concatenate."""
    if len(regions) == 1:
        return function(regions[0], x)
    return torch.cat([*map(function, regions, x.split([*map(get_length, regions)], 1))], 1)


def execute_tiled_call(runner: LayerRunner, context: LayerContext, call: Call, is_compiled: bool) -> Tensor:
    """Route and run one attention call of a VSA layer, with each region padded to whole tiles if the call is sparse.

    The output is cropped back to the original tokens. The call's only mask must be key padding.
    """
    batch, seq_len = call.k.shape[:2]
    route, call = routing.route_call(call, runner.settings, context, (seq_len, seq_len), lambda mask: None, is_compiled)
    regions = get_regions(context, seq_len, seq_len)
    if route.layout is None or all(region.padded_grid == region.grid for region in regions):
        return runner.execute_route(context, route, call, is_compiled)
    unpadded_mask = call.k.new_ones(batch, seq_len, dtype=torch.bool) if call.key_mask is None else call.key_mask
    q, k, v, key_mask = (
        map_regions(Region.pad, x, regions, Region.count_tokens) for x in (call.q, call.k, call.v, unpadded_mask)
    )
    layout = TokenLayout(regions[-1].padded_grid, sum(map(Region.count_padded_tokens, regions[:-1])))
    route, call = route._replace(layout=layout), replace(call, q=q, k=k, v=v, key_mask=key_mask)
    return map_regions(
        Region.crop, runner.execute_route(context, route, call, is_compiled), regions, Region.count_padded_tokens
    )
