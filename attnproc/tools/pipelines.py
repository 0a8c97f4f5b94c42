"""`Generation`: a repeatable call of a pipeline, a modular pipeline, a model, or any callable that runs models."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.internals.diffusers import get_execution_device, get_progress_bar_config
from attnproc.internals.torch import unwrap_compiled
from attnproc.models.families import UNKNOWN_FAMILY, get_family
from attnproc.models.layers import find_attention_layers
from attnproc.models.selection import find_denoisers
from attnproc.runtime import dense_warnings, run_state

WARMUP_RUN_STEPS = 5  # Enough for a dense step and sparse ones, and to reach a second transformer.
_RESULT_KEYS = ("videos", "images", "frames", "latents")  # In a modular pipeline's state.


class Generation:
    """A call of `pipe` with `arguments` that can be repeated from the same noise.

    Attributes:
        models: The target for `apply`, `remove` and `report`. For a callable, one run finds it unless it is given.
        is_pipeline: False for a model or another callable.
    """

    def __init__(self, pipe: Any, arguments: Mapping[str, Any], models: Any = None) -> None:
        if not callable(pipe) or isinstance(pipe, type):
            raise ValueError(f"expected a diffusers pipeline, a model or a function that runs one, got {pipe!r}")
        self.pipe, self.arguments = pipe, dict(arguments)
        self.is_pipeline = not isinstance(pipe, nn.Module) and isinstance(getattr(pipe, "components", None), dict)
        self._is_model = _is_denoiser(unwrap_compiled(pipe))
        if models is None:
            models = pipe if self.is_pipeline or self._is_model else self._find_models()
        self.models, self._denoisers = models, list(find_denoisers(models).values())
        self._is_model = unwrap_compiled(pipe) in self._denoisers

    @property
    def device(self) -> torch.device:
        """The device on which the denoisers run."""
        if self.is_pipeline:
            return get_execution_device(self.pipe) or torch.device("cpu")
        devices = {x.device for model in self._denoisers for x in model.parameters()}
        return next((x for x in devices if x.type not in ("cpu", "meta")), torch.device("cpu"))

    def accepts_argument(self, name: str) -> bool:
        """Whether `pipe` is a standard pipeline whose `__call__` has the parameter `name`."""
        return self.is_pipeline and name in inspect.signature(self.pipe.__call__).parameters

    def get_num_steps(self) -> int | None:
        """Return the pipeline's `num_inference_steps`, or None if it is unknown or cannot be changed."""
        name = "num_inference_steps"
        if self.accepts_argument(name):
            default = inspect.signature(self.pipe.__call__).parameters[name].default
        else:
            default = getattr(self.pipe, "default_call_parameters", {}).get(name)
        steps = self.arguments.get(name, default)
        # These arguments fix the schedule, or select a fraction of it that could round to zero steps.
        has_fixed_schedule = any(self.arguments.get(x) is not None for x in ("timesteps", "sigmas", "strength"))
        return steps if self.is_pipeline and isinstance(steps, int) and not has_fixed_schedule else None

    def get_short_run_arguments(self) -> dict[str, Any]:
        """Return the argument changes that limit a pipeline to `WARMUP_RUN_STEPS` steps, if it needs and allows any."""
        return {"num_inference_steps": WARMUP_RUN_STEPS} if (self.get_num_steps() or 0) > WARMUP_RUN_STEPS else {}

    @contextmanager
    def prepare_run(self, label: str | None = None, **changes: Any) -> Iterator[Any]:
        """Yield a function that runs the generation once with `changes`, so that the call can be timed alone.

        No random generator advances. `label` is shown on the pipeline's progress bar.
        """
        arguments = {name: _copy_argument(value) for name, value in {**self.arguments, **changes}.items()}
        with _fork_rng(self.device), self._label_progress_bar(label):
            yield lambda: self._extract_result(self.run(arguments))

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """Call `pipe` without gradients, as one run that `report` covers whole."""
        try:
            with torch.no_grad(), run_state.share_records(has_steps=not self._is_model):
                return self.pipe(**arguments)
        except BaseException:  # As at the end of a normal call, offload the models and reset step caches.
            if hasattr(self.pipe, "maybe_free_model_hooks"):
                self.pipe.maybe_free_model_hooks()
            raise

    def _extract_result(self, output: Any) -> Any:
        """Return the images or videos in a pipeline's `output`. A callable's output is returned unchanged."""
        if not self.is_pipeline or self.arguments.get("output") is not None:
            return output
        if not hasattr(output, "kwargs_mapping"):
            return output[0]
        matches = next((x for x in map(output.get, _RESULT_KEYS) if x is not None), None)
        if matches is None:
            raise ValueError(f"the pipeline's state has none of {_RESULT_KEYS}; name its result with output=")
        return matches

    @contextmanager
    def _label_progress_bar(self, label: str | None) -> Iterator[None]:
        """In this context, show `label` on a standard pipeline's progress bar."""
        if label is None or not hasattr(self.pipe, "maybe_free_model_hooks"):
            yield
            return
        previous_config = get_progress_bar_config(self.pipe)
        self.pipe.set_progress_bar_config(**{"leave": False, **previous_config, "desc": label})
        try:
            yield
        finally:
            self.pipe.set_progress_bar_config(**previous_config)

    def _find_models(self) -> list[nn.Module]:
        """Run the callable once, and return the outermost denoisers that it called."""
        called_modules: dict[nn.Module, None] = {}
        hook = nn.modules.module.register_module_forward_pre_hook(
            lambda module, args: called_modules.setdefault(module)
        )
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        with hook, _fork_rng(device), dense_warnings.suppress_warnings(), torch.compiler.set_stance("force_eager"):
            self.run({name: _copy_argument(value) for name, value in self.arguments.items()})
        modules = list(dict.fromkeys(map(unwrap_compiled, called_modules)))
        matches = [x for x in modules if _is_denoiser(x)] or [x for x in modules if _has_attention(x)]
        submodules = {item for model in matches for item in model.modules() if item is not model}
        if not matches:
            raise ValueError(f"{self.pipe!r} called no model with attention layers; name the model with models=")
        return [x for x in matches if x not in submodules]


def get_first_output(output: Any) -> Any:
    """Return the first field of a model's or pipeline's output, which is a mapping or a tuple."""
    while isinstance(output, Mapping | tuple) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def _has_attention(module: Any) -> bool:
    """Whether `module` has attention layers and is not a VAE."""
    is_vae = any(".autoencoders." in cls.__module__ for cls in type(module).__mro__)
    return isinstance(module, nn.Module) and not is_vae and bool(find_attention_layers(module))


def _is_denoiser(module: Any) -> bool:
    """Whether `module` is a diffusers model or a registered one that has attention layers and is not a VAE."""
    from diffusers import ModelMixin

    return (isinstance(module, ModelMixin) or get_family(module) is not UNKNOWN_FAMILY) and _has_attention(module)


def _fork_rng(device: torch.device) -> Any:
    """Return a context manager that restores the random state of the CPU and of `device` on exit."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _copy_argument(value: Any) -> Any:
    """Copy the generators and tensors in `value`, since a run advances the former and may overwrite the latter."""
    if isinstance(value, list):
        return [_copy_argument(item) for item in value]
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    return value.clone() if isinstance(value, Tensor) else value
