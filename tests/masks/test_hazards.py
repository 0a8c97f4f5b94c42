"""Requirements that every mask generator must meet."""

import dataclasses
import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnproc
from attnproc import Call, PlanContext, TokenLayout
from attnproc.masks import SLA, SVG, Cluster, Neighborhood, Radial, RainFusion, cache
from tests.reference import assert_matches, make_qkv

WITH_SPARSITY = [SVG, SLA, RainFusion]
METHODS = [*WITH_SPARSITY, Neighborhood, Radial]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYOUT, SEQ_LEN = TokenLayout((6, 10, 20), prefix=70, suffix=30), 1300
block_sizes = st.sampled_from([64, 128, 256])

parametrize_methods = pytest.mark.parametrize("method", METHODS)
parametrize_devices = pytest.mark.parametrize("device", DEVICES)


def make_device_inputs(device):
    """Return q, k and v of one shape for all GPU tests, so that they share compiled kernels."""
    return make_qkv(2, SEQ_LEN, 4, 64, num_kv_heads=2, device=device)


def get_plan_tensors(plan):
    return [x for x in (plan.block_mask, plan.query_order, plan.key_order) if x is not None]


def assert_plans_equal(a, b):
    assert all(torch.equal(x, y) for x, y in zip(get_plan_tensors(a), get_plan_tensors(b), strict=True))


def assert_plan_is_valid(plan, q, k, layout):
    """Assert matching shapes, orders that are permutations, no empty row, and whole rows and columns for text."""
    plan.check_shapes(q, k)
    seq_len = q.shape[1]
    assert plan.block_mask.dtype == torch.int8 and plan.block_mask.any(-1).all()
    indices = torch.arange(seq_len)
    for order, size, mask in zip(
        (plan.query_order, plan.key_order), plan.block_size, (plan.block_mask, plan.block_mask.mT), strict=True
    ):
        for head_order in [indices] if order is None else order.flatten(0, 1):
            assert torch.equal(head_order.sort().values.long(), indices)
            is_text = (head_order < layout.prefix) | (head_order >= seq_len - layout.suffix)
            assert mask[:, :, (indices[is_text] // size).unique()].all()


@pytest.mark.filterwarnings("ignore:.*one-frame grid")
@parametrize_methods
@given(
    grid=st.tuples(st.integers(1, 6), st.integers(1, 20), st.integers(1, 20)),
    prefix=st.sampled_from([0, 1, 77, 128, 226]),
    suffix=st.sampled_from([0, 1, 77, 226]),
    block_size=st.tuples(block_sizes, block_sizes),
    sparsity=st.sampled_from([0.3, 0.9, 1]),
)
def test_random_layouts_give_valid_plans(method, grid, prefix, suffix, block_size, sparsity):
    layout = TokenLayout(grid, prefix, suffix)
    q, k, v = make_qkv(2, prefix + math.prod(grid) + suffix, 2, 8, num_kv_heads=1)
    generator = method(block_size=block_size, **({"sparsity": sparsity} if method in WITH_SPARSITY else {}))
    assert_plan_is_valid(generator.plan(q, k, v, layout), q, k, layout)


@pytest.mark.filterwarnings("ignore:.*one-frame grid")
@parametrize_methods
@pytest.mark.parametrize("grid", [(1, 64, 64), (5, 9, 16), (21, 30, 52)])
def test_production_grids_give_valid_plans(method, grid):
    for prefix, suffix in ((0, 0), (226, 0), (0, 77)):
        layout = TokenLayout(grid, prefix, suffix)
        q, k, v = make_qkv(1, prefix + math.prod(grid) + suffix, 1, 8)
        plan = method().plan(q, k, v, layout)
        assert_plan_is_valid(plan, q, k, layout)
        assert grid[0] < 21 or plan.density < 0.6


@parametrize_devices
@parametrize_methods
def test_sparse_output_matches_float64_reference(method, device):
    q, k, v = make_device_inputs(device)
    key_mask = torch.ones(2, SEQ_LEN, dtype=torch.bool, device=device)
    key_mask[1, 7:70] = False
    plan = method().plan(q, k, v, LAYOUT, PlanContext(key_mask=key_mask))
    assert plan.density < 1
    out = attnproc.sparse_attention(q, k, v, plan, key_mask=key_mask)
    assert_matches(Call(q=q, k=k, v=v, scale=0.125, key_mask=key_mask, plan=plan), out)
    assert torch.equal(attnproc.sparse_attention(q, k, v, plan, key_mask=key_mask), out)


@pytest.mark.parametrize("method", WITH_SPARSITY)
def test_sparsity_zero_is_dense(method):
    q, k, v = make_qkv(1, SEQ_LEN, 2, 16, dtype=torch.float32)
    plan = method(sparsity=0).plan(q, k, v, LAYOUT)
    assert plan.density == 1
    dense = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    torch.testing.assert_close(attnproc.sparse_attention(q, k, v, plan), dense)


def test_rainfusion_plan_is_reused_at_fp8_and_coarsened_once():
    q, k, v = make_qkv(1, 1600, 2, 64)
    fine = RainFusion(0.9).plan(q, k, v, TokenLayout((8, 10, 20)))
    coarse = fine.with_block_size((128, 256))
    assert coarse.with_block_size((128, 256)) is coarse
    assert torch.equal(coarse.block_mask, torch.stack([pair.amax(-1) for pair in fine.block_mask.split(2, -1)], -1))
    for plan in (fine, coarse):
        out = attnproc.sparse_attention(q, k, v, plan, precision="fp8")
        assert_matches(Call(q=q, k=k, v=v, scale=0.125, plan=plan, precision="fp8"), out)


@parametrize_devices
@pytest.mark.parametrize("method", WITH_SPARSITY)
def test_masked_keys_do_not_change_the_plan(method, device):
    q, k, v = make_device_inputs(device)
    key_mask = torch.ones(2, SEQ_LEN, dtype=torch.bool, device=device)
    key_mask[0, ::3] = key_mask[1, 300:700] = False
    context, is_masked = PlanContext(key_mask=key_mask), ~key_mask[..., None, None]
    expected = method().plan(q, k, v, LAYOUT, context)
    for key, value in ((50, 1e4), (torch.nan, torch.nan)):
        assert_plans_equal(
            method().plan(q, k.masked_fill(is_masked, key), v.masked_fill(is_masked, value), LAYOUT, context), expected
        )


def test_sla_selects_no_fully_masked_block():
    context = PlanContext(key_mask=(torch.arange(1280) >= 1024)[None])
    mask = SLA(0.8).plan(*make_qkv(2, 1280, 2, 16), TokenLayout(), context).block_mask
    assert mask[..., 8:].all() and not mask[..., :8].any()


@parametrize_methods
def test_plan_of_a_sample_is_independent_of_the_batch(method):
    tensors = make_qkv(2, SEQ_LEN, 4, 16)
    key_mask = (torch.arange(SEQ_LEN) >= 70) | (torch.arange(SEQ_LEN) < torch.tensor([[64], [7]]))
    batched = method().plan(*tensors, LAYOUT, PlanContext(key_mask=key_mask))
    single = method().plan(*(x[1:] for x in tensors), LAYOUT, PlanContext(key_mask=key_mask[1:]))
    assert all(torch.equal(x[-1:], y) for x, y in zip(get_plan_tensors(batched), get_plan_tensors(single), strict=True))


@parametrize_methods
def test_cache_distinguishes_settings_and_plans_do_not_alias_it(method):
    tensors = make_qkv(1, 2048, 1, 8)
    cases = [
        (method(block_size=size), TokenLayout(grid))
        for grid in ((4, 16, 32), (4, 32, 16), (8, 16, 16))
        for size in ((128, 128), (64, 128))
    ]
    uncached_plans = []
    for generator, layout in cases:
        cache._build_entry.cache_clear()
        uncached_plans.append(generator.plan(*tensors, layout))
    for (generator, layout), expected in 2 * list(zip(cases, uncached_plans, strict=True)):
        plan = generator.plan(*tensors, layout)
        assert_plans_equal(plan, expected)
        for x in get_plan_tensors(plan):
            x.zero_()


def test_cache_size_is_bounded():
    for suffix in range(cache.MAX_CACHE_ENTRIES + 5):
        x = torch.zeros(1, 8 + suffix, 1, 1)
        Neighborhood().plan(x, x, x, TokenLayout((2, 2, 2), suffix=suffix))
    assert cache._build_entry.cache_info().currsize == cache.MAX_CACHE_ENTRIES


@pytest.mark.parametrize("method", [*METHODS, Cluster])
def test_planning_preserves_inputs_and_global_rng_state(method):
    cache._build_entry.cache_clear()
    tensors, state = make_qkv(1, SEQ_LEN, 2, 16, dtype=torch.float32), torch.get_rng_state()
    copies = [x.clone() for x in tensors]
    with torch.inference_mode():
        plan = method().plan(*tensors, LAYOUT)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, tensors, copies))
    with torch.autocast("cpu"):
        assert_plans_equal(method().plan(*(x.requires_grad_() for x in copies), LAYOUT), plan)


class LargestTensorMode(TorchDispatchMode):
    """Records the largest number of elements in the result of any operator."""

    max_numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.max_numel = max([self.max_numel, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@parametrize_methods
def test_planning_allocates_no_tensor_quadratic_in_seq_len(method):
    seq_len = 33 * 45 * 80 + 256
    x = make_qkv(1, seq_len, 1, 8)[0]
    with LargestTensorMode() as largest:
        method().plan(x, x, x, TokenLayout((33, 45, 80), suffix=256))
    assert seq_len <= largest.max_numel <= 200 * seq_len


@pytest.mark.parametrize("method", [SVG, Neighborhood, RainFusion, Radial])
def test_one_frame_grid_is_dense_and_warns_once(method):
    generator, tensors = method(), make_qkv(1, 1024, 1, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [generator.plan(*tensors, TokenLayout((1, 32, 32))).density for _ in range(3)] == [1, 1, 1]
    assert len(caught) == 1 and "SLA or Cluster" in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_rainfusion_without_first_frame_protection_is_sparse_on_images():
    assert RainFusion(protect_first_frame=False).plan(*make_qkv(1, 1024, 1, 8), TokenLayout((1, 32, 32))).density == 0.5


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        *((method, "sparsity", value) for method in WITH_SPARSITY for value in (-0.1, 75, math.nan, "0.5", True)),
        *((method, "block_size", value) for method in METHODS for value in (128, (128, 100))),
        (SVG, "sample_rows", 0),
        (SVG, "sample_limit", 1.5),
        (SVG, "seed", -1),
        (Neighborhood, "coefficients", 0.5),
        (Neighborhood, "coefficients", (1, -1)),
        (Neighborhood, "min_width", math.inf),
        (Radial, "decay", -1),
        (Radial, "variant", "flux"),
        (RainFusion, "protect_first_frame", "no"),
    ],
)
def test_invalid_settings_raise_in_the_constructor(method, name, value):
    with pytest.raises(ValueError, match=name):
        method(**{name: value})


@parametrize_methods
def test_generators_are_hashable_and_frozen(method):
    generator = method(block_size=[64, 128])
    assert {generator} == {method(block_size=(64, 128))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        generator.block_size = (128, 128)


@parametrize_methods
def test_invalid_inputs_raise(method):
    q, k, v = make_qkv(1, SEQ_LEN, 2, 8)
    with pytest.raises(ValueError, match="does not describe"):
        method().plan(q, k, v, TokenLayout((6, 10, 20)))
    with pytest.raises(ValueError, match="self-attention"):
        method().plan(q, k[:, :77], v[:, :77], LAYOUT)
    with pytest.raises(ValueError, match="key_mask"):
        method().plan(q, k, v, LAYOUT, PlanContext(key_mask=torch.ones(1, SEQ_LEN)))
    if method is not SLA:
        with pytest.raises(ValueError, match="grid"):
            method().plan(q, k, v, TokenLayout())


@pytest.mark.gpu
@parametrize_methods
def test_planning_does_not_synchronize_even_on_the_first_call(method):
    tensors = make_device_inputs("cuda")
    context = PlanContext(key_mask=torch.ones(2, SEQ_LEN, dtype=torch.bool, device="cuda"))
    cache._build_entry.cache_clear()
    state = torch.cuda.get_rng_state()
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (method().plan(*tensors, LAYOUT, context) for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_plans_equal(first, second)
    assert torch.equal(torch.cuda.get_rng_state(), state)
