"""SLA and Cluster where queries and keys differ in number or in layout."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc import PlanContext, TokenLayout
from attnproc.call import Call
from attnproc.masks import SLA, SVG, Cluster, Neighborhood, Radial, RainFusion, extra_keys
from tests.backends.cases import clear_selection_cache, parametrize_targets, target  # noqa: F401
from tests.reference import assert_matches, compute_reference, make_qkv

# ruff: noqa: F811

parametrize_methods = pytest.mark.parametrize("method", [SLA, Cluster])
# (prefix, target tokens, suffix)
segment_lengths = st.tuples(st.sampled_from([0, 7, 70]), st.integers(1, 500), st.sampled_from([0, 9]))


def expand_to_token_mask(plan, num_queries, num_keys):
    """Return which pairs the plan computes exactly: bool [batch, heads, queries, keys] in the original order."""
    mask = plan.block_mask.bool().repeat_interleave(plan.block_size[0], 2).repeat_interleave(plan.block_size[1], 3)
    mask = mask[:, :, :num_queries, :num_keys]
    if plan.query_order is not None:
        mask = mask.take_along_dim(plan.query_order.argsort()[..., None], 2)
    return mask if plan.key_order is None else mask.take_along_dim(plan.key_order.argsort()[:, :, None], 3)


@parametrize_methods
@given(
    query_lengths=segment_lengths,
    key_lengths=segment_lengths,
    block_size=st.sampled_from([(64, 64), (128, 64), (64, 256)]),
)
def test_text_of_each_layout_is_exact(method, query_lengths, key_lengths, block_size):
    q, k, v = make_qkv(1, sum(query_lengths), 2, 8, kv_seq_len=sum(key_lengths), num_kv_heads=1)
    layout, key_layout = (TokenLayout(None, x[0], x[2]) for x in (query_lengths, key_lengths))
    plan = method(0.9, block_size).plan(q, k, v, layout, PlanContext(key_layout=key_layout))
    plan.check_shapes(q, k)
    for order in (plan.query_order, plan.key_order):
        assert order is None or (order.sort().values == torch.arange(order.shape[2])).all()
    exact = expand_to_token_mask(plan, sum(query_lengths), sum(key_lengths))
    for token_mask, (prefix, num_targets, _) in ((exact, query_lengths), (exact.mT, key_lengths)):
        assert token_mask[:, :, :prefix].all() and token_mask[:, :, prefix + num_targets :].all()


@parametrize_methods
@pytest.mark.parametrize(("num_queries", "num_keys"), [(256, 1280), (1280, 256)])
def test_high_attention_blocks_are_selected_regardless_of_masked_keys(method, num_queries, num_keys):
    q, k, v = make_qkv(1, num_queries, 2, 16, kv_seq_len=num_keys, dtype=torch.float32)
    for x in (q, k):  # Four clusters, each a quarter of the sequence.
        x += 5 * torch.eye(16)[torch.arange(x.shape[1]) * 4 // x.shape[1], None]
    key_mask = torch.arange(num_keys)[None] % 50 > 0
    context = PlanContext(key_mask=key_mask, key_layout=TokenLayout())
    plan = method(0.5, (64, 64)).plan(q, k, v, TokenLayout(), context)
    assert plan.density == 0.5
    exact = compute_reference(Call(q=q, k=k, v=v, scale=0.25, key_mask=key_mask))[0]
    plans = plan, replace(plan, block_mask=1 - plan.block_mask)
    error, inverted_error = ((attnproc.sparse_attention(q, k, v, x, key_mask=key_mask) - exact).norm() for x in plans)
    assert error < inverted_error / 4
    k, v = (x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v))
    assert torch.equal(method(0.5, (64, 64)).plan(q, k, v, TokenLayout(), context).block_mask, plan.block_mask)


@pytest.mark.parametrize("method", [SVG, RainFusion, Neighborhood, Radial])
@pytest.mark.parametrize(("num_before", "num_after"), [(70, 0), (0, 5), (3, 130)])
def test_square_methods_keep_their_mask_and_all_extra_keys(method, num_before, num_after):
    layout, generator = TokenLayout((6, 8, 12), 7, 2), method(block_size=(64, 64))
    q, k, v = make_qkv(2, 585, 2, 8, kv_seq_len=num_before + 585 + num_after)
    key_mask, shared = (torch.arange(k.shape[1]) % 9 > 0).expand(2, -1), slice(num_before, num_before + 585)
    context = PlanContext(key_mask=key_mask, key_layout=TokenLayout(layout.grid, 7 + num_before, 2 + num_after))
    plan = extra_keys.plan_with_extra_keys(generator, q, k, v, layout, context)
    plan.check_shapes(q, k)
    square_plan = generator.plan(q, k[:, shared], v[:, shared], layout, PlanContext(key_mask=key_mask[:, shared]))
    exact = expand_to_token_mask(plan, 585, k.shape[1])
    assert torch.equal(exact[..., shared], expand_to_token_mask(square_plan, 585, 585))
    assert exact[..., :num_before].all() and exact[..., shared.stop :].all()


def test_mismatched_or_unsupported_key_layout_raises():
    q, k, v = make_qkv(1, 130, 2, 8)
    with pytest.raises(ValueError, match="does not describe"):
        Cluster().plan(q, k, v, TokenLayout(), PlanContext(key_layout=TokenLayout((2, 2, 2))))
    with pytest.raises(ValueError, match="one layout"):
        SVG().plan(q, k, v, TokenLayout((2, 8, 8), 2), PlanContext(key_layout=TokenLayout((2, 8, 8), 0, 2)))


@parametrize_targets(lambda target: target.kind == "sparse" and target.name in ("torch", "triton", "hopper", "mma"))
@parametrize_methods
def test_builtin_backends_match_reference_on_rectangular_plans(target, method):
    q, k, v = target.make_qkv(1, 300, kv_seq_len=1100, num_kv_heads=1)
    context = PlanContext(key_layout=TokenLayout(prefix=77))
    plan = method(0.8).plan(q, k, v, TokenLayout(suffix=9), context)
    assert plan.density < 0.8
    target.run_and_check(target.make_call(q, k, v, plan=plan))


@pytest.mark.gpu
@parametrize_methods
@pytest.mark.parametrize(("num_queries", "num_keys"), [(1560, 4700), (3000, 700)])
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_gpu_plan_needs_no_synchronization_and_matches_reference(method, num_queries, num_keys, backend):
    q, k, v = make_qkv(2, num_queries, 4, 128, kv_seq_len=num_keys, num_kv_heads=2, device="cuda")
    key_mask = (torch.arange(num_keys, device="cuda") % 50 > 0).expand(2, -1)
    arguments = q, k, v, TokenLayout(suffix=9), PlanContext(key_mask=key_mask, key_layout=TokenLayout(prefix=77))
    method(0.8).plan(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        plan = method(0.8).plan(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    exact = expand_to_token_mask(plan, num_queries, num_keys)
    assert exact[:, :, -9:].all() and exact[..., :77].all() and plan.density < 0.6
    out = attnproc.sparse_attention(q, k, v, plan, key_mask=key_mask, backend=backend, precision="full")
    assert_matches(Call(q=q, k=k, v=v, scale=128**-0.5, key_mask=key_mask, plan=plan), out)
