"""The fused decoder of LTX-2's convolutional VAE."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.vae.convolutions import move_channels_to_pixels
from attnproc.vae.network import FusedNetwork, PendingSum, convert_output, resolve_sum

_CONDITIONING_ATTRIBUTES = ("scale_shift_table", "per_channel_scale1")  # Timestep conditioning and noise injection.


class FusedLTX2Decoder(FusedNetwork):
    """Runs `LTX2VideoDecoder3d` on all frames at once."""

    fused_networks = ("decoder",)

    @classmethod
    def supports_layer(cls, layer: Any, vae: nn.Module) -> bool:
        """Whether `layer` is one of the standard layers, without timestep conditioning and noise injection."""
        if type(layer) is nn.Conv3d:
            return layer.padding_mode != "circular"
        is_conditioned = any(getattr(layer, name, None) is not None for name in _CONDITIONING_ATTRIBUTES)
        return super().supports_layer(layer, vae) and not is_conditioned

    def run_network(self, video: Tensor, temb: Tensor | None = None, causal: bool | None = None) -> Tensor:
        """Run all layers. A decoder without timestep conditioning ignores `temb`."""
        network = self.original
        run_conv = functools.partial(self._run_conv, is_causal=bool(causal or network.is_causal))
        value = run_conv(network.conv_in, PendingSum(self.convert_input(video)))[1]
        layers = list(network.mid_block.resnets)
        for block in network.up_blocks:
            layers += [*filter(None, [block.conv_in]), *(block.upsamplers or ()), *block.resnets]
        for layer in layers:
            if hasattr(layer, "conv_shortcut"):
                x, value = run_conv(layer.conv1, value, layer.norm1, return_sum=True)
                if layer.conv_shortcut is not None:
                    norm = layer.norm3
                    x = F.layer_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.bias.to(x.dtype), norm.eps)
                    x = self.run_linear(layer.conv_shortcut, x)
                value = run_conv(layer.conv2, value, layer.norm2)[1]._replace(residual=x)
            else:
                x, value = run_conv(layer.conv, value, return_sum=True)
                value = PendingSum(_upsample_with_shortcut(layer, x, value))
            del x
        value = run_conv(network.conv_out, value, network.norm_out, is_output=True)[1]
        # Each output channel is a (color, frame, column, row) of a patch.
        size = network.patch_size
        patches = convert_output(value).unflatten(-1, (-1, network.patch_size_t, size, size))
        return patches.permute(0, 4, 1, 5, 2, 7, 3, 6).flatten(6, 7).flatten(4, 5).flatten(2, 3).movedim(1, -1)

    def _run_conv(self, layer: Any, value: PendingSum, norm: Any = None, **options: Any) -> tuple[Any, PendingSum]:
        """Run `norm` and SiLU if `norm` is given, and the convolution `layer`; see `run_padded_conv`."""
        num_channels, norm_weight = value.x.shape[-1], None
        if norm is not None:  # It divides by the root mean square, and the kernel by the L2 norm.
            norm_weight = value.x.new_full((num_channels,), num_channels**0.5, dtype=torch.float32)
            options["eps"] = norm.eps * num_channels
        return self.run_padded_conv(layer.conv, value, norm_weight, layer.conv.padding_mode, **options)


def _upsample_with_shortcut(layer: Any, x: Tensor, convolved: PendingSum) -> Tensor:
    """Add copies of the layer's input `x` to its convolution's output, and move channels to pixels."""
    if layer.residual:
        convolved = convolved._replace(residual=x.tile(convolved.x.shape[-1] // x.shape[-1]))
    by_pixel = resolve_sum(convolved).unflatten(-1, (-1, math.prod(layer.stride))).transpose(-1, -2).flatten(-2)
    return move_channels_to_pixels(by_pixel, layer.stride)[:, layer.stride[0] - 1 :].contiguous()
