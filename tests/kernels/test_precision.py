"""The accuracy that docs/precision.md states, for the PyTorch emulation and for the Triton kernels."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from attnproc.kernels import torch as emulation
from tests.kernels.cases import make_call, make_random_plan
from tests.matrix import mark_matrix_values
from tests.reference import compute_reference, make_qkv

MAX_GAUSSIAN_ERROR = {"int8": 0.042, "fp8": 0.06}
quantized_pv_precisions = pytest.mark.parametrize("precision", MAX_GAUSSIAN_ERROR)
INTERPRETER = pytest.param("interpreter", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"))


@pytest.fixture(params=["torch", INTERPRETER, pytest.param("triton", marks=pytest.mark.gpu)])
def compute_output(request, monkeypatch):
    """A function that takes a dense or sparse call on the CPU and returns its output."""
    if request.param == "torch":
        return lambda call: emulation.compute_attention(call)[0]
    pytest.importorskip("triton")
    from attnproc.kernels.triton.attention import compute_attention
    from attnproc.kernels.triton.hardware import Hardware, get_hardware
    from tests.kernels.triton_interpreter import patch_interpreter

    if request.param == "interpreter":
        patch_interpreter(monkeypatch)
        return lambda call: compute_attention(call, Hardware(90))[0]
    if not get_hardware(torch.device("cuda")).has_fp8:
        pytest.skip("needs FP8")

    def compute_on_gpu(call):
        plan = call.plan and replace(call.plan, block_mask=call.plan.block_mask.cuda())
        return compute_attention(replace(call, q=call.q.cuda(), k=call.k.cuda(), v=call.v.cuda(), plan=plan))[0].cpu()

    return compute_on_gpu


def measure_relative_error(compute_output, call):
    expected = compute_reference(call)[0]
    return ((compute_output(call) - expected).norm() / expected.norm()).item()


@pytest.fixture
def key_len(request):
    """The sequence length of a video, or a short one for Triton's slow interpreter."""
    return 2048 if request.node.callspec.params["compute_output"] == "interpreter" else 65_536


def scale_first_channels(x, factor):
    return torch.cat([x[..., :2] * factor, x[..., 2:]], -1)


DOCUMENTED_INPUTS = {
    "Gaussian": lambda q, k, v: (q, k, v),
    "4 key channels offset by 100": lambda q, k, v: (q, torch.cat([k[..., :4] + 100, k[..., 4:]], -1), v),
    "2 channels of k 50x larger, and those of q 50x smaller": lambda q, k, v: (
        scale_first_channels(q, 1 / 50),
        scale_first_channels(k, 50),
        v,
    ),
    "2 channels of q and k 6x larger": lambda q, k, v: (scale_first_channels(q, 6), scale_first_channels(k, 6), v),
    "every value +1 or -1": lambda q, k, v: (q, k, v.sign()),
    "q 4x larger (peaked attention)": lambda q, k, v: (4 * q, k, v),
}


@pytest.mark.parametrize("row_name", DOCUMENTED_INPUTS)
def test_measured_errors_equal_the_documented_table(row_name):
    page = (Path(__file__).parents[2] / "docs" / "precision.md").read_text(encoding="utf-8")
    (row,) = (line for line in page.splitlines() if line.startswith(f"| {row_name} |"))
    q, k, v = DOCUMENTED_INPUTS[row_name](*make_qkv(1, 256, 1, 128, kv_seq_len=2048))
    errors = [
        measure_relative_error(
            lambda call: emulation.compute_attention(call)[0], make_call(q, k, v, precision=precision)
        )
        for precision in ("full", "int8_qk", "int8", "fp8")
    ]
    assert errors == pytest.approx(list(map(float, row.split("|")[2:-1])), abs=0.001)


@quantized_pv_precisions
def test_8_bit_error_on_gaussian_inputs_is_in_the_expected_range(compute_output, precision, key_len):
    call = make_call(*make_qkv(1, 128, 1, 128, kv_seq_len=key_len), precision=precision)
    assert 0.02 < measure_relative_error(compute_output, call) <= MAX_GAUSSIAN_ERROR[precision]


def test_int8_qk_error_on_gaussian_inputs_is_in_the_expected_range(compute_output, key_len):
    call = make_call(*make_qkv(1, 128, 1, 128, kv_seq_len=key_len), precision="int8_qk")
    assert 0.005 < measure_relative_error(compute_output, call) <= 0.015


@pytest.mark.parametrize("precision", ["int8", *mark_matrix_values("fp8", "int8_qk")])
def test_unbalanced_channels_and_biased_values_add_little_error(compute_output, precision, key_len):
    q, k, v = make_qkv(1, 128, 1, 128, kv_seq_len=min(key_len, 16_384))
    gaussian_error = measure_relative_error(compute_output, make_call(q, k, v, precision=precision))
    k[..., :2] *= 50
    q[..., :2] /= 50
    assert measure_relative_error(compute_output, make_call(q, k, v.sign(), precision=precision)) < 1.5 * gaussian_error


def test_rotation_lowers_the_error_with_outlier_channels(compute_output):
    q, k, v = make_qkv(1, 256, 1, 128, kv_seq_len=1024)
    q[..., :2] *= 6
    k[..., :2] *= 6
    call = make_call(q, k, v, precision="fp8")
    unrotated_error = measure_relative_error(compute_output, replace(call, rotation=torch.eye(128)))
    assert measure_relative_error(compute_output, call) < 0.6 * unrotated_error


@quantized_pv_precisions
def test_probabilities_that_underflow_in_fp8_still_contribute(compute_output, precision, key_len):
    q, k = torch.zeros(1, 1, 1, 128, dtype=torch.bfloat16), torch.zeros(1, key_len, 1, 128, dtype=torch.bfloat16)
    v = torch.ones_like(k)
    q[..., 0], k[0, 0, 0, 0], v[0, 0] = 1, 14, 0
    out = compute_output(make_call(q, k, v, scale=1.0, precision=precision))
    expected = (key_len - 1) / (key_len - 1 + math.exp(14))
    torch.testing.assert_close(out.float(), torch.full(out.shape, expected), atol=0, rtol=MAX_GAUSSIAN_ERROR[precision])


@pytest.mark.parametrize("compute_output", ["torch", INTERPRETER], indirect=True)
@pytest.mark.parametrize("precision", ["full", "int8", "fp8"])
def test_uniform_attention_with_summaries_gives_the_mean_of_the_values(compute_output, precision):
    q, k, v = make_qkv(1, 256, 1, 128, kv_seq_len=1000)
    v = v + 1
    out = compute_output(
        make_call(0 * q, 0 * k, v, plan=make_random_plan(q, k, density=0.2, summary=32), precision=precision)
    )
    torch.testing.assert_close(out.float(), v.float().mean(1, keepdim=True).expand_as(out), atol=0.008, rtol=0)
