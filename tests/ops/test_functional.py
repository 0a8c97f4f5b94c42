"""The public attention functions, in eager mode and under torch.compile."""

import pytest
import torch
import torch.nn.functional as F

import attnproc
from attnproc.backends import get_registered_backends
from attnproc.ops import custom_op
from tests.backends.cases import DEVICES
from tests.kernels.cases import make_call, make_random_key_mask, make_random_plan
from tests.matrix import mark_matrix_values
from tests.reference import assert_matches, make_qkv, randn


def test_attention_equals_sdpa_with_transposed_layout():
    q, k, v = make_qkv(2, 9, 2, 8, kv_seq_len=7, dtype=torch.float32)
    for mask in (None, randn(2, 9, 7, seed=5, dtype=torch.float32), randn(7, seed=6)[None, None, None] > 0):
        expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=0.3)
        torch.testing.assert_close(attnproc.attention(q, k, v, mask, scale=0.3), expected.transpose(1, 2))


@pytest.mark.parametrize("device", DEVICES)
def test_sdpa_fast_path_equals_dispatched_call(device, monkeypatch):
    q, k, v = make_qkv(2, 300, 2, 128, kv_seq_len=77, device=device)
    empty_sample = make_random_key_mask(k) & torch.tensor([[True], [False]], device=device)
    masks = [
        None,
        make_random_key_mask(k),
        empty_sample[:, None, None],
        make_random_key_mask(k)[:1],
        randn(2, 77, device=device),
    ]
    expected = [attnproc.attention(q, k, v, mask, scale=0.2, backend="native") for mask in masks]
    monkeypatch.delattr(attnproc.backends.dispatch, "dispatch_attention")
    for mask, expected_out in zip(masks, expected, strict=True):
        assert torch.equal(attnproc.attention(q, k, v, mask, scale=0.2), expected_out)


def test_square_2d_mask_is_read_as_batch_by_keys():
    q, k, v = make_qkv(5, 5, 1, 8)
    assert_matches(
        make_call(q, k, v, key_mask=make_random_key_mask(k)), attnproc.attention(q, k, v, make_random_key_mask(k))
    )


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_autocast_casts_inputs_to_autocast_dtype(backend):
    q, k, v = make_qkv(1, 9, 1, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = attnproc.attention(q.float(), k, v.float(), backend=backend)
    assert torch.equal(out, attnproc.attention(q, k, v, backend=backend))


@pytest.mark.parametrize("shape", [(0, 5, 5), (1, 0, 5), (1, 5, 0)], ids=str)
def test_empty_inputs_give_zeros_and_negative_infinite_lse(shape):
    batch, query_len, key_len = shape
    q, k = torch.ones(batch, query_len, 2, 8), torch.ones(batch, key_len, 2, 8)
    out, lse = attnproc.attention(q, k, k, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full((batch, 2, query_len), -torch.inf))


def test_custom_rotation_replaces_default():
    q, k, v = make_qkv(1, 200, 1, 64)
    rotation = torch.linalg.qr(randn(64, 64, dtype=torch.float32)).Q
    out = attnproc.attention(q, k, v, precision="fp8", rotation=rotation)
    assert_matches(make_call(q, k, v, precision="fp8"), out)
    assert not torch.equal(out, attnproc.attention(q, k, v, precision="fp8"))


ZEROS = torch.zeros(2, 5, 4, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": ZEROS[0]}, "batch, seq_len, num_heads, head_dim"),
        ({"k": ZEROS[:, :, :3], "v": ZEROS[:, :, :3]}, "divide"),
        ({"v": ZEROS[:, :4]}, "same seq_len"),
        ({"k": ZEROS.long()}, "floating"),
        ({"k": ZEROS.to("meta")}, "one device"),
        ({"v": None}, "tensors"),
        ({"attn_mask": torch.ones(5, 5)}, r"\[batch, key_len\]"),
        ({"attn_mask": torch.ones(2, 5, device="meta")}, "is on meta"),
        ({"dropout_p": 1.5}, "dropout_p"),
        ({"scale": float("nan")}, "scale"),
        ({"precision": "int4"}, "precision must be one of"),
        ({"precision": ["full"]}, "precision must be one of"),
        ({"rotation": torch.eye(8)}, "only at"),
        ({"rotation": torch.eye(4), "precision": "fp8"}, r"\[8, 8\]"),
        ({"rotation": torch.ones(8, 8), "precision": "fp8"}, "orthogonal"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        attnproc.attention(**{"q": ZEROS, "k": ZEROS, "v": ZEROS, **arguments})


def test_invalid_sparse_arguments_raise():
    block_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    with pytest.raises(ValueError, match="block_mask must be"):
        attnproc.block_sparse_attention(ZEROS, ZEROS, ZEROS, block_mask.repeat(1, 1, 2, 2))
    with pytest.raises(ValueError, match="plan must be"):
        attnproc.sparse_attention(ZEROS, ZEROS, ZEROS, block_mask)
    with pytest.raises(attnproc.BackendError, match="mask"):
        attnproc.block_sparse_attention(ZEROS, ZEROS, ZEROS, block_mask, key_mask=torch.ones(2, 5))


def run_all_functions(q, k, v, key_mask, bias, plan):
    return (
        attnproc.attention(q, k, v, key_mask),
        attnproc.attention(q.float(), k, v, bias, scale=0.1, backend=attnproc.AttentionBackend.NATIVE),
        *attnproc.block_sparse_attention(q, k, v, plan.block_mask.bool(), return_lse=True),
        attnproc.sparse_attention(q, k, v, plan, key_mask=key_mask, precision="int8"),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_functions_compile_with_fullgraph_and_dynamic_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(run_all_functions, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for seq_len, stance in ((200, "default"), (300, "default"), (420, "fail_on_recompile")):
        q, k, v = make_qkv(2, seq_len, 2, 128, device=device)
        arguments = (
            q,
            k,
            v,
            make_random_key_mask(k),
            randn(2, seq_len, device=device),
            make_random_plan(q, k, ordered=True),
        )
        with torch.compiler.set_stance(stance):
            results = compiled(*arguments)
        assert all(map(torch.equal, results, run_all_functions(*arguments)))


@pytest.mark.parametrize("sparse", [False, True])
def test_compiled_gradients_equal_eager_gradients(sparse):
    q, k, v = (x.requires_grad_() for x in make_qkv(1, 200, 1, 16))
    plan = make_random_plan(q, k, density=0.8)

    def compute_loss(q, k, v):
        return (attnproc.sparse_attention(q, k, v, plan) if sparse else attnproc.attention(q, k, v)).square().sum()

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(f(q, k, v), (q, k, v)) for f in (compiled, compute_loss))
    torch.testing.assert_close(actual, expected)
    assert all(x.any() for x in actual)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sparse", [False, True])
def test_custom_op_passes_opcheck(device, sparse):
    q, k, v = (x.transpose(1, 2) for x in make_qkv(2, 2, 150, 128, device=device))
    plan = make_random_plan(q, k, ordered=True)
    plan_tensors = (plan.block_mask, plan.query_order, plan.key_order) if sparse else (None, None, None)
    arguments = (
        q,
        k,
        v,
        make_random_key_mask(k),
        None,
        None,
        *plan_tensors,
        [128, 128],
        0,
        0.1,
        False,
        sparse,
        "auto",
        None,
    )
    assert set(torch.library.opcheck(custom_op.attention_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", [*mark_matrix_values("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flex_compiles_once_for_other_lengths_and_block_sizes(device):
    if reason := get_registered_backends()["flex"].get_unavailable_reason(torch.empty(0, device=device).device):
        pytest.skip(reason)
    second_seq_len = 900 if device == "cuda" else 500
    for seq_len, block_size, stance in ((300, (64, 128), "default"), (second_seq_len, (128, 256), "fail_on_recompile")):
        q, k, v = make_qkv(2, seq_len, 2, 128, device=device)
        plan = make_random_plan(q, k, block_size, ordered=True)
        with torch.compiler.set_stance(stance):
            out = attnproc.sparse_attention(q, k, v, plan, key_mask=make_random_key_mask(k), backend="flex")
        assert_matches(make_call(q, k, v, plan=plan, key_mask=make_random_key_mask(k)), out)
