"""`usp_attention` on real ranks against float64 on the whole sequence."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from attnproc import BackendError
from attnproc.backends import dispatch
from attnproc.call import Call
from attnproc.parallel import groups_from_mesh, ring, usp_attention
from attnproc.parallel.collectives import all_gather_cat
from attnproc.parallel.exchange import split_evenly
from attnproc.parallel.usp import ShardLengths, attend_dense
from tests.parallel.ranks import MESHES, get_error_message, get_groups
from tests.reference import assert_matches, compute_reference, make_qkv, randn

parametrize_meshes = pytest.mark.parametrize(("ring", "ulysses"), MESHES)


def get_local_shard(x, lengths, dim=1):
    return None if x is None else x.split(list(lengths), dim)[dist.get_rank()]


def make_key_mask(batch, seq_len):
    """Return scattered padding. Sample 0 also masks its first half, which empties whole chunks and causal rows."""
    mask = randn(batch, seq_len, seed=9) > -0.5
    mask[0, : seq_len // 2] = False
    return mask


def check_gradients(shape, lengths, num_heads, num_kv_heads, is_causal, masked, return_lse, wrap=None):
    """Assert that this rank's output, LSE and gradients match float64, and that its inputs are unchanged."""
    seq_len = sum(lengths)
    full_inputs = [
        x.requires_grad_() for x in make_qkv(2, seq_len, num_heads, 8, num_kv_heads=num_kv_heads, dtype=torch.float64)
    ]
    key_mask = make_key_mask(2, seq_len) if masked else None
    out, lse = compute_reference(
        Call(q=full_inputs[0], k=full_inputs[1], v=full_inputs[2], scale=0.3, key_mask=key_mask, is_causal=is_causal)
    )
    d_out, d_lse = (randn(*x.shape, seed=7, dtype=torch.float64) for x in (out, lse))

    def compute_loss(out, lse, d_out, d_lse):
        return (out * d_out).sum() + (0 if lse is None else (lse.nan_to_num(neginf=0) * d_lse).sum())

    expected = torch.autograd.grad(compute_loss(out, lse if return_lse else None, d_out, d_lse), full_inputs)
    local = [get_local_shard(x.detach(), lengths).clone().requires_grad_() for x in full_inputs]
    attend = functools.partial(
        usp_attention,
        is_causal=is_causal,
        key_mask=get_local_shard(key_mask, lengths),
        scale=0.3,
        return_lse=return_lse,
    )
    result = (attend if wrap is None else functools.partial(wrap, attend))(*local, get_groups(*shape))
    local_out, local_lse = result if return_lse else (result, None)
    compute_loss(local_out, local_lse, get_local_shard(d_out, lengths), get_local_shard(d_lse, lengths, 2)).backward()

    assert_close = functools.partial(torch.testing.assert_close, atol=2e-6, rtol=2e-6)  # An LSE is fp32.
    assert_close(local_out, get_local_shard(out, lengths))
    if return_lse:
        assert_close(local_lse, get_local_shard(lse, lengths, 2).float())
    for x, full_input, grad in zip(local, full_inputs, expected, strict=True):
        assert_close(x.grad, get_local_shard(grad, lengths))
        assert torch.equal(x, get_local_shard(full_input, lengths))


@parametrize_meshes
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_output_and_gradients_match_float64(run_on_ranks, ring, ulysses, is_causal, masked):
    world_size = ring * ulysses
    run_on_ranks(world_size, check_gradients, (ring, ulysses), [24] * world_size, 4, 4, is_causal, masked, False)


@parametrize_meshes
@given(data=st.data())
def test_random_shard_lengths_and_head_counts_match_float64(run_on_ranks, ring, ulysses, data):
    world_size = ring * ulysses
    lengths = data.draw(st.lists(st.integers(0, 40), min_size=world_size, max_size=world_size).filter(sum))
    num_heads, num_kv_heads = data.draw(st.sampled_from([(2, 2), (3, 3), (3, 1), (4, 1), (4, 2), (6, 3), (5, 5)]))
    flags = data.draw(st.tuples(st.booleans(), st.booleans(), st.booleans()))
    run_on_ranks(world_size, check_gradients, (ring, ulysses), lengths, num_heads, num_kv_heads, *flags)


def test_gradients_match_under_activation_checkpointing(run_on_ranks):
    wrap = functools.partial(checkpoint, use_reentrant=False)
    run_on_ranks(4, check_gradients, (2, 2), [16] * 4, 4, 2, True, True, True, wrap)


@torch.inference_mode()
def check_precision(shape, precision):
    """The ranks' keys have different means, so an LSE that is not corrected for centering gives wrong weights."""
    lengths = split_evenly(512, dist.get_world_size())
    q, k, v = make_qkv(1, 512, 2, 64)
    k = k + torch.linspace(-0.5, 0.5, 512).view(-1, 1, 1).bfloat16()
    local = (get_local_shard(x, lengths) for x in (q, k, v))
    out, lse = usp_attention(*local, get_groups(*shape), precision=precision, lengths=lengths, return_lse=True)
    assert out.dtype == torch.bfloat16
    out, lse = (all_gather_cat(x, dim, lengths, get_groups(*shape).sp) for x, dim in ((out, 1), (lse, 2)))
    assert_matches(Call(q=q, k=k, v=v, scale=0.125, precision=precision), out, lse)


@pytest.mark.parametrize("precision", ["full", "int8", "fp8"])
@pytest.mark.parametrize("shape", [(2, 2), (4, 1)])
def test_merge_is_correct_with_key_centering(run_on_ranks, shape, precision):
    run_on_ranks(4, check_precision, shape, precision)


def check_cross_attention_with_a_bias(shape):
    world_size = dist.get_world_size()
    shards = ShardLengths(
        groups=get_groups(*shape), query_lengths=split_evenly(50, world_size), key_lengths=split_evenly(11, world_size)
    )
    q, k, v = make_qkv(2, 50, 3, 8, kv_seq_len=11, dtype=torch.float32)
    call = Call(q=q, k=k, v=v, scale=0.3, mask=randn(2, 3, 1, 11, dtype=torch.float32))
    local = replace(
        call, q=get_local_shard(q, shards.query_lengths), k=get_local_shard(k, shards.key_lengths),
        v=get_local_shard(v, shards.key_lengths), mask=get_local_shard(call.mask, shards.key_lengths, 3),
    )  # fmt: skip
    out, _ = attend_dense(local, shards, lambda part: dispatch.dispatch_attention(part)[:2])
    torch.testing.assert_close(out, get_local_shard(compute_reference(call)[0], shards.query_lengths).float())
    per_query = replace(local, mask=local.mask.expand(-1, -1, local.q.shape[1], -1))
    assert "same for every query" in get_error_message(attend_dense, per_query, shards, None)


@parametrize_meshes
def test_cross_attention_with_per_head_bias_matches_float64(run_on_ranks, ring, ulysses):
    run_on_ranks(ring * ulysses, check_cross_attention_with_a_bias, (ring, ulysses))


def record_ring_events():
    events, start_transfer, run = [], dist.batch_isend_irecv, dispatch.dispatch_attention

    def record_transfer(operations):
        events.append("start")
        transfers = start_transfer(operations)
        return [mock.Mock(wait=lambda: (events.append("wait"), [transfer.wait() for transfer in transfers]))]

    def record_compute(*args):
        events.append("compute")
        return run(*args)

    with (
        mock.patch.object(dist, "batch_isend_irecv", record_transfer),
        mock.patch.object(dispatch, "dispatch_attention", record_compute),
    ):
        usp_attention(*make_qkv(1, 8, 2, 8), get_groups(4, 1))
    return events


def test_next_chunk_transfer_overlaps_computation(run_on_ranks):
    assert run_on_ranks(4, record_ring_events) == [["start", "compute", "wait"] * 3 + ["compute"]] * 4


def get_invalid_call_error(name):
    """Make the invalid call `name` on a 2 x 2 mesh, and return this rank's error message."""
    is_rank_1, groups = dist.get_rank() == 1, get_groups(2, 2)
    q, k, v = make_qkv(1, 8, 4, 8, dtype=torch.float32)
    tensors, options = {
        "too few heads": (make_qkv(1, 8, 1, 8), {}),
        "heads differ": (make_qkv(1, 8, 2 if is_rank_1 else 4, 8), {}),
        "dtype differs": (make_qkv(1, 8, 4, 8, dtype=torch.float16 if is_rank_1 else torch.bfloat16), {}),
        "key_mask on one rank": ((q, k, v), {"key_mask": torch.ones(1, 8, dtype=torch.bool) if is_rank_1 else None}),
        "requires_grad on one rank": ((q.clone().requires_grad_(is_rank_1), k, v), {}),
        "invalid key_mask on one rank": (
            (q, k, v),
            {"key_mask": torch.ones(1, 9 if is_rank_1 else 8, dtype=torch.bool)},
        ),
        "causal cross": (make_qkv(1, 8, 4, 8, kv_seq_len=9 if is_rank_1 else 8), {"is_causal": True}),
        "lengths": ((q, k, v), {"lengths": [8, 8]}),
        "backend": ((q, k, v), {"backend": "_native_math"}),
    }[name]
    message = get_error_message(usp_attention, *tensors, groups, **options, error_type=(ValueError, BackendError))
    check_gradients((2, 2), [4] * 4, 2, 2, True, False, False)  # The groups must remain usable.
    return message


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("too few heads", "1 heads cannot be split over 2 Ulysses ranks"),
        ("heads differ", "differ in: num_heads, num_kv_heads"),
        ("dtype differs", "differ in: dtype"),
        ("key_mask on one rank", "whether there is a key_mask"),
        ("requires_grad on one rank", "need gradients"),
        ("causal cross", "as many queries as keys"),
        ("lengths", "lengths must be 4 integers"),
        ("backend", "LSE"),
    ],
)
def test_every_rank_raises_the_same_error(run_on_ranks, name, expected_text):
    (message,) = set(run_on_ranks(4, get_invalid_call_error, name))
    assert expected_text in message


def test_invalid_arguments_on_one_rank_raise_on_all_ranks(run_on_ranks):
    messages = run_on_ranks(4, get_invalid_call_error, "invalid key_mask on one rank")
    assert "key_mask must be" in messages.pop(1)
    assert all("invalid arguments on ranks [1]" in message for message in messages)


def get_detached_lse_error():
    q, k, v = (x.requires_grad_() for x in make_qkv(1, 8, 2, 8))

    def run(call):
        out, lse, *_ = dispatch.dispatch_attention(call)
        return out, lse.detach()

    call = Call(q=q, k=k, v=v, scale=1.0)
    return get_error_message(ring.ring_attention, call, (8, 8), get_groups(2, 1).ring, run, error_type=BackendError)


def test_ring_rejects_non_differentiable_lse_in_training(run_on_ranks):
    assert all("differentiable LSE" in message for message in run_on_ranks(2, get_detached_lse_error))


def get_group_ranks_or_error(shape, names):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    try:
        groups = groups_from_mesh(mesh)
    except ValueError as error:
        return str(error)
    return [dist.get_process_group_ranks(group) for group in (groups.sp, groups.ring, groups.ulysses)]


def test_groups_ignore_other_mesh_dimensions(run_on_ranks):
    assert run_on_ranks(4, get_group_ranks_or_error, (2, 1, 2), ("data", "ring", "ulysses"))[3] == [[2, 3], [3], [2, 3]]
    assert run_on_ranks(4, get_group_ranks_or_error, (2, 1, 2), ("ring", "ulysses", "data"))[3] == [[1, 3], [1, 3], [3]]


def test_invalid_meshes_are_rejected(run_on_ranks):
    assert all(
        "'ring' before 'ulysses'" in text
        for text in run_on_ranks(4, get_group_ranks_or_error, (2, 2), ("ulysses", "ring"))
    )
    assert all("needs two dimensions" in text for text in run_on_ranks(2, get_group_ranks_or_error, (2,), ("ring",)))
