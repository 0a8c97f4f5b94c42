"""`BoundProcessor`, the object that replaces and wraps a layer's stock processor."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from attnproc import stored
from attnproc.backends import dispatch
from attnproc.internals.diffusers import (
    BACKEND_ATTRIBUTE,
    PARALLEL_CONFIG_ATTRIBUTE,
    get_active_backend,
    get_attention_backend,
    get_backend_registry,
    get_parallel_config,
)
from attnproc.internals.torch import get_submodule_table, is_tracing
from attnproc.models.families import FLEX_MASK_PROCESSORS, SQUARE_PADDING_PROCESSORS
from attnproc.models.sdpa_modules import ModuleForwardProcessor, ProcessorCallMixin, get_processor, is_module_forward
from attnproc.models.square_padding import is_padding_expansion
from attnproc.patching.mixin import Mixin, set_mixin
from attnproc.processors import weights
from attnproc.processors.layer_runner import FLEX_MASK_REASON, DiffusersLayerRunner
from attnproc.processors.tracker import RUNNER_ATTRIBUTE
from attnproc.runtime.intercept import SDPAOverrideMode, call_without_override
from attnproc.trained.branch import Branch, BranchOverrideMode

_DIFFUSERS_SETTINGS = (BACKEND_ATTRIBUTE, PARALLEL_CONFIG_ATTRIBUTE)


class Bindable(nn.Module):
    """Base class of the objects that are bound to a layer when they are assigned to `layer.processor`."""


class BoundProcessor(Bindable):
    """A `Processor` on one layer. It calls the layer's stock processor and redirects that processor's SDPA calls.

    Its class depends only on the stock processor, so changing the `Processor` causes no recompilation. It is a proxy
    for both: `isinstance` and attribute access work for either, `==` and `repr` use the `Processor`, and `__class__`
    is the stock processor's class. Pickles contain the attribute names.

    Attributes:
        site: The layer's runner, which executes the attention calls.
        original: The stock processor.
        stock: A view of `original` that shares its attributes but always uses unsharded SDPA.
        square_padding: `original` expands its key padding mask to a square mask, and that expansion is skipped.
    """

    wraps_stock = True
    site: DiffusersLayerRunner
    original: Any
    stock: Any
    square_padding: bool

    def call_with(self, function: Callable[..., Any] | None, attn: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run the layer `attn` with its attention redirected to the runner, and return the layer's output.

        Args:
            function: Called as `function(stock_processor, attn, *args, **kwargs)` instead of the stock processor.
                None calls `stock_processor(attn, *args, **kwargs)`, which is what calling this object does.
        """
        is_compiling, values, runner = is_tracing(), (*args, *kwargs.values()), self.site
        mode = self._create_override_mode(args, kwargs)
        needs_flex = self._needs_flex_attention(values)
        stock = self.original if needs_flex else self._get_sdpa_processor()
        callee, args = (stock, (attn, *args)) if function is None else (function, (stock, attn, *args))
        if needs_flex:
            mode.record_bypass(FLEX_MASK_REASON, backend=None)
            return callee(*args, **kwargs)
        # The fast path runs plain SDPA, so it applies only if the unmodified stock processor would do the same.
        is_unmodified = stock is self.original and not (self.square_padding and function is None)
        signature = self._get_fast_path_signature(values) if is_unmodified and not is_compiling else None
        if signature is not None and runner.try_fast_path(signature):
            return callee(*args, **kwargs)
        output = mode.call_function(callee, args, kwargs)
        if mode.call_count == 0 and mode.outer_mode_names:
            mode.record_bypass(f"attention was replaced by {mode.outer_mode_names}", backend=None)
        elif mode.call_count == 0:
            mode.record_bypass(f"{self._get_stock_name(attn)} never calls scaled_dot_product_attention", backend=None)
        elif signature is not None and mode.call_count == 1:
            runner.update_fast_path(signature)
        if not is_compiling and not mode.outer_mode_names:
            self._track_sdpa_use(attn, has_called_sdpa=mode.call_count > 0)
        return output

    def _create_override_mode(self, args: tuple, kwargs: dict[str, Any]) -> SDPAOverrideMode:
        """Return the function mode for a layer call with these arguments. It adds the trained branch, if any."""
        is_skipped_op = is_padding_expansion if self.square_padding else None
        if (branch := self._modules.get("branch")) is None:
            return SDPAOverrideMode(self.site, is_skipped_op)
        if type(self.original) is ModuleForwardProcessor:
            args, kwargs = args
        return BranchOverrideMode(self.site, is_skipped_op, branch, args[0] if args else kwargs.get("hidden_states"))

    def _needs_flex_attention(self, values: tuple) -> bool:
        """Return whether a layer call with these argument values requires flex attention and so cannot use SDPA."""
        stock_class = type(self.original)
        is_flex_only = get_attention_backend(stock_class) == "flex"
        if is_flex_only and stock_class.__name__ not in FLEX_MASK_PROCESSORS:
            return True
        # Kandinsky 5 builds its `BlockMask` inside the processor, from a dict that contains "sta_mask".
        return any(type(x).__name__ == "BlockMask" or (isinstance(x, dict) and "sta_mask" in x) for x in values)

    def _get_sdpa_processor(self) -> Any:
        """Return `original` if it calls unsharded SDPA under diffusers' current settings, and otherwise `stock`."""
        if self.stock is self.original or get_parallel_config(self.original) is not None:
            return self.stock
        backend = get_attention_backend(self.original) or get_active_backend(self._backends)
        return self.original if backend == "native" else self.stock

    def _get_fast_path_signature(self, values: tuple) -> tuple | None:
        """Return everything about a layer call that the kernel selection depends on, or None to disable the fast path.

        It is disabled with gradients, because a checkpointed block must save the same tensors in both executions. It
        is disabled for a module without a processor, whose arguments may not determine the size of its attention.
        """
        if type(self.original) is ModuleForwardProcessor or torch.is_grad_enabled():
            return None
        tensors = [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else None for x in values]
        return *tensors, torch.is_autocast_enabled(), dispatch.get_selection_version()

    def _get_stock_name(self, attn: nn.Module) -> str:
        """Return the class name of the stock processor, or of the layer `attn` if it has no processor."""
        return type(attn if type(self.original) is ModuleForwardProcessor else self.original).__name__

    def _track_sdpa_use(self, attn: nn.Module, has_called_sdpa: bool) -> None:
        """Queue a warning that the stock processor's class never calls SDPA, or cancel it if this call did.

        One layer may skip attention on purpose, as in skip-layer guidance. The warning is therefore emitted at the end
        of the model's forward pass, and only if no layer with that class has called SDPA.
        """
        runner, stock_name = self.site, self._get_stock_name(attn)
        tracker = runner.model_state
        assert tracker is not None
        if has_called_sdpa:
            tracker.no_sdpa_warnings[stock_name] = None
        elif stock_name not in tracker.no_sdpa_warnings:
            remedy = "It needs a stock processor that calls scaled_dot_product_attention, as AttnProcessor2_0 does."
            if type(self.original) is ModuleForwardProcessor:
                remedy = "If it calls FlashAttention or SageAttention, use the replacements in attnproc.compat."
            tracker.no_sdpa_warnings[stock_name] = (
                f"{runner.processor!r} has no effect on {runner.name}: {stock_name} never calls "
                f"scaled_dot_product_attention. {remedy}"
            )
            if tracker.get_active_forward() is None:
                tracker.emit_no_sdpa_warnings()

    def wrap_processor(self, original: Any, runner: DiffusersLayerRunner) -> None:
        """Initialize this object to wrap the stock processor `original` and to send its attention to `runner`."""
        stock = original
        if hasattr(original, "__dict__") and any(hasattr(original, name) for name in _DIFFUSERS_SETTINGS):
            stock_class: type = type(original)
            stock = object.__new__(_create_sdpa_view_class(stock_class))
            object.__setattr__(stock, "__dict__", vars(original))
        vars(self).update(
            site=runner,
            original=original,
            stock=stock,
            square_padding=type(original).__name__ in SQUARE_PADDING_PROCESSORS,
            _backends=get_backend_registry(),
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The stock processor's class, by which diffusers selects masks, guidance hooks and default processors."""
        return _get_processor_class(vars(self).get("original")) or type(self)

    def __getattr__(self, name: str) -> Any:
        if "site" in vars(self) and not name.startswith("_"):
            if name in self.site.processor.arguments:
                return self.site.processor.arguments[name]
            if hasattr(self.original, name):
                return getattr(self.original, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "site" not in vars(self) or name in vars(self) or name.startswith("_"):
            super().__setattr__(name, value)
        elif name in self.site.processor.arguments:
            raise AttributeError(f"a processor cannot be changed; set a new one with another {name}")
        else:
            setattr(self.original, name, value)

    def __repr__(self) -> str:
        return repr(self.site.processor) if "site" in vars(self) else "BoundProcessor()"

    def __reduce_ex__(self, protocol: Any) -> tuple:
        state = {name: value for name, value in self.__getstate__().items() if name not in ("stock", "_backends")}
        is_module = type(self.original) is ModuleForwardProcessor
        stock_class = "own forward" if is_module else _get_processor_class(self.original)
        return stored.blank, ("bound", _get_parameter_names(self), stock_class), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.wrap_processor(self.original, self.site)
        self.site.stock_processor = self.original

    @property
    def _attention_backend(self) -> Any:
        """diffusers' backend setting. It is stored on the stock processor, so it also applies after removal."""
        return getattr(self.original, BACKEND_ATTRIBUTE)

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        setattr(self.original, BACKEND_ATTRIBUTE, backend)

    @property
    def _parallel_config(self) -> Any:
        """diffusers' `ParallelConfig`. Setting it configures both the runner and the stock processor."""
        return self.site.parallel_config

    @_parallel_config.setter
    def _parallel_config(self, config: Any) -> None:
        self.site.set_parallel_config(config)
        if hasattr(self.original, PARALLEL_CONFIG_ATTRIBUTE):
            setattr(self.original, PARALLEL_CONFIG_ATTRIBUTE, config)


@functools.cache
def _create_sdpa_view_class(stock_class: type) -> type:
    """Return a subclass of `stock_class` that always selects SDPA. The runner performs any context parallelism."""
    from diffusers.models.attention_dispatch import AttentionBackendName

    overrides = {
        BACKEND_ATTRIBUTE: property(lambda self: AttentionBackendName.NATIVE),
        PARALLEL_CONFIG_ATTRIBUTE: property(lambda self: None),
        "_SUPPORTED_BACKENDS": (AttentionBackendName.NATIVE,),
    }
    return type(stock_class.__name__, (stock_class,), {**overrides, "__module__": __name__})


def _get_processor_class(processor: Any) -> type | None:
    """Return the class of `processor`, or None if it is a function, a partial or another built-in type."""
    return None if type(processor).__module__ in ("builtins", "functools") else type(processor)


def _get_parameter_names(processor: Any) -> tuple[str, ...]:
    """Return the parameter names of `processor.__call__`."""
    return tuple(inspect.signature(processor.__call__).parameters)


@functools.cache
def _create_bound_class(parameter_names: tuple[str, ...], stock_class: type | None) -> type[BoundProcessor]:
    """Return a `BoundProcessor` subclass whose `__call__` signature lists `parameter_names`.

    diffusers drops keyword arguments that are not in that signature. torch.compile guards on the real class, so each
    `stock_class` gets a separate subclass.
    """

    def call(self: BoundProcessor, attn: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Run the layer `attn` through `BoundProcessor.call_with`. This becomes the subclass's `__call__`."""
        return BoundProcessor.call_with(self, None, attn, *args, **kwargs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *parameter_names)]
    call.__defaults__ = ()  # Dynamo in torch 2.13 reads a signature's defaults and fails on None.
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return type("BoundProcessor", (BoundProcessor,), {"__call__": call, "__module__": __name__})


def _blank(parameter_names: tuple[str, ...], stock_class: type | str | None = None) -> BoundProcessor:
    """Create an uninitialized `BoundProcessor`. Released pickles refer to this function by name.

    Args:
        stock_class: The stock processor's class, or the `stored` kind of one of attnproc's classes.
    """
    resolved_class = stored.resolve_kind(stock_class) if isinstance(stock_class, str) else stock_class
    return _create_bound_class(parameter_names, resolved_class)()


def unwrap_processor(processor: Any) -> Any:
    """Return the stock processor inside a `BoundProcessor`, and any other object unchanged."""
    return processor.original if isinstance(processor, BoundProcessor) else processor


def has_weights(processor: object) -> bool:
    """Return whether the stock processor behind `processor` has parameters or buffers, as an IP-Adapter's does."""
    return isinstance(stock := unwrap_processor(processor), nn.Module) and bool(stock.state_dict())


def format_weights_warning(processor: object) -> str:
    """Return the warning that `processor` is not replaced because it has weights."""
    return f"layers with a {type(processor).__name__} keep it, because it owns weights."


def create_runner(
    processor: Any, current: Any, model: nn.Module | None, name: str, layer: nn.Module
) -> DiffusersLayerRunner:
    """Create the runner with which `processor` would replace `current` on `layer`. The layer is not modified.

    Raises:
        ValueError: `processor` does not support this layer or the model's parallel configuration.
    """
    source = processor.site if isinstance(processor, BoundProcessor) else None
    runner = DiffusersLayerRunner(processor if source is None else source.processor)
    configs = (get_parallel_config(owner) for owner in (current, model))
    runner.set_parallel_config(next((x for x in configs if getattr(x, "context_parallel_config", None)), None))
    runner.branch = weights.get_or_create_branch(runner.processor, get_branch(layer), model, name, layer)
    if runner.branch is not None and source is not None and source.branch is not None:
        is_same_layer = source.name == name and source.model is model
        runner.branch = source.branch if is_same_layer else copy.deepcopy(source.branch)
    if has_weights(current):
        warnings.warn(f"attnproc: {format_weights_warning(current)}", stacklevel=2)
    return runner


def bind_processor(runner: DiffusersLayerRunner, stock: Any) -> Any:
    """Return a `BoundProcessor` that wraps `stock` and uses `runner`, or `stock` itself if it has weights."""
    if has_weights(stock):
        return stock
    bound = _blank(_get_parameter_names(stock), _get_processor_class(stock))
    bound.wrap_processor(stock, runner)
    if runner.branch is not None:
        bound.add_module("branch", runner.branch)
    return bound


def get_runner(layer: nn.Module) -> DiffusersLayerRunner | None:
    """Return the layer's runner, even if a stock processor with weights keeps it inactive; None if it has none."""
    processor = get_processor(layer)
    return processor.site if isinstance(processor, BoundProcessor) else vars(layer).get(RUNNER_ATTRIBUTE)


def get_branch(layer: nn.Module) -> Branch | None:
    """Return the layer's trained VSA or SLA branch, or None."""
    return None if (runner := get_runner(layer)) is None else runner.branch


class DisableOverrideMixin(Mixin):
    """Suspends `SDPAOverrideMode` in a projection whose weights implement `__torch_function__`, as GGUF's do.

    Under any function mode, Dynamo recurses infinitely on the attributes of such a weight.
    """

    kind = "unintercepted"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_without_override(super().__call__, args, kwargs)


def _has_untraceable_weights(module: nn.Module) -> bool:
    """Return whether a parameter of `module` is a tensor subclass without `__tensor_flatten__` (torchao's have it)."""
    subclasses = {type(parameter) for parameter in module.parameters(recurse=False)} - {nn.Parameter, torch.Tensor}
    return any(not hasattr(subclass, "__tensor_flatten__") for subclass in subclasses)


def install_processor(layer: nn.Module, processor: Any, runner: DiffusersLayerRunner | None) -> None:
    """Store `processor` on `layer` as it is, bypassing the `__setattr__` hook.

    Args:
        runner: The runner of a bound `processor`, or one that becomes active once a processor with weights is
            unloaded. None for a layer without an attnproc processor.
    """
    for name in ("processor", RUNNER_ATTRIBUTE):
        vars(layer).pop(name, None)
    get_submodule_table(layer).pop("processor", None)
    for module in layer.modules():
        needs_mixin = runner is not None and not get_submodule_table(module) and _has_untraceable_weights(module)
        set_mixin(module, DisableOverrideMixin, enabled=needs_mixin)
    if is_module_forward(processor):
        set_mixin(layer, ProcessorCallMixin, enabled=runner is not None)
        if runner is None:
            return
    (get_submodule_table(layer) if isinstance(processor, nn.Module) else vars(layer))["processor"] = processor
    if runner is not None:
        vars(layer)[RUNNER_ATTRIBUTE] = runner
        runner.stock_processor = unwrap_processor(processor)
