"""The PyTorch attention kernel against float64, with every feature, and its bounds on work and memory."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from attnproc.errors import BackendError
from attnproc.kernels.torch import attention, compute_attention
from attnproc.kernels.torch.fake_quantize import round_to_e4m3
from attnproc.plan import Plan
from tests.kernels.cases import call_strategy, make_call, make_random_key_mask, make_random_plan
from tests.reference import assert_matches, compute_reference, make_qkv, randn


@pytest.fixture(params=["one chunk", "many chunks"])
def chunking(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(attention, "MAX_CPU_SCORES", 2**13)
        monkeypatch.setattr(attention, "MIN_CHUNK_ROWS", 48)


@pytest.fixture
def chunk_sizes(monkeypatch):
    """A list to which each computed chunk appends its number of scores."""
    sizes, original = [], attention.compute_chunk_attention

    def record_size(call, q, k, v, bias):
        sizes.append(q.shape[:3].numel() * k.shape[2])
        return original(call, q, k, v, bias)

    monkeypatch.setattr(attention, "compute_chunk_attention", record_size)
    return sizes


def make_feature_options(name, q, k):
    """Return the `Call` arguments that enable the feature `name` of `FEATURES`."""
    shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    return {
        "dense": {},
        "causal": {"is_causal": True},
        "causal with padding": {
            "is_causal": True,
            "key_mask": make_random_key_mask(k) & (torch.arange(k.shape[1]) > 9).to(k.device),
        },
        "bool mask": {"mask": randn(*shape, device=q.device) > 1.5},
        "row mask": {"mask": randn(1, 1, shape[2], 1, device=q.device) > 0},
        "bias": {"mask": randn(1, *shape[1:], dtype=q.dtype, device=q.device), "key_mask": make_random_key_mask(k)},
        "plan": {"plan": make_random_plan(q, k, (64, 64), density=0.3)},
        "summary": {
            "plan": make_random_plan(q, k, (64, 128), ordered=True, summary=32),
            "key_mask": make_random_key_mask(k),
        },
    }[name]


FEATURES = ["dense", "causal", "causal with padding", "bool mask", "row mask", "bias", "plan", "summary"]


@settings(max_examples=80)
@given(
    call_strategy(
        dims=[40, 64], dtypes=[torch.bfloat16, torch.float16], precisions=["full", "int8", "fp8"], max_tokens=600
    )
)
def test_random_calls_match_float64(call):
    assert_matches(call, *compute_attention(call))


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("name", FEATURES)
def test_outputs_and_gradients_are_exact_in_float64(name, return_lse, chunking):
    q, k, v = (x.requires_grad_() for x in make_qkv(2, 150, 4, 8, kv_seq_len=139, num_kv_heads=2, dtype=torch.float64))
    call = make_call(q, k, v, **make_feature_options(name, q, k), return_lse=return_lse)
    inputs = [q, k, v] + ([call.mask.requires_grad_()] if name == "bias" else [])

    def compute_results_and_gradients(out, lse):
        loss = (out * randn(*out.shape, dtype=out.dtype)).sum()
        if return_lse:
            loss = loss + lse.double().nan_to_num(neginf=0).square().sum()
        return out, lse.float() if return_lse else None, torch.autograd.grad(loss, inputs)

    actual, expected = (compute_results_and_gradients(*f(call)) for f in (compute_attention, compute_reference))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("name", FEATURES)
def test_every_feature_matches_float64_in_bf16(name, precision, device):
    q, k, v = make_qkv(2, 150, 4, 64, kv_seq_len=203, num_kv_heads=2, device=device)
    call = make_call(q, k, v, **make_feature_options(name, q, k), precision=precision, return_lse=False)
    assert_matches(call, *compute_attention(call))


def test_one_dense_block_row_does_not_pad_the_others(chunk_sizes):
    q, k, v = make_qkv(1, 1024, 1, 8)
    mask = torch.eye(16, dtype=torch.bool)
    mask[5] = True
    call = make_call(q, k, v, plan=Plan(block_mask=mask[None, None], block_size=(64, 64)))
    assert_matches(call, *compute_attention(call))
    assert sum(chunk_sizes) == mask.sum() * 64 * 64


@pytest.mark.parametrize("name", ["causal", "plan"])
def test_scores_are_not_saved_for_the_backward_pass(name, chunk_sizes, monkeypatch):
    monkeypatch.setattr(attention, "MAX_CPU_SCORES", 2**18)
    q, k, v = (x.requires_grad_() for x in make_qkv(1, 1024, 2, 4))
    options = {"is_causal": True} if name == "causal" else {"plan": make_random_plan(q, k)}
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_sizes.append(x.numel()), lambda x: x):
        compute_attention(make_call(q, k, v, **options))
    assert max(chunk_sizes) <= 2**18
    assert sum(saved_sizes) < sum(chunk_sizes) / 10


@pytest.mark.parametrize("return_lse", [False, True])
def test_forward_and_backward_use_the_same_dropout_mask(return_lse, chunking):
    q, k, v = make_qkv(1, 128, 1, 128, dtype=torch.float32)
    v = torch.eye(128)[None, :, None].requires_grad_()
    call = make_call(q, k, v, dropout_p=0.25, return_lse=return_lse)
    probabilities = compute_attention(call)[0]
    is_kept = probabilities != 0
    assert 0.72 < is_kept.float().mean() < 0.78
    torch.testing.assert_close(probabilities, compute_reference(call)[0].float() * is_kept / 0.75)
    probabilities[..., 0].sum().backward()
    torch.testing.assert_close(v.grad[0, :, 0, 0], probabilities.sum((0, 1, 2)))


def test_straight_through_gradients_are_close_to_those_of_full_precision():
    q, k, v = (x.requires_grad_() for x in make_qkv(1, 128, 1, 64, dtype=torch.float32))
    call = make_call(q, k, v, precision="int8")
    gradients, references = (
        torch.autograd.grad(f(call)[0].square().sum(), (q, k, v)) for f in (compute_attention, compute_reference)
    )
    for actual, expected in zip(gradients, references, strict=True):
        assert (actual - expected).norm() < 0.1 * expected.norm()


def test_emulated_fp8_rounding_equals_a_cast_to_float8():
    x = torch.cat([randn(4096, dtype=torch.float32) * 2.0**e for e in range(-12, 8)]).clamp(-448, 448)
    assert torch.equal(round_to_e4m3(x), x.to(torch.float8_e4m3fn).float())


def test_empty_key_sequence_gives_zeros_and_an_lse_of_minus_infinity():
    q, k, v = make_qkv(1, 5, 1, 8)
    out, lse = compute_attention(make_call(q, k[:, :0], v[:, :0]))
    assert not out.any()
    assert (lse == -torch.inf).all()


def test_plan_with_a_causal_mask_is_rejected():
    q, k, v = make_qkv(1, 64, 1, 8)
    with pytest.raises(BackendError, match="causal"):
        compute_attention(replace(make_call(q, k, v, plan=make_random_plan(q, k)), is_causal=True))
