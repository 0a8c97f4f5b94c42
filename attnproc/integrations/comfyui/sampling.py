"""Tracks a sampler run and the model's forwards, through the wrappers of ComfyUI's model patcher."""

import functools
import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.integrations.comfyui import hook
from attnproc.integrations.comfyui.attention_override import AttentionOverride
from attnproc.integrations.comfyui.config import NodeConfig
from attnproc.integrations.comfyui.device_state import DeviceState
from attnproc.integrations.comfyui.layout import LatentLayout
from attnproc.integrations.comfyui.schedule import SigmaRange
from attnproc.integrations.comfyui.summary import format_summary
from attnproc.internals.torch import unwrap_compiled
from attnproc.runtime.records import record
from attnproc.runtime.run_state import StepPosition

WRAPPER_KEY, FORWARD_OVERRIDE_KEY, OVERRIDE_KEY = (
    "attnproc",
    "attnproc_forward_override",
    "optimized_attention_override",
)
_log = logging.getLogger("attnproc")


@dataclass
class SamplerRun:
    """One call of a sampler on a patched model."""

    network: nn.Module
    config: NodeConfig
    sigma_range: SigmaRange
    device_states: dict[tuple[int, torch.device], DeviceState] = field(default_factory=dict)

    def get_device_state(self, device: torch.device) -> DeviceState:
        """Return this thread's state for `device`. With several GPUs, ComfyUI runs guidance branches in parallel."""
        if (key := (threading.get_ident(), device)) not in self.device_states:
            self.device_states[key] = DeviceState(self.network, self.config, self.sigma_range, device)
        return self.device_states[key]


def patch_model(model: Any, config: NodeConfig) -> Any:
    """Return a clone of the model patcher that uses `config`, replacing any earlier attnproc node's config."""
    model = model.clone()
    for wrapper_type, wrapper in {
        "sampler_sample": functools.partial(_wrap_sampler, config),
        "apply_model": _wrap_apply_model,
    }.items():
        model.remove_wrappers_with_key(wrapper_type, WRAPPER_KEY)
        model.add_wrapper_with_key(wrapper_type, WRAPPER_KEY, wrapper)
    return model


def _wrap_sampler(
    config: NodeConfig, executor: Callable, guider: Any, sigmas: Tensor, extra: dict, *args: Any, **kwargs: Any
) -> Any:
    """Run the sampler with a new `SamplerRun` in its `transformer_options`, and log the summary afterwards."""
    get_model_object = guider.model_patcher.get_model_object
    sigma_range = SigmaRange.from_sigmas(sigmas.tolist(), get_model_object("model_sampling").percent_to_sigma)
    options = extra["model_options"]["transformer_options"]  # ComfyUI copies this dict for each run.
    run = options[WRAPPER_KEY] = SamplerRun(unwrap_compiled(get_model_object("diffusion_model")), config, sigma_range)
    try:
        samples = executor(guider, sigmas, extra, *args, **kwargs)
    finally:
        for state in run.device_states.values():
            state.run.clear_caches()
        del options[WRAPPER_KEY]
    _log.log(*format_summary(config.label, sigma_range, run.device_states.values()))
    return samples


def _wrap_apply_model(
    executor: Callable,
    latent: Tensor,
    sigma: Tensor,
    concat: Any,
    text: Any,
    control: Any,
    options: dict,
    **kwargs: Any,
) -> Any:
    """Run one forward with the attention override installed, through the step cache if there is one.

    The override is set here rather than in the node, so that it sees other nodes' overrides in any node order.
    """
    if (run := options.get(WRAPPER_KEY)) is None:
        return executor(latent, sigma, concat, text, control, options, **kwargs)
    state, step = (
        run.get_device_state(latent.device),
        run.sigma_range.find_step(options.get("sigmas", sigma).max().item()),
    )
    state.has_seamless_tiling |= bool(options.get("seamless_tiling"))
    latent_layout = LatentLayout(run.network, latent.shape, text.shape[1] if isinstance(text, Tensor) else 0, kwargs)
    override_options = {
        OVERRIDE_KEY: _get_override(),
        FORWARD_OVERRIDE_KEY: AttentionOverride(state, latent_layout, step, options.get(OVERRIDE_KEY)),
    }
    compute = functools.partial(executor, latent, sigma, concat, text, control, options | override_options, **kwargs)
    forward = state.model_state.begin_forward(
        latent_layout, find_position=lambda: StepPosition(state.run, step, run.sigma_range.total_steps)
    )
    try:
        with record(error=True) if run.config.log_error else nullcontext():
            if state.cache is None:
                return compute()
            inputs = {"c_concat": concat, "the text": text, "control": control, **kwargs}
            patcher = getattr(getattr(executor, "class_obj", None), "current_patcher", None)
            return state.cache.compute_denoised(forward, compute, latent, sigma, inputs, options, patcher)
    finally:
        state.model_state.end_forward()


def _dispatch_attention(stock: hook.AttentionFunction, *args: Any, **kwargs: Any) -> Tensor:
    """Pass an attention call to the `AttentionOverride` of the forward that made it."""
    return kwargs["transformer_options"][FORWARD_OVERRIDE_KEY].compute_attention(stock, args, kwargs)


def _dispatch_container_attention(*args: Any, **kwargs: Any) -> Tensor:
    """Like `_dispatch_attention`, for a call whose q, k and v are in containers."""
    return _dispatch_attention(hook.find_called_function(), *args, **kwargs)


@functools.cache
def _get_override() -> hook.AttentionFunction:
    """Return the override function. All runs share one untraced function, so a compiled model is not recompiled."""
    override = torch.compiler.disable(_dispatch_attention)
    override.container_function = torch.compiler.disable(_dispatch_container_attention)
    return override
