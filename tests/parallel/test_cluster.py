"""Cluster over a ring, on tensors."""

import math
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from attnproc import Plan, PlanContext, TokenLayout, masks
from attnproc.backends import dispatch
from attnproc.call import Call
from attnproc.kernels.torch import cluster as torch_stages
from attnproc.parallel.cluster import GridPartition
from attnproc.parallel.collectives import all_gather_cat
from attnproc.parallel.exchange import split_evenly
from attnproc.parallel.sparse import attend_sparse
from attnproc.parallel.usp import ShardLengths
from tests.parallel.ranks import get_groups, get_rank_device, parametrize_devices
from tests.reference import MAX_RELATIVE_L2, compute_reference, make_qkv, randn

CLUSTER = masks.Cluster(sparsity=0.7)
# No ring of 2 or 4 splits its grid or its text evenly, and no chunk ends at a block boundary.
UNEVEN_LAYOUT, UNEVEN_SEQ_LEN = TokenLayout((5, 11, 19), prefix=37, suffix=24), 5 * 11 * 19 + 61


class ShardedResult(NamedTuple):
    """One rank's output, its plan, and the range of the whole sequence that it holds."""

    out: torch.Tensor
    plan: Plan | None
    tokens: slice


def attend_sharded(shape, call, layout, generator=CLUSTER, orders=None):
    """Shard the whole sequence's `call` over a mesh of `shape`, and run it with `generator` at `call.precision`."""
    groups, lengths = get_groups(*shape), split_evenly(call.q.shape[1], math.prod(shape))
    start = sum(lengths[: dist.get_rank()])
    tokens = slice(start, start + lengths[dist.get_rank()])
    tensors = {name: x[:, tokens] for name in ("q", "k", "v", "key_mask") if (x := getattr(call, name)) is not None}
    out, plan = attend_sparse(
        replace(call, **tensors), ShardLengths(groups=groups, query_lengths=lengths, key_lengths=lengths), None,
        generator, layout, lambda _, create_plan: create_plan(PlanContext(orders=orders)),
        lambda part: dispatch.dispatch_attention(part, "auto", call.precision)[:2],
    )  # fmt: skip
    return ShardedResult(out, plan, tokens)


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def compute_ring_reference(shape, call, layout, plan):
    """Return the float64 output of the whole sequence under every rank's `plan`, with one softmax for each query.

    Each chunk of keys is padded with masked keys to whole blocks, which makes a rank's plan an ordinary one.
    """
    (ring, ulysses), seq_len, device = shape, call.q.shape[1], call.q.device
    rank_plans = [None] * (ring * ulysses)
    dist.all_gather_object(rank_plans, [x.cpu() for x in (plan.block_mask, plan.query_order, plan.key_order)])
    partition = GridPartition(ring)
    order = partition.get_token_order(layout, seq_len, device)[0, 0]
    lengths = [chunk.length for chunk in partition.get_chunks(layout, seq_len)]
    paddings = [-length % plan.block_size[1] for length in lengths]
    padding_indices = torch.arange(seq_len, seq_len + sum(paddings), device=device).split(paddings)
    k, v = (F.pad(x[:, order], (0, 0, 0, 0, 0, sum(paddings))) for x in (call.k, call.v))
    key_mask = F.pad(call.key_mask[:, order], (0, sum(paddings)))
    outputs = []
    for rank, q in enumerate(call.q[:, order].split(lengths, 1)):
        fields = zip(*rank_plans[rank * ulysses : (rank + 1) * ulysses], strict=True)
        block_mask, query_order, key_order = (torch.cat(field, 1).to(device) for field in fields)
        parts = zip(key_order.split(lengths, 2), padding_indices, strict=True)
        key_order = torch.cat([torch.cat([x, pad.expand(*x.shape[:2], -1)], 2) for x, pad in parts], 2)
        padded_plan = replace(plan, block_mask=block_mask, query_order=query_order, key_order=key_order, trusted=False)
        outputs.append(compute_reference(replace(call, q=q, k=k, v=v, key_mask=key_mask, plan=padded_plan))[0])
    return torch.cat(outputs, 1)[:, order.argsort()]


def measure_errors(shape, precision, needs_grad):
    """Return the relative errors of the output and of any gradients against `compute_ring_reference`."""
    device = get_rank_device()
    q, k, v = make_qkv(2, UNEVEN_SEQ_LEN, 2, 64, num_kv_heads=1, device=device)
    # The chunks' keys have different means, which 8-bit kernels subtract and must add back to the LSE.
    k = k + torch.linspace(-0.5, 0.5, 11 * 19, device=device).repeat(6)[:UNEVEN_SEQ_LEN, None, None].bfloat16()
    key_mask = randn(2, UNEVEN_SEQ_LEN, device=device) > -1
    inputs = [x.requires_grad_(needs_grad) for x in (q, k, v)]
    call = Call(q=q, k=k, v=v, scale=0.125, key_mask=key_mask, precision=precision)
    out, plan, tokens = attend_sharded(shape, call, UNEVEN_LAYOUT)
    references = [x.detach().double().requires_grad_(needs_grad) for x in inputs]
    reference_call = replace(call, q=references[0], k=references[1], v=references[2])
    expected = compute_ring_reference(shape, reference_call, UNEVEN_LAYOUT, plan)
    pairs = [(out, expected[:, tokens])]
    if needs_grad:
        d_out = randn(*q.shape, seed=7, device=device)
        grads = torch.autograd.grad(out, inputs, d_out[:, tokens])
        expected_grads = torch.autograd.grad(expected, references, d_out.double())
        pairs += [(x[:, tokens], y[:, tokens]) for x, y in zip(grads, expected_grads, strict=True)]
    assert not plan.block_mask.all()
    return [compute_relative_error(*pair) for pair in pairs]


@parametrize_devices
@pytest.mark.parametrize(
    ("shape", "precision", "needs_grad"),
    [((2, 1), "full", True), ((2, 1), "int8", False), ((2, 2), "full", False), ((4, 1), "full", True)],
)
def test_output_and_gradients_match_float64_under_the_same_plans(run_on_ranks, device, shape, precision, needs_grad):
    errors = torch.tensor(run_on_ranks(math.prod(shape), measure_errors, shape, precision, needs_grad, device=device))
    assert errors.max() < MAX_RELATIVE_L2.get(precision, 0.01), errors


def check_text_is_exact(layout):
    """With equal target keys the summaries are exact, so only a summarized text key can cause an error."""
    q, k, v = make_qkv(2, UNEVEN_SEQ_LEN, 2, 16, dtype=torch.float32)
    targets, key_mask = slice(layout.prefix, UNEVEN_SEQ_LEN - layout.suffix), randn(2, UNEVEN_SEQ_LEN) > -1
    key_mask[0, targets] = False
    k, v = (x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v))
    call = Call(q=q, k=k, v=v, scale=0.5, key_mask=key_mask)
    out = all_gather_cat(attend_sharded((4, 1), call, layout).out, 1, split_evenly(UNEVEN_SEQ_LEN, 4), dist.group.WORLD)
    errors = (out - compute_reference(call)[0]).abs().amax((0, 2, 3))
    assert errors[targets].max() > 0.01
    errors[targets] = 0
    assert errors.max() < 1e-5

    k[:, targets] = 0.3
    out, _, tokens = attend_sharded((4, 1), call, layout)
    torch.testing.assert_close(out, compute_reference(call)[0][:, tokens].float())


@pytest.mark.parametrize("layout", [UNEVEN_LAYOUT, TokenLayout(prefix=3), TokenLayout(suffix=300)])
def test_text_queries_and_keys_are_exact_and_masked_keys_have_no_effect(run_on_ranks, layout):
    run_on_ranks(4, check_text_is_exact, layout)


def check_equals_dense(layout, seq_len, sparsity):
    q, k, v = make_qkv(1, seq_len, 2, 16, dtype=torch.float32)
    call = Call(q=q, k=k, v=v, scale=0.25)
    out, _, tokens = attend_sharded((4, 1), call, layout, masks.Cluster(sparsity))
    torch.testing.assert_close(out, compute_reference(call)[0][:, tokens].float())


@pytest.mark.parametrize(
    ("layout", "seq_len", "sparsity"),
    [(UNEVEN_LAYOUT, UNEVEN_SEQ_LEN, 0), (TokenLayout((1, 1, 3), 6), 9, 0.9), (TokenLayout((1, 2, 2)), 4, 0.9)],
)
def test_sparsity_zero_and_tiny_grids_equal_dense_attention(run_on_ranks, layout, seq_len, sparsity):
    run_on_ranks(4, check_equals_dense, layout, seq_len, sparsity)


def check_shared_orders():
    first, second = (
        Call(q=q, k=k, v=v, scale=0.25)
        for q, k, v in (make_qkv(1, UNEVEN_SEQ_LEN, 2, 16, seed=seed, dtype=torch.float32) for seed in (0, 1))
    )
    out, plan, _ = attend_sharded((2, 1), first, UNEVEN_LAYOUT)
    orders = plan.query_order, plan.key_order
    with mock.patch.object(torch_stages, "sort_tokens", side_effect=AssertionError("the tokens were sorted again")):
        assert torch.equal(attend_sharded((2, 1), first, UNEVEN_LAYOUT, orders=orders).out, out)
        second_plan = attend_sharded((2, 1), second, UNEVEN_LAYOUT, orders=orders).plan
    assert torch.equal(second_plan.query_order, orders[0]) and torch.equal(second_plan.key_order, orders[1])
    assert not torch.equal(second_plan.block_mask, plan.block_mask)


def test_shared_orders_replace_the_sort_but_not_the_selection(run_on_ranks):
    run_on_ranks(2, check_shared_orders)


def get_density_by_chunk():
    """Return this rank's density against each chunk of keys, if all queries attend to the keys of chunk 2.

    Those keys differ from the others only in their mean, which each rank subtracts before it sends its statistics.
    """
    q, k, v = make_qkv(1, 2048, 2, 16, dtype=torch.float32)
    q[..., 0] += 4
    k[:, 1024:1536, :, 0] += 8
    plan = attend_sharded((4, 1), Call(q=q, k=k, v=v, scale=0.25), TokenLayout(), masks.Cluster(0.875)).plan
    return [x.float().mean().item() for x in plan.block_mask.chunk(4, 3)]


def test_each_rank_spends_its_budget_on_the_chunk_that_gets_the_attention(run_on_ranks):
    assert run_on_ranks(4, get_density_by_chunk) == [[0, 0, 0.5, 0]] * 4


def measure_error_of_diagonal_head():
    """Return the relative error if each query attends almost only to the key of the same token."""
    q, _, v = make_qkv(1, 1024, 1, 64, dtype=torch.float32)
    call = Call(q=q, k=q, v=v, scale=0.25)
    out, _, tokens = attend_sharded((2, 1), call, TokenLayout((4, 16, 16)), masks.Cluster(0.5))
    return compute_relative_error(out, compute_reference(call)[0][:, tokens])


def test_every_rank_keeps_the_diagonal_of_its_own_chunk(run_on_ranks):
    assert max(run_on_ranks(2, measure_error_of_diagonal_head)) < 0.05


@given(
    grid=st.tuples(*[st.integers(1, 12)] * 3),
    prefix=st.integers(0, 20),
    suffix=st.integers(0, 20),
    num_chunks=st.integers(2, 8),
)
def test_chunks_are_slices_of_the_grid_followed_by_equal_parts_of_the_text(grid, prefix, suffix, num_chunks):
    layout, num_targets, partition = TokenLayout(grid, prefix, suffix), math.prod(grid), GridPartition(num_chunks)
    seq_len = prefix + num_targets + suffix
    chunks, order = (
        partition.get_chunks(layout, seq_len),
        partition.get_token_order(layout, seq_len, torch.device("cpu")),
    )
    assert sorted(order[0, 0].tolist()) == list(range(seq_len))
    assert tuple(chunk.num_text for chunk in chunks) == split_evenly(prefix + suffix, num_chunks)
    coordinates = torch.cartesian_prod(*map(torch.arange, grid))
    for chunk, tokens in zip(chunks, (order[0, 0] - prefix).split([x.length for x in chunks]), strict=True):
        assert ((tokens >= 0) & (tokens < num_targets)).tolist() == [True] * chunk.num_targets + [
            False
        ] * chunk.num_text
        assert (chunk.grid is None) == (max(grid) < num_chunks)
        if chunk.grid is not None:
            offsets = coordinates[tokens[: chunk.num_targets]] - coordinates[tokens[0]]
            assert torch.equal(offsets, torch.cartesian_prod(*map(torch.arange, chunk.grid)))


@pytest.mark.parametrize(
    ("grid", "num_chunks", "expected"),
    [((21, 45, 80), 4, (21, 12, 80)), ((21, 30, 52), 13, (21, 30, 4)), ((32, 3, 3), 4, (8, 3, 3))],
)
def test_grid_is_split_between_rows_unless_that_is_uneven(grid, num_chunks, expected):
    assert GridPartition(num_chunks).get_chunks(TokenLayout(grid), math.prod(grid))[0].grid == expected
