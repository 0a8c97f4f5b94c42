"""The `LayerRunner` of one attention layer in a diffusers model."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from attnproc import stored
from attnproc.errors import BackendError
from attnproc.models.layers import find_attention_layers
from attnproc.processors import context_parallel, stack_inspection
from attnproc.processors.diffusers_backend import find_selected_backend
from attnproc.processors.tracker import RUNNER_ATTRIBUTE, Tracker, tracked_models
from attnproc.runtime import dense_warnings
from attnproc.runtime.forward_context import LayerContext
from attnproc.runtime.runner import Executor, LayerRunner, UserBackend
from attnproc.runtime.workload import Workload
from attnproc.trained import tiles
from attnproc.trained.branch import Branch
from attnproc.trained.vsa import CoarseBranch

FLEX_MASK_REASON = "the model's own flex attention mask"


class DiffusersLayerRunner(LayerRunner):
    """Adds context parallelism, trained branches and diffusers' backend selection to `LayerRunner`.

    Attributes:
        processor: The `Processor` that the user set.
        model_state: The model's tracker; None until the layer's model is known.
        stock_processor: The stock processor that is currently wrapped.
        parallel_config: diffusers' `ParallelConfig` under context parallelism, and otherwise None.
        branch: The layer's trained VSA or SLA branch, if it has one.
        tuned_for: The workloads for which the recipe that set `processor` was tuned.
    """

    model_state: Tracker | None
    stock_processor: Any = None
    branch: Branch | None = None
    tuned_for: tuple[Workload, ...] = ()

    def __init__(self, processor: Any) -> None:
        super().__init__(processor.settings)
        self.processor = processor
        self.parallel_config: Any = None

    def __reduce__(self) -> tuple:
        state = {name: getattr(self, name) for name in ("processor", "name", "branch", "parallel_config")}
        state |= {"tracker": self.model_state, "tuned_for": [*map(tuple, self.tuned_for)]}
        return stored.blank, ("site",), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        DiffusersLayerRunner.__init__(self, state["processor"])
        self.name, self.model_state = state["name"], state["tracker"]
        self.branch, self.parallel_config = state.get("branch"), state["parallel_config"]
        self.tuned_for = tuple(Workload(*fields) for fields in state.get("tuned_for", ()))

    @property
    def label(self) -> str:
        """The processor's `repr`, which warnings show."""
        return repr(self.processor)

    @property
    def model(self) -> nn.Module | None:
        """The layer's model, or None if it is not known yet."""
        return None if self.model_state is None else self.model_state.model

    def attach_to_model(self, model: nn.Module, name: str) -> None:
        """Register this runner as that of the layer `name` in `model`, installing the model's hooks if needed."""
        self.name, self.model_state = name, Tracker.get_or_create(model)
        if name not in self.model_state.layer_infos:
            self.model_state.scan_model(model)
        self.model_state.register_settings(self.settings)
        self.model_state.has_new_layers = True

    def set_parallel_config(self, config: Any) -> None:
        """Set diffusers' `ParallelConfig` or None. Raises ValueError if the processor does not support `config`."""
        if config is not None:
            if self.processor.branch_class is not None:
                raise ValueError(
                    f"{self.label} does not run under context parallelism: its branch needs the whole sequence"
                )
            context_parallel.check_settings(self.settings, config)
        self.parallel_config = config

    def get_context(self) -> LayerContext:
        """Return the context of the current call. Raises RuntimeError if the layer belongs to no model."""
        if self.model_state is None:  # The layer was added to a model after it received its processor.
            if (parent := _search_parent_model(lambda layer: vars(layer).get(RUNNER_ATTRIBUTE) is self, None)) is None:
                raise RuntimeError(
                    f"{self.processor!r} was set on a single layer and cannot find that layer's model. "
                    "Use attnproc.apply(model, processor, layers=...) instead."
                )
            self.attach_to_model(*parent)
        return super().get_context()

    def get_local_mask(self, context: LayerContext, mask: Tensor, key_len: int) -> Tensor:
        """Return the part of `mask` that covers this rank's `key_len` keys."""
        if self.parallel_config is None:
            return mask
        return context_parallel.get_local_mask(self.parallel_config, context, mask, key_len)

    def is_sharded(self, context: LayerContext) -> bool:
        """Return whether context parallelism has split the keys of this layer across ranks."""
        return self.parallel_config is not None and not context_parallel.has_unsharded_keys(context)

    def select_executor(self, context: LayerContext) -> Executor | None:
        """Return the executor for a VSA layer or a sharded call, or None. Also warn about an untuned workload."""
        if self.tuned_for:
            self._check_workload(context)
        if isinstance(self.branch, CoarseBranch):
            return functools.partial(tiles.execute_tiled_call, self)
        if not self.is_sharded(context):
            return None
        return functools.partial(context_parallel.execute_sharded_call, self, self.parallel_config)

    def get_user_backend(self) -> UserBackend | None:
        """Return the diffusers attention backend that is selected for this layer, or None if it is "native"."""
        return find_selected_backend(self.stock_processor)

    def _check_workload(self, context: LayerContext) -> None:
        """Warn if the current run's step count or latent shape matches none of `tuned_for`."""
        workload = context.forward.run.workload
        if workload and not (any(map(workload.is_compatible_with, self.tuned_for)) or dense_warnings.is_suppressed()):
            message = (
                f"this recipe was tuned for {' and '.join(map(str, self.tuned_for))}, and this run has {workload}. Its "
                "min_psnr may not hold here: tune again, or check the output with attnproc.compare."
            )
            context.model_state.warn_once(message, message, explains_dense=False)

    def try_fast_path(self, signature: tuple) -> bool:
        """Return whether the call can skip SDPA interception, which a sharded layer or one with a branch cannot."""
        return self.parallel_config is None and self.branch is None and super().try_fast_path(signature)

    def record_bypass(self, reason: str, backend: str | None = "native") -> None:
        """Record a call that bypassed the runner. Raises BackendError if the call needed context parallelism."""
        if self.parallel_config is not None:
            raise BackendError(f"{self.name} cannot run under context parallelism: {reason}")
        if self.tuned_for:
            self._check_workload(self.get_context())
        if reason == FLEX_MASK_REASON and self.settings.generator is not None:
            message = f"{self.label} makes no sparse call in {self.name} and layers like it, which run on {reason}."
            self.get_context().model_state.warn_once("flex", message)
        super().record_bypass(reason, backend)


def find_parent_model(layer: nn.Module, candidate: nn.Module | None = None) -> tuple[nn.Module, str] | None:
    """Return a model that contains `layer` and the layer's name in it, or None. `candidate` is checked first."""
    trackers = [(model, Tracker.get_or_create(model)) for model in tracked_models if candidate in (None, model)]
    matches = [(model, name) for model, tracker in trackers if (name := tracker.find_layer_name(layer)) is not None]
    return _select_innermost(matches) or _search_parent_model(lambda other: other is layer, candidate)


def _search_parent_model(
    is_layer: Callable[[nn.Module], bool], candidate: nn.Module | None
) -> tuple[nn.Module, str] | None:
    """Search `candidate`, then the tracked models, then all live models for a layer that satisfies `is_layer`."""
    sources = (
        lambda: [] if candidate is None else [candidate],
        lambda: list(tracked_models),
        stack_inspection.find_live_models,
    )
    for list_models in sources:
        layers = ((model, *item) for model in list_models() for item in find_attention_layers(model).items())
        if matches := [(model, name) for model, name, layer in layers if is_layer(layer)]:
            return _select_innermost(matches)
    return None


def _select_innermost(matches: list[tuple[nn.Module, str]]) -> tuple[nn.Module, str] | None:
    """Return the (model, layer name) pair in which the layer is least deeply nested, or None if there is none."""
    return min(matches, key=lambda match: match[1].count("."), default=None)
