"""Attention over sequences that diffusers' context parallelism has sharded across ranks.

diffusers' hooks shard the model's inputs and gather its output, and attnproc runs the collectives inside attention.
Every branch in this file depends only on values that are equal on all ranks, because a rank that took a different
branch would deadlock the others.
"""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.backends import registry
from attnproc.backends.padding import PaddingMasks, find_padding
from attnproc.call import Call, Result
from attnproc.internals.diffusers import get_context_parallel_meshes, get_diffusers_hooks, get_parallel_config
from attnproc.layout import TokenLayout
from attnproc.models.families import FAMILIES
from attnproc.models.layout_reader import FamilyLayout
from attnproc.parallel.collectives import all_gather_cat, all_gather_integers
from attnproc.parallel.groups import SequenceGroups
from attnproc.parallel.sparse import attend_sparse, check_ring_support, is_planned_per_chunk
from attnproc.parallel.usp import ShardLengths, attend_dense
from attnproc.plan import Plan
from attnproc.processors.tracker import Tracker
from attnproc.runtime import routing
from attnproc.runtime.forward_context import LayerContext
from attnproc.runtime.plans import PlanFactory
from attnproc.runtime.records import recording_options
from attnproc.runtime.runner import LayerRunner
from attnproc.runtime.settings import Settings

_text_sharding_cache: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def check_settings(settings: Settings, config: Any) -> None:
    """Raise ValueError if a processor with `settings` cannot run under diffusers' `ParallelConfig` `config`."""
    if config.context_parallel_config.ring_degree == 1:
        return
    if settings.generator is not None:
        check_ring_support(settings.generator, settings.warmup_max_error)
    names = registry.FAMILIES.get(settings.backend, (settings.backend,))
    backends = [backend for name, backend in registry.get_registered_backends().items() if name in names]
    if settings.backend != "auto" and not any("lse" in backend.features for backend in backends):
        raise ValueError(
            f"backend {settings.backend!r} returns no LSE, which ring attention needs to merge partial results. "
            'Use Ulysses (ring_degree=1), or backend="auto".'
        )


def get_local_mask(config: Any, context: LayerContext, mask: Tensor, key_len: int) -> Tensor:
    """Return the columns of `mask` for this rank's `key_len` keys. Some models build the mask before sharding."""
    mask_len = mask.shape[-1]
    if mask_len in (1, key_len) or (stream_lengths := _get_stream_lengths(context, mask_len)) is None:
        return mask
    group = _get_sequence_groups(config).sp
    streams = mask.split(list(stream_lengths), -1)
    return torch.cat([stream.tensor_split(group.size(), -1)[group.rank()] for stream in streams], -1)


def execute_sharded_call(
    runner: LayerRunner, config: Any, context: LayerContext, call: Call, is_compiled: bool
) -> Tensor:
    """Route, plan, dispatch and record a `call` that holds this rank's shard, and return this rank's output."""
    if call.is_causal:
        raise ValueError(f"{context.name} is causal, which diffusers' context parallelism does not support")
    shards, batch_size = _gather_shard_lengths(config, call), len(call.q)
    lengths = sum(shards.query_lengths), sum(shards.key_lengths)

    def find_local_padding(mask: Tensor) -> PaddingMasks | None:
        """Return this rank's padding masks if the masks of all ranks express only padding, and otherwise None."""
        return _find_sharded_padding(mask, batch_size, shards, is_compiled)

    route, call = routing.route_call(call, runner.settings, context, lengths, find_local_padding)
    layout = route.layout

    def get_local_plan(local_call: Call, create_plan: PlanFactory) -> Plan | None:
        """Return the runner's cached plan for `local_call`, or a new one from `create_plan`."""
        assert layout is not None
        return runner.get_plan(context, local_call, layout, create_plan)

    def dispatch_local_call(local_call: Call) -> Result:
        """Run `local_call` on a backend, and record its error under `record(error=True)`."""
        result = runner.dispatch_call(context, local_call, route, is_compiled)
        if recording_options.get().error:
            _record_local_error(runner, context, shards.groups, local_call, result[0])
        return result

    if layout is None:
        output, plan = attend_dense(call, shards, dispatch_local_call)[0], None
    else:
        streams = _get_stream_lengths(context, lengths[1], layout)
        generator = runner.settings.get_generator(context.forward.step_info, context.layer_info.block_index)
        output, plan = attend_sparse(call, shards, streams, generator, layout, get_local_plan, dispatch_local_call)
        if shards.groups.ring.size() > 1 and is_planned_per_chunk(
            generator
        ):  # The plan's indices are not grid positions.
            route = route._replace(layout=replace(layout, grid=None))
    runner.record_call(context, route, plan)
    return output


def _record_local_error(
    runner: LayerRunner, context: LayerContext, groups: SequenceGroups, local_call: Call, output: Tensor
) -> None:
    """Record the error of this rank's heads. It does not communicate, so the ranks need not all record errors."""
    if groups.ring.size() == 1:
        runner.record_error(context, local_call, output)
    else:
        message = "record(error=True) cannot measure ring attention, where no rank holds all keys. Use ring_degree=1."
        context.model_state.warn_once("ring error", message, explains_dense=False)


def get_process_group(model: nn.Module) -> Any:
    """Return the process group across which `model` shards its sequences, or None without context parallelism."""
    config = get_parallel_config(model)
    return _get_sequence_groups(config).sp if getattr(config, "context_parallel_config", None) else None


def _get_sequence_groups(parallel_config: Any) -> SequenceGroups:
    """Return the process groups of the device meshes in diffusers' `ParallelConfig`."""
    config = parallel_config.context_parallel_config
    sp, ulysses, ring = (mesh.get_group() for mesh in get_context_parallel_meshes(config))
    return SequenceGroups(sp=sp, ulysses=ulysses, ring=ring)


def _gather_shard_lengths(parallel_config: Any, call: Call) -> ShardLengths:
    """Return every rank's query and key length. The ranks communicate only if their shards may differ in length."""
    config, groups = parallel_config.context_parallel_config, _get_sequence_groups(parallel_config)
    local_lengths = call.q.shape[1], call.k.shape[1]
    if getattr(config, "ulysses_anything", False) or getattr(config, "ring_anything", False):
        query_lengths, key_lengths = all_gather_integers(local_lengths, call.q.device, groups.sp)
    else:  # diffusers has already rejected lengths that the number of ranks does not divide.
        query_lengths, key_lengths = ((length,) * groups.sp.size() for length in local_lengths)
    return ShardLengths(groups=groups, query_lengths=query_lengths, key_lengths=key_lengths)


def _find_sharded_padding(
    mask: Tensor, batch_size: int, shards: ShardLengths, is_compiled: bool
) -> PaddingMasks | None:
    """Return this rank's key mask if the masks of all ranks express only key padding, and otherwise None."""
    if mask.shape[2] > 1 or mask.requires_grad:
        return None
    group = shards.groups.sp
    padding = find_padding(all_gather_cat(mask, 3, shards.key_lengths, group), batch_size, is_compiled=is_compiled)
    return None if padding is None else PaddingMasks(padding.key_mask.split(list(shards.key_lengths), 1)[group.rank()])


def has_unsharded_keys(context: LayerContext) -> bool:
    """Return whether every rank is known to hold all keys of this layer, so that it needs no communication.

    False is the safe answer in doubt. Replicated keys then enter the softmax once per rank, which does not change its
    result.
    """
    tracker = context.model_state
    if context.layer_info.is_target or not isinstance(tracker, Tracker):
        return False
    is_wan = tracker.layout_reader.family is FAMILIES["WanTransformer3DModel"]
    return "token_refiner" in context.name or (is_wan and not _is_text_sharded(tracker.model))


def _get_stream_lengths(
    context: LayerContext, seq_len: int, layout: TokenLayout | None = None
) -> tuple[int, ...] | None:
    """Return the lengths of the sequence's separately sharded segments, or None if they are unknown.

    A joint attention model shards its text and target tokens separately, so its concatenated shards have the order
    [text 0, target 0, text 1, target 1, ...].
    """
    tracker, provider = context.model_state, context.forward.layout_provider
    assert isinstance(tracker, Tracker)
    family = tracker.layout_reader.family
    known_text_len = provider.token_spec.text_length if isinstance(provider, FamilyLayout) else -1
    target_start = provider.token_spec.start if isinstance(provider, FamilyLayout) else 0
    if not context.layer_info.is_target or family.grid is None:
        return None
    if family.text == "cross" or not (family.text_inputs or _is_text_sharded(tracker.model)):
        return (seq_len,)
    if layout is not None and (layouts := provider.get_layouts(seq_len, seq_len)) is not None:
        layout = layouts[0]  # Unlike the route's layout, this one does not count references as target tokens.
    if family.text == "first":
        text_len = known_text_len if layout is None else layout.prefix - target_start
        return (text_len, seq_len - text_len) if 0 <= text_len < seq_len else None
    text_len = known_text_len if layout is None else layout.suffix
    return (seq_len - text_len, text_len) if 0 <= text_len < seq_len else None


def _is_text_sharded(model: nn.Module | None) -> bool:
    """Return whether a hook of `model` shards `encoder_hidden_states`, as Wan's did in early diffusers versions."""
    from diffusers.hooks.context_parallel import ContextParallelSplitHook

    assert model is not None
    if model not in _text_sharding_cache:
        hooks = (hook for module in model.modules() for hook in get_diffusers_hooks(module).values())
        split_hooks = (hook for hook in hooks if isinstance(hook, ContextParallelSplitHook))
        _text_sharding_cache[model] = any("encoder_hidden_states" in hook.metadata for hook in split_hooks)
    return _text_sharding_cache[model]
