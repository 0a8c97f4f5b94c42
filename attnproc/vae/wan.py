"""The fused encoder and decoder of Wan's VAE, from which those of Qwen-Image and Qwen-Image 2.1 derive.

diffusers calls each of them on a few frames at a time, with a list `feat_cache` that persists between those calls.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.internals.torch import torch_sdpa
from attnproc.vae import convolutions
from attnproc.vae.convolutions import (
    build_paired_weight,
    build_upsampling_weight,
    convolve,
    get_channels_last_weight,
    move_channels_to_pixels,
    upsample_and_convolve,
)
from attnproc.vae.network import (
    FusedNetwork,
    PendingSum,
    convert_output,
    get_rms_weight,
    launch_activation,
    resolve_sum,
)


class FusedWan(FusedNetwork):
    """Runs `WanEncoder3d` or `WanDecoder3d`. It keeps its converted weights, as it runs once for each latent frame."""

    min_pixels, min_tile_pixels = 1 << 19, 0

    def __init__(self, original: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(original, dtype)
        self._weights: dict[tuple, Tensor] = {}
        self._frame_cache: dict[nn.Module, Tensor | None] = {}

    @staticmethod
    def get_compression_ratios(vae: Any) -> tuple[int, int]:
        """Return the temporal and the spatial compression ratio. These VAEs have no attribute for the first."""
        return 4, vae.spatial_compression_ratio

    def run_network(self, video: Tensor, feat_cache: list, feat_idx: list, first_chunk: bool = False) -> Tensor:
        """Run all layers on the next frames. An empty `feat_cache` starts a new video."""
        network, self._is_first = self.original, feat_cache[0] is None
        if self._is_first:
            feat_cache[0], self._frame_cache = True, {}
        value = self._run_causal_conv(network.conv_in, PendingSum(self.convert_input(video)))[1]
        is_encoder = hasattr(network, "down_blocks")
        for layer in (
            [*network.down_blocks, network.mid_block] if is_encoder else [network.mid_block, *network.up_blocks]
        ):
            value = self._run_layer(layer, value)
        return convert_output(self._run_causal_conv(network.conv_out, value, network.norm_out, is_output=True)[1])

    def _run_layer(self, layer: Any, value: PendingSum) -> PendingSum:
        """Run any layer or block of the original network, which is recognized by its attributes."""
        if hasattr(layer, "conv_shortcut"):
            return self._run_residual_block(layer, value)
        if hasattr(layer, "to_qkv"):
            return self._run_attention(layer, resolve_sum(value))
        if hasattr(layer, "resample"):
            return (self._run_upsampler if layer.mode.startswith("up") else self._run_downsampler)(
                layer, resolve_sum(value)
            )
        if hasattr(layer, "attentions"):
            sublayers = [
                layer.resnets[0],
                *(x for pair in zip(layer.attentions, layer.resnets[1:], strict=True) for x in pair),
            ]
        else:
            resamplers = [getattr(layer, name, None) for name in ("upsampler", "downsampler")]
            sublayers = [*layer.resnets, *(getattr(layer, "upsamplers", None) or resamplers)]
        shortcut = getattr(layer, "avg_shortcut", None)  # Wan 2.2's, which has no weights.
        start = value = PendingSum(resolve_sum(value)) if shortcut is not None else value
        for sublayer in sublayers:
            value = value if sublayer is None else self._run_layer(sublayer, value)
        if shortcut is None:
            return value
        if hasattr(layer, "upsampler"):
            skipped = self._run_upsampling_shortcut(shortcut, start.x)
        else:
            skipped = shortcut(start.x.movedim(-1, 1)).movedim(1, -1).contiguous()
        return (value if value.residual is None else PendingSum(resolve_sum(value)))._replace(residual=skipped)

    def _run_upsampling_shortcut(self, layer: Any, x: Tensor) -> Tensor:
        """Run `DupUp3D`, which repeats channels and moves them to pixels. The first frame keeps only its last copy."""
        sources = torch.arange(layer.out_channels * layer.factor, device=x.device) // layer.repeats
        sources = sources.view(layer.out_channels, layer.factor_t, -1)[:, -1 if self._is_first else 0 :]
        factors = sources.shape[1], layer.factor_s, layer.factor_s
        return move_channels_to_pixels(
            x.gather(-1, sources.movedim(0, -1).flatten().expand(*x.shape[:-1], -1)), factors
        )

    def _run_residual_block(self, block: Any, value: PendingSum) -> PendingSum:
        """Run the two causal convolutions of `block`, and leave its shortcut for the next kernel to add."""
        total, value = self._run_causal_conv(block.conv1, value, block.norm1, return_sum=True)
        value = self._run_causal_conv(block.conv2, value, block.norm2)[1]
        has_identity_shortcut = isinstance(block.conv_shortcut, nn.Identity)
        return value._replace(
            residual=total if has_identity_shortcut else self._run_pointwise_conv(block.conv_shortcut, total)
        )

    def _run_causal_conv(
        self, conv: Any, value: PendingSum, norm: Any = None, return_sum: bool = False, is_output: bool = False
    ) -> tuple[Any, PendingSum]:
        """Apply `norm` and SiLU to `value`, and convolve the result together with the two previous frames.

        Returns the resolved sum of `value`, which is valid only with `return_sum`, and the convolution's output.
        """
        batch, frames, height, width, channels = value.x.shape
        cached_frames, padding = self._frame_cache.pop(conv, None), conv.kernel_size[-1] // 2
        is_paired = bool(padding) and conv.out_channels < convolutions.MAX_PAIRED_CHANNELS and width % 2 == 0
        num_cached = 0 if cached_frames is None and frames == 1 else 2  # A first frame uses only the kernel's last tap.
        window = value.x.new_empty(batch, num_cached + frames, height, width + 2 * is_paired, channels)
        if cached_frames is None or cached_frames.shape[1] < num_cached:
            window[:, :num_cached] = 0
        if cached_frames is not None:
            window[:, num_cached - cached_frames.shape[1] : num_cached] = cached_frames
        if is_paired:
            window[:, num_cached:, :, :: width + 1] = 0
        inner, total = window[:, num_cached:, :, int(is_paired) : width + is_paired], value.x
        if norm is None:
            inner.copy_(value.x)
        else:
            norm_weight = self._get_cached_weight((norm,), lambda: get_rms_weight(norm))
            total = launch_activation(value, norm_weight, inner, return_sum)
        if conv.weight.ndim == 5:  # Qwen-Image 2.1's convolutions are 2D.
            self._frame_cache[conv] = window if window.shape[1] <= 2 else window[:, -2:].clone()

        def build_weight() -> Tensor:
            """Return the 16-bit weight of `conv`, with only its last temporal tap if no frames are cached."""
            taps = self.convert_weight(conv, channels, is_output)[:, 0 if num_cached else -1 :]
            return (build_paired_weight(taps) if is_paired else taps).contiguous()

        window = window.unflatten(3, (-1, 1 + is_paired)).flatten(4)
        out = convolve(
            window,
            self._get_cached_weight((conv, num_cached, is_paired), build_weight),
            (padding, 0 if is_paired else padding),
        )
        return total, PendingSum(out.view(batch, frames, height, width, -1), conv.bias)

    def _run_attention(self, block: Any, x: Tensor) -> PendingSum:
        """Run the RMS norm and the per-frame attention of `block`, and leave the residual `x` for the next kernel."""
        normed = F.normalize(x.float(), dim=-1) * get_rms_weight(block.norm)
        q, k, v = (
            self._run_pointwise_conv(block.to_qkv, normed.to(self.dtype))
            .flatten(0, 1)
            .flatten(1, 2)[:, None]
            .chunk(3, -1)
        )
        return PendingSum(self._run_pointwise_conv(block.proj, torch_sdpa(q, k, v)).view(x.shape), residual=x)

    def _run_upsampler(self, layer: Any, x: Tensor) -> PendingSum:
        """Double the height and width of `x`. An "upsample3d" layer also doubles each frame after the video's first."""
        if layer.mode == "upsample3d" and not self._is_first:
            both = resolve_sum(self._run_causal_conv(layer.time_conv, PendingSum(x))[1])
            x = both.unflatten(-1, (2, -1)).movedim(-2, 2).flatten(1, 2).contiguous()
        conv = layer.resample[1]
        weight = self._get_cached_weight(
            (conv,), lambda: build_upsampling_weight(get_channels_last_weight(conv), self.dtype)
        )
        return PendingSum(upsample_and_convolve(x, weight), conv.bias)

    def _run_downsampler(self, layer: Any, x: Tensor) -> PendingSum:
        """Halve the height and width of `x`. A "downsample3d" layer also halves the frames after the video's first."""

        def run_strided_conv(conv: Any, x: Tensor, stride: tuple[int, int, int]) -> PendingSum:
            """Convolve `x` with `conv` at `stride` and without padding, and leave the bias for the next kernel."""
            weight = self._get_cached_weight((conv,), lambda: self.convert_weight(conv, x.shape[-1]))
            return PendingSum(convolve(x, weight, (0, 0), stride), conv.bias)

        value = run_strided_conv(layer.resample[1], F.pad(x, (0, 0, 0, 1, 0, 1)), (1, 2, 2))
        if layer.mode != "downsample3d":
            return value
        x, cached_frames = resolve_sum(value), self._frame_cache.get(layer)
        self._frame_cache[layer] = x[:, -1:].clone()
        return (
            PendingSum(x)
            if cached_frames is None
            else run_strided_conv(layer.time_conv, torch.cat([cached_frames, x], 1), (2, 1, 1))
        )

    def _run_pointwise_conv(self, conv: Any, x: Tensor) -> Tensor:
        """Run a 1 x 1 convolution on the channels-last tensor `x`, as a matmul."""
        weight = self._get_cached_weight((conv,), lambda: conv.weight.flatten(1).to(self.dtype))
        return F.linear(x, weight, self._get_cached_weight((conv, "bias"), lambda: conv.bias.to(self.dtype)))

    def _get_cached_weight(self, key: tuple, build: Callable[[], Tensor]) -> Tensor:
        """Return the converted weight under `key`, and call `build` for it on first use."""
        if key not in self._weights:
            self._weights[key] = build()
        return self._weights[key]


class FusedQwenImage21(FusedWan):
    """Runs Qwen-Image 2.1's encoder or decoder. Its stock convolutions are 2D, so only large images get faster."""

    min_pixels = min_tile_pixels = 3 << 18
