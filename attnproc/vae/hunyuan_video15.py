"""The fused encoder and decoder of HunyuanVideo 1.5's VAE."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.vae.attention import compute_video_attention
from attnproc.vae.convolutions import move_channels_to_pixels, move_pixels_to_channels
from attnproc.vae.network import (
    FusedNetwork,
    PendingSum,
    convert_output,
    get_rms_weight,
    iterate_layers,
    resolve_sum,
)


class FusedHunyuanVideo15(FusedNetwork):
    """Runs `HunyuanVideo15Encoder3D` or `HunyuanVideo15Decoder3D` on all frames at once."""

    def run_network(self, video: Tensor) -> Tensor:
        """Run all layers, with the decoder's input shortcut or the encoder's output shortcut."""
        network = self.original
        is_encoder = hasattr(network, "down_blocks")
        value = self._run_conv(network.conv_in, PendingSum(self.convert_input(video)))[1]
        if not is_encoder:
            value = value._replace(residual=video.to(self.dtype).repeat_interleave(network.repeat, -1).contiguous())
        for layer in iterate_layers(network):
            if hasattr(layer, "conv_shortcut"):
                residual, value = self._run_conv(layer.conv1, value, layer.norm1, return_sum=True)
                if layer.conv_shortcut is not None:
                    residual = self.run_linear(layer.conv_shortcut, residual)
                value = self._run_conv(layer.conv2, value, layer.norm2)[1]._replace(residual=residual)
                del residual
            elif hasattr(layer, "to_q"):
                value = self._run_attention(layer, resolve_sum(value))
            else:
                x, value = self._run_conv(layer.conv, value, return_sum=True)
                value = PendingSum(
                    (_downsample_with_shortcut if is_encoder else _upsample_with_shortcut)(layer, x, value)
                )
                del x
        x, value = self._run_conv(network.conv_out, value, network.norm_out, return_sum=is_encoder, is_output=True)
        out = convert_output(value)
        return out + _average_channels(x.float(), network.group_size) if is_encoder else out

    def _run_conv(self, layer: Any, value: PendingSum, norm: Any = None, **options: Any) -> tuple[Any, PendingSum]:
        """Run `norm` and SiLU if `norm` is given, and the causal convolution `layer`; see `run_padded_conv`."""
        norm_weight = None if norm is None else get_rms_weight(norm)
        return self.run_padded_conv(layer.conv, value, norm_weight, layer.pad_mode, **options)

    def _run_attention(self, layer: Any, x: Tensor) -> PendingSum:
        """Run the RMS norm and frame-causal attention of `layer`, and leave the residual `x` for the next kernel."""
        normed = (F.normalize(x.float(), dim=-1) * get_rms_weight(layer.norm)).to(self.dtype)
        q, k, v = (self.run_linear(conv, normed) for conv in (layer.to_q, layer.to_k, layer.to_v))
        return PendingSum(self.run_linear(layer.proj_out, compute_video_attention(q, k, v)), residual=x)


def _upsample_with_shortcut(layer: Any, x: Tensor, convolved: PendingSum) -> Tensor:
    """Add the repeated channels of the layer's input `x` to its convolution's output, and move channels to pixels."""
    total = resolve_sum(convolved._replace(residual=x.repeat_interleave(layer.repeats, -1)))
    if not layer.add_temporal_upsample:
        return move_channels_to_pixels(total, (1, 2, 2))
    # The first frame is not doubled: it uses half of each pixel's channels. It takes the slot of the second copy.
    first = _resolve_first_frame(convolved)[:, 0].unflatten(-1, (4, 2, -1))[..., 0, :].flatten(-2)
    total[:, 0, ..., total.shape[-1] // 2 :] = first + x[:, 0].repeat_interleave(layer.repeats // 2, -1)
    return move_channels_to_pixels(total, (2, 2, 2))[:, 1:].contiguous()


def _downsample_with_shortcut(layer: Any, x: Tensor, convolved: PendingSum) -> Tensor:
    """Add the averaged channels of the layer's input `x` to its convolution's output, and move pixels to channels."""
    total = resolve_sum(convolved._replace(residual=_average_channels(x, layer.group_size)))
    if not layer.add_temporal_downsample:
        return move_pixels_to_channels(total, (1, 2, 2))
    # The first frame has no partner: its convolution's output is used twice, and its groups are half as large.
    first = move_pixels_to_channels(_resolve_first_frame(convolved), (1, 2, 2)).tile(2)
    first += _average_channels(move_pixels_to_channels(x[:, :1].float(), (1, 2, 2)), layer.group_size // 2)
    return torch.cat([first.to(x.dtype), move_pixels_to_channels(total[:, 1:], (2, 2, 2))], 1)


def _resolve_first_frame(convolved: PendingSum) -> Tensor:
    """Return the first frame of a convolution's output in fp32, with its bias."""
    return convert_output(convolved._replace(x=convolved.x[:, :1]))


def _average_channels(x: Tensor, group_size: int) -> Tensor:
    """Return the mean of each `group_size` consecutive channels."""
    return x.unflatten(-1, (-1, group_size)).mean(-1)
