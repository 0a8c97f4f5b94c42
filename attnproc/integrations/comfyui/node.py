"""The node class: its inputs, and the patched model that it outputs."""

from pathlib import Path
from typing import Any

from attnproc import processors
from attnproc.integrations.comfyui import comfy_api, sampling
from attnproc.integrations.comfyui.config import NodeConfig
from attnproc.internals.torch import unwrap_compiled
from attnproc.recipes import load
from attnproc.recipes.presets import build_presets
from attnproc.runtime.settings import Settings

METHODS: dict[str, Any] = {
    "cluster": processors.SparseClusterProcessor,
    "svg": processors.SparseSVGProcessor,
    "sla": processors.SparseSLAProcessor,
    "rainfusion": processors.SparseRainFusionProcessor,
    "dense": processors.DenseProcessor,
}
CACHES = ("off", "balanced", "fast")
_DEFAULT_SPARSITY = 0.85  # All methods share one widget, and so one default.
_AUTO_MIN_TOKENS = 4096  # Saved workflows store this value for `min_tokens=None`.


def _make_fraction_input(default: float, tooltip: str, max_value: float = 1.0) -> tuple:
    """Return ComfyUI's declaration of a float widget that ranges from 0 to `max_value`."""
    return "FLOAT", {"default": default, "min": 0.0, "max": max_value, "step": 0.01, "tooltip": tooltip}


def _make_bound_input(tooltip: str) -> tuple:
    """Return ComfyUI's declaration of a widget for an error bound. A widget cannot be empty, so 0 stands for None."""
    return "FLOAT", {"default": 0.0, "min": 0.0, "max": 1.0, "step": 0.001, "tooltip": tooltip}


def _make_count_input(default: int, tooltip: str) -> tuple:
    """Return ComfyUI's declaration of a non-negative integer widget."""
    return "INT", {"default": default, "min": 0, "max": 2**24, "tooltip": tooltip}


class AttnprocAttention:
    """The node. ComfyUI prescribes its upper-case names, and docs/comfyui.md describes its inputs."""

    CATEGORY = "model_patches"
    DESCRIPTION = "Sparse and 8-bit attention over the latent's tokens. Text stays exact. The log shows what ran."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, tuple]]:
        """Return the type, default and tooltip of each input."""
        method = "cluster gave the best quality in our tests. dense skips no attention and applies only the precision."
        precision = "auto uses 8 bits where that is faster. full does not quantize."
        start = "The fraction of initial steps that run dense. Steps before this sampler's first step count toward it."
        recipe = "The path of a file from attnproc.save. Its processors and its cache replace the other settings."
        cache = "Forecasts some steps instead of computing them. For 20 steps or more, without ancestral noise."
        references = "sparse also skips attention of reference images and key frames. Only for cluster and sla."
        log_error = "Measures each attention call against exact attention and logs the largest error. It is slower."
        max_error = "A call skips less until its measured attention error is within this. 0 is off. Only for cluster."
        warmup = "The dense initial steps and blocks go sparse within this error. 0 is off. Only for cluster."
        return {
            "required": {
                "model": ("MODEL",),
                "method": (list(METHODS), {"tooltip": method}),
                "sparsity": _make_fraction_input(_DEFAULT_SPARSITY, "The fraction of attention to skip.", 0.99),
                "start": _make_fraction_input(Settings.dense_steps, start),
                "end": _make_fraction_input(
                    1.0, "The fraction of this sampler's steps after which attention is dense again."
                ),
                "precision": (["auto", "full", "int8", "fp8"], {"tooltip": precision}),
            },
            "optional": {
                "dense_layers": _make_count_input(
                    Settings.dense_layers, "The number of initial blocks that run dense."
                ),
                "min_tokens": _make_count_input(
                    _AUTO_MIN_TOKENS, "Shorter sequences are left to ComfyUI. 4096 selects your GPU's default."
                ),
                "recipe": ("STRING", {"default": "", "tooltip": recipe}),
                "cache": (list(CACHES), {"tooltip": cache}),
                "references": (["exact", "sparse"], {"tooltip": references}),
                "log_error": ("BOOLEAN", {"default": False, "tooltip": log_error}),
                "max_error": _make_bound_input(max_error),
                "warmup_max_error": _make_bound_input(warmup),
            },
        }

    @classmethod
    def IS_CHANGED(cls, recipe: str | None = "", **inputs: Any) -> int:
        """Return the recipe file's modification time. ComfyUI runs the node again when this value changes."""
        path = _parse_path(recipe or "")
        return path.stat().st_mtime_ns if path is not None and path.is_file() else 0

    def patch(
        self,
        model: Any,
        method: str = "cluster",
        sparsity: float = _DEFAULT_SPARSITY,
        start: float = Settings.dense_steps,
        end: float = 1.0,
        precision: str = "auto",
        dense_layers: int = Settings.dense_layers,
        min_tokens: int = _AUTO_MIN_TOKENS,
        recipe: str = "",
        cache: str = "off",
        references: str = Settings.references,
        log_error: bool = False,
        max_error: float = 0.0,
        warmup_max_error: float = 0.0,
    ) -> tuple[Any]:
        """Return a one-element tuple with a clone of `model` that uses these settings, or those of the `recipe` file.

        Raises:
            RuntimeError: ComfyUI is too old.
            ValueError: An input is invalid, or the recipe does not fit the model.
        """
        comfy_api.check_version()
        if (path := _parse_path(recipe)) is not None:
            network = unwrap_compiled(model.get_model_object("diffusion_model"))
            config = NodeConfig.from_recipe(load(path), path.name, network)
            return (sampling.patch_model(model, config._replace(log_error=log_error)),)
        for name, value, choices in (("method", method, METHODS), ("cache", cache, CACHES)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        if not 0 <= start <= end <= 1:
            raise ValueError(f"start and end must satisfy 0 <= start <= end <= 1, got {start} and {end}")
        bounds = {name: x for name, x in (("max_error", max_error), ("warmup_max_error", warmup_max_error)) if x}
        if bounds and method not in ("cluster", "dense"):
            raise ValueError(f"{' and '.join(bounds)} must be 0 unless method is cluster, got method {method!r}")
        if method == "dense":
            label, processor = method, METHODS[method](precision=precision)
        else:
            label, processor = f"{method} at sparsity {sparsity:g}", METHODS[method](
                sparsity=sparsity, dense_steps=float(start), dense_last_steps=round(1.0 - end, 9), precision=precision,
                dense_layers=dense_layers, min_tokens=None if min_tokens == _AUTO_MIN_TOKENS else min_tokens,
                references=references, **bounds,
            )  # fmt: skip
            label += "".join(f", {name} {bound:g}" for name, bound in bounds.items())
        step_cache = None if cache == "off" else build_presets()[cache].cache
        return (sampling.patch_model(model, NodeConfig(label, processor, step_cache, log_error=log_error)),)


def _parse_path(text: str) -> Path | None:
    """Convert a text input to a path, or to None if it is empty. Strips the quotes of Windows' "Copy as path"."""
    text = text.strip().strip('"')
    return Path(text).expanduser() if text else None
