"""The fused ops and their PyTorch references, against float64 formulas."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from attnproc.kernels.fused import Modulation, Norm, OutputFormat, QuantizedRows, Rotary, get_hadamard_matrix
from attnproc.kernels.torch import fused as reference_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF_DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["triton", "reference"])
def ops(request):
    torch.manual_seed(0)
    return request.getfixturevalue("triton_ops") if request.param == "triton" else reference_ops


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_within_one_rounding(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(actual.dtype).eps, atol=2e-5)


def build_hadamard(size):
    factor = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], dtype=torch.float64)
    matrix = factor
    while len(matrix) < size:
        matrix = torch.kron(factor, matrix)
    return (matrix / size**0.5).to(DEVICE)


def quantize(ops, x, group_size):
    return ops.activate(x, "identity", output_format=OutputFormat(False, group_size)).quantized


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("modulation_shape", [(2, 1), (1, 1), (2, 5)])
def test_gated_residual_and_modulated_layer_norm(ops, dtype, modulation_shape):
    x, branch = randn(2, 9, 96, dtype=dtype)[:, 4:] + 30, randn(2, 9, 192, dtype=dtype)[:, 2:7, 96:]
    rows, offsets = randn(*modulation_shape, 3, 96, dtype=dtype), randn(5, 96, dtype=torch.float32)
    gate, scale, shift = map(Modulation, rows.unbind(2), offsets)
    original = x.clone()
    residual, output = ops.add_and_normalize(
        x, branch=branch, gate=gate, norm=Norm(True, 0.1, *offsets[3:]), scale=scale, shift=shift
    )
    gate, scale, shift = (rows.double() + offsets[:3]).unbind(2)
    assert_within_one_rounding(residual, x.double() + gate * branch.double())
    normalized = F.layer_norm(residual.double(), (96,), *offsets[3:].double(), 0.1)
    assert_within_one_rounding(output.tensor, normalized * (1 + scale) + shift)
    assert output.quantized is None and torch.equal(x, original)


@pytest.mark.parametrize(("index_batch", "index_dtype"), [(1, torch.int64), (2, torch.int32), (2, torch.bool)])
def test_rms_norms_with_a_modulation_row_for_each_token(ops, index_batch, index_dtype):
    (x, branch), weights, (gate, scale) = randn(2, 2, 7, 80), randn(2, 80), randn(2, 3, 2, 80).transpose(1, 2)
    index = torch.randint(3, (index_batch, 7)).to(DEVICE, index_dtype)
    residual, output = ops.add_and_normalize(
        x, branch=branch, branch_norm=Norm(False, 0.2, weights[0]), gate=Modulation(gate),
        norm=Norm(False, 0.1, weights[1]), scale=Modulation(scale), row_index=index,
    )  # fmt: skip
    selection = F.one_hot(index.long(), 3).double()
    update = F.rms_norm(branch.double(), (80,), weights[0].double(), 0.2) * (selection @ gate.double())
    assert_within_one_rounding(residual, x.double() + update)
    normalized = F.rms_norm(residual.double(), (80,), weights[1].double(), 0.1)
    assert_within_one_rounding(output.tensor, normalized * (1 + selection @ scale.double()))


def test_row_index_out_of_range_gives_nan(triton_ops):
    index = torch.tensor([[0, 2, -1, 1]], device=DEVICE)
    _, output = triton_ops.add_and_normalize(randn(1, 4, 32), scale=Modulation(randn(1, 2, 32)), row_index=index)
    assert output.tensor.isnan().all(2).tolist() == [[False, True, True, False]]


def test_mismatched_shapes_raise_before_a_launch(triton_ops):
    x = randn(2, 4, 32)
    for arguments in ({"branch": x[:, :3]}, {"scale": Modulation(x[..., :16])}, {"norm": Norm(True, 0, x[0, 0, :8])}):
        with pytest.raises(ValueError, match="expected a"):
            triton_ops.add_and_normalize(x, **arguments)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("activation", ["gelu_tanh", "swiglu"])
@pytest.mark.parametrize(("prefix_width", "width"), [(0, 48), (80, 2100)])
def test_activation_with_a_prefix(ops, dtype, activation, prefix_width, width):
    x, multiplier = (4 * randn(2, 3, 2 * width, dtype=dtype)).chunk(2, 2)
    x[0, 0, :2] = torch.tensor([-3000, 3000])
    prefix = randn(2, 3, prefix_width, dtype=dtype)
    output = ops.activate(x, activation, multiplier=multiplier, prefix=prefix if prefix_width else None)
    expected = F.silu(x.double()) * multiplier if activation == "swiglu" else F.gelu(x.double(), approximate="tanh")
    assert_within_one_rounding(output.tensor, torch.cat([prefix.double(), expected], 2))


@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize("layout", [None, "interleaved", "complex", "halves"])
def test_query_and_key_norm_with_rope(ops, layout, across_heads):
    inputs, weights = randn(2, 5, 2, 3, 24).unbind(2), randn(2, 72 if across_heads else 24)
    cos, sin = randn(2, *([2] if across_heads else []), 8, 16 if layout == "halves" else 24, dtype=torch.float32)
    joint = torch.full((2, 2, 8, 3, 24), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    norms = Norm(False, 0.1, weights[0]), Norm(False, 0.3, weights[1])
    rotary = layout and Rotary(cos, sin, layout, start=2)
    ops.normalize_heads([x.flatten(2) for x in inputs], norms, rotary, joint.unbind(), start=3)
    assert joint[:, :, :3].isnan().all()
    cos, sin = cos[..., 2:7, :], sin[..., 2:7, :]
    for x, norm, output in zip(inputs, norms, joint[:, :, 3:], strict=True):
        rows = x.double().flatten(2) if across_heads else x.double()
        normalized = F.rms_norm(rows, norm.weight.shape, norm.weight.double(), norm.eps).view(x.shape)
        expected = normalized.clone()
        for pair in range(cos.shape[-1] // 2 if layout else 0):
            i, j = (pair, pair + 8) if layout == "halves" else (2 * pair, 2 * pair + 1)
            cos_j, sin_i = (i, j) if layout == "complex" else (j, i)
            expected[..., i] = normalized[..., i] * cos[..., i, None] - normalized[..., j] * sin[..., sin_i, None]
            expected[..., j] = normalized[..., j] * cos[..., cos_j, None] + normalized[..., i] * sin[..., j, None]
        assert_within_one_rounding(output, expected)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("group_size", "width"), [(16, 48), (64, 192), (64, 5120), (256, 768), (256, 13824)])
def test_quantized_rows_are_the_nearest_integers_of_the_rotated_rows(ops, dtype, group_size, width):
    x = randn(1, 4, width, dtype=dtype) * torch.tensor([1e-3, 1, 1e4, 0], device=DEVICE, dtype=dtype)[:, None]
    values, scales = quantize(ops, x, group_size)
    rotated = (x.double().unflatten(2, (-1, group_size)) @ build_hadamard(group_size)).flatten(2)
    torch.testing.assert_close(scales.double(), rotated.abs().amax(2) / 127, rtol=1e-5, atol=1e-30)
    assert (values - rotated / scales[..., None]).abs().max() < 0.501


def test_quantization_is_the_same_inside_and_after_another_op(ops):
    x, both = randn(2, 3, 192), OutputFormat(True, 64)
    outputs = [
        ops.add_and_normalize(x, branch=x, norm=Norm(True, 1e-6), shift=Modulation(x), output_format=both)[1],
        ops.activate(x, "gelu_tanh", prefix=x, output_format=both),
    ]
    for output in outputs:
        assert all(map(torch.equal, output.quantized, quantize(ops, output.tensor, 64)))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_input_gives_a_non_finite_output_row(ops, value):
    x, weight = randn(1, 3, 128), quantize(ops, randn(1, 16, 128), 64)
    x[0, 1, 70] = value
    output = ops.multiply_int8(quantize(ops, x, 64), QuantizedRows(*(y[0] for y in weight)), None, x.dtype)
    assert output.isfinite().any(2).tolist() == [[True, False, True]]


def check_gemm(multiply, m, n, k, has_bias):
    x, weight = (
        QuantizedRows(torch.randint(-127, 128, (rows, k)).to(DEVICE, torch.int8), torch.rand(rows).to(DEVICE) / 127)
        for rows in (m, n)
    )
    bias = randn(n) if has_bias else None
    expected = (x.values * x.scales.double()[:, None]) @ (weight.values * weight.scales.double()[:, None]).T
    assert_within_one_rounding(multiply(x, weight, bias, torch.bfloat16), expected + (bias if has_bias else 0))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 16), (130, 272, 192), (1200, 144, 80), (0, 16, 64)])
def test_int8_gemm(ops, m, n, k):
    check_gemm(ops.multiply_int8, m, n, k, has_bias=m != 130)


@pytest.mark.parametrize("capability", [80, 90])
def test_int8_gemm_configurations_on_random_shapes(triton_ops, capability):
    from attnproc.kernels.triton.fused.gemm import choose_config

    if capability == 90 and DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these tiles need Hopper's shared memory")
    config = choose_config(capability, num_multiprocessors=3)

    @settings(max_examples=6)
    @given(st.integers(1, 1300), st.integers(1, 20), st.integers(1, 20), st.booleans())
    def check(m, n, k, has_bias):
        torch.manual_seed(m)
        check_gemm(lambda *arguments: triton_ops.multiply_int8(*arguments, config), m, 16 * n, 16 * k, has_bias)

    check()


@pytest.mark.parametrize(("m", "n", "k"), [(3, 16, 16), (200, 80, 144), (70, 8400, 16)])
@pytest.mark.parametrize("error", [0.02, 0.06, torch.nan])
def test_self_check_measures_the_error_and_repairs_only_a_large_one(ops, m, n, k, error):
    x, weight, bias = randn(1, m, k), randn(n, k), randn(n) if n != 80 else None
    expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    output = expected.bfloat16()
    output[..., n // 2 :] += error * expected.norm() / expected[..., n // 2 :].norm() * output[..., n // 2 :]
    original = output.clone()
    measured = ops.check_and_repair(output, x, weight, bias, 0.04).item()
    assert measured == pytest.approx(error, rel=0.1, nan_ok=True)
    if error < 0.04:
        assert torch.equal(output, original)
    else:
        assert_within_one_rounding(output, expected)


def test_rotation_keeps_the_error_small_under_outlier_channels(ops):
    x, weight = randn(1, 32, 256), randn(1, 64, 256)
    x[..., 5] *= 60
    weight[..., 5] /= 60
    expected = x.double() @ weight[0].double().T
    quantized_weight = QuantizedRows(*(y[0] for y in quantize(ops, weight, 64)))
    rotated = ops.multiply_int8(quantize(ops, x, 64), quantized_weight, None, x.dtype)
    step = x.double().abs().amax(2, keepdim=True) / 127
    unrotated = ((x / step).round() * step) @ weight[0].double().T
    assert (rotated - expected).norm() < (unrotated - expected).norm() / 3


@pytest.mark.parametrize("size", [16, 64, 256])
def test_hadamard_matrix_is_that_of_convrot_checkpoints(size):
    assert torch.equal(get_hadamard_matrix(size, torch.bfloat16, torch.device(DEVICE)).double(), build_hadamard(size))
