"""`varlen_attention` against one masked call over all packed sequences."""

import itertools

import pytest
import torch

import attnproc
from attnproc.ops import varlen
from tests.backends import vendor_fakes
from tests.backends.cases import clear_selection_cache, install_fake_backend, parametrize_targets, target  # noqa: F401
from tests.kernels.cases import make_call
from tests.reference import compute_reference, make_qkv

# ruff: noqa: F811


def make_offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device)


def make_packed_qkv(query_lengths, key_lengths, head_dim=128, **options):
    return [
        x[0]
        for x in make_qkv(1, sum(query_lengths), 2, head_dim, kv_seq_len=sum(key_lengths), num_kv_heads=1, **options)
    ]


def make_block_diagonal_call(q, k, v, query_lengths, key_lengths, is_causal=False, **options):
    blocks = [torch.ones(n, m).tril(0 if is_causal else m) for n, m in zip(query_lengths, key_lengths, strict=True)]
    return make_call(q[None], k[None], v[None], mask=torch.block_diag(*blocks).bool().to(q.device), **options)


@parametrize_targets(lambda target: target.kind == "dense")
@pytest.mark.parametrize(
    ("query_lengths", "key_lengths", "is_causal"),
    [([70, 70, 0, 130, 5], [90, 90, 8, 200, 0], False), ([70, 70, 130], [70, 70, 130], True), ([9, 5], [5, 9], True)],
    ids=["cross", "causal", "causal_unequal"],
)
def test_packed_sequences_do_not_attend_to_each_other(target, query_lengths, key_lengths, is_causal):
    q, k, v = make_packed_qkv(query_lengths, key_lengths, device=target.device)
    first_call = target.make_call(
        q[None, : query_lengths[0]], k[None, : key_lengths[0]], v[None, : key_lengths[0]], is_causal=is_causal
    )
    target.run_call(first_call)
    result = attnproc.varlen_attention(
        q, k, v, make_offsets(query_lengths, q.device), make_offsets(key_lengths, q.device), is_causal=is_causal,
        backend=target.name, precision=target.precision, return_lse=first_call.return_lse,
    )  # fmt: skip
    call = make_block_diagonal_call(q, k, v, query_lengths, key_lengths, is_causal, precision=target.precision)
    target.assert_matches(call, *(x[None] for x in (result if first_call.return_lse else [result])))


def test_auto_uses_one_launch_if_packed_backend_is_installed(monkeypatch):
    modules = vendor_fakes.make_flash_2()
    launches, launch = [], modules["flash_attn"].flash_attn_varlen_func
    modules["flash_attn"].flash_attn_varlen_func = lambda *args, **kwargs: launches.append(1) or launch(*args, **kwargs)
    install_fake_backend(monkeypatch, "flash_varlen", modules)
    attnproc.varlen_attention(*make_packed_qkv([3, 4], [3, 4]), make_offsets([3, 4]), make_offsets([3, 4]))
    assert launches == [1]


def test_gradients_match_reference():
    inputs = [x.requires_grad_() for x in make_packed_qkv([3, 4], [5, 2], head_dim=8, dtype=torch.float64)]
    out = attnproc.varlen_attention(*inputs, make_offsets([3, 4]), make_offsets([5, 2]))
    expected = compute_reference(make_block_diagonal_call(*inputs, [3, 4], [5, 2]))[0]
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (out, expected)))


def test_compiles_with_fullgraph_and_passes_opcheck():
    arguments = *make_packed_qkv([3, 4], [5, 2], head_dim=8), make_offsets([3, 4]), make_offsets([5, 2])
    compiled = torch.compile(attnproc.varlen_attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), attnproc.varlen_attention(*arguments))
    torch.library.opcheck(varlen._varlen_op, (*arguments, 0.0, False, 0.3, True, "auto", None))


@pytest.mark.parametrize("invalid_offsets", [[1, 3, 7], [0, 3, 8], [0, 9, 7], [0, 7], [0.0, 3.0, 7.0]], ids=str)
def test_invalid_cumulative_lengths_raise(invalid_offsets):
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        attnproc.varlen_attention(*make_packed_qkv([3, 4], [3, 4]), torch.tensor(invalid_offsets), make_offsets([3, 4]))
