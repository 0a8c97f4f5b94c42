"""The state of a model and of each of its forward passes, which the model's attention layers read."""

import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc import tensor_checks, warn
from attnproc.internals.torch import get_next_node_number
from attnproc.layout import TokenLayout
from attnproc.ops import tape
from attnproc.plan import Plan
from attnproc.runtime import dense_warnings, handles, recompute, step_iterator
from attnproc.runtime.layout_provider import ExplicitLayout, LayerInfo, LayoutProvider
from attnproc.runtime.records import LayerRecord
from attnproc.runtime.run_state import RunState, StepInfo, StepLog, StepPosition, get_run_records
from attnproc.runtime.settings import Settings

_MAX_STEP_HISTORY = 1024
_PLACEHOLDER_MODEL_KEY = -1
_latest_model = threading.local()  # Its `key` is that of the `ModelState` that this thread entered last.


@dataclass(eq=False)
class ForwardContext:
    """The state of one forward pass. With the default `run`, it belongs to no generation and appears in no report.

    Attributes:
        has_predecessor: The model has run before on this thread, and this pass is not known to repeat that step.
        is_placeholder: A layer was called outside its model's forward pass, and this context substitutes for one.
        is_recompute: Gradient checkpointing is recomputing the pass during the backward pass.
        is_training: The model is in training mode and gradients are enabled.
        recompute_context: The context for a recomputation of this pass; None if it cannot build an autograd graph.
        first_node_number: The sequence number of the first autograd node of this pass.
        plans: In a recompute context, the plans that each layer used in the original pass, by layer key.
        call_counts: The number of planned calls so far, by layer key.
        latents_version_key: Equal for passes that received the same unmodified latent tensor; None if unknown.
        is_skipped: The step cache supplied the output instead of the model.
        shared_cache: Results that one layer computes for the later layers of this pass.
    """

    layout_provider: LayoutProvider
    step_info: StepInfo = field(default_factory=StepInfo)
    run: RunState = field(default_factory=lambda: RunState(is_bounded=False))
    has_predecessor: bool = False
    is_placeholder: bool = False
    is_recompute: bool = False
    is_training: bool = False
    recompute_context: "ForwardContext | None" = None
    first_node_number: int = 0
    plans: dict[int, list[Plan | None]] = field(default_factory=dict)
    call_counts: Counter[int] = field(default_factory=Counter)
    latents_version_key: tuple | None = None
    step_log: StepLog = field(default_factory=StepLog)
    is_skipped: bool = False
    shared_cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def records(self) -> defaultdict[int, LayerRecord]:
        """The run's call statistics, by layer key."""
        return self.run.records


class _ThreadForwards(threading.local):
    """One thread's forward passes of one model.

    Attributes:
        active: The pass that is executing.
        previous: The pass that `begin_forward` started last, recomputations excluded.
        reported: The pass that reports show. It is `previous` or a later placeholder inside a `steps` loop.
    """

    def __init__(self) -> None:
        self.active: ForwardContext | None = None
        self.previous: ForwardContext | None = None
        self.reported: ForwardContext | None = None


class ModelState(handles.HandleOwner):
    """The state that a model's layers share. Call `begin_forward` and `end_forward` around each forward pass.

    It references the model weakly, so `del model` frees the model.

    Attributes:
        layer_infos: The role of each attention layer, by layer name.
        has_sparse_layers: Some layer has a sparse processor.
        counts_steps: Some layer needs the step index, even if reading it synchronizes with the device.
        forward_handle: Resolves to the recompute context of the latest pass that began inside a compiled graph.
    """

    def __init__(self, model: nn.Module | None, layer_infos: dict[str, LayerInfo]) -> None:
        super().__init__()
        self.layer_infos = layer_infos
        self.has_sparse_layers = self.counts_steps = False
        self.forward_handle = tape.create_empty_handle()
        self._model = None if model is None else weakref.ref(model)
        self._thread = _ThreadForwards()
        self._step_history: deque[tuple[Tensor, StepInfo]] = deque(maxlen=_MAX_STEP_HISTORY)
        self._latest_on_any_thread = ForwardContext(ExplicitLayout(TokenLayout()))

    @property
    def model(self) -> nn.Module | None:
        """The model. For a copied or unpickled model, it is None until the first uncompiled forward pass."""
        return None if self._model is None else self._model()

    @property
    def thread_forward(self) -> ForwardContext | None:
        """The calling thread's latest forward pass, or None if this thread has not run the model."""
        return self._thread.reported

    @property
    def latest_forward(self) -> ForwardContext:
        """The calling thread's latest forward pass, or that of any thread if this thread has not run the model."""
        return self._thread.reported or self._latest_on_any_thread

    @property
    def last_layout_provider(self) -> LayoutProvider:
        """The layout provider of this thread's previous forward pass."""
        return (self._thread.previous or self.latest_forward).layout_provider

    @property
    def final_timestep(self) -> float:
        """The value that the `timesteps` argument of `begin_forward` approaches at the end of a run."""
        return 0.0

    def register_settings(self, settings: Settings) -> None:
        """Enable the tracking that a layer with `settings` needs. Values that no layer needs stay on the device."""
        if settings.generator is not None:
            self.has_sparse_layers = True
            self.counts_steps |= settings.caches_plans or settings.count_warmup_steps(None) > 0

    def create_default_layout_provider(self) -> LayoutProvider:
        """Return the layout provider for a layer that runs outside any forward pass."""
        return ExplicitLayout(TokenLayout())

    def find_shared_layer_name(self, runner: object) -> str | None:
        """Return this model's name for the layer of `runner`, which belongs to another model; None if not shared."""
        return None

    def begin_forward(
        self,
        layout_provider: LayoutProvider,
        timesteps: Tensor | None = None,
        find_position: Callable[[], StepPosition | None] = lambda: None,
    ) -> ForwardContext:
        """Start a forward pass on this thread, determine its step, and return its context.

        Args:
            layout_provider: The pass's token layout. A layout given to `attnproc.steps` overrides it.
            timesteps: The pass's timesteps, on a scale that decreases during a run.
            find_position: Returns the run and step when no `steps` loop is active. If it returns None, the step is
                inferred from `timesteps`.
        """
        self.end_forward()  # An interrupted pass is still active.
        timestep = None
        if timesteps is not None and timesteps.numel() and self.has_sparse_layers:
            timestep = timesteps.detach().max()
        model = self.model
        loop = step_iterator.find_loop_context(model)
        if loop is not None and loop.layout is not None:
            layout_provider = ExplicitLayout(loop.layout)
        is_training = torch.is_grad_enabled() and model is not None and model.training
        if recompute.get_node_metadata() is not None:  # The whole model is checkpointed.
            forward = ForwardContext(layout_provider, self._find_step_info(timestep), is_recompute=True)
        else:
            position = find_position() if loop is None else loop.position
            forward = self._advance_run(layout_provider, timestep, position, is_training)
        forward.is_training = is_training
        if self.has_sparse_layers and torch.is_grad_enabled():
            forward.recompute_context = ForwardContext(
                layout_provider, forward.step_info, is_recompute=True, is_training=is_training
            )
            forward.first_node_number = get_next_node_number()
        self._thread.active, _latest_model.key = forward, self.key
        return forward

    def _advance_run(
        self, provider: LayoutProvider, timestep: Tensor | None, position: StepPosition | None, is_training: bool
    ) -> ForwardContext:
        """Register a new forward pass with its run and return its context. A None `position` is inferred."""
        previous = self._thread.previous
        is_random = is_training and position is None  # Training samples its timesteps, so they are not steps.
        needs_value = not is_random and (position is None or position.num_steps is None)
        value = self._read_timestep(timestep) if needs_value else None
        run, step, num_steps = position or self._infer_position(value, previous)
        progress = None if value is None or step is None else run.compute_progress(step, value, self.final_timestep)
        step_info = run.register_forward(self.key, step, num_steps, progress)
        repeats_step = previous is not None and previous.run is run and step_info.branch > 0
        has_predecessor = previous is not None and not (repeats_step or is_random)
        forward = ForwardContext(provider, step_info, run, has_predecessor, step_log=run.current_step_log or StepLog())
        self._thread.previous = self._thread.reported = self._latest_on_any_thread = forward
        if timestep is not None and (step is not None or is_random) and not (repeats_step or timestep.is_inference()):
            self._step_history.append((timestep, step_info))
        return forward

    def _read_timestep(self, timestep: Tensor | None) -> float | None:
        """Return the value of `timestep`, or None if reading it is impossible or would synchronize unnecessarily."""
        if timestep is None or timestep.is_meta or tensor_checks.is_capturing(timestep.device):
            return None
        return timestep.item() if self.counts_steps or timestep.is_cpu else None

    def _infer_position(self, timestep: float | None, previous: ForwardContext | None) -> StepPosition:
        """Infer the run and step outside a pipeline or `steps` loop. A higher or unknown timestep starts a new run."""
        run = RunState(is_bounded=False) if previous is None or previous.run.is_bounded else previous.run
        if timestep is None or (run.last_timestep is not None and timestep > run.last_timestep):
            run, finished_run = RunState(is_bounded=False), run
            dense_warnings.finish_run(finished_run)
        # The layer records cover only this forward pass, while the step logs cover the whole run.
        run.records, step_logs, has_steps = get_run_records()
        if run.current_step_log is None:
            run.step_logs = step_logs
        return StepPosition(run, run.infer_step(timestep) if timestep is not None and has_steps else None)

    def _find_step_info(self, timestep: Tensor | None) -> StepInfo:
        """Return the step of the latest forward pass at `timestep`, or of the latest pass if none matches."""
        value = None if timestep is None else timestep.item()
        matches = (step_info for past, step_info in reversed(self._step_history) if past.item() == value)
        return next(matches, self.latest_forward.step_info)

    def end_forward(self, output: object = None) -> None:
        """End this thread's active forward pass, if it has one. `output` is the pass's result, or None if it failed."""
        forward, self._thread.active = self._thread.active, None
        if forward is None:
            return
        forward.shared_cache.clear()
        (forward.step_log.skipped_models if forward.is_skipped else forward.step_log.computed_models).add(self.key)
        if forward.recompute_context is not None:
            recompute.set_node_metadata(output, forward.first_node_number, self.key, forward.recompute_context)
            forward.recompute_context = None  # Its plans are now freed together with the autograd graph.
        if output is not None and self.has_sparse_layers and not (forward.run.is_bounded or forward.is_recompute):
            dense_warnings.warn_if_all_dense(forward.run, is_complete=False)

    @contextmanager
    def use_forward(self, forward: ForwardContext) -> Iterator[None]:
        """Make `forward` this thread's active pass inside the context, without advancing the step."""
        outer, self._thread.active, _latest_model.key = self._thread.active, forward, self.key
        try:
            yield
        finally:
            self._thread.active = outer

    def resume_forward(self, forward_handle: Tensor) -> AbstractContextManager:
        """Return a context that activates the recompute context behind `forward_handle`, if a recomputation needs it.

        A fully compiled model recomputes its blocks in an autograd node that has no attnproc metadata.
        """
        metadata = recompute.get_node_metadata()
        forward = None if metadata is None or self.key in metadata else tape.resolve_handle(forward_handle)
        return nullcontext() if forward is None else self.use_forward(forward)

    def get_active_forward(self) -> ForwardContext | None:
        """Return the forward pass that this thread is executing or recomputing, or None."""
        active = self._thread.active
        if (active is not None and active.is_recompute) or (metadata := recompute.get_node_metadata()) is None:
            return active
        return metadata.get(self.key, active)

    def create_placeholder_forward(self) -> ForwardContext:
        """Return a context for a layer that is called outside any forward pass.

        It takes its step and layout from an active `steps` loop only, never from an earlier forward pass.
        """
        if (loop := step_iterator.find_loop_context(self.model)) is None:
            run = RunState(is_bounded=False)
            run.records = self.latest_forward.records
            return ForwardContext(self.create_default_layout_provider(), run=run, is_placeholder=True)
        run, step, num_steps = loop.position
        provider = self.create_default_layout_provider() if loop.layout is None else ExplicitLayout(loop.layout)
        step_info = run.register_forward(_PLACEHOLDER_MODEL_KEY, step, num_steps)
        step_log = run.current_step_log or StepLog()
        forward = ForwardContext(
            provider, step_info, run, has_predecessor=True, is_placeholder=loop.layout is None, step_log=step_log
        )
        self._thread.reported = self._latest_on_any_thread = forward
        return forward

    def warn_once(self, topic: str, message: str, *, explains_dense: bool = True) -> None:
        """Emit `message` unless this model has already had a warning about `topic`.

        Args:
            explains_dense: The message says why a layer is dense, so the warning at the end of the run is omitted.
        """
        if explains_dense:
            (self.get_active_forward() or self.latest_forward).run.has_dense_warning = True
        warn.warn_once(message, topic, scope=self)

    def suppress_warning(self, topic: str) -> None:
        """Prevent this model's future warnings about `topic`."""
        warn.should_warn(topic, scope=self)


def find_other_model_states(excluded: ModelState | None) -> list[ModelState]:
    """Return the model states, other than `excluded`, that may have an active forward pass on this thread."""
    return [state for state in map(handles.find_by_key, _get_model_keys()) if state not in (None, excluded)]


def find_active_forward() -> ForwardContext | None:
    """Return the forward pass that this thread is in, for code that holds no reference to its model."""
    for key in _get_model_keys():
        if (state := handles.find_by_key(key)) is not None and (forward := state.get_active_forward()) is not None:
            return forward
    return None


def _get_model_keys() -> Iterable[int]:
    """Return the keys of the models whose forward may be running or being recomputed on this thread."""
    return recompute.get_node_metadata() or (getattr(_latest_model, "key", -1),)


class LayerContext(NamedTuple):
    """The origin of an attention call: the model, the layer's name in that model, and the forward pass."""

    model_state: ModelState
    name: str
    forward: ForwardContext

    @property
    def layer_info(self) -> LayerInfo:
        """The layer's role in its model."""
        return self.model_state.layer_infos[self.name]
