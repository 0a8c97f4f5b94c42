"""Emulates the 8-bit kernels' quantization in fp32. The gradient of each rounding is the identity."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.kernels.formats import FP8_MAX, INT8_MAX, KEYS_PER_SCALE, LOG2_PROBABILITY_SCALE, MIN_SCALE, RMS_FLOOR


def compute_smoothing_scales(q: Tensor, k: Tensor) -> Tensor:
    """Return scales [..., 1, head_dim] such that `q * scales` and `k / scales` have equal relative RMS per channel.

    The scales change no logit. A channel's quantization error in one operand is multiplied by its magnitude in the
    other, so equal magnitudes minimize the total error.
    """
    squares = (x.square().sum(-2, keepdim=True) for x in (q, k))
    q_rms, k_rms = ((x / x.mean(-1, keepdim=True)).sqrt() + RMS_FLOOR for x in squares)
    return (k_rms / q_rms).sqrt().nan_to_num(1.0, 1.0)


def fake_quantize_queries(q: Tensor, precision: str) -> Tensor:
    """Round q [..., query_len, head_dim] to the QK format of `precision`, with one scale per query."""
    return _fake_quantize(q, precision, axis=-1)


def fake_quantize_keys(k: Tensor, precision: str) -> Tensor:
    """Round k [..., key_len, head_dim] to the QK format of `precision`, with one scale per `KEYS_PER_SCALE` keys."""
    key_len, head_dim = k.shape[-2:]
    groups = F.pad(k, (0, 0, 0, -key_len % KEYS_PER_SCALE)).unflatten(-2, (-1, KEYS_PER_SCALE)).flatten(-2)
    return _fake_quantize(groups, precision, axis=-1).unflatten(-1, (-1, head_dim)).flatten(-3, -2)[..., :key_len, :]


def fake_quantize_values(v: Tensor) -> Tensor:
    """Round v [..., key_len, head_dim] to FP8, with one scale per channel."""
    return _fake_quantize(v, "fp8", axis=-2)


def fake_quantize_probabilities(p: Tensor) -> Tensor:
    """Round softmax numerators, which lie in [0, 1], to FP8 with a fixed scale."""
    scale = 2.0**LOG2_PROBABILITY_SCALE
    return p + (round_to_e4m3(p.detach() * scale) / scale - p.detach())


def round_to_e4m3(x: Tensor) -> Tensor:
    """Round fp32 values within +-448 to the nearest e4m3 number, also on devices that have no float8 dtype."""
    power_of_two = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power_of_two.clamp(min=2.0**-6) / 8
    return (x / step).round() * step


def _fake_quantize(x: Tensor, precision: str, axis: int) -> Tensor:
    """Round `x` to FP8 if `precision` is "fp8" and to INT8 otherwise, scaled by its largest magnitude along `axis`."""
    quant_max, round_to_format = (FP8_MAX, round_to_e4m3) if precision == "fp8" else (INT8_MAX, torch.round)
    detached = x.detach()
    scale = (detached.abs().amax(axis, keepdim=True) / quant_max).clamp(min=MIN_SCALE)
    return x + (round_to_format(detached / scale) * scale - detached)
