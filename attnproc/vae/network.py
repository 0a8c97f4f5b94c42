"""`FusedNetwork`: the base class of the fused encoders and decoders, and the operations that they share.

Activations are 16-bit [batch, frames, height, width, channels]. An image has one frame.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.kernels.triton_support import wrap_triton_errors
from attnproc.vae.convolutions import CHANNEL_ALIGNMENT, convolve, get_channels_last_weight


class PendingSum(NamedTuple):
    """A convolution's output `x`, with a bias and a residual that the next kernel will add."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None

    @property
    def has_addends(self) -> bool:
        """Whether the sum differs from `x`."""
        return self.bias is not None or self.residual is not None


class FusedNetwork(nn.Module):
    """Replaces a VAE's encoder or decoder for one call. It computes from the original's weights.

    Attributes:
        fused_networks: The submodules of the VAE that the class can replace.
        min_pixels: With fewer pixels in all frames of a call, launching the kernels takes longer than fusion saves.
        min_tile_pixels: The same limit for each tile, if tiling is enabled.
        has_extended_range: Whether the class scales its activations so that fp16 suits a VAE of any dtype. Otherwise
            a VAE in 16 bits keeps its dtype.
        original: The encoder or decoder.
        dtype: The 16-bit dtype of the activations.
        finite: Whether all outputs so far are finite, on the device. Any overflow reaches the output as inf or NaN.
    """

    fused_networks: ClassVar[tuple[str, ...]] = ("encoder", "decoder")
    min_pixels: ClassVar[int] = 1 << 18
    min_tile_pixels: ClassVar[int] = 1 << 18
    has_extended_range: ClassVar[bool] = False

    def __init__(self, original: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.original: Any = original
        self.dtype = dtype
        self.finite: Tensor | bool = True

    @classmethod
    def supports_layer(cls, layer: Any, vae: nn.Module) -> bool:
        """Whether the class implements `layer`, a submodule of the encoder or decoder of `vae`."""
        source = type(layer).__module__
        is_known = source == type(vae).__module__ or source.startswith("torch.nn.modules.")
        return is_known and vars(layer).get("padding_mode", "zeros") == "zeros"

    @staticmethod
    def get_compression_ratios(vae: Any) -> tuple[int, int]:
        """Return the temporal and the spatial compression ratio of `vae`."""
        return vae.temporal_compression_ratio, vae.spatial_compression_ratio

    @staticmethod
    def get_tile_size(vae: Any) -> tuple[int, int]:
        """Return the height and the width of a tile in pixels, for when tiling is enabled."""
        return vae.tile_sample_min_height, vae.tile_sample_min_width

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Run the network on the original's arguments, and return a contiguous tensor of x's dtype."""
        with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
            video = (x if x.ndim == 5 else x[:, :, None]).movedim(1, -1)
            out = self.run_network(video, *args, **kwargs).movedim(-1, 1)
        out = (out if x.ndim == 5 else out[:, :, 0]).to(x.dtype, memory_format=torch.contiguous_format).contiguous()
        self.finite = self.finite & out.isfinite().all()
        return out

    def run_network(self, video: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Run all layers. `video` and the result are channels last, with any float dtype and any strides."""
        raise NotImplementedError

    def convert_input(self, video: Tensor) -> Tensor:
        """Return `video` contiguous and in 16 bits, with zero channels appended for the tensor cores."""
        return F.pad(video.to(self.dtype), (0, -video.shape[-1] % CHANNEL_ALIGNMENT)).contiguous()

    def convert_weight(self, conv: Any, num_inputs: int, is_output: bool = False) -> Tensor:
        """Return the 16-bit weight of `conv` for `convolve`, padded to `num_inputs` channels.

        With `is_output`, the output channels are padded for the tensor cores too. `convert_output` removes them.
        """
        weight = get_channels_last_weight(conv)
        extra_inputs, extra_outputs = num_inputs - weight.shape[-1], -len(weight) % CHANNEL_ALIGNMENT * is_output
        if extra_inputs or extra_outputs:
            weight = F.pad(weight, (0, extra_inputs, 0, 0, 0, 0, 0, 0, 0, extra_outputs))
        return weight.to(self.dtype, memory_format=torch.contiguous_format).contiguous()

    def run_linear(self, layer: Any, x: Tensor) -> Tensor:
        """Run a linear layer or a 1 x 1 convolution, with its bias, as a matmul."""
        return F.linear(x, layer.weight.flatten(1).to(self.dtype), layer.bias.to(self.dtype))

    def run_padded_conv(
        self,
        conv: Any,
        value: PendingSum,
        norm_weight: Tensor | None,
        border_mode: str,
        *,
        eps: float = 0.0,
        is_causal: bool = True,
        return_sum: bool = False,
        is_output: bool = False,
    ) -> tuple[Any, PendingSum]:
        """Run an RMS norm, SiLU and a 3 x 3 x 3 convolution that pads time with copies of the first and last frames.

        Args:
            conv: The convolution.
            value: The input.
            norm_weight: fp32 [channels], as for `add_norm_silu`. None omits the norm and SiLU.
            border_mode: How height and width are padded: "zeros", "replicate" or "reflect".
            eps: Added to the sum of squares in the norm.
            is_causal: Whether both padding frames precede the first frame.
            return_sum: Whether the resolved sum of `value` is needed.
            is_output: As for `convert_weight`.

        Returns:
            The resolved sum of `value`, which is valid only with `return_sum`, and the convolution's output.
        """
        batch_size, num_frames, height, width, num_channels = value.x.shape
        border = int(border_mode != "zeros")
        padded = value.x.new_empty(batch_size, num_frames + 2, height + 2 * border, width + 2 * border, num_channels)
        total = launch_activation(
            value, norm_weight, padded, return_sum,
            eps=eps, num_leading_frames=1 + is_causal, border_mode=border_mode if border else None,
        )  # fmt: skip
        out = convolve(padded, self.convert_weight(conv, num_channels, is_output), (1 - border, 1 - border))
        return total, PendingSum(out, conv.bias)


def convert_output(value: PendingSum) -> Tensor:
    """Return the output of a convolution in fp32, with its bias and without its padding channels."""
    assert value.bias is not None
    return value.x[..., : len(value.bias)] + value.bias.float()


def iterate_layers(network: Any) -> Iterator[Any]:
    """Yield the residual, attention and resampling layers of an encoder or decoder in the order of execution."""
    is_encoder = hasattr(network, "down_blocks")
    for block in [*network.down_blocks, network.mid_block] if is_encoder else [network.mid_block, *network.up_blocks]:
        attentions = [None, *getattr(block, "attentions", ())]
        for index, resnet in enumerate(block.resnets):
            if index < len(attentions) and attentions[index] is not None:
                yield attentions[index]
            yield resnet
        yield from getattr(block, "downsamplers" if is_encoder else "upsamplers", None) or ()


def get_rms_weight(norm: Any) -> Tensor:
    """Return the fp32 factor of each channel after the L2 normalization, for the norms of Wan and HunyuanVideo 1.5."""
    return norm.gamma.flatten().float() * norm.scale


def resolve_sum(value: PendingSum) -> Tensor:
    """Return `value.x` with its bias and residual added."""
    return launch_activation(value, None, None, return_sum=True) if value.has_addends else value.x


def launch_activation(
    value: PendingSum, norm_weight: Tensor | None, out: Tensor | None, return_sum: bool, **options: Any
) -> Any:
    """Run `add_norm_silu` on `value`. Return the resolved sum if `return_sum` is set, and otherwise None."""
    with wrap_triton_errors():
        from attnproc.kernels.triton.activation import add_norm_silu

        summed = add_norm_silu(*value, norm_weight, out, return_sum and value.has_addends, **options)
    return value.x if return_sum and summed is None else summed
