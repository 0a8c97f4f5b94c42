"""The output and gradients of a layer with a branch, against float64 and against the methods' original code."""

import copy
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from tests.reference import randn
from tests.trained.cases import (
    SLA,
    VSA,
    SingleLayerModel,
    compute_reference,
    make_checkpoint,
    make_video,
    sample_elements,
)


def compute_with_gradients(out, *inputs):
    return out, *torch.autograd.grad(out, inputs, randn(*out.shape, seed=7, dtype=out.dtype, device=out.device))


def run_attnproc(key_format, model, video, state, sparsity, key_mask=None, **arguments):
    """Return the output, and the gradients of the input, the weight and the bias."""
    model, video = copy.deepcopy(model), video.clone().requires_grad_()
    attnproc.load_trained(model, state, sparsity, **arguments)
    out = model(video, None if key_mask is None else key_mask[:, None, None])
    assert attnproc.report(model)["blocks.0.self_attn"].sparse_calls == 1
    return compute_with_gradients(out, video, *model.layer.processor.parameters())


def run_reference(key_format, model, video, state, sparsity, key_mask=None, dtype=torch.float64):
    video, weight, bias = (x.to(video.device, dtype, copy=True).requires_grad_() for x in (video, *state.values()))
    out = compute_reference(key_format, copy.deepcopy(model.layer).to(dtype), video, weight, bias, sparsity, key_mask)
    return compute_with_gradients(out, video, weight, bias)


@given(
    key_format=st.sampled_from([VSA, SLA]),
    grid=st.tuples(st.integers(1, 6), st.integers(1, 9), st.integers(2, 13)),
    key_heads=st.integers(1, 2),
    sparsity=st.sampled_from([0, 0.5, 0.7, 0.99]),
    masked_fraction=st.sampled_from([0, 0, 0.4]),
)
def test_output_and_gradients_match_the_float64_reference(key_format, grid, key_heads, sparsity, masked_fraction):
    video = make_video(grid, batch=2)
    seq_len = video[0, ..., 0].numel()
    key_mask = (
        torch.arange(seq_len) < torch.tensor([[seq_len], [seq_len - int(masked_fraction * seq_len)]])
        if masked_fraction
        else None
    )
    case = key_format, SingleLayerModel(key_heads=key_heads), video, make_checkpoint(key_format, 1), sparsity, key_mask
    for actual, expected in zip(run_attnproc(*case), run_reference(*case), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize(("project", "key_format"), [("FastVideo", VSA), ("TurboDiffusion", SLA)])
def test_output_and_gradients_match_the_original_code(project, key_format):
    """makers.md gives the source of the stored values."""
    stored = json.loads(Path(__file__).with_name("makers.json").read_bytes())[project]
    actual = run_attnproc(
        key_format, SingleLayerModel(2, 64), make_video((5, 9, 14), 128), make_checkpoint(key_format, 1, 128, 64), 0.8
    )
    for name, x in zip(("output", "input_gradient", "weight_gradient"), actual, strict=False):
        torch.testing.assert_close(sample_elements(x), torch.tensor(stored[name]), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:attnproc.*made no sparse call")
@pytest.mark.parametrize("key_format", [VSA, SLA])
def test_dense_layer_equals_sparsity_zero(key_format):
    model, video, state = SingleLayerModel(), make_video((5, 6, 7)), make_checkpoint(key_format, 1)
    expected = run_reference(key_format, model, video, state, 0)[0]
    attnproc.load_trained(model, state, dense_layers=1)
    with torch.no_grad():
        for _ in range(2):  # The second dense call may take the SDPA fast path.
            torch.testing.assert_close(model(video), expected.float())


@pytest.mark.parametrize("key_format", [VSA, SLA])
def test_sums_over_many_keys_do_not_overflow_float16(key_format):
    model, video, state = SingleLayerModel().half(), make_video((4, 8, 8)).half(), make_checkpoint(key_format, 1)
    model.layer.to_v.weight.data.fill_(32)
    video, state = video.abs() + 1, {key: x / 64 for key, x in state.items()}
    expected = run_reference(key_format, model, video, state, 0)[0]
    attnproc.load_trained(model, state, 0)
    torch.testing.assert_close(model(video).double(), expected, rtol=5e-3, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.bfloat16), (128, torch.float16)])
@pytest.mark.parametrize("key_format", [VSA, SLA])
def test_16_bit_error_is_within_twice_that_of_pytorch(key_format, dim, dtype, device):
    model, video = SingleLayerModel(2, dim), make_video((5, 6, 11), 2 * dim).to(device, dtype)
    for shift, weight in enumerate(model.parameters()):  # Permutations are exact, so all dtypes keep the same blocks.
        weight.data = torch.eye(2 * dim).roll(shift, 0)
    state = {key: x.to(dtype) for key, x in make_checkpoint(key_format, 1, 2 * dim, dim).items()}
    case = key_format, model.to(device, dtype), video, state, 0.6
    for actual, baseline, expected in zip(
        run_attnproc(*case), run_reference(*case, dtype=dtype), run_reference(*case), strict=True
    ):
        rounding_error = torch.finfo(dtype).eps * expected.abs().max()
        assert (actual - expected).abs().max() <= max(2 * (baseline - expected).abs().max(), rounding_error)
