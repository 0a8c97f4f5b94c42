"""The route stage: decides whether an attention call is dense or sparse, and gives the reason if it is dense."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc.backends.padding import PaddingMasks
from attnproc.call import Call
from attnproc.layout import TokenLayout
from attnproc.masks import extra_keys
from attnproc.masks.inputs import warn_if_single_frame
from attnproc.runtime.chunks import Chunk, MaskAnalysisCache, slice_layout
from attnproc.runtime.forward_context import LayerContext
from attnproc.runtime.layout_provider import LayoutProvider, Layouts
from attnproc.runtime.settings import Settings

NON_TARGET_REASON = "attention of text or references"
# Sentence fragments that say why a sparse call needs equal numbers of queries and keys.
_METHOD_CONSTRAINT, _SHARDING_CONSTRAINT = "SLA and Cluster support", "context parallelism does not support"


class Route(NamedTuple):
    """How an attention call is executed.

    Attributes:
        layout: The layout of the queries if the call may be sparse; None if it is dense.
        key_layout: The layout of the keys, if it differs from `layout`.
        reason: Why the call is dense.
        is_auxiliary: The call is not a long self-attention over the target tokens. If the processor's backend does
            not support it, it falls back to "auto".
        is_host_bound: Launching one of attnproc's kernels would take longer than the call, so "auto" uses SDPA.
        is_static: Every call with these shapes takes this route, at any step and for any grid.
        is_transient: The layer may be sparse in a later forward pass of the run, so this call causes no warning.
        query_mask: Bool [batch, query_len]. The output is set to zero where it is False.
        chunks: The target queries run as these separate calls, and the other queries run dense with the call's mask.
        reference_key_spans: The (start, end) of reference keys that must still be moved next to the target keys, so
            that they are sparsified together.
    """

    layout: TokenLayout | None = None
    key_layout: TokenLayout | None = None
    reason: str = ""
    is_auxiliary: bool = False
    is_host_bound: bool = False
    is_static: bool = False
    is_transient: bool = False
    query_mask: Tensor | None = None
    chunks: list[Chunk] | None = None
    reference_key_spans: tuple[tuple[int, int], ...] = ()


def route_call(
    call: Call,
    settings: Settings,
    context: LayerContext,
    lengths: tuple[int, int],
    find_padding: Callable[[Tensor], PaddingMasks | None],
    is_compiled: bool = False,
) -> tuple[Route, Call]:
    """Choose the route of `call` from its shape, the step and its mask.

    Args:
        lengths: The query and key lengths of the whole sequence. `call` may contain only one rank's shard of it.
        find_padding: Converts a mask to padding masks, or returns None. It may synchronize with the device or with
            other ranks.
        is_compiled: The call comes from a compiled graph.

    Returns:
        The route and the call to execute. That call has a key mask instead of a mask that expresses only padding, and
        its reference keys may be reordered.
    """
    is_sharded = lengths != (call.q.shape[1], call.k.shape[1])
    route = route_by_shape(settings, context, *lengths, call.q, is_sharded)
    if route.layout is None:
        return route, call
    if call.is_causal or call.dropout_p > 0:
        return Route(reason="a causal mask or dropout", is_auxiliary=True), call
    if (mask := call.mask) is None:
        return _move_reference_keys(route, call)

    square_constraint = _get_square_constraint(settings, is_sharded)
    mask_cache: MaskAnalysisCache = context.forward.shared_cache.setdefault(MaskAnalysisCache, MaskAnalysisCache())
    rows = slice(route.layout.prefix, lengths[0] - route.layout.suffix)
    # In-place writes are undetectable on inference tensors and on the buffers that a compiled graph reuses.
    is_cache_valid = context.forward.layout_provider.has_shared_mask or not (is_compiled or mask.is_inference())
    if is_cache_valid and not square_constraint and (chunks := mask_cache.get_chunks(mask, rows)):
        return route._replace(chunks=chunks), call
    if padding := find_padding(mask):
        call = replace(call, mask=None, key_mask=padding.key_mask)
        return _move_reference_keys(route._replace(query_mask=padding.query_mask), call)
    # A checkpointed block must take the same route in both executions, so with gradients the mask is always read.
    if not square_constraint and (
        chunks := mask_cache.analyze_mask(mask, rows, skip_rejected_shapes=not call.needs_grad)
    ):
        return route._replace(chunks=chunks), call
    hint = f" ({square_constraint} block-causal masks)" if square_constraint and mask.shape[2] > 1 else ""
    return Route(reason=f"a mask other than key padding{hint}", is_auxiliary=True), call


def _move_reference_keys(route: Route, call: Call) -> tuple[Route, Call]:
    """Move the keys in `route.reference_key_spans` directly before the target keys, and extend the key layout.

    The result of attention does not depend on the order of the keys.
    """
    if not (spans := route.reference_key_spans):
        return route, call
    old_layout = route.key_layout or route.layout
    assert old_layout is not None
    new_layout = TokenLayout(None, old_layout.prefix - sum(end - start for start, end in spans), old_layout.suffix)
    if spans[0][0] != new_layout.prefix:
        bounds = [0, *(bound for span in spans for bound in span), old_layout.prefix]
        segments = [*zip(bounds[::2], bounds[1::2], strict=True), *spans, (old_layout.prefix, call.k.shape[1])]

        def reorder_tokens(x: Tensor) -> Tensor:
            return torch.cat([x[:, start:end] for start, end in segments], 1)

        key_mask = None if call.key_mask is None else reorder_tokens(call.key_mask)
        call = replace(call, k=reorder_tokens(call.k), v=reorder_tokens(call.v), key_mask=key_mask)
    return route._replace(key_layout=new_layout, reference_key_spans=()), call


def route_chunk(parent: Route, chunk: Chunk, settings: Settings, call: Call) -> Route:
    """Return the route of `chunk`, which is one of `parent.chunks`. `parent` is the route of the unsplit `call`."""
    assert parent.layout is not None
    min_tokens = get_min_tokens(settings, call.q)
    layout = slice_layout(parent.layout, call.q.shape[1], chunk.queries)
    key_layout = slice_layout(parent.key_layout or parent.layout, call.k.shape[1], chunk.keys)
    query_len, key_len = (span.stop - span.start for span in (chunk.queries, chunk.keys))
    if query_len * key_len < min_tokens**2:
        return Route(reason=f"chunks {settings.describe_min_tokens(min_tokens)}", is_auxiliary=True)
    needs_grid = getattr(settings.generator, "needs_grid", False)
    if layout is None or key_layout is None or (needs_grid and layout.grid is None):
        return Route(reason="chunks that contain no whole frames", is_auxiliary=True)
    return Route(layout, None if (layout, query_len) == (key_layout, key_len) else key_layout)


def _get_square_constraint(settings: Settings, is_sharded: bool) -> str | None:
    """Return why a sparse call needs equal query and key lengths, or None if they may differ."""
    if is_sharded:
        return _SHARDING_CONSTRAINT
    return None if getattr(settings.generator, "rectangular", False) else _METHOD_CONSTRAINT


def get_min_tokens(settings: Settings, q: Tensor) -> int:
    """Return the minimum sparse sequence length for the device and size of q [batch, seq_len, heads, head_dim]."""
    return settings.resolve_min_tokens(q.device, q.shape[2] * q.shape[3])


def route_by_shape(
    settings: Settings, context: LayerContext, query_len: int, key_len: int, q: Tensor, is_sharded: bool = False
) -> Route:
    """Choose a route from the layer, the sequence lengths and the step. The call's mask may still make it dense.

    Args:
        q: [batch, seq_len, heads, head_dim]. Only its device, head count and head dimension are used.
        is_sharded: The sequence is split across ranks.
    """
    layer_info, provider, generator = context.layer_info, context.forward.layout_provider, settings.generator
    is_target, is_square = layer_info.is_target, query_len == key_len
    is_static = not (is_target and provider.has_growing_keys)
    if generator is None:
        return Route(reason="dense processor", is_auxiliary=not (is_target and is_square), is_static=is_static)
    min_tokens = get_min_tokens(settings, q)
    is_short = query_len * (key_len if provider.has_growing_keys else query_len) < min_tokens**2
    if not is_target or not provider.is_target_attention(query_len, key_len):
        reason = "cross-attention" if not is_square else NON_TARGET_REASON if is_target else "not a target layer"
        is_static = is_static and (is_short or not is_target)
        return Route(reason=reason, is_auxiliary=True, is_static=is_static, is_transient=is_target and is_square)
    if is_short:
        return Route(
            reason=settings.describe_min_tokens(min_tokens),
            is_auxiliary=True,
            is_host_bound=settings.min_tokens is None and not is_sharded,
            is_static=is_static,
            is_transient=provider.has_growing_keys,
        )
    square_constraint = _get_square_constraint(settings, is_sharded)
    if not is_square and square_constraint:
        layouts = provider.get_layouts(query_len, key_len)
        if is_sharded or layouts is None or not extra_keys.supports_extra_keys(generator, *layouts):
            return Route(reason=f"more keys than queries ({square_constraint} such calls)", is_auxiliary=True)

    if (layouts := _resolve_layouts(context, generator, query_len, key_len)) is None:
        reason = "unknown model: see register_model" if provider.unknown_model_name else "no grid fits the sequence"
        return Route(reason=reason, is_auxiliary=True)
    layout, key_layout = layouts
    protects_first_frame = layout.grid is not None and getattr(generator, "protects_first_frame", False)
    if protects_first_frame and warn_if_single_frame(generator, layout):
        context.forward.run.has_dense_warning = True
        return Route(reason="one frame, which this method keeps dense", is_auxiliary=True)

    if dense_reason := settings.get_dense_reason(layer_info.block_index, context.forward.step_info):
        return Route(reason=dense_reason, is_transient=(layer_info.block_index or 0) >= settings.dense_layers)
    route = Route(layout, None if is_square else key_layout)
    if settings.references == "sparse":
        return include_references(route, provider, allow_key_only=not square_constraint)
    return route


def include_references(route: Route, provider: LayoutProvider, allow_key_only: bool = True) -> Route:
    """Extend a sparse route's target tokens by the adjacent reference tokens, so that those are sparsified too.

    Args:
        allow_key_only: Also include, as keys only, references that have no queries or are not adjacent to the target.
    """
    assert route.layout is not None
    layouts = route.layout, route.key_layout or route.layout
    if hasattr(provider, "get_reference_key_spans") and (spans := provider.get_reference_key_spans(*layouts)):
        return route._replace(reference_key_spans=spans) if allow_key_only else route
    count_before, count_after = provider.count_reference_tokens(route.layout)
    if not count_before + count_after:
        return route
    layout, key_layout = (TokenLayout(None, old.prefix - count_before, old.suffix - count_after) for old in layouts)
    return Route(layout, route.key_layout and key_layout)


def _resolve_layouts(context: LayerContext, generator: object, query_len: int, key_len: int) -> Layouts | None:
    """Return the query and key layouts for `generator`, or warn and return None if it cannot use any.

    For an unknown model and a generator that needs no grid, warn and treat all tokens as target tokens.
    """
    provider, needs_grid = context.forward.layout_provider, getattr(generator, "needs_grid", False)
    layouts = provider.get_layouts(query_len, key_len)
    if layouts is not None and not (needs_grid and layouts[0].grid is None):
        return layouts
    model_name = provider.unknown_model_name
    remedy = (
        f"Call attnproc.register_model({model_name}, grid=lambda model, inputs: (frames, rows, columns), "
        'text="cross", "first" or "last")'
    )
    if not model_name:
        alternative = ", or use SLA or Cluster, which need none" if layouts is not None else ""
        context.model_state.warn_once(
            "layout",
            f"{context.name} stays dense: the model's inputs give no grid that fits its {query_len} tokens. "
            f"Correct the grid with attnproc.register_model{alternative}.",
        )
    elif needs_grid:
        context.model_state.warn_once(
            "grid",
            f"{type(generator).__name__} needs the token grid of {model_name}, so attention stays dense. "
            f"{remedy}, or use SLA or Cluster, which need no grid.",
        )
    else:
        context.model_state.warn_once(
            "target tokens",
            f"cannot find the latent tokens among the {query_len} tokens of {model_name}'s {context.name}, so any "
            f"text, audio or reference tokens in that sequence are sparsified too. {remedy} to keep them exact.",
        )
        return TokenLayout(), TokenLayout()
    return None
