"""`masks.Cluster(max_error=...)`, with the PyTorch stages on the CPU and the Triton stages on a GPU."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc import Call, PlanContext, TokenLayout
from attnproc.masks import Cluster
from tests.masks.test_hazards import LargestTensorMode, assert_plans_equal, block_sizes, parametrize_devices
from tests.reference import compute_reference, make_qkv, randn

LAYOUT, SEQ_LEN = TokenLayout(prefix=70, suffix=30), 1300
# A GPU that falls back to the PyTorch stages would otherwise pass these tests.
pytestmark = pytest.mark.filterwarnings("error:.*plain torch code")


def make_smooth_qkv(batch_size=1, seq_len=SEQ_LEN, num_keys=SEQ_LEN, head_dim=128, device="cpu"):
    """Return grouped-query inputs whose logits have rank 3, so that the error falls steadily with the density."""
    q, k, v = make_qkv(batch_size, seq_len, 2, head_dim, kv_seq_len=num_keys, num_kv_heads=1, device=device)
    channel_scales = (torch.arange(head_dim, device=device) < 3) * head_dim**0.25 * 1.2
    return (q * channel_scales).bfloat16(), (k * channel_scales).bfloat16(), v + 0.3


def compute_errors(q, k, v, plan, key_mask=None, output=None):
    """Return each sample's relative L2 error over all rows, of `output` or else of the reference under `plan`."""
    call = Call(q=q, k=k, v=v, scale=q.shape[3] ** -0.5, key_mask=key_mask)
    exact = compute_reference(call, torch.float32)[0]
    output = compute_reference(replace(call, plan=plan), torch.float32)[0] if output is None else output
    return (output - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)


@parametrize_devices
@pytest.mark.parametrize("max_error", [0.01, 0.03])
def test_true_error_is_near_the_bound_that_the_sparsity_alone_exceeds(max_error, device):
    tensors = make_smooth_qkv(device=device)
    unbounded, bounded = (Cluster(0.95, max_error=x).plan(*tensors, LAYOUT) for x in (None, max_error))
    assert compute_errors(*tensors, unbounded) > 1.6 * max_error
    assert 0.6 * max_error < compute_errors(*tensors, bounded) < 1.25 * max_error
    assert (bounded.block_mask >= unbounded.block_mask).all() and bounded.density < 0.9


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "precision"), [("hopper", "full"), ("hopper", "int8_qk"), ("mma", "int8"),
                                                    ("triton", "full"), ("torch", "full")])  # fmt: skip
def test_output_of_each_backend_meets_the_bound(backend, precision):
    if backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    tensors = make_smooth_qkv(device="cuda")
    plan = Cluster(0.95, max_error=0.03).plan(*tensors, LAYOUT)
    output = attnproc.sparse_attention(*tensors, plan, backend=backend, precision=precision)
    rounding_error = compute_errors(*tensors, None, output=attnproc.attention(*tensors, None, backend=backend,
                                                                             precision=precision))  # fmt: skip
    assert compute_errors(*tensors, plan, output=output) < 1.25 * math.hypot(0.03, rounding_error)


@given(
    num_targets=st.sampled_from([1, 33, 700]),
    extra_keys=st.sampled_from([0, 250]),
    prefix=st.sampled_from([0, 1, 226]),
    suffix=st.sampled_from([0, 77]),
    block_size=st.tuples(block_sizes, block_sizes),
    sparsity=st.sampled_from([0.7, 1]),
)
def test_random_layouts_with_masked_keys_meet_the_bound(num_targets, extra_keys, prefix, suffix, block_size, sparsity):
    seq_len, layout = prefix + num_targets + suffix, TokenLayout(None, prefix, suffix)
    q, k, v = make_smooth_qkv(1, seq_len, seq_len + extra_keys, head_dim=12)
    key_mask = torch.arange(k.shape[1])[None] % 5 != 3
    k, v = (x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v))
    context = PlanContext(key_mask=key_mask, key_layout=layout)
    plan = Cluster(sparsity, block_size, max_error=0.05).plan(q, k, v, layout, context)
    assert compute_errors(q, k, v, plan, key_mask) < 1.25 * 0.05


@parametrize_devices
def test_bound_that_is_already_met_changes_no_block(device):
    tensors = make_smooth_qkv(device=device)
    assert_plans_equal(*(Cluster(0.8, max_error=x).plan(*tensors, LAYOUT) for x in (None, 0.5)))


@parametrize_devices
def test_text_keys_count_in_the_error(device):
    """Text that takes nearly all attention makes the summaries of the other keys irrelevant."""
    q, k, v = make_smooth_qkv(device=device)
    generator = Cluster(0.9, max_error=0.02)
    density = generator.plan(q, k, v, LAYOUT).density
    q[..., -1], k[:, : LAYOUT.prefix, :, -1] = 16, 16
    assert generator.plan(q, k, v, LAYOUT).density == replace(generator, max_error=None).plan(q, k, v, LAYOUT).density
    assert generator.plan(q, k, v, LAYOUT).density < 0.8 * density


@parametrize_devices
def test_each_sample_gets_its_own_density_whatever_the_others_hold(device):
    q, k, v = make_smooth_qkv(4, device=device)
    q[1], k[1] = (randn(*x.shape[1:], seed=seed, device=device) * 2 for seed, x in enumerate((q, k)))
    v[2, 500] = torch.nan
    key_mask = (torch.arange(4, device=device) != 3)[:, None].expand(4, SEQ_LEN)
    generator = Cluster(max_error=0.02)
    batched, repeated = (generator.plan(q, k, v, LAYOUT, PlanContext(key_mask=key_mask)) for _ in range(2))
    assert_plans_equal(batched, repeated)
    single = generator.plan(q[:1], k[:1], v[:1], LAYOUT, PlanContext(key_mask=key_mask[:1]))
    assert torch.equal(batched.block_mask[:1], single.block_mask)
    smooth, unsummarizable, with_nan, fully_masked = batched.block_mask.float().mean((1, 2, 3)).tolist()
    assert fully_masked < smooth < 0.9 and unsummarizable > 0.97 and with_nan == 1


def test_planning_allocates_no_tensor_quadratic_in_seq_len():
    def get_max_numel(seq_len):
        x = make_qkv(1, seq_len, 12, 8)[0]
        with LargestTensorMode() as largest:
            Cluster(max_error=0.1).plan(x, x, x, TokenLayout())
        return largest.max_numel

    assert get_max_numel(4096) <= 2 * get_max_numel(2048)


def test_zero_bound_gives_the_dense_plan_and_invalid_bounds_raise():
    assert Cluster(max_error=0).plan(*make_smooth_qkv(), LAYOUT).density == 1
    for value in (-0.1, math.nan, math.inf, "0.1", True):
        with pytest.raises(ValueError, match="max_error"):
            Cluster(max_error=value)


def test_generator_from_a_pickle_without_max_error_has_no_bound():
    generator = Cluster(0.7)
    del vars(generator)["max_error"]
    assert pickle.loads(pickle.dumps(generator)) == Cluster(0.7, max_error=None)


@pytest.mark.gpu
def test_planning_does_not_synchronize_and_replays_on_new_inputs():
    q, k, v = make_smooth_qkv(device="cuda")
    generator = Cluster(0.95, max_error=0.02)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, other, repeated = (generator.plan(x, k, v, LAYOUT) for x in (q, q / 2, q.clone()))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_plans_equal(first, repeated)
    assert other.density < first.density and compute_errors(q / 2, k, v, other) < 1.25 * 0.02
