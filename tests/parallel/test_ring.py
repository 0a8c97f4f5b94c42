"""Ring attention's computation in a single process on the device's kernels, and the collectives on NCCL."""

import os
import weakref
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

from attnproc import TokenLayout, tensor_checks
from attnproc.backends import dispatch
from attnproc.backends.base import get_compute_capability
from attnproc.call import Call
from attnproc.masks import RainFusion, cache
from attnproc.parallel import UspAdapter, groups_from_mesh, merge_attention, sparse, usp_attention
from attnproc.parallel.collectives import send_to_next_rank
from attnproc.parallel.exchange import AllToAllPlan, chunk_to_shard, shard_to_chunk
from attnproc.parallel.ring import RingRank
from attnproc.parallel.sparse import split_at_block_boundaries
from attnproc.plan import Plan
from tests.parallel.ranks import parametrize_devices
from tests.reference import assert_matches, compute_reference, make_qkv, randn


def iterate_ring_ranks(call, chunk_lengths, backend="auto"):
    """Yield each rank's `RingRank`, with the key and value chunks in the order in which it would receive them."""
    qs, ks, vs = (x.split(list(chunk_lengths), 1) for x in (call.q, call.k, call.v))
    for rank, q in enumerate(qs):
        chunk_indices = [(rank - step) % len(chunk_lengths) for step in range(len(chunk_lengths))]
        plan = call.plan and sparse.slice_plan_rows(call.plan, chunk_lengths, rank)
        ring = RingRank(
            call=replace(call, q=q, k=ks[rank], v=vs[rank], plan=plan), chunk_lengths=chunk_lengths, rank=rank,
            run_attention=lambda part: dispatch.dispatch_attention(part, backend, call.precision)[:2],
        )  # fmt: skip
        yield ring, [(chunk_index, ks[chunk_index], vs[chunk_index]) for chunk_index in chunk_indices]


@parametrize_devices
@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_merged_chunks_match_unsharded_reference(device, precision, is_sparse):
    backend = (
        "torch" if device == "cpu" else "hopper" if get_compute_capability(torch.device(device)) == 90 else "triton"
    )
    seq_len, chunk_lengths = 1400, split_at_block_boundaries(1400, 3)
    q, k, v = make_qkv(2, seq_len, 2, 128, device=device)
    # Each chunk's keys have a different mean, which 8-bit kernels subtract and must add back to the LSE.
    k = torch.cat(
        [part + offset for part, offset in zip(k.split(list(chunk_lengths), 1), (0.5, 0, -0.5), strict=True)], 1
    )
    q, k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (q, k, v))  # The all-to-all's strides.
    key_mask = randn(2, seq_len, device=device) > -1
    key_mask[1, : chunk_lengths[0]] = False
    block_mask = randn(2, 2, 11, 11, seed=5, device=device) > 0.3
    block_mask[:, :, 2] = False
    plan = Plan(block_mask=block_mask) if is_sparse else None
    call = Call(q=q, k=k, v=v, scale=128**-0.5, key_mask=key_mask, plan=plan, precision=precision)
    outs, lses = zip(
        *(ring.attend(kv_chunks) for ring, kv_chunks in iterate_ring_ranks(call, chunk_lengths, backend)), strict=True
    )
    assert_matches(call, torch.cat(outs, 1).to(q.dtype), torch.cat(lses, 2))


@parametrize_devices
def test_causal_chunk_gradients_sum_to_reference_gradients(device):
    chunk_lengths = (128, 128)
    inputs = [x.requires_grad_() for x in make_qkv(1, 256, 2, 64, device=device)]
    call = Call(q=inputs[0], k=inputs[1], v=inputs[2], scale=0.125, is_causal=True)
    d_out = randn(1, 256, 2, 64, seed=4, device=device)
    totals = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
    for ring, kv_chunks in iterate_ring_ranks(call, chunk_lengths):
        out, lse = ring.attend(kv_chunks)
        for kv_chunk in kv_chunks:
            merged_grads = d_out.chunk(2, 1)[ring.rank], torch.zeros_like(lse)
            terms = ring.compute_chunk_gradients(kv_chunk, (out.float(), lse), merged_grads)
            for total, term, chunk in zip(totals, terms, (ring.rank, kv_chunk[0], kv_chunk[0]), strict=True):
                total.chunk(2, 1)[chunk].add_(term)
    assert_gradients_accurate(call, totals, d_out)


def assert_gradients_accurate(call, grads, d_out):
    """Assert that the error against float64 is at most twice that of PyTorch code in the input dtype."""
    q, k, v = (x.detach().double().requires_grad_() for x in (call.q, call.k, call.v))
    expected_grads, baseline_grads = (
        torch.autograd.grad(compute_reference(replace(call, q=q, k=k, v=v), dtype)[0], (q, k, v), d_out.to(dtype))
        for dtype in (torch.float64, call.q.dtype)
    )
    for grad, expected, baseline in zip(grads, expected_grads, baseline_grads, strict=True):
        assert (grad - expected).abs().max() <= 2 * (baseline - expected).abs().max()


@given(split_index=st.integers(1, 11), masked_count=st.integers(0, 12), seed=st.integers(0, 99))
def test_merge_and_its_gradients_equal_one_softmax(split_index, masked_count, seed):
    q, k, v = inputs = [x.requires_grad_() for x in make_qkv(1, 5, 2, 4, kv_seq_len=12, seed=seed, dtype=torch.float64)]
    key_mask = torch.arange(12)[None] >= masked_count

    def attend_to_keys(keys):
        return compute_reference(Call(q=q, k=k[:, keys], v=v[:, keys], scale=1.0, key_mask=key_mask[:, keys]))

    merged, expected = (
        merge_attention(*attend_to_keys(slice(split_index)), *attend_to_keys(slice(split_index, None))),
        attend_to_keys(slice(None)),
    )
    torch.testing.assert_close(merged, expected)
    losses = (out.sin().sum() + lse.nan_to_num(neginf=0).sum() for out, lse in (merged, expected))
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


def test_merge_rejects_transposed_lse():
    out, lse = torch.zeros(1, 5, 2, 4), torch.zeros(1, 5, 2)
    with pytest.raises(ValueError, match=r"LSEs \[batch, num_heads, query_len\]"):
        merge_attention(out, lse, out, lse)


@given(seq_len=st.integers(1, 200_000), ring=st.integers(1, 16))
def test_chunks_cover_the_sequence_in_whole_blocks(seq_len, ring):
    chunk_lengths = split_at_block_boundaries(seq_len, ring)
    assert (len(chunk_lengths), sum(chunk_lengths)) == (ring, seq_len)
    assert all(sum(chunk_lengths[:n]) % 256 == 0 or sum(chunk_lengths[:n]) == seq_len for n in range(ring))
    assert max(chunk_lengths) - min(chunk_lengths) < 512


@pytest.fixture
def nccl_groups():
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo"):
        device = torch.device("cuda", torch.cuda.current_device())
        dist.init_process_group("nccl", None, timedelta(seconds=60), 1, 0, dist.HashStore(), device_id=device)
        try:
            yield groups_from_mesh(init_device_mesh("cuda", (1, 1), mesh_dim_names=("ring", "ulysses")))
        finally:
            dist.destroy_process_group()


@pytest.mark.gpu
def test_collectives_and_usp_attention_run_on_single_nccl_rank(nccl_groups):
    q, k, v = make_qkv(2, 700, 4, 128, num_kv_heads=2, device="cuda")
    call = Call(q=q, k=k, v=v, scale=128**-0.5, key_mask=randn(2, 700, device="cuda") > -1)
    for precision in ("full", "int8"):
        result = usp_attention(q, k, v, nccl_groups, key_mask=call.key_mask, precision=precision, return_lse=True)
        assert_matches(replace(call, precision=precision), *result)

    inputs, d_out = [x.clone().requires_grad_() for x in (q, k, v)], randn(*q.shape, seed=4, device="cuda")
    grads = torch.autograd.grad(usp_attention(*inputs, nccl_groups, is_causal=True), inputs, d_out)
    assert_gradients_accurate(replace(call, key_mask=None, is_causal=True), grads, d_out)

    # A single rank normally skips communication, so exercise the collectives by sending to itself.
    positions = torch.randperm(700, generator=torch.Generator().manual_seed(0))
    exchange = AllToAllPlan.from_positions([positions], (700,), 0)
    exchange = replace(exchange, send_order=exchange.send_order.cuda())
    chunk = shard_to_chunk(q, exchange, nccl_groups.sp)
    assert torch.equal(chunk[:, positions], q)
    assert torch.equal(chunk_to_shard(chunk, 4, exchange, nccl_groups.sp), q)
    with send_to_next_rank((k, v), 700, nccl_groups.ring) as received:
        pass
    torch.testing.assert_close(received, [k, v], atol=0, rtol=0)
    assert UspAdapter(nccl_groups.sp, nccl_groups.ulysses).reduce_loss(torch.tensor(3.0, device="cuda")) == 3


def test_exchange_indices_read_during_graph_capture_are_never_evicted(monkeypatch):
    def get_exchange_plan(frames):
        order_source, seq_len = (RainFusion(), TokenLayout((frames, 8, 16))), 128 * frames
        return sparse._get_exchange_plan(torch.device("cpu"), ((seq_len // 2,) * 2,), (seq_len, 0), 0, order_source)

    monkeypatch.setattr(cache, "_captured_tensors", {})
    eager, captured = (weakref.ref(get_exchange_plan(frames).send_order) for frames in (8, 9))
    with monkeypatch.context() as patch:
        patch.setattr(tensor_checks, "is_capturing", lambda device: True)
        assert get_exchange_plan(9).send_order is captured()
        with pytest.raises(RuntimeError, match="run the call once"):
            get_exchange_plan(10)
    for frames in range(11, 11 + cache.MAX_CACHE_ENTRIES):
        get_exchange_plan(frames)
    assert eager() is None and captured() is not None
