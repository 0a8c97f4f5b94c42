"""`Tracker`, whose hooks begin and end each forward pass of a diffusers model with its token layout and step."""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from attnproc import stored
from attnproc.internals.torch import get_forward_hook_tables, is_tracing, unwrap_compiled
from attnproc.models import layout_inference
from attnproc.models.families import get_family, get_family_by_class_names
from attnproc.models.layers import find_attention_layers, find_submodule, get_layer_infos
from attnproc.models.layout_reader import LayoutReader
from attnproc.models.sdpa_modules import get_processor, is_module_forward
from attnproc.models.token_spec import Inputs
from attnproc.ops import tape
from attnproc.patching.mixin import set_mixin
from attnproc.processors import step_detection
from attnproc.runtime.forward_context import ForwardContext, ModelState
from attnproc.runtime.handles import resolve_handle
from attnproc.runtime.layout_provider import LayerInfo, LayoutProvider
from attnproc.runtime.run_state import StepPosition
from attnproc.runtime.tracing import raise_if_exporting
from attnproc.runtime.workload import Workload
from attnproc.tensor_checks import get_version_key

_TRACKER_ATTRIBUTE = "_attnproc_tracker"
RUNNER_ATTRIBUTE = "_attnproc_site"
"""The layer attribute that holds the runner, even while a stock processor with weights keeps the runner inactive."""
_TIMESTEP_NAMES = ("timestep", "timesteps", "t", "timestep_ratio", "vision_timesteps", "sigma")
tracked_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Tracker(ModelState):
    """The `ModelState` of a diffusers model. Pickles refer to its hooks, `before_forward` and `after_forward`, by name.

    Attributes:
        lineage: The names of the model's class and its base classes.
        parameters: The parameter names of the model's `forward`.
        has_new_layers: A layer has received a processor since the last forward pass.
        no_sdpa_warnings: By stock processor class name, the warning that it never calls SDPA; None once it has.
    """

    def __init__(
        self, lineage: tuple[str, ...], parameters: tuple[str, ...], layer_infos: dict[str, LayerInfo]
    ) -> None:
        super().__init__(None, layer_infos)
        self.lineage, self.parameters = lineage, parameters
        self.layout_reader = LayoutReader(get_family_by_class_names(lineage), lineage[0])
        self.has_new_layers = False
        self.no_sdpa_warnings: dict[str, str | None] = {}
        self._layer_names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._shared_layer_names: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple:
        state = {name: getattr(self, name) for name in ("lineage", "parameters", "has_sparse_layers", "counts_steps")}
        state["roles"] = {name: tuple(layer_info) for name, layer_info in self.layer_infos.items()}
        return stored.blank, ("tracker",), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore all that a compiled forward pass needs. The model is linked only by the first uncompiled pass."""
        state = stored.migrate_tracker_state(state)
        layer_infos = {name: LayerInfo(*fields) for name, fields in state["roles"].items()}
        Tracker.__init__(self, state["lineage"], state["parameters"], layer_infos)
        self.has_sparse_layers, self.counts_steps = state["has_sparse_layers"], state["counts_steps"]
        self.layout_reader = LayoutReader(state.get("family", self.layout_reader.family), self.lineage[0])

    @staticmethod
    def get_or_create(model: nn.Module) -> "Tracker":
        """Return the tracker of `model`, after creating it and installing its hooks if necessary."""
        if _TRACKER_ATTRIBUTE not in vars(model):
            lineage = tuple(cls.__name__ for cls in type(model).__mro__)
            vars(model)[_TRACKER_ATTRIBUTE] = Tracker(lineage, _get_forward_parameters(type(model)), {})
        tracker = vars(model)[_TRACKER_ATTRIBUTE]
        if tracker._model is None:
            tracker.scan_model(model)
        return tracker

    @staticmethod
    def find_existing(model: nn.Module) -> "Tracker | None":
        """Return the tracker of `model`, linked to it if the model is a copy, or None if it has no tracker."""
        return Tracker.get_or_create(model) if _TRACKER_ATTRIBUTE in vars(model) else None

    @staticmethod
    def release_if_unused(model: nn.Module) -> None:
        """Remove the tracker and its hooks from `model`, unless one of the model's layers still has a runner."""
        if (tracker := vars(model).get(_TRACKER_ATTRIBUTE)) is None or tracker._has_runners(model):
            return
        for hooks, options in get_forward_hook_tables(model):
            for hook_id in [hook_id for hook_id, hook in hooks.items() if getattr(hook, "__self__", None) is tracker]:
                del hooks[hook_id]
                options.pop(hook_id, None)
        set_mixin(model, layout_inference.TraceCleanupMixin, enabled=False)
        tracked_models.discard(model)
        del vars(model)[_TRACKER_ATTRIBUTE]

    def _has_runners(self, model: nn.Module) -> bool:
        """Return whether any attention layer of `model` has a runner."""
        # Layers are usually restored in order, so checking the last one first avoids a scan of the whole model.
        last_layer = find_submodule(model, next(reversed(self.layer_infos), ""))
        if last_layer is not None and RUNNER_ATTRIBUTE in vars(last_layer):
            return True
        layers = find_attention_layers(model).values()
        return any(RUNNER_ATTRIBUTE in vars(layer) or _has_bound_processor(layer) for layer in layers)

    def scan_model(self, model: nn.Module) -> None:
        """Read the attention layers and the family of `model`, and install the hooks that it does not have yet."""
        self.layer_infos = get_layer_infos(model)
        self.layout_reader = LayoutReader(get_family(model), type(model).__name__)
        layers = find_attention_layers(model)
        self._layer_names = weakref.WeakKeyDictionary({layer: name for name, layer in layers.items()})
        (pre_hooks, _), (hooks, _) = get_forward_hook_tables(model)
        if self.before_forward not in pre_hooks.values():
            model.register_forward_pre_hook(self.before_forward, with_kwargs=True)
        if self.after_forward not in hooks.values():
            model.register_forward_hook(self.after_forward, always_call=True)
        for layer in filter(_has_bound_processor, layers.values()):  # Older pickles lack this attribute.
            vars(layer)[RUNNER_ATTRIBUTE] = get_processor(layer).site
        set_mixin(model, layout_inference.TraceCleanupMixin, enabled=self.layout_reader.unknown_model_name is not None)
        tracked_models.add(model)
        self._model = weakref.ref(model)

    def find_layer_name(self, layer: nn.Module) -> str | None:
        """Return the name that `layer` had in the latest scan if the model still has it there, and otherwise None."""
        name, model = self._layer_names.get(layer), self.model
        return name if name is not None and model is not None and find_submodule(model, name) is layer else None

    @property
    def final_timestep(self) -> float:
        """The timestep at the end of a run: 0, or minus the upper limit for a model whose timesteps increase."""
        return -self.layout_reader.family.rising_timestep_limit

    def get_decreasing_timestep(self, inputs: Inputs) -> Tensor | None:
        """Return the timesteps in the forward pass's `inputs` on a scale that decreases to zero; None if absent."""
        timestep, limit = _get_timestep(inputs), self.layout_reader.family.rising_timestep_limit
        return limit - timestep.float() if limit and timestep is not None else timestep

    def create_default_layout_provider(self) -> LayoutProvider:
        """Return the model family's layout provider for a layer that runs outside any forward pass."""
        return self.layout_reader.create_default_provider()

    def find_shared_layer_name(self, runner: Any) -> str | None:
        """Return this model's name for the layer of `runner`, which belongs to another model; None if not shared."""
        if runner not in self._shared_layer_names and (model := self.model) is not None:
            layers = find_attention_layers(model)
            names = (name for name, layer in layers.items() if vars(layer).get(RUNNER_ATTRIBUTE) is runner)
            self._shared_layer_names[runner] = next((name for name in names if name in self.layer_infos), None)
        return self._shared_layer_names.get(runner)

    def before_forward(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """The model's forward pre-hook, which begins a forward pass.

        A fully compiled model traces this hook, so it only collects the arguments of `begin_forward_from_inputs`.
        """
        is_compiling = is_tracing()
        if not is_compiling and self._model is None:
            self.scan_model(model)
        positional = {name: args[index] for index, name in enumerate(self.parameters[: len(args)])}
        inputs = {**positional, **kwargs}
        signature, position_ids = self.layout_reader.read_shape_signature(model, inputs, self.has_sparse_layers)
        timestep = _get_timestep(inputs) if self.has_sparse_layers else None
        latents = inputs.get("hidden_states")
        latents = latents if type(latents) is Tensor and not latents.requires_grad else None
        if is_compiling:
            self.forward_handle = _begin_forward_op(
                self.handle, timestep, position_ids, signature, latents, torch.is_grad_enabled()
            )
        else:
            latent_shape = layout_inference.get_latent_shape(inputs)
            self.begin_forward_from_inputs(timestep, position_ids, signature, latents, latent_shape)

    def begin_forward_from_inputs(
        self,
        timestep: Tensor | None,
        position_ids: Tensor | None,
        shape_signature: list[int],
        latents: Tensor | None,
        latent_shape: tuple[int, ...] | None = None,
    ) -> ForwardContext:
        """Begin a forward pass from the values that `before_forward` collected, and return its context."""
        if timestep is not None and self.layout_reader.family.rising_timestep_limit:
            timestep = -timestep
        provider = self.layout_reader.create_provider(shape_signature, position_ids, self.last_layout_provider)
        forward = self.begin_forward(provider, timestep, lambda: self._find_pipeline_position(timestep))
        forward.latents_version_key = None if latents is None else get_version_key(latents)
        forward.run.workload = forward.run.workload or Workload(forward.step_info.num_steps, latent_shape)
        return forward

    def after_forward(self, model: nn.Module, args: tuple, output: Any) -> None:
        """The model's forward hook, which emits pending warnings and ends the pass. `output` is None on failure."""
        if not is_tracing():  # A custom op here would be compiled as an additional graph.
            if self.layout_reader.unknown_model_name is not None:
                layout_inference.stop_trace(is_complete=output is not None)
            if output is not None:
                if self.has_new_layers:
                    self._warn_if_layers_unused(model)
                self.emit_no_sdpa_warnings()
            self.end_forward(output)

    def emit_no_sdpa_warnings(self) -> None:
        """Warn, once per model, about a stock processor class that has never called SDPA."""
        for message in filter(None, list(self.no_sdpa_warnings.values())):
            self.warn_once("no attention", message)

    def _warn_if_layers_unused(self, model: nn.Module) -> None:
        """Warn if none of the wrapped processor-less attention modules was called in this forward pass.

        In some models those modules only hold weights, and the enclosing block computes the attention.
        """
        self.has_new_layers = False
        bound_layers = filter(_has_bound_processor, find_attention_layers(model).values())
        layers = [layer for layer in bound_layers if is_module_forward(get_processor(layer))]
        if layers and not any(vars(layer)[RUNNER_ATTRIBUTE].key in self.latest_forward.records for layer in layers):
            self.warn_once(
                "unused layers",
                f"{type(model).__name__} never called its {type(layers[0]).__name__}, so the processor there has no "
                'effect. Name the modules that compute attention, as in attnproc.apply(..., layers="blocks.*").',
            )

    def _find_pipeline_position(self, timesteps: Tensor | None) -> StepPosition | None:
        """Return the run and step of the pipeline call that this thread is in, or None outside a pipeline call."""
        if (pipeline_call := step_detection.find_pipeline_call()) is None:
            return None
        pipe, call, frames = pipeline_call
        if call.is_new:
            call.is_new = False
            self._warn_if_sibling_untracked(pipe, call)
        return call.find_position(pipe, frames, timesteps)

    def _warn_if_sibling_untracked(self, pipe: Any, call: step_detection.PipelineCall) -> None:
        """Warn if only one of the pipeline's two transformers has attnproc processors."""
        names = [name for name in ("transformer", "transformer_2") if getattr(pipe, name, None) is not None]
        untracked = [name for name in names if _TRACKER_ATTRIBUTE not in vars(unwrap_compiled(getattr(pipe, name)))]
        if untracked and len(untracked) < len(names):
            if untracked == ["transformer_2"]:
                call.mark_untracked_final_steps()
            self.warn_once(
                "sibling",
                f"pipe.{untracked[0]} still has its stock attention, so its steps are not accelerated. "
                "attnproc.apply(pipe, processor) sets both transformers.",
                explains_dense=False,
            )


def find_timestep_name(inputs: Inputs) -> str | None:
    """Return the name of the argument among a forward pass's `inputs` that holds the timestep, or None."""
    names = [name for name in _TIMESTEP_NAMES if isinstance(inputs.get(name), (Tensor, int, float))]
    return names[0] if names else None


def _get_timestep(inputs: Inputs) -> Tensor | None:
    """Return the timestep among a forward pass's `inputs` as a detached tensor, or None."""
    if (name := find_timestep_name(inputs)) is None:
        return None
    return inputs[name].detach() if isinstance(inputs[name], Tensor) else torch.full((1,), inputs[name], device="cpu")


def _has_bound_processor(layer: Any) -> bool:
    """Return whether the layer's processor is a `BoundProcessor`, whose module imports this one."""
    return hasattr(type(get_processor(layer)), "wraps_stock")


def _get_forward_parameters(model_class: type) -> tuple[str, ...]:
    """Return the parameter names of the first `forward` in the method resolution order that has no `*args`."""
    for cls in model_class.__mro__:
        parameters = inspect.signature(vars(cls)["forward"]).parameters if "forward" in vars(cls) else {}
        if parameters and not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
            return tuple(parameters)[1:]
    return ()


@torch.library.custom_op("attnproc::begin_forward", mutates_args=(), tags=tape.CUDAGRAPH_UNSAFE_TAGS)
def _begin_forward_op(
    tracker_handle: Tensor,
    timestep: Tensor | None,
    position_ids: Tensor | None,
    shape_signature: list[int],
    latents: Tensor | None,
    is_grad_enabled: bool,
) -> Tensor:
    """Begin a forward pass from inside a compiled graph, and return its forward handle.

    Every attention op takes that handle as an input, which orders this op before them.
    """
    tracker = resolve_handle(tracker_handle)
    tracker.end_forward(output=())  # A compiled forward pass ends only when the next one begins.
    with torch.set_grad_enabled(is_grad_enabled):
        forward = tracker.begin_forward_from_inputs(timestep, position_ids, shape_signature, latents)
        return tape.create_handle(forward.recompute_context)


@_begin_forward_op.register_fake
def _begin_forward_fake(*arguments: object) -> Tensor:
    """Return an empty forward handle, for tracing."""
    raise_if_exporting()
    return tape.create_empty_handle()
