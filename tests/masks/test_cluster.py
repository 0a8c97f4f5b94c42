"""`masks.Cluster`, with the PyTorch stages on the CPU and the Triton stages on a GPU."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from benchmarks import synthetic_heads
from hypothesis import example, given
from hypothesis import strategies as st

import attnproc
from attnproc import Call, Plan, PlanContext, TokenLayout
from attnproc.kernels import cluster
from attnproc.kernels.torch import cluster as torch_stages
from attnproc.masks import SLA, Cluster
from tests.masks.test_hazards import LargestTensorMode, assert_plans_equal, block_sizes, parametrize_devices
from tests.reference import assert_matches, compute_reference, make_qkv, randn

LAYOUT, SEQ_LEN = TokenLayout(prefix=70, suffix=30), 1300


def make_clustered_qkv(seq_len, num_clusters, head_dim=128, device="cpu"):
    """Return q, k and v whose tokens form shuffled clusters, each of which attends only to itself."""
    labels = torch.randperm(seq_len, generator=torch.Generator().manual_seed(0)) % num_clusters
    q, k, v = make_qkv(1, seq_len, 2, head_dim)
    centers = randn(num_clusters, head_dim, seed=9)[labels][None, :, None]
    return [x.to(device) for x in (1.5 * centers + 0.5 * q, centers + 0.5 * k, v)]


def compute_relative_error(q, k, v, plan):
    """Return the relative L2 error of attention under `plan` against dense attention."""
    call = {"q": q, "k": k, "v": v, "scale": q.shape[3] ** -0.5}
    exact = compute_reference(Call(**call), torch.float32)[0]
    return (compute_reference(Call(**call, plan=plan), torch.float32)[0] - exact).norm() / exact.norm()


@given(seq_len=st.integers(1, 300_000))
def test_tree_levels_are_nested_and_end_at_group_boundaries(seq_len):
    cuts = {0, seq_len}
    for num_parts, num_units, unit_size in cluster.iterate_tree_levels(seq_len):
        edges = [min(j * num_units // (2 * num_parts) * unit_size, seq_len) for j in range(2 * num_parts + 1)]
        assert set(edges[::2]) == cuts
        assert (
            max(b - a for a, b in pairwise(edges[::2]))
            <= cluster.TreeLevel(num_parts, num_units, unit_size).max_part_size
        )
        cuts |= set(edges)
    assert cuts == {*range(0, seq_len, cluster.GROUP_SIZE), seq_len}


@given(
    num_targets=st.sampled_from([1, 31, 33, 128, 700, 1025, 2100]),
    prefix=st.sampled_from([0, 1, 128, 226]),
    suffix=st.sampled_from([0, 77]),
    block_size=st.tuples(block_sizes, block_sizes),
    sparsity=st.sampled_from([0.3, 0.9, 1]),
)
def test_random_layouts_give_permutations_and_exact_text(num_targets, prefix, suffix, block_size, sparsity):
    seq_len = prefix + num_targets + suffix
    q, k, v = make_qkv(2, seq_len, 2, 8, num_kv_heads=1)
    plan = Cluster(sparsity, block_size).plan(q, k, v, TokenLayout(None, prefix, suffix))
    plan.check_shapes(q, k)
    for order, size, mask in zip(
        (plan.query_order, plan.key_order), block_size, (plan.block_mask, plan.block_mask.mT), strict=True
    ):
        assert (order.sort().values == torch.arange(seq_len)).all()
        is_text = (order < prefix) | (order >= prefix + num_targets)
        assert mask.all(3).repeat_interleave(size, 2)[..., :seq_len][is_text].all()


def test_each_sample_keeps_the_requested_fraction_of_blocks():
    plan = Cluster(0.8).plan(*make_qkv(2, 1280, 3, 16), TokenLayout())
    assert (plan.block_mask.sum((1, 2, 3)) == 120).all()


def test_selection_groups_approximate_a_global_top_k():
    errors = (randn(1, 6, 1, 1) + randn(1, 6, 128, 1, seed=1) + randn(1, 6, 1, 256, seed=2)).exp()
    mask, count = torch_stages.select_blocks(errors, 19660), 19660
    assert count - cluster.count_selection_groups(errors.numel(), 256) <= mask.sum() <= count
    assert errors[mask == 1].float().sum() > 0.98 * errors.flatten().float().topk(count).values.sum()


@parametrize_devices
@pytest.mark.parametrize("defect", ["flat", "constant", "nan"])
def test_head_without_estimated_error_gets_no_blocks(defect, device):
    q, k, v = make_clustered_qkv(2048, 7, device=device)
    {"flat": q, "constant": v, "nan": k}[defect][:, :, 1] *= math.nan if defect == "nan" else 1e-4
    num_kept = Cluster(0.95).plan(q, k, v, TokenLayout()).block_mask.sum((0, 2, 3))
    assert num_kept.tolist() == [51, 0]


@parametrize_devices
@pytest.mark.parametrize("block_size", [(128, 64), (64, 256)])
def test_sparse_output_matches_float64_reference(block_size, device):
    q, k, v = make_qkv(2, SEQ_LEN, 2, 128, num_kv_heads=1, device=device)
    key_mask = torch.ones(2, SEQ_LEN, dtype=torch.bool, device=device)
    key_mask[1, 7:200] = False
    plan = Cluster(block_size=block_size).plan(q, k, v, LAYOUT, PlanContext(key_mask=key_mask))
    assert plan.density < 0.6
    out = attnproc.sparse_attention(q, k, v, plan, key_mask=key_mask)
    assert_matches(Call(q=q, k=k, v=v, scale=128**-0.5, key_mask=key_mask, plan=plan), out)


def test_sparsity_zero_is_dense():
    q, k, v = make_qkv(1, SEQ_LEN, 2, 16, dtype=torch.float32)
    plan = Cluster(0).plan(q, k, v, LAYOUT)
    assert plan.density == 1
    assert_matches(Call(q=q, k=k, v=v, scale=0.25), attnproc.sparse_attention(q, k, v, plan))


@parametrize_devices
@pytest.mark.parametrize("key", [0, 3])
def test_uniform_attention_returns_the_mean_value(key, device):
    v = make_qkv(1, 1201, 2, 128, device=device)[2]
    q, k = torch.zeros_like(v), torch.full_like(v, key)
    plan = Cluster(0.9).plan(q, k, v, TokenLayout())
    out = attnproc.sparse_attention(q.float(), k.float(), v.float(), plan, backend="torch")
    torch.testing.assert_close(out, v.float().mean(1, keepdim=True).expand_as(out), atol=1e-6, rtol=0)


@parametrize_devices
@pytest.mark.parametrize(("offset", "factor"), [(0, 1), (30, 1), (0, 2**10), (0, 2**-10)])
def test_shuffled_clusters_have_low_error_unlike_with_sla(offset, factor, device):
    q, k, v = make_clustered_qkv(2048, 7, device=device)
    q, k = q / factor, (k + offset * (torch.arange(128, device=device) < 4)) * factor
    assert compute_relative_error(q, k, v, Cluster(0.5).plan(q, k, v, TokenLayout())) < 0.01
    assert compute_relative_error(q, k, v, SLA(0.5).plan(q, k, v, TokenLayout())) > 0.5


def make_positional_head(grid, kind, noise, device):
    return [
        x.to(device, torch.bfloat16)
        for x in synthetic_heads.make_rotary_head(grid, kind, noise, torch.Generator().manual_seed(0))
    ]


@parametrize_devices
@pytest.mark.parametrize(("kind", "noise", "max_error_ratio"), [("local", 0.3, 0.85), ("temporal", 1, 0.65)])
def test_grid_lowers_the_error_of_a_positional_head(kind, noise, max_error_ratio, device):
    """The effect needs a long sequence, so the error is measured only on every 17th query."""
    tensors = make_positional_head(synthetic_heads.GRID, kind, noise, device)
    q, k, v = (x.float() for x in tensors)
    exact = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q[:, ::17], k, v))).transpose(1, 2)
    plans = (Cluster(0.95).plan(*tensors, TokenLayout(grid)) for grid in (synthetic_heads.GRID, None))
    with_grid, without_grid = (
        (attnproc.sparse_attention(q, k, v, x, backend="torch")[:, ::17] - exact).norm() for x in plans
    )
    assert with_grid < max_error_ratio * without_grid


@parametrize_devices
def test_gaussian_head_gets_negligible_positional_weights(device):
    """Features have unit mean square. The first head attends by position, for comparison."""
    stages = torch_stages if device == "cpu" else pytest.importorskip("attnproc.kernels.triton.cluster")
    grid = (4, 16, 24)
    pairs = zip(
        make_positional_head(grid, "local", 0.3, device),
        make_qkv(1, math.prod(grid), 3, 128, device=device),
        strict=True,
    )
    q, k, _ = (torch.cat(pair, 2) for pair in pairs)
    with_grid, without_grid = (stages.embed_tokens(q, k, None, 128**-0.5, x).features.float() for x in (grid, None))
    max_change = (with_grid - without_grid).abs().amax((0, 1, 3, 4))
    assert max_change[0] > 1 and max_change[1:].max() < 0.05


@parametrize_devices
def test_masked_keys_do_not_change_a_plan_with_a_grid(device):
    layout = TokenLayout((6, 10, 20), LAYOUT.prefix, LAYOUT.suffix)
    targets = make_positional_head(layout.grid, "local", 0.3, device)
    q, k, v = (F.pad(x, (0, 0, 0, 0, layout.prefix, layout.suffix)).repeat(3, 1, 2, 1) for x in targets)
    key_mask = torch.ones(3, SEQ_LEN, dtype=torch.bool, device=device)
    key_mask[0, ::3] = key_mask[1, 300:700] = key_mask[2] = False
    context, is_masked = PlanContext(key_mask=key_mask), ~key_mask[..., None, None]
    expected = Cluster().plan(q, k, v, layout, context)
    assert (expected.key_order != Cluster().plan(q, k, v, LAYOUT, context).key_order)[:2].any(2).all(), (
        "the grid had no effect"
    )
    for key, value in ((50, 1e4), (torch.nan, torch.nan)):
        assert_plans_equal(
            Cluster().plan(q, k.masked_fill(is_masked, key), v.masked_fill(is_masked, value), layout, context), expected
        )


@parametrize_devices
@given(
    grid=st.tuples(*(st.integers(1, 2) | st.integers(3, n) for n in (9, 20, 20))),
    kind=st.sampled_from([*synthetic_heads.KINDS]),
)
@example(grid=(1, 1, 1), kind="local")
@example(grid=(2, 2, 2), kind="local")
@example(grid=(1, 1, 700), kind="local")
@example(grid=(300, 2, 1), kind="spatial")
def test_random_grids_give_permutations(grid, kind, device):
    q, k, v = make_positional_head(grid, kind, 0.3, device)
    plan = Cluster().plan(q, k, v, TokenLayout(grid))
    plan.check_shapes(q, k)
    for order in (plan.query_order, plan.key_order):
        assert (order.sort().values.cpu() == torch.arange(math.prod(grid))).all()


def test_negative_scale_has_low_error():
    q, k, v = make_clustered_qkv(512, 4)
    assert (
        compute_relative_error(q, k, v, Cluster(0.75).plan(-q, k, v, TokenLayout(), PlanContext(scale=-(128**-0.5))))
        < 0.01
    )


def test_blocks_of_equal_keys_are_summarized_despite_high_attention():
    q, k, v = make_qkv(1, 1024, 1, 8, dtype=torch.float32)
    q[..., 0], k[..., 0] = 1, 0
    k[:, ::2] = torch.eye(8)[0] * 12  # These equal keys hold most of the attention.
    plan = Cluster(0.5).plan(q, k, v, TokenLayout())
    assert compute_relative_error(q, k, v, plan) < 1e-4
    assert compute_relative_error(q, k, v, Plan(**vars(plan) | {"block_mask": 1 - plan.block_mask})) > 1e-2


@parametrize_devices
def test_masked_keys_do_not_change_the_plan(device):
    q, k, v = make_qkv(3, SEQ_LEN, 2, 128, device=device)
    key_mask = torch.ones(3, SEQ_LEN, dtype=torch.bool, device=device)
    key_mask[0, ::3] = key_mask[1, 300:700] = key_mask[2] = False
    context, is_masked = PlanContext(key_mask=key_mask), ~key_mask[..., None, None]
    expected = Cluster().plan(q, k, v, LAYOUT, context)
    for key, value in ((50, 1e4), (torch.nan, torch.nan)):
        assert_plans_equal(
            Cluster().plan(q, k.masked_fill(is_masked, key), v.masked_fill(is_masked, value), LAYOUT, context), expected
        )


@parametrize_devices
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_non_finite_and_huge_inputs_give_permutations(value, device):
    q, k, v = make_qkv(1, SEQ_LEN, 2, 128, device=device)
    q[:, ::5] = k[:, 100:300] = v[:, 7] = value
    plan = Cluster().plan(q, k, v, TokenLayout())
    assert all((x.sort().values.cpu() == torch.arange(SEQ_LEN)).all() for x in (plan.query_order, plan.key_order))
    assert 0 < plan.density <= 0.1


@parametrize_devices
def test_plan_of_a_sample_is_independent_of_the_batch(device):
    tensors = make_qkv(2, SEQ_LEN, 3, 128, device=device)
    batched = Cluster().plan(*tensors, LAYOUT)
    single = Cluster().plan(*(x[1:] for x in tensors), LAYOUT)
    for name in ("block_mask", "query_order", "key_order"):
        assert torch.equal(getattr(batched, name)[1:], getattr(single, name))


@parametrize_devices
@pytest.mark.parametrize("layout", [LAYOUT, TokenLayout()])
def test_context_orders_are_reused_and_blocks_are_selected_again(layout, device):
    q, k, v = make_clustered_qkv(SEQ_LEN, 7, device=device)
    first = Cluster().plan(q, k, v, layout)
    context = PlanContext(orders=(first.query_order, first.key_order))
    assert_plans_equal(Cluster().plan(q, k, v, layout, context), first)
    second = Cluster().plan(-q, k, v, layout, context)
    assert torch.equal(second.query_order, first.query_order) and torch.equal(second.key_order, first.key_order)
    assert not torch.equal(second.block_mask, first.block_mask)
    with pytest.raises(ValueError, match="orders"):
        Cluster().plan(q[:, 1:], k[:, 1:], v[:, 1:], layout, context)


def test_planning_allocates_no_tensor_quadratic_in_seq_len():
    seq_len = 33 * 45 * 80 + 256
    x = make_qkv(1, seq_len, 1, 8)[0]
    with LargestTensorMode() as largest:
        Cluster().plan(x, x, x, TokenLayout((33, 45, 80), suffix=256))
    assert seq_len <= largest.max_numel <= 100 * seq_len


def test_invalid_settings_and_inputs_raise():
    for name, value in (("sparsity", 85), ("sparsity", math.nan), ("block_size", (32, 32)), ("share_orders", "no")):
        with pytest.raises(ValueError, match=name):
            Cluster(**{name: value})
    q, k, v = make_qkv(1, SEQ_LEN, 2, 8)
    with pytest.raises(ValueError, match="self-attention"):
        Cluster().plan(q, k[:, :77], v[:, :77], LAYOUT)
    with pytest.raises(ValueError, match="does not describe"):
        Cluster().plan(q, k, v, TokenLayout((2, 2, 2)))


@pytest.mark.gpu
def test_planning_does_not_synchronize():
    tensors = make_qkv(2, SEQ_LEN, 2, 128, device="cuda")
    context = PlanContext(key_mask=torch.ones(2, SEQ_LEN, dtype=torch.bool, device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (Cluster().plan(*tensors, LAYOUT, context) for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_plans_equal(first, second)
