"""The step adapters and the sharding of a sample."""

import functools

import parallel_draft as draft
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from attnproc.call import Call
from attnproc.parallel import LocalAdapter, SampleShard, StepAdapter, UspAdapter, shard_sample, usp_attention
from tests.parallel.ranks import MESHES, get_error_message, get_groups
from tests.reference import compute_reference, randn


def make_step_arguments(**changes):
    """Return the arguments of `step_view` for a length of 10 and 3 steps, updated with `changes`."""
    return {
        "idx": 2,
        "ttt_length": 3,
        "global_input_ids": torch.arange(10)[None],
        "attention_mask": torch.ones(1, 10),
        "loss_mask": randn(1, 10, 1, seed=1),
        "position_ids": torch.arange(14)[None],
        "hidden_states": randn(1, 10, 4, seed=2),
        "target_p_padded": randn(2, 13, 5, seed=3),
        "position_mask": randn(1, 10, 1, seed=4),
        "seq_length": 10,
    } | changes


def make_sample(seq_len):
    ids = torch.arange(1, seq_len + 1)[None]
    features = ids[..., None].repeat(1, 1, 2)
    return {
        "input_ids": ids,
        "hidden_states": features * 2.0,
        "target": features * 3.0,
        "loss_mask": torch.ones(1, seq_len, 1),
    }


def test_local_step_view_slices_only_the_teacher_distribution():
    arguments = make_step_arguments(attention_mask=torch.ones(1, 1, 10, 10))
    state = LocalAdapter().step_view(**arguments)
    assert state.input_ids is arguments["global_input_ids"]
    for name in ("hidden_states", "position_ids", "attention_mask", "position_mask", "loss_mask"):
        assert getattr(state, name) is arguments[name]
    assert torch.equal(state.target_p, arguments["target_p_padded"][:, 2:12])
    assert state.target_p.is_contiguous()


def test_base_adapter_has_identity_reductions_and_no_step_view():
    adapter, x, y = StepAdapter(), torch.tensor(2.0), torch.tensor(0.0)
    assert adapter.reduce_loss(x) is x
    assert adapter.reduce_metrics(local_correct=x, local_denom=y) == (x, y)
    assert adapter.reduce_token_loss(local_sum=y, local_count=y) == 0
    with pytest.raises(NotImplementedError):
        adapter.step_view(**make_step_arguments())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("idx", 3),
        ("idx", -1),
        ("ttt_length", 0),
        ("global_input_ids", torch.zeros(1, 9)),
        ("hidden_states", torch.zeros(1, 7, 4)),
        ("loss_mask", torch.zeros(10)),
        ("position_mask", torch.zeros(1, 11, 1)),
        ("target_p_padded", torch.zeros(1, 11, 5)),
    ],
)
def test_step_view_names_the_invalid_argument(name, value):
    assert get_error_message(LocalAdapter().step_view, **make_step_arguments(**{name: value})).startswith(name)


def check_usp_view():
    adapter, arguments = UspAdapter(get_groups(2, 2).sp, get_groups(2, 2).ulysses), make_step_arguments()
    state = adapter.step_view(**arguments)
    assert torch.equal(state.input_ids, arguments["global_input_ids"][:, :7])
    for name in ("hidden_states", "attention_mask", "position_mask", "loss_mask"):
        assert torch.equal(getattr(state, name), arguments[name][:, :7])
    assert torch.equal(state.position_ids, arguments["position_ids"])
    assert torch.equal(adapter.own_positions(state.position_ids), torch.arange(7)[None] + dist.get_rank() % 2 * 7)
    assert torch.equal(state.target_p, arguments["target_p_padded"][:, 2:9])
    assert (
        adapter.step_view(**make_step_arguments(hidden_states=state.hidden_states)).hidden_states is state.hidden_states
    )

    assert "seq_length=3 and ttt_length=3" in get_error_message(adapter.step_view, **make_step_arguments(seq_length=3))
    assert "position_ids" in get_error_message(
        adapter.step_view, **make_step_arguments(position_ids=torch.arange(7)[None])
    )
    assert "attention_mask" in get_error_message(
        adapter.step_view, **make_step_arguments(attention_mask=torch.ones(1, 10, 10))
    )
    assert "must divide" in get_error_message(UspAdapter, get_groups(2, 2).ulysses, get_groups(2, 2).sp)


def test_usp_step_view_excludes_the_overlap(run_on_ranks):
    run_on_ranks(4, check_usp_view)


def compute_reductions():
    adapter, rank = UspAdapter(get_groups(2, 2).sp, get_groups(2, 2).ulysses), dist.get_rank()
    local = torch.tensor(float(rank), requires_grad=True)
    loss = adapter.reduce_loss(local)
    loss.backward()
    correct, count = adapter.reduce_metrics(local_correct=local, local_denom=torch.tensor(5))
    return [x.item() for x in (local, loss, local.grad, correct, count)]


def test_reductions_are_out_of_place_and_give_each_local_loss_unit_gradient(run_on_ranks):
    assert run_on_ranks(4, compute_reductions) == [[rank, 1.5, 1, 6, 20] for rank in range(4)]


@given(
    seq_len=st.integers(1, 40),
    max_length=st.none() | st.integers(1, 40),
    overlap=st.integers(1, 8),
    ring=st.integers(1, 3),
    ulysses=st.integers(1, 3),
)
def test_shards_are_overlapping_windows(seq_len, max_length, overlap, ring, ulysses):
    sample, world_size, truncated_len = make_sample(seq_len), ring * ulysses, min(seq_len, max_length or seq_len)
    chunk_len = -(-truncated_len // world_size)
    for rank in range(world_size):
        shard = shard_sample(
            **sample,
            ttt_length=overlap,
            rank=rank,
            world_size=world_size,
            ulysses_degree=ulysses,
            max_length=max_length,
        )
        positions = torch.arange(rank * chunk_len, (rank + 1) * chunk_len + overlap)[None]
        ids = (positions + 1) * (positions < truncated_len)
        assert torch.equal(shard.input_ids, ids)
        assert torch.equal(shard.hidden_states[..., 1], ids * 2.0)
        assert torch.equal(shard.target[..., 1], ids * 3.0)
        assert torch.equal(shard.attention_mask, (positions < truncated_len).long())
        assert torch.equal(shard.loss_mask[..., 0], (positions < truncated_len - 1).float())
        assert torch.equal(shard.position_ids, torch.arange(chunk_len * world_size).view(ring, 1, -1)[rank // ulysses])
    assert sample["loss_mask"].all()


@pytest.mark.parametrize(
    ("name", "value"), [("rank", 4), ("ulysses_degree", 3), ("max_length", 0), ("target", torch.zeros(1, 8, 2))]
)
def test_shard_sample_names_the_invalid_argument(name, value):
    valid_arguments = make_sample(9) | {"ttt_length": 2, "rank": 0, "world_size": 4, "ulysses_degree": 2}
    assert get_error_message(shard_sample, **valid_arguments | {name: value}).startswith(name)


def compute_reference_attention(q, k, v, *, key_mask, is_causal, return_lse):
    call = Call(q=q, k=k, v=v, scale=q.shape[-1] ** -0.5, key_mask=key_mask.bool(), is_causal=is_causal)
    return compute_reference(call, q.dtype)


def check_training(shape, seq_len):
    sample = draft.make_teacher_sample(seq_len, seed=1, device="cpu")
    torch.manual_seed(0)
    unsharded_model, sharded_model = (
        draft.DraftModel(compute_reference_attention),
        draft.DraftModel(functools.partial(usp_attention, groups=get_groups(*shape))),
    )
    sharded_model.load_state_dict(unsharded_model.state_dict())
    losses, accuracies = draft.backward_on_ranks(sharded_model, get_groups(*shape), sample)

    sample["loss_mask"][:, -1] = 0
    unsharded = SampleShard(**sample, attention_mask=torch.ones(1, seq_len), position_ids=torch.arange(seq_len)[None])
    expected = draft.compute_unrolled_losses(unsharded_model, LocalAdapter(), unsharded)
    expected[0].mean().backward()
    torch.testing.assert_close((losses, accuracies), expected)
    for sharded_parameter, unsharded_parameter in zip(
        sharded_model.parameters(), unsharded_model.parameters(), strict=True
    ):
        assert unsharded_parameter.grad.abs().max() > 1e-4
        torch.testing.assert_close(sharded_parameter.grad, unsharded_parameter.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("ring", "ulysses"), MESHES)
@pytest.mark.parametrize("seq_len", [64, 61, 5])  # With 5 tokens, the last of four ranks holds only padding.
def test_loss_metrics_and_gradients_match_single_process(run_on_ranks, ring, ulysses, seq_len):
    run_on_ranks(ring * ulysses, check_training, (ring, ulysses), seq_len)
