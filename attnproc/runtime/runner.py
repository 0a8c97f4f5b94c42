"""Executes one layer's attention calls. torch.compile never traces this file.

Each call passes through four stages, which are methods of `LayerRunner`:

1. `route_call` decides whether the call is dense or sparse.
2. `plan_call` selects the blocks that a sparse call computes.
3. `dispatch_call` runs the call on a backend.
4. `record_call` adds it to the layer's statistics.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from attnproc.backends import dispatch
from attnproc.backends.base import CallRequirements
from attnproc.backends.padding import PaddingMasks, find_padding, split_mask
from attnproc.backends.registry import get_registered_backends
from attnproc.call import Call, Result
from attnproc.errors import BackendError
from attnproc.layout import TokenLayout
from attnproc.masks import extra_keys
from attnproc.plan import Plan, PlanContext
from attnproc.runtime import exact_rows, plans, routing, step_iterator
from attnproc.runtime.forward_context import LayerContext, ModelState, find_other_model_states
from attnproc.runtime.handles import HandleOwner
from attnproc.runtime.records import LayerRecord, recording_options
from attnproc.runtime.routing import Route
from attnproc.runtime.settings import Settings

Executor = Callable[[LayerContext, Call, bool], Tensor]
"""Runs all four stages for `(context, call, is_compiled)` and returns the attention output."""

_FAST_PATH_BACKENDS = ("auto", "native", "any_sdpa")
_NO_TIMER = contextlib.nullcontext()


class UserBackend(Protocol):
    """An attention backend that the user has selected in the library that defines the model."""

    @property
    def name(self) -> str:
        """The backend's name in reports."""

    def compute_attention(self, call: Call, is_compiled: bool) -> Tensor:
        """Return the output of the dense `call`, or raise BackendError if the backend does not support it."""


class LayerRunner(HandleOwner):
    """Executes the attention calls of the layer `name` with `settings`. `model_state` belongs to the layer's model."""

    def __init__(self, settings: Settings, model_state: ModelState | None = None, name: str = "") -> None:
        super().__init__()
        self.settings, self.model_state, self.name = settings, model_state, name
        self._fast_path: tuple[tuple, str] | None = None  # A call signature and the reason why it is dense.

    @property
    def label(self) -> str:
        """The description of the settings that warnings show."""
        return repr(self.settings)

    @property
    def forward_handle(self) -> Tensor | None:
        """The tensor that a compiled layer passes to its custom ops to identify the forward pass."""
        return None if self.model_state is None else self.model_state.forward_handle

    def get_context(self) -> LayerContext:
        """Return the model, layer name and forward pass of the current call.

        If several models share the layer, the result describes the model that is calling it.
        """
        state = self.model_state
        assert state is not None
        for other in find_other_model_states(state):
            forward = other.get_active_forward()
            if forward is not None and (name := other.find_shared_layer_name(self)) is not None:
                return LayerContext(other, name, forward)
        return LayerContext(state, self.name, state.get_active_forward() or state.create_placeholder_forward())

    def compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        is_compiled: bool = False,
    ) -> Tensor:
        """Route, plan, dispatch and record one attention call.

        Args:
            q, k, v: [batch, heads, seq_len, head_dim].
            mask, dropout_p, is_causal, scale: As for `scaled_dot_product_attention`.
            is_compiled: The call comes from a compiled graph.

        Returns:
            [batch, query_len, heads, value_dim].
        """
        context, q, k, v = self.get_context(), q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if mask is not None:
            mask = mask[None, None] if mask.ndim == 2 else mask  # SDPA's 2-D mask is [query_len, key_len].
            mask = self.get_local_mask(context, mask, k.shape[1])
        key_mask, mask = split_mask(mask, q, k)
        scale = q.shape[3] ** -0.5 if scale is None else scale
        call = Call(q=q, k=k, v=v, scale=scale, key_mask=key_mask, mask=mask, dropout_p=dropout_p, is_causal=is_causal)
        forward = context.forward
        forward.step_log.is_compiled |= is_compiled
        if forward.is_placeholder and context.layer_info.is_target and self._may_be_sparse(q):
            context.model_state.warn_once(
                "layout",
                f"{context.name} ran outside its model's forward, so its token layout is unknown. Call model(...), "
                "not model.forward(...); use attnproc.apply(pipe, ...) if another model shares the layer; or loop "
                "with attnproc.steps(model, timesteps, layout).",
            )
        options = recording_options.get()
        with forward.records[self.key].measure_time(q.device) if options.time else _NO_TIMER:
            if (executor := self.select_executor(context)) is not None:
                output = executor(context, call, is_compiled)
            else:
                route, routed_call = self.route_call(context, call, is_compiled)
                execute = self.execute_route if route.chunks is None else self._execute_chunks
                output = execute(context, route, routed_call, is_compiled)
        if options.error and not self.is_sharded(context):
            # A sparse layer's later calls of this kind take the fast path, so its first one is not measured either.
            is_stock_call = self.settings.generator is not None and forward.records[self.key].fast_path_reason
            if not is_stock_call:
                self.record_error(context, call, output)
        return output

    def execute_route(self, context: LayerContext, route: Route, call: Call, is_compiled: bool) -> Tensor:
        """Plan, dispatch and record a call whose `route` has no chunks, and return its output."""
        call = self.plan_call(context, route, call)
        output, _ = self.dispatch_call(context, call, route, is_compiled)
        self.record_call(context, route, call.plan)
        return output if route.query_mask is None else output.masked_fill(~route.query_mask[:, :, None, None], 0)

    def _execute_chunks(self, context: LayerContext, route: Route, call: Call, is_compiled: bool) -> Tensor:
        """Execute each of `route.chunks` and the remaining queries as separate calls, and concatenate the outputs."""
        chunks = route.chunks
        assert chunks is not None

        def execute_dense_rows(start: int, end: int) -> list[Tensor]:
            if start == end or call.mask is None:
                return []
            rows_call = replace(call, q=call.q[:, start:end], mask=call.mask[:, :, start:end])
            rows_route = Route(reason=routing.NON_TARGET_REASON, is_auxiliary=True)
            return [self.execute_route(context, rows_route, rows_call, is_compiled)]

        prefix_outputs = execute_dense_rows(0, chunks[0].queries.start)
        suffix_outputs = execute_dense_rows(chunks[-1].queries.stop, call.q.shape[1])
        target_outputs = []  # These run last, so that the report shows their backend.
        for chunk in chunks:
            chunk_route = routing.route_chunk(route, chunk, self.settings, call)
            target_outputs.append(self.execute_route(context, chunk_route, chunk.slice_call(call), is_compiled))
        return torch.cat(prefix_outputs + target_outputs + suffix_outputs, 1)

    def route_call(self, context: LayerContext, call: Call, is_compiled: bool) -> tuple[Route, Call]:
        """Stage 1: return the route of an unsharded `call`, and the call to execute on that route."""

        def find_call_padding(mask: Tensor) -> PaddingMasks | None:
            return find_padding(mask, len(call.q), is_compiled=is_compiled, scope=context.forward)

        lengths = call.q.shape[1], call.k.shape[1]
        return routing.route_call(call, self.settings, context, lengths, find_call_padding, is_compiled)

    def plan_call(self, context: LayerContext, route: Route, call: Call) -> Call:
        """Stage 2: return `call` with its plan. It is unchanged if `route` is dense or the generator gives no plan."""
        if (layout := route.layout) is None:
            return call
        q, k, v = call.q, call.k, call.v

        def create_plan(plan_context: PlanContext) -> Plan | None:
            generator = self.settings.get_generator(context.forward.step_info, context.layer_info.block_index)
            if route.key_layout is not None:
                plan_context = replace(plan_context, key_layout=route.key_layout)
                if extra_keys.supports_extra_keys(generator, layout, route.key_layout):
                    return extra_keys.plan_with_extra_keys(generator, q, k, v, layout, plan_context)
            return generator.plan(q, k, v, layout, plan_context)

        if (plan := self.get_plan(context, call, layout, create_plan)) is None:
            return call
        plan.check_shapes(q, k)
        return replace(call, plan=plan)

    def get_plan(
        self, context: LayerContext, call: Call, layout: TokenLayout, create_plan: plans.PlanFactory
    ) -> Plan | None:
        """Return this layer's cached plan for `call` if it is still valid, or else the result of `create_plan`."""
        return plans.get_or_create_plan(self.key, self.settings, context, call, layout, create_plan)

    def dispatch_call(self, context: LayerContext, call: Call, route: Route, is_compiled: bool = False) -> Result:
        """Stage 3: run `call` on the processor's backend, and return the output and the LSE (or None).

        If that backend does not support the call, auxiliary calls and the dense calls of a sparse-only backend fall
        back to "auto". Any other unsupported call raises BackendError.
        """
        settings, forward = self.settings, context.forward
        backend, precision, record = settings.backend, settings.precision, forward.records[self.key]
        is_sparse_warmup = (
            call.plan is not None
            and settings.warmup_max_error is not None
            and settings.is_bounded_warmup(context.layer_info.block_index, forward.step_info)
        )
        if route.is_auxiliary and settings.generator is not None:
            precision = "full"
        elif call.plan is None or is_sparse_warmup:
            precision = settings.warmup_precision or precision
        if precision == "auto" and forward.is_training:  # Reentrant checkpointing hides that gradients are required.
            precision = None
        if precision == "auto" and is_sparse_warmup:
            precision = _select_dense_precision(call, backend)
        if backend == "auto" and call.plan is None:
            if (output := self._try_user_backend(record, call, route, precision, is_compiled)) is not None:
                return output, None
            if route.is_host_bound and not _has_backend_override():
                backend = "native"
        run = functools.partial(dispatch.dispatch_attention, call, is_compiled=is_compiled, scope=forward)
        try:
            output, lse, record.backend, record.precision = run(backend, precision)
        except BackendError as error:
            named = get_registered_backends().get(backend)
            is_sparse_only = settings.generator is not None and named is not None and "dense" not in named.features
            if not (route.is_auxiliary or (is_sparse_only and call.plan is None)):
                raise
            record.reasons[f"sent to auto because {error}"] = None
            if (output := self._try_user_backend(record, call, route, "full", is_compiled)) is not None:
                return output, None
            output, lse, record.backend, record.precision = run("auto", "full")
        return output, lse

    def _try_user_backend(
        self, record: LayerRecord, call: Call, route: Route, precision: str | None, is_compiled: bool
    ) -> Tensor | None:
        """Run a dense call on the user's backend if attnproc does not accelerate it, and return the output.

        Returns None if the dispatcher must run the call. If the user's backend rejected it, `record` gets the reason.
        """
        if (user_backend := self.get_user_backend()) is None or _has_backend_override():
            return None
        if not (route.is_auxiliary and self.settings.generator is not None):
            selected = dispatch.select_backend(CallRequirements.from_call(call), "auto", precision).backend
            if selected is None or selected.name != "native":
                return None
        try:
            if route.layout is not None and call.key_mask is not None:
                # Variable-length kernels assume trailing padding, but routing may have padded or reordered the keys.
                raise BackendError("the key mask was prepared for a sparse call")
            output = user_backend.compute_attention(call, is_compiled)
        except BackendError as error:
            record.user_backend_fallback = f"{user_backend.name} was not used: {error}"
            return None
        record.backend, record.precision = user_backend.name, None
        return output

    def record_call(self, context: LayerContext, route: Route, plan: Plan | None) -> None:
        """Stage 4: add a completed call to the layer's record. `plan` is None if the call was dense."""
        forward = context.forward
        record = forward.records[self.key]
        if plan is not None and route.layout is not None:
            record.add_sparse_call(plan, route.layout, route.key_layout)
            forward.run.sparse_layer_keys.add(self.key)
            forward.step_log.has_sparse_call = True
            if forward.has_predecessor and (message := self.settings.describe_unapplied_schedule(forward.step_info)):
                remedy = "Loop with `for t in attnproc.steps(model, timesteps):`"
                if step_iterator.find_loop_context(context.model_state.model):
                    remedy = "Pass total= to attnproc.steps"
                remedy += ", or pass dense_steps=0" if message.startswith("dense_steps") else ""
                context.model_state.warn_once("warm-up", f"{message}. {remedy}.", explains_dense=False)
        else:
            record.add_dense_call(route.reason or "the generator returned no plan")
            record.has_transient_reason |= route.is_transient
        is_always_sdpa = route.is_static and record.backend == "native" and self.settings.backend in _FAST_PATH_BACKENDS
        record.fast_path_reason = route.reason if is_always_sdpa else None

    def record_error(self, context: LayerContext, call: Call, output: Tensor) -> None:
        """Measure the error of `output` against exact attention over all of `call`, and add it to the layer's record.

        A call with dropout has no exact result, and a recomputed call has been measured already.
        """
        forward = context.forward
        if output.numel() and call.k.numel() and not (call.dropout_p or forward.is_recompute or output.is_meta):
            error = exact_rows.estimate_error(call, output).amax()
            forward.records[self.key].add_error(error, forward.step_info.step, context.name)

    def update_fast_path(self, signature: tuple) -> None:
        """Enable the fast path for `signature` if the layer's last call ran on SDPA for a static reason."""
        reason = self.get_context().forward.records[self.key].fast_path_reason
        self._fast_path = None if reason is None else (signature, reason)

    def try_fast_path(self, signature: tuple) -> bool:
        """Return whether a layer call with `signature` can skip SDPA interception, and record the call if it can.

        Interception adds several microseconds to every torch call in the layer, which is significant in small layers.
        """
        fast_path = self._fast_path
        if fast_path is None or fast_path[0] != signature:
            return False
        # Measuring errors must not change the output, but interception gives a sparse layer another RMS norm kernel.
        if (options := recording_options.get()).time or (options.error and self.settings.generator is None):
            return False
        self.record_bypass(fast_path[1])
        return True

    def record_bypass(self, reason: str, backend: str | None = "native") -> None:
        """Record a dense call that ran on the stock processor's attention. `backend` is None if it is unknown."""
        record = self.get_context().forward.records[self.key]
        record.add_dense_call(reason)
        record.backend, record.precision, record.fast_path_reason = backend, "full", None
        if backend is not None and (user_backend := self.get_user_backend()) is not None:
            record.user_backend_fallback = f"{user_backend.name} was not used: {reason}"

    def _may_be_sparse(self, q: Tensor) -> bool:
        """Return whether the processor is sparse and q [batch, seq_len, heads, head_dim] reaches `min_tokens`."""
        return self.settings.generator is not None and q.shape[1] >= routing.get_min_tokens(self.settings, q)

    # An integration overrides the following methods.

    def get_local_mask(self, context: LayerContext, mask: Tensor, key_len: int) -> Tensor:
        """Return the part of `mask` that covers this rank's `key_len` keys. Without sharding, that is all of it."""
        return mask

    def is_sharded(self, context: LayerContext) -> bool:
        """Return whether the call holds only this rank's keys. Its executor must then call `record_error` itself."""
        return False

    def select_executor(self, context: LayerContext) -> Executor | None:
        """Return a function that replaces the default sequence of stages for this call, or None."""
        return None

    def get_user_backend(self) -> UserBackend | None:
        """Return the backend that the layer would use without attnproc, or None if that is plain SDPA."""
        return None


def _select_dense_precision(call: Call, backend: str) -> str:
    """Return the precision that "auto" would select without the plan of `call`. A sparse call's may be coarser."""
    selection = dispatch.select_backend(CallRequirements.from_call(replace(call, plan=None)), backend, "auto")
    return "full" if selection.backend is None else selection.precision


def _has_backend_override() -> bool:
    """Return whether the ATTNPROC_BACKEND environment variable is set."""
    return bool(dispatch.get_selection_version()[1])
