"""The private names of diffusers that attnproc uses. Importing this module does not import diffusers."""

from typing import Any

import torch
from torch import nn

BACKEND_ATTRIBUTE = "_attention_backend"
"""The attribute that `set_attention_backend` sets on each processor that has it."""
PARALLEL_CONFIG_ATTRIBUTE = "_parallel_config"
"""The attribute that `enable_parallelism` sets on the model, and on each processor that has it."""
VAE_METHODS = {"_encode": "encoder", "_decode": "decoder"}
"""The methods that a VAE's `encode` and `decode` call for each slice of the batch, and the submodule that each runs."""


def get_diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    """Return the hooks that diffusers has registered on `module`, by name. They offload, cast or cache."""
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def get_hook_forward_slots(module: nn.Module) -> list[tuple[Any, str]]:
    """Return each (object, attribute name) in which a diffusers hook may hold the `forward` that it wraps."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    return [(reference, name) for reference in references for name in ("forward", "original_forward")]


def is_stateful_hook(hook: Any) -> bool:
    """Whether a diffusers hook keeps state between forwards, as those of its step caches do."""
    return getattr(hook, "_is_stateful", False)


def get_repeated_block_names(model: nn.Module) -> tuple[str, ...]:
    """Return the class names that `model` declares for `compile_repeated_blocks`."""
    return tuple(getattr(model, "_repeated_blocks", None) or ())


def get_execution_device(pipe: Any) -> torch.device | None:
    """Return the device on which a pipeline runs, also when it is offloaded. Return None for any other object."""
    return getattr(pipe, "_execution_device", None)


def get_progress_bar_config(pipe: Any) -> dict[str, Any]:
    """Return the arguments last given to a pipeline's `set_progress_bar_config`."""
    return getattr(pipe, "_progress_bar_config", {})


def get_attention_backend(processor: Any) -> Any:
    """Return the backend that diffusers has set on a processor or its class, or None."""
    return getattr(processor, BACKEND_ATTRIBUTE, None)


def get_parallel_config(owner: Any) -> Any:
    """Return the `ParallelConfig` that diffusers has set on a model or a processor, or None."""
    return getattr(owner, PARALLEL_CONFIG_ATTRIBUTE, None)


def get_backend_registry() -> Any:
    """Return diffusers' registry of attention backends, for `get_active_backend` and `get_backend_parameters`."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return _AttentionBackendRegistry


def get_active_backend(registry: Any) -> Any:
    """Return the process-wide backend, which the `attention_backend` context manager or the environment sets."""
    return registry._active_backend


def get_backend_parameters(registry: Any, backend: Any) -> set[str]:
    """Return the names of the arguments that diffusers passes on to `backend`."""
    return registry._supported_arg_names[backend]


def get_context_parallel_meshes(config: Any) -> tuple[Any, Any, Any]:
    """Return the device meshes of a `ContextParallelConfig`: that of all its ranks, of Ulysses and of the ring."""
    return config._flattened_mesh, config._ulysses_mesh, config._ring_mesh


def get_group_offload_config(model: nn.Module) -> Any:
    """Return the config of group offloading on `model`, or None if it is not enabled."""
    from diffusers.hooks.group_offloading import _get_top_level_group_offload_hook

    return getattr(_get_top_level_group_offload_hook(model), "config", None)


def reset_group_offloading(model: nn.Module) -> None:
    """Remove group offloading from `model` and apply it again, so that it includes weights added since."""
    from diffusers.hooks.group_offloading import _maybe_remove_and_reapply_group_offloading

    _maybe_remove_and_reapply_group_offloading(model)


def get_fp32_module_names(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the submodules that `from_pretrained` keeps in fp32."""
    return tuple(getattr(model, "_keep_in_fp32_modules", None) or ())
