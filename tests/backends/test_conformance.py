"""For each feature, every registered backend either matches the float64 reference or raises BackendError.

A rejection appears as a skip with its reason. Cases use bf16 and head dim 128 and run only the forward, unless their
id contains `fp16`, `fp32`, `dim` or `grad`.
"""

from dataclasses import replace

import pytest
import torch

from attnproc import BackendError
from attnproc.backends import dispatch, get_registered_backends
from tests.backends.cases import TARGETS, clear_selection_cache, parametrize_targets, target  # noqa: F401
from tests.kernels.cases import make_call, make_random_key_mask
from tests.reference import compute_reference, make_qkv, randn

# ruff: noqa: F811


def is_dense(target):
    return target.kind == "dense"


def is_sparse(target):
    return target.kind == "sparse"


def is_cheap_to_compile(target):
    """Exclude the 8-bit kernels that compile per dtype and block size, which have their own tests."""
    return target.precision == "full" or target.name not in ("hopper", "triton")


def test_every_backend_is_a_target():
    assert {target.name for target in TARGETS} == set(get_registered_backends())


@pytest.mark.parametrize(
    "name",
    [name for name, backend in get_registered_backends().items() if backend.devices and "cpu" not in backend.devices],
)
def test_accelerator_backend_rejects_cpu_tensors(name):
    with pytest.raises(BackendError, match=f"{name} runs on .*, not cpu"):
        dispatch.dispatch_attention(make_call(*make_qkv(1, 8, 1, 128)), name)


@parametrize_targets(always=True)
def test_basic_call_is_supported_and_matches_reference(target):
    call = target.make_call(*target.make_qkv(), return_lse=False)
    assert target.supports(call)
    out, _, _, _ = dispatch.dispatch_attention(call, target.name, target.precision)
    target.assert_matches(call, out)


@parametrize_targets()
def test_lse_matches_reference(target):
    target.run_and_check(target.make_call(*target.make_qkv(), return_lse=True))


@parametrize_targets()
@pytest.mark.parametrize("scale", [0.05, -0.05, 0.0])
def test_positive_negative_and_zero_scales_match_reference(target, scale):
    target.run_and_check(target.make_call(*target.make_qkv(), scale=scale))


@parametrize_targets()
def test_cross_attention_with_grouped_key_heads(target):
    target.run_and_check(target.make_call(*target.make_qkv(num_heads=4, num_kv_heads=2, kv_seq_len=200)))


@parametrize_targets(always=True)
def test_scattered_key_mask_matches_reference(target):
    q, k, v = target.make_qkv()
    target.run_and_check(target.make_call(q, k, v, key_mask=make_random_key_mask(k)))


@parametrize_targets()
@pytest.mark.parametrize("view", ["fused_qkv", "heads_first", "every_other_channel", "shared_batch", "v_is_k"])
def test_strided_and_aliased_inputs_match_reference(target, view):
    q, k, v = target.make_qkv()
    views = {
        "fused_qkv": lambda: torch.stack([q, k, v], 2).unbind(2),
        "heads_first": lambda: (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)),
        "every_other_channel": lambda: (x.repeat_interleave(2, 3)[..., ::2] for x in (q, k, v)),
        "shared_batch": lambda: (q, k[:1].expand_as(k), v[:1].expand_as(v)),
        "v_is_k": lambda: (q, k, k),
    }
    target.run_and_check(target.make_call(*views[view]()))


@parametrize_targets(is_cheap_to_compile)
@pytest.mark.parametrize(
    "options", [{"dtype": torch.float16}, {"dtype": torch.float32}, {"head_dim": 64}], ids=["fp16", "fp32", "dim64"]
)
def test_other_dtypes_and_head_dims_match_reference(target, options):
    q, k, v = target.make_qkv(**options)
    if q.dtype != torch.float32 or target.precision != "full":
        target.run_and_check(target.make_call(q, k, v))
    else:  # In fp32, a different summation order already exceeds twice PyTorch's own error.
        call = target.make_call(q, k, v)
        torch.testing.assert_close(target.run_call(call)[0].double(), compute_reference(call)[0], atol=2e-5, rtol=0)


@parametrize_targets()
def test_value_dim_may_differ_from_head_dim(target):
    q, k, v = target.make_qkv()
    target.run_and_check(target.make_call(q, k, v[..., :64]))


@parametrize_targets(is_dense)
@pytest.mark.parametrize(("key_len", "padded"), [(300, False), (200, False), (400, False), (300, True)])
def test_causal_mask_is_aligned_top_left(target, key_len, padded):
    q, k, v = target.make_qkv(kv_seq_len=key_len)
    target.run_and_check(
        target.make_call(q, k, v, is_causal=True, key_mask=make_random_key_mask(k) if padded else None)
    )


@parametrize_targets(is_dense)
@pytest.mark.parametrize("shape", [(2, 1, 300, 300), (1, 2, 300, 300), (2, 2, 1, 300), (2, 1, 1, 300)], ids=str)
@pytest.mark.parametrize("additive", [False, True], ids=["bool", "bias"])
def test_general_mask_matches_reference(target, shape, additive):
    mask = randn(*shape, seed=9, device=target.device)
    target.run_and_check(target.make_call(*target.make_qkv(), mask=mask if additive else mask > 0))


@parametrize_targets(is_dense)
def test_dropout_preserves_mean_and_adds_variance(target):
    """With v close to 1, each output is the kept softmax weight divided by 1 - p, so it varies around 1."""
    q, k, v = target.make_qkv()
    torch.manual_seed(0)
    out, _ = target.run_call(target.make_call(q, k, torch.ones_like(v) + v / 16, dropout_p=0.5, return_lse=False))
    assert out.float().mean().item() == pytest.approx(1, abs=0.02)
    assert out.float().std() > 0.04


@parametrize_targets(lambda target: is_sparse(target) and is_cheap_to_compile(target))
@pytest.mark.parametrize(
    "options",
    [{"ordered": True}, {"shared": True}, {"block_size": (64, 64)}, {"block_size": (256, 256)}, {"summary": 32}],
    ids=["ordered", "shared", "blocks64", "blocks256", "summary"],
)
def test_plan_variants_match_reference(target, options):
    q, k, v = target.make_qkv(seq_len=600, num_kv_heads=1)
    target.run_and_check(target.make_call(q, k, v, plan=target.make_plan(q, k, **options)))


@parametrize_targets(is_sparse)
def test_key_mask_is_permuted_with_plan_key_order(target):
    q, k, v = target.make_qkv()
    target.run_and_check(
        target.make_call(q, k, v, plan=target.make_plan(q, k, ordered=True), key_mask=make_random_key_mask(k))
    )


@parametrize_targets()
@pytest.mark.parametrize("case", ["unmasked", "padded", "through_lse"])
def test_gradients_match_reference(target, case):
    inputs = [x.requires_grad_() for x in target.make_qkv()]
    key_mask = make_random_key_mask(inputs[1]) if case == "padded" else None
    call = target.make_call(*inputs, key_mask=key_mask, return_lse=case == "through_lse")
    weights = randn(*call.q.shape, seed=7, device=target.device)

    def compute_gradients(out, lse):
        loss = (out * weights).sum() + ((lse * weights[..., 0].mT).sum() * 8 if call.return_lse else 0)
        return torch.autograd.grad(loss, inputs)

    actual_grads = compute_gradients(*target.run_call(call))
    for actual, expected in zip(
        actual_grads, compute_gradients(*compute_reference(replace(call, precision="full"))), strict=True
    ):
        assert (actual - expected).float().norm() < (
            0.01 if target.precision == "full" else 0.1
        ) * expected.float().norm()
