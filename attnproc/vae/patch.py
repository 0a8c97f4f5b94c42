"""Patches a VAE to use the fused encoder and decoder, with a fallback to the original for each call."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc.errors import KernelError
from attnproc.internals.diffusers import VAE_METHODS
from attnproc.internals.torch import (
    CONV_FORWARD_METHOD,
    copy_with_submodules,
    get_parameter_table,
    get_submodule_table,
    get_version_counter,
    has_call_hooks,
    has_global_call_hooks,
    is_compiled_module,
    is_tracing,
)
from attnproc.kernels.precompile import precompile_kernels
from attnproc.kernels.triton_support import get_triton_unsupported_reason
from attnproc.patching import MethodPatch, Patch, UnsupportedPatchError
from attnproc.tensor_checks import is_capturing
from attnproc.vae.autoencoder_kl import FusedAutoencoderKL
from attnproc.vae.hunyuan_video15 import FusedHunyuanVideo15
from attnproc.vae.ltx2 import FusedLTX2Decoder
from attnproc.vae.network import FusedNetwork
from attnproc.vae.wan import FusedQwenImage21, FusedWan
from attnproc.warn import warn_once

FUSED_CLASSES: dict[str, type[FusedNetwork]] = {
    "AutoencoderKL": FusedAutoencoderKL,
    "AutoencoderKLFlux2": FusedAutoencoderKL,
    "AutoencoderKLHunyuanVideo15": FusedHunyuanVideo15,
    "AutoencoderKLLTX2Video": FusedLTX2Decoder,
    "AutoencoderKLQwenImage": FusedWan,
    "AutoencoderKLQwenImage21": FusedQwenImage21,
    "AutoencoderKLWan": FusedWan,
}
"""The fused implementation of each supported VAE class of diffusers."""
_MIN_CHECKED_PIXELS = 1 << 19
"""With fewer pixels in all frames together, a self-check in every call takes the host longer than fusion saves."""
_CHECK_CROP_SIZE = 16  # In latent pixels.
_MAX_ERROR = {torch.float32: 0.004, torch.float16: 0.004, torch.bfloat16: 0.03}
"""By the dtype of the VAE, the bound on the root mean square of error / (1 + |value|) in the self-check.

For images, 0.004 is about 54 dB.
"""
_SETTING_TYPES = frozenset({bool, int, float, str, tuple})


class _NetworkParts(NamedTuple):
    """The contents of an encoder or a decoder.

    Attributes:
        layers: The network itself, followed by all its submodules.
        weights: All parameters.
        dtype: Their dtype, or None if they have several. Vectors do not count, as a 16-bit VAE may keep them in fp32.
    """

    layers: list[nn.Module]
    weights: list[Tensor]
    dtype: Any


class FastVAEMethod(MethodPatch):
    """Replaces the VAE's method `name`, which `encode` or `decode` calls for each slice of the batch."""

    kind, pickled_attributes = "fast vae", ("name",)

    def __init__(self, name: str) -> None:
        self.name = self.method_name = name
        self.network_name = VAE_METHODS[name]
        self._checked_signature: list | None = None
        self._is_precompiled = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"module": state.get("vae"), "function": None, **state})  # 0.3.0 stored it as "vae".

    @property
    def _fused_class(self) -> type[FusedNetwork]:
        """The `FusedNetwork` subclass that implements the patched VAE."""
        return _find_fused_class(self.module)

    def run(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Encode or decode `x` with the fused kernels, or with the original code if they are unsupported or inexact."""
        if not is_tracing():
            output, reason = None, self._get_input_unsupported_reason(x)
            if reason is None:
                network = _inspect_network(getattr(self.module, self.network_name))
                reason = self._get_network_unsupported_reason(x, network)
            if reason is None:
                try:
                    output, reason = self._run_checked(x, args, kwargs, network)
                except KernelError as error:
                    reason = str(error)
                if reason is not None:
                    warn_once(f"the VAE runs its original, slower code for this call: {reason}.", scope=self)
            self.record_call(reason)
            if reason is None:
                return output
        return self.original_function(self.module, x, *args, **kwargs)

    def _get_input_unsupported_reason(self, x: Tensor) -> str | None:
        """Return why the fused kernels cannot run on `x` or would not be faster, or None."""
        if reason := get_device_unsupported_reason(x.device):
            return reason
        if is_capturing(x.device):
            return "its checks cannot be captured in a CUDA graph"
        fused_class = self._fused_class
        if self._count_pixels(x, is_tiled=False) < fused_class.min_pixels:
            return f"the call has fewer than {fused_class.min_pixels} pixels"
        if self.module.use_tiling and self._count_pixels(x, is_tiled=True) < fused_class.min_tile_pixels:
            return f"each tile has fewer than {fused_class.min_tile_pixels} pixels"
        return None

    def _get_network_unsupported_reason(self, x: Tensor, network: _NetworkParts) -> str | None:
        """Return why the fused kernels cannot replace `network` in a call on `x`, or None."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *network.weights)):
            return "the call needs gradients"
        device, fused_class = x.device, self._fused_class
        has_plain_weights = all(type(weight) is nn.Parameter and weight.device == device for weight in network.weights)
        if has_global_call_hooks() or not has_plain_weights or any(map(_is_modified, network.layers)):
            return "its layers are individually offloaded, compiled, hooked or replaced"
        for layer in network.layers:
            if not fused_class.supports_layer(layer, self.module):
                return f"its {type(layer).__name__} layer has no fused implementation, or none with these settings"
        if network.dtype not in _MAX_ERROR:
            return "its weights are not all in fp32, fp16 or bf16"
        if self._needs_check_in_every_call(network) and self._count_pixels(x, is_tiled=False) < _MIN_CHECKED_PIXELS:
            return f"the call has fewer than {_MIN_CHECKED_PIXELS} pixels"
        return None

    def _needs_check_in_every_call(self, network: _NetworkParts) -> bool:
        """Whether the fused code has a narrower range than the original, so that its accuracy depends on the input."""
        return network.dtype == torch.float32 and not self._fused_class.has_extended_range

    def _count_pixels(self, x: Tensor, is_tiled: bool) -> int:
        """Return about how many pixels the input `x`, or one tile of it, stands for in all frames of all samples."""
        vae, is_encoder = self.module, self.network_name == "encoder"
        temporal_ratio, spatial_ratio = (1, 1) if is_encoder else self._fused_class.get_compression_ratios(vae)
        num_images = len(x) * (1 if x.ndim == 4 or x.shape[2] == 1 else x.shape[2] * temporal_ratio)
        height, width = (length * spatial_ratio for length in x.shape[-2:])
        if is_tiled:
            tile_height, tile_width = self._fused_class.get_tile_size(vae)
            height, width = min(height, tile_height), min(width, tile_width)
        return num_images * height * width

    def _run_checked(
        self, x: Tensor, args: tuple, kwargs: dict[str, Any], network: _NetworkParts
    ) -> tuple[Any, str | None]:
        """Run the fused code on `x`, and compare it with the original on a crop unless an earlier result still holds.

        The whole input goes first, so that the device works on it while the host does the rest.

        Returns the output and None, or None and the reason why the fused result cannot be used.
        """
        vae, function, fused_class = self.module, self.original_function, self._fused_class
        uses_fp16 = network.dtype == torch.float32 or fused_class.has_extended_range
        fused = fused_class(network.layers[0], torch.float16 if uses_fp16 else network.dtype)
        fused_vae = copy_with_submodules(vae, **{self.network_name: fused})
        crop = self._crop_center(x)
        if not self._is_precompiled:
            self._is_precompiled = True
            dry_run_vae = copy_with_submodules(vae, **{self.network_name: fused_class(fused.original, fused.dtype)})
            precompile_kernels(x.device, partial(function, dry_run_vae, crop.to(network.dtype)))
            del dry_run_vae  # It holds converted weights.
        output = function(fused_vae, x, *args, **kwargs)
        signature = None if self._needs_check_in_every_call(network) else _build_signature(crop, network)
        if signature is None or signature != self._checked_signature:
            if signature is not None and self.network_name == "encoder":
                # The result has to hold for later inputs, and on smooth images encoders amplify any rounding.
                generator = torch.Generator().manual_seed(0)
                crop = torch.rand(crop.shape, generator=generator, device="cpu").to(x.device) * 2 - 1
            with torch.autocast(x.device.type, enabled=False):
                expected = _get_output_tensor(function(vae, crop.to(network.dtype))).float()
                actual = _get_output_tensor(function(fused_vae, crop.to(network.dtype)))
            error = ((actual - expected) / (1 + expected.abs())).square().mean().sqrt().item()
            if not error <= _MAX_ERROR[network.dtype]:
                return None, f"in the self-check, {fused.dtype} had an error of {error:.2g}"
            self._checked_signature = signature
        return (output, None) if fused.finite else (None, f"{fused.dtype} overflowed")

    def _crop_center(self, x: Tensor) -> Tensor:
        """Return the center of the first two latent frames of the first sample, or the corresponding pixels."""
        is_encoder = self.network_name == "encoder"
        temporal_ratio, spatial_ratio = self._fused_class.get_compression_ratios(self.module) if is_encoder else (1, 1)
        size = _CHECK_CROP_SIZE * spatial_ratio
        top, left = (max(length - size, 0) // 2 for length in x.shape[-2:])
        crop = x[:1, ..., top : top + size, left : left + size]
        return crop if x.ndim == 4 else crop[:, :, : 1 + temporal_ratio]


def _is_modified(layer: nn.Module) -> bool:
    """Whether calling `layer` does more than its class and its weights say. The fused code never calls it."""
    attributes = vars(layer)
    has_dropout = layer.training and attributes.get("p")
    has_own_forward = "forward" in attributes or CONV_FORWARD_METHOD in attributes
    return bool(has_own_forward or has_dropout or has_call_hooks(layer) or is_compiled_module(layer))


def _inspect_network(network: nn.Module) -> _NetworkParts:
    """List the layers and the weights of `network`, faster than `modules()` and `parameters()`, which build names."""
    layers = [network]
    for layer in layers:  # The loop also visits the layers that it appends.
        layers += [child for child in get_submodule_table(layer).values() if child is not None]
    weights = [weight for layer in layers for weight in get_parameter_table(layer).values() if weight is not None]
    dtypes = {weight.dtype for weight in weights if weight.ndim > 1}
    return _NetworkParts(layers, weights, dtypes.pop() if len(dtypes) == 1 else None)


def _build_signature(crop: Tensor, network: _NetworkParts) -> list:
    """Return a value that changes with the layers' code, settings and weights, and with the crop's frame count."""
    settings = [x for layer in network.layers for x in vars(layer).values() if type(x) in _SETTING_TYPES]
    versions = [(id(weight), get_version_counter(weight)) for weight in network.weights]
    functions = [type(layer).forward for layer in network.layers]
    return [crop.device, crop.shape[1:-2], network.dtype, functions, settings, versions]


def _get_output_tensor(output: Any) -> Tensor:
    """Return `output` if it is a tensor, and otherwise its first element."""
    return output if isinstance(output, Tensor) else output[0]


def get_device_unsupported_reason(device: torch.device) -> str | None:
    """Return why the fused VAE kernels cannot run on `device`, or None."""
    if device.type != "cuda" or torch.version.hip:
        return "it is faster only on an NVIDIA GPU"
    return get_triton_unsupported_reason(device)


def find_vaes(target: Any) -> dict[str, nn.Module]:
    """Return the VAE of a pipeline by its component name. The result is empty for a model."""
    components = getattr(target, "components", None)
    vae = components.get("vae") if isinstance(components, Mapping) else None
    return {"vae": vae} if isinstance(vae, nn.Module) else {}


def _find_fused_class(vae: nn.Module) -> type[FusedNetwork]:
    """Return the fused implementation for `vae`. Other libraries may subclass a VAE after it has been patched."""
    return next(FUSED_CLASSES[cls.__name__] for cls in type(vae).__mro__ if cls.__name__ in FUSED_CLASSES)


def build_vae_patches(vae: nn.Module) -> list[tuple[nn.Module, Patch]]:
    """Return the patches for the encoder and the decoder of `vae`, or raise `UnsupportedPatchError`."""
    if type(vae).__name__ not in FUSED_CLASSES or not type(vae).__module__.startswith("diffusers."):
        raise UnsupportedPatchError(f"{type(vae).__name__} has no fused implementation")
    if any(name in vars(vae) for name in VAE_METHODS):
        raise UnsupportedPatchError("other code has replaced its methods")
    fused_networks = _find_fused_class(vae).fused_networks
    return [(vae, FastVAEMethod(name)) for name, network in VAE_METHODS.items() if network in fused_networks]
