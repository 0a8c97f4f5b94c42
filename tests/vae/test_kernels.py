"""The Triton kernels and the convolutions of the fused VAEs, against float64."""

import pytest
import torch
import torch.nn.functional as F

from attnproc.vae import attention, convolutions

pytest.importorskip("triton")

from attnproc.kernels.triton import group_norm, softmax
from attnproc.kernels.triton.activation import add_norm_silu

DTYPES = [torch.float16, torch.bfloat16]


def assert_rounded(actual, expected, atol=1e-5):
    """Assert that `actual` differs from the float64 `expected` by no more than its dtype's rounding."""
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(actual.dtype).eps, atol=atol, check_dtype=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [3, 96, 640])
def test_add_norm_silu_matches_float64(device, dtype, channels):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 2, 2, 3, 37, channels, device=device).to(dtype)
    bias, gain = torch.randn(2, channels, device=device)
    x[0, 0, 0, 0], residual[0, 0, 0, 0] = -bias.to(dtype), 0
    window, before = torch.full((2, 4, 3, 39, channels), torch.nan, dtype=dtype, device=device), x.clone()
    total = add_norm_silu(x, bias.to(dtype), residual, gain, window[:, 2:, :, 1:-1], return_sum=True)
    exact = x.double() + bias.to(dtype).double() + residual.double()
    assert_rounded(total, exact)
    assert_rounded(window[:, 2:, :, 1:-1], F.silu(F.normalize(exact, dim=-1) * gain))
    assert window[:, :2].isnan().all() and window[:, :, :, ::38].isnan().all() and torch.equal(x, before)


@pytest.mark.parametrize(("border_mode", "num_leading_frames"), [("replicate", 2), ("reflect", 1), (None, 1)])
def test_add_norm_silu_pads_as_pytorch_does(device, border_mode, num_leading_frames):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 2, 2, 3, 15, 160, device=device).half()
    gain, border = torch.randn(160, device=device), int(border_mode is not None)
    out = x.new_full((2, 4, 3 + 2 * border, 15 + 2 * border, 160), torch.nan)
    options = dict(eps=50.0, num_leading_frames=num_leading_frames, border_mode=border_mode)
    total = add_norm_silu(x, None, residual, gain, out, True, **options)
    exact = x.double() + residual.double()
    expected = F.silu(exact / (exact.square().sum(-1, keepdim=True) + 50).sqrt() * gain).movedim(-1, 1)
    expected = F.pad(expected, (*[border] * 4, 0, 0), border_mode or "constant")
    expected = F.pad(expected, (0, 0, 0, 0, num_leading_frames, 2 - num_leading_frames), "replicate")
    assert_rounded(total, exact)
    assert_rounded(out, expected.movedim(1, -1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [6, 96, 512])
@pytest.mark.parametrize("addends", ["none", "bias", "bias and residual"])
def test_add_group_norm_matches_float64(device, monkeypatch, dtype, channels, addends):
    monkeypatch.setattr(group_norm, "_MAX_CHUNKS", 4)  # Several tiles in each chunk, and a partial last chunk.
    torch.manual_seed(0)
    x, residual = (torch.randn(2, 2, 1, 5, 7, channels, device=device) * 3).to(dtype)
    bias, weight, shift = torch.randn(3, channels, device=device).to(dtype)
    bias, residual = bias if "bias" in addends else None, residual if "residual" in addends else None
    norm, before = group_norm.GroupNormParams(2, weight, shift, 0.5), x.clone()
    options = dict(bias_scale=0.5, output_scale=0.25, return_sum=residual is not None)
    total, out = group_norm.add_group_norm(x, None if bias is None else 2 * bias, residual, norm, **options)
    exact = sum(addend.double() for addend in (x, bias, residual) if addend is not None)
    variance, mean = torch.var_mean(exact.unflatten(-1, (2, -1)), (1, 2, 3, 5), correction=0, keepdim=True)
    if residual is not None:
        assert_rounded(total, exact)
        exact = total.double()  # The kernel normalizes the rounded sum by the moments of the unrounded one.
    normed = ((exact.unflatten(-1, (2, -1)) - mean) / (variance + 0.5).sqrt()).flatten(-2)
    assert_rounded(out, F.silu(normed * weight + shift) / 4)
    assert torch.equal(x, before)


def test_group_norm_variance_survives_a_large_mean(device):
    torch.manual_seed(0)
    x = (torch.randn(1, 1, 40, 40, 8, device=device) + 1000).half()
    norm = group_norm.GroupNormParams(2, x.new_ones(8), x.new_zeros(8), 1e-6)
    out = group_norm.add_group_norm(x, None, None, norm, has_silu=False)[1]
    assert_rounded(out, F.group_norm(x.double().movedim(-1, 1), 2, eps=1e-6).movedim(1, -1), atol=1e-3)


def test_group_norm_interleaves_the_phases_of_a_folded_upsampler(device):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 1, 3, 5, 8, device=device).double(), torch.randn(8, 1, 3, 3, 8, device=device).double()
    phases = convolutions.convolve(x, convolutions.build_upsampling_weight(weight, torch.float64), (1, 1)).half()
    norm = group_norm.GroupNormParams(2, phases.new_ones(8), phases.new_zeros(8), 1e-6)
    total, out = group_norm.add_group_norm(phases, None, None, norm, has_phases=True, has_silu=False, return_sum=True)
    upsampled = x.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert_rounded(total, convolutions.convolve(upsampled, weight, (1, 1)))
    assert_rounded(out, F.group_norm(total.double().movedim(-1, 1), 2, eps=1e-6).movedim(1, -1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_frames", [1, 3])
def test_video_attention_matches_float64(device, monkeypatch, dtype, num_frames):
    monkeypatch.setattr(attention, "_MAX_CHUNK_QUERIES", 10)
    monkeypatch.setattr(softmax, "_TILE_KEYS", 16)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, num_frames, 2, 7, 24, device=device).to(dtype)
    q[0] *= 1000  # These logits overflow an exponential whose maximum is not subtracted.
    frames = torch.arange(num_frames, device=device).repeat_interleave(14)
    tokens = (x.double().flatten(1, 3) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*tokens, attn_mask=frames[:, None] >= frames).view(q.shape) / 2
    assert_rounded(attention.compute_video_attention(q, k, v, 0.5), expected, atol=torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("max_frames", [1, 4, 6])
def test_convolution_in_chunks_equals_one_convolution(monkeypatch, max_frames):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 7, 3, 4, 5).double(), torch.randn(2, 3, 3, 3, 5).double()
    expected = convolutions.convolve(x, weight, (1, 1))
    monkeypatch.setattr(convolutions, "_MAX_ELEMENTS", max_frames * x[0, 0].numel())
    torch.testing.assert_close(convolutions.convolve(x, weight, (1, 1)), expected)
