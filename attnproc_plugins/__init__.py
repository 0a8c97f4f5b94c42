"""The entry points that SGLang and vLLM-Omni call in each of their processes.

An engine loads every installed plug-in, selected or not. This package is therefore separate from `attnproc`, whose
import loads PyTorch, and it does nothing unless ATTNPROC_RECIPE is set.
"""

import functools
import importlib
import importlib.metadata
import os
from typing import Any

RECIPE_VARIABLE = "ATTNPROC_RECIPE"
# The plug-ins wrap private functions of the engines, so a release is listed only once `make test-engines` passes.
SUPPORTED_VERSIONS = {"sglang": ("1.0.1",), "vllm-omni": ("0.32.0rc1",)}

_SGLANG_STAGES = "pipelines_core.stages"
# The wrapped functions of `sglang.multimodal_gen.runtime`, by the name of their wrapper.
_SGLANG_HOOK_TARGETS = {
    "select_backend": "layers.attention.selector._cached_get_attn_backend",
    "run_denoising_step": f"{_SGLANG_STAGES}.denoising.DenoisingStage._run_denoising_step",
    "run_minimax_h3_forward": (
        f"{_SGLANG_STAGES}.model_specific_stages.minimax_h3.stages.denoising.MiniMaxH3DenoisingStage._forward_dit"
    ),
}


def register_sglang() -> None:
    """Make SGLang's `--attention-backend sparge_attn` select attnproc, if ATTNPROC_RECIPE is set."""
    if not os.environ.get(RECIPE_VARIABLE):
        return
    _check_engine_version("sglang")
    from sglang.multimodal_gen.runtime.platforms.plugins import HookType, plugin_hook

    for name, target in _SGLANG_HOOK_TARGETS.items():
        register_hook = plugin_hook(f"sglang.multimodal_gen.runtime.{target}", HookType.AROUND)
        register_hook(functools.partial(_call_sglang_hook, name))


def register_vllm_omni() -> None:
    """Make vLLM-Omni's `--diffusion-attention-backend TORCH_SDPA` select attnproc, if ATTNPROC_RECIPE is set."""
    if not os.environ.get(RECIPE_VARIABLE):
        return
    _check_engine_version("vllm-omni")
    from vllm_omni.diffusion.attention.backends import registry

    backend_path = "attnproc.integrations.serving.vllm_omni.VllmOmniBackend"
    registry.register_diffusion_backend(registry.DiffusionAttentionBackendEnum.TORCH_SDPA, backend_path)


def _call_sglang_hook(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Import and call the wrapper `name`. SGLang registers hooks before a worker may import its runtime."""
    return getattr(importlib.import_module("attnproc.integrations.serving.sglang"), name)(*args, **kwargs)


def _check_engine_version(distribution: str) -> None:
    """Exit unless the installed version of `distribution` is supported. A local suffix such as +cu130 is ignored.

    SGLang logs a plug-in's `Exception` and continues without the plug-in, so this raises `SystemExit`.
    """
    version, supported_versions = importlib.metadata.version(distribution), SUPPORTED_VERSIONS[distribution]
    if version.partition("+")[0] not in supported_versions:
        raise SystemExit(
            f"attnproc: the plug-in supports {distribution} {' and '.join(supported_versions)}, but {version} is "
            f"installed. Install a supported version, upgrade attnproc, or unset {RECIPE_VARIABLE}."
        )
