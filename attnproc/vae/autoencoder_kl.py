"""The fused encoder and decoder of `AutoencoderKL` and `AutoencoderKLFlux2`, which share diffusers' classes."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.kernels.triton_support import wrap_triton_errors
from attnproc.vae.attention import compute_video_attention
from attnproc.vae.convolutions import build_upsampling_weight, convolve, get_channels_last_weight
from attnproc.vae.network import (
    FusedNetwork,
    PendingSum,
    convert_output,
    iterate_layers,
    launch_activation,
    resolve_sum,
)

_LAYER_CLASSES = {
    "Encoder", "Decoder", "DownEncoderBlock2D", "UpDecoderBlock2D", "UNetMidBlock2D", "ResnetBlock2D", "Downsample2D",
    "Upsample2D", "Attention", "ModuleList", "Conv2d", "Linear", "GroupNorm", "SiLU", "Dropout",
}  # fmt: skip
_PROCESSOR_CLASSES = ("AttnProcessor", "AttnProcessor2_0", "FusedAttnProcessor2_0", "XFormersAttnProcessor")
_SCALE = 2.0**-7
"""The factor of all stored activations. It extends the range of fp16 to 8.4e6, since SDXL's VAE exceeds 65,504.

Rounding near zero stays below 4e-6, and a GroupNorm whose `eps` is 1e-6 amplifies that at most 1,000 times.
"""


class FusedAutoencoderKL(FusedNetwork):
    """Runs diffusers' `Encoder` or `Decoder` in fp16.

    Every stored activation is the true one times `_SCALE`. Convolutions are linear and GroupNorm divides the factor
    out, so only the biases, the norms' `eps` and their outputs need to be scaled. A pending bias is not yet scaled.
    """

    has_extended_range = True

    @classmethod
    def supports_layer(cls, layer: Any, vae: nn.Module) -> bool:
        """Whether `layer` has one of the standard classes, with zero padding and a standard attention processor."""
        layer_class, attributes = type(layer), vars(layer)
        return (
            layer_class.__name__ in _LAYER_CLASSES
            and layer_class.__module__.startswith(("diffusers.", "torch.nn.modules."))
            and attributes.get("padding_mode", "zeros") == "zeros"
            and (layer_class.__name__ != "Attention" or type(layer.processor).__name__ in _PROCESSOR_CLASSES)
        )

    @staticmethod
    def get_compression_ratios(vae: Any) -> tuple[int, int]:
        """Return 1 for time, and a factor of 2 for each downsampler."""
        return 1, 2 ** (len(vae.config.block_out_channels) - 1)

    @staticmethod
    def get_tile_size(vae: Any) -> tuple[int, int]:
        """Return the height and the width of a tile in pixels. A `sample_size` may be a pair."""
        size = vae.tile_sample_min_size
        return (size, size) if isinstance(size, int) else size

    def run_network(self, video: Tensor) -> Tensor:
        """Run all layers on a batch of images."""
        network = self.original
        value = self._run_conv(network.conv_in, self.convert_input(video.float() * _SCALE))
        for layer in iterate_layers(network):
            if hasattr(layer, "conv_shortcut"):
                # Written inline, so that each activation is freed before the next one is allocated.
                residual, x = self._run_group_norm(layer.norm1, value, return_sum=True)
                del value
                if layer.conv_shortcut is not None:
                    weight, bias = layer.conv_shortcut.weight.flatten(1), layer.conv_shortcut.bias.float() * _SCALE
                    residual = F.linear(residual, weight.to(self.dtype), bias.to(self.dtype))
                value = self._run_conv(layer.conv1, x)
                del x
                value = PendingSum(self._run_group_norm(layer.norm2, value)[1])
                value = self._run_conv(layer.conv2, value.x)._replace(residual=residual)
                del residual
            elif hasattr(layer, "to_q"):
                value = self._run_attention(layer, value)
            elif hasattr(layer, "interpolate"):
                value = PendingSum(resolve_sum(_scale_bias(value)))
                value = self._run_upsampler(layer.conv, value.x)
            else:
                value = self._run_downsampler(layer.conv, value)
        value = PendingSum(self._run_group_norm(network.conv_norm_out, value)[1])
        return convert_output(_scale_bias(self._run_conv(network.conv_out, value.x, is_output=True))) / _SCALE

    def _run_conv(self, conv: Any, x: Tensor, is_output: bool = False) -> PendingSum:
        """Convolve `x` with the weight of `conv`, and leave its bias for the next kernel to add."""
        weight = self.convert_weight(conv, x.shape[-1], is_output)
        return PendingSum(convolve(x, weight, conv.padding, (1, conv.stride[0], conv.stride[1])), conv.bias)

    def _run_group_norm(
        self, norm: Any, value: PendingSum, return_sum: bool = False, has_silu: bool = True
    ) -> tuple[Any, Tensor]:
        """Return the resolved sum of `value` and its norm. The norm is scaled only if SiLU follows it."""
        with wrap_triton_errors():
            from attnproc.kernels.triton.group_norm import GroupNormParams, add_group_norm

            params = GroupNormParams(norm.num_groups, norm.weight, norm.bias, norm.eps * _SCALE**2)
            return add_group_norm(
                *value, params, has_phases=value.x.shape[-1] != norm.num_channels, has_silu=has_silu, bias_scale=_SCALE,
                output_scale=_SCALE if has_silu else 1.0, return_sum=return_sum,
            )  # fmt: skip

    def _run_attention(self, layer: Any, value: PendingSum) -> PendingSum:
        """Run the attention `layer` with its GroupNorm, and leave its bias and residual for the next kernel to add."""
        residual, x = self._run_group_norm(layer.group_norm, value, return_sum=True, has_silu=False)
        q, k, v = (self.run_linear(linear, x) for linear in (layer.to_q, layer.to_k, layer.to_v))
        projection = layer.to_out[0]
        out = F.linear(compute_video_attention(q, k, v, _SCALE), projection.weight.to(self.dtype))
        return PendingSum(out, projection.bias, residual)

    def _run_upsampler(self, conv: Any, x: Tensor) -> PendingSum:
        """Return the four phases of the upsampled image as channel blocks, which the next GroupNorm interleaves."""
        weight = build_upsampling_weight(get_channels_last_weight(conv), self.dtype)
        return PendingSum(convolve(x, weight, (1, 1)), conv.bias)

    def _run_downsampler(self, conv: Any, value: PendingSum) -> PendingSum:
        """Append a row and a column of zeros, and run the strided convolution."""
        batch_size, _, height, width, num_channels = value.x.shape
        padded = value.x.new_empty(batch_size, 1, height + 1, width + 1, num_channels)
        padded[:, :, -1], padded[:, :, :, -1] = 0, 0
        launch_activation(_scale_bias(value), None, padded[:, :, :-1, :-1], return_sum=False)
        return self._run_conv(conv, padded)


def _scale_bias(value: PendingSum) -> PendingSum:
    """Return `value` with its bias multiplied by `_SCALE`, like the stored activations."""
    return value if value.bias is None else value._replace(bias=value.bias.float() * _SCALE)
