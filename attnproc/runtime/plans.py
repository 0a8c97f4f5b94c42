"""Reuses a layer's plan across steps and recomputations, and its token orders across guidance branches."""

from collections.abc import Callable
from dataclasses import replace

from attnproc.call import Call
from attnproc.layout import TokenLayout
from attnproc.masks import Cluster
from attnproc.plan import Plan, PlanContext
from attnproc.runtime.forward_context import ForwardContext, LayerContext
from attnproc.runtime.run_state import CachedOrders, CachedPlan
from attnproc.runtime.settings import Settings

PlanFactory = Callable[[PlanContext], Plan | None]

# These limits bound the plan cache of a model that is called repeatedly at one timestep.
_MAX_CACHED_BRANCHES, _MAX_CACHED_CALLS = 4, 16


def get_or_create_plan(
    layer_key: int, settings: Settings, context: LayerContext, call: Call, layout: TokenLayout, create_plan: PlanFactory
) -> Plan | None:
    """Return a valid cached plan for this layer and guidance branch, or else the result of `create_plan`.

    Raises:
        ValueError: `create_plan` returned something other than a `Plan` or None.
    """
    forward = context.forward
    step, branch = forward.step_info.step, forward.step_info.branch
    plan_context = PlanContext(
        key_mask=call.key_mask, scale=call.scale, layer=context.name, step=step, steps=forward.step_info.num_steps
    )
    call_index = forward.call_counts[layer_key]  # A layer can make several calls: Mochi makes one per sample.
    forward.call_counts[layer_key] += 1
    if forward.is_recompute:  # A checkpointed block must use the same plan in both executions.
        saved_plans = forward.plans.get(layer_key)
        return saved_plans[call_index % len(saved_plans)] if saved_plans else _check_plan(create_plan(plan_context))

    recompute_context, cache_key = forward.recompute_context, (call.q.shape, call.k.shape, call.q.device, layout)
    is_cacheable = call_index < _MAX_CACHED_CALLS
    can_share_orders = is_cacheable and forward.latents_version_key is not None and recompute_context is None
    if can_share_orders and getattr(settings.generator, "wants_orders", False):
        orders_key = (*cache_key, step, forward.latents_version_key)
        create_plan = _wrap_with_shared_orders((layer_key, call_index), orders_key, forward, create_plan)
    caches_plan = is_cacheable and settings.caches_plans and branch < _MAX_CACHED_BRANCHES and not call.needs_grad
    if step is not None and caches_plan:
        slot = layer_key, branch, call_index
        plan = _get_or_refresh_plan(slot, cache_key, settings, context, step, plan_context, create_plan)
        if recompute_context is not None:
            recompute_context.plans.setdefault(layer_key, []).append(plan)
        return plan
    plan = _check_plan(create_plan(plan_context))
    if recompute_context is not None and (call.needs_grad or forward.is_training):
        # Several calls of one layer may be recomputed in any order, so in that case each one plans again.
        recompute_context.plans[layer_key] = [] if call_index else [plan]
    return plan


def _wrap_with_shared_orders(
    slot: tuple, cache_key: tuple, forward: ForwardContext, create_plan: PlanFactory
) -> PlanFactory:
    """Wrap `create_plan` so that it receives the previous guidance branch's token orders and saves them for the next.

    Guidance amplifies the difference between branches. With equal orders, the branches' errors largely cancel.
    """
    cached_key, orders = forward.run.orders.pop(slot, CachedOrders())

    def create_plan_with_shared_orders(context: PlanContext) -> Plan | None:
        plan = _check_plan(create_plan(replace(context, orders=orders) if cached_key == cache_key else context))
        if plan is not None and forward.step_info.has_next_branch:
            forward.run.orders[slot] = CachedOrders(cache_key, (plan.query_order, plan.key_order))
        return plan

    return create_plan_with_shared_orders


def _get_or_refresh_plan(
    slot: tuple,
    cache_key: tuple,
    settings: Settings,
    layer_context: LayerContext,
    step: int,
    context: PlanContext,
    create_plan: PlanFactory,
) -> Plan | None:
    """Return the plan cached in `slot`, after replacing it if it is `refresh_steps` old or has another `cache_key`.

    An error bound holds only for the inputs on which it was measured. A bounded call therefore reuses only the cached
    plan's token orders, and selects its own blocks.
    """
    forward, generator = layer_context.forward, settings.generator
    is_bounded = isinstance(generator, Cluster) and (
        generator.max_error is not None
        or settings.is_bounded_warmup(layer_context.layer_info.block_index, forward.step_info)
    )
    cache_key = *cache_key, is_bounded
    cached = forward.run.plans.pop(slot, None)
    if cached is not None and cached.cache_key != cache_key:
        cached = None
    if cached is None or not 0 <= step - cached.step < settings.refresh_steps:
        if cached is not None and getattr(settings.generator, "wants_previous", False):
            context = replace(context, previous=cached.plan)
        plan = _check_plan(create_plan(context))
        if plan is None:
            return None
        cached = CachedPlan(plan, step, cache_key)
    elif is_bounded:
        if type(generator) is Cluster and cached.plan.query_order is not None:
            context = replace(context, orders=(cached.plan.query_order, cached.plan.key_order))
        if (plan := _check_plan(create_plan(context))) is None:
            return None
        cached = cached._replace(plan=plan)
    if step + 1 != forward.step_info.num_steps:
        forward.run.plans[slot] = cached
    return cached.plan


def _check_plan(plan: object) -> Plan | None:
    """Return a generator's result if it is a `Plan` or None, and raise ValueError otherwise."""
    if plan is None or isinstance(plan, Plan):
        return plan
    raise ValueError(f"a generator's plan method must return an attnproc.Plan or None, got {type(plan).__name__}")
