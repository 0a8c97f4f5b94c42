"""Small inputs on which attention libraries are known to fail, on every backend and precision that supports them.

`run_call` also asserts that each call leaves its inputs unchanged.
"""

from dataclasses import replace

import pytest
import torch

import attnproc
from attnproc.backends.padding import split_mask
from tests.backends.cases import clear_selection_cache, parametrize_targets, target  # noqa: F401
from tests.kernels.cases import make_call, make_random_key_mask, make_random_plan
from tests.models import tiny, zoo
from tests.reference import MAX_RELATIVE_L2, assert_matches, compute_reference, make_qkv, randn

# ruff: noqa: F811


def is_on_gpu(target):
    return target.device == "cuda"


def assert_constant(out, value):
    torch.testing.assert_close(out, torch.full_like(out, value), atol=0, rtol=torch.finfo(out.dtype).eps / 2)


@parametrize_targets()
@pytest.mark.parametrize("case", ["v_tiny", "v_channel_zero", "keys_equal", "q_zero", "v_zero"])
def test_inputs_with_zero_quantization_range_match_reference(target, case):
    q, k, v = target.make_qkv()
    {
        "v_tiny": lambda: v.fill_(0.001),
        "v_channel_zero": lambda: v[..., 3].zero_(),
        "keys_equal": lambda: k.copy_(k[:, :1].clone()),
        "q_zero": q.zero_,
        "v_zero": v.zero_,
    }[case]()
    target.run_and_check(target.make_call(q, k, v))


@parametrize_targets()
@pytest.mark.parametrize("value", [1, 2000, 131072])
def test_constant_values_survive_tile_padding_and_internal_fp16(target, value):
    q, k, v = target.make_qkv(seq_len=3 * 7 * 9)
    out, _ = target.run_call(target.make_call(q.zero_(), k.zero_(), v.fill_(value)))
    assert_constant(out, value)


@parametrize_targets()
def test_large_values_do_not_overflow(target):
    q, k, v = target.make_qkv()
    target.run_and_check(target.make_call(q, k, v * 131072))


@parametrize_targets()
def test_keys_with_large_common_offset_stay_accurate(target):
    q, k, v = target.make_qkv()
    k[..., :4] += 100
    call = target.make_call(q, k, v)
    out, _ = target.run_and_check(call)
    expected = compute_reference(call)[0]
    assert (out - expected).norm() < (0.005 if target.precision == "full" else 0.065) * expected.norm()


@parametrize_targets()
@pytest.mark.parametrize("key_len", [1, 9, 63, 65, 127, 129, 503])
def test_last_tile_does_not_read_past_the_sequence(target, key_len):
    def embed_in_nan_buffer(x):
        buffer = x.new_full((len(x), x.shape[1] + 300, *x.shape[2:]), torch.nan)
        return buffer[:, : x.shape[1]].copy_(x)

    target.run_and_check(target.make_call(*map(embed_in_nan_buffer, target.make_qkv(kv_seq_len=key_len))))


@parametrize_targets(lambda target: target.kind == "sparse")
def test_empty_block_row_gives_zeros(target):
    call = target.make_call(*target.make_qkv())
    call.plan.block_mask[:, :, 1] = 0
    out, _ = target.run_and_check(call)
    assert not out[:, 128:256].any()


@parametrize_targets()
def test_masked_leading_tiles_and_fully_masked_sample_match_reference(target):
    q, k, v = target.make_qkv(kv_seq_len=400)
    key_mask = torch.arange(400, device=q.device) >= torch.tensor([[256], [400]], device=q.device)
    out, _ = target.run_and_check(target.make_call(q, k, v, key_mask=key_mask))
    assert not out[1].any()


def iterate_mask_encodings(padding_mask, query_len):
    """Yield equivalent encodings of a bool [batch, key_len] padding mask, in several shapes and dtypes."""
    mask_4d = padding_mask[:, None, None]
    square_mask = mask_4d.repeat(1, 1, query_len, 1)
    yield from (
        padding_mask,
        padding_mask.long(),
        padding_mask.to(torch.uint8),
        mask_4d,
        mask_4d.int(),
        square_mask,
        mask_4d.expand_as(square_mask),
    )
    for dtype in (torch.bfloat16, torch.float32):
        for masked_value in (-torch.inf, -10000.0, torch.finfo(dtype).min):
            yield from (
                torch.zeros_like(x, dtype=dtype).masked_fill(~x, masked_value)
                for x in (padding_mask, mask_4d, square_mask)
            )


@parametrize_targets()
@pytest.mark.parametrize("shared", [False, True], ids=["per_sample", "shared"])
def test_masked_keys_are_ignored_in_every_mask_encoding(target, shared):
    q, k, v = target.make_qkv(seq_len=140, num_heads=1)
    padding_mask = make_random_key_mask(k)[:1] if shared else make_random_key_mask(k)
    key_mask = padding_mask.expand(2, -1)
    k, v = k.where(key_mask[..., None, None], 50), v.where(key_mask[..., None, None], 1e4)
    call = target.make_call(q, k, v, key_mask=key_mask)
    expected_out, _ = target.run_and_check(call)
    for encoded_mask in list(iterate_mask_encodings(padding_mask, 140))[:: 3 if shared else 1]:
        split_key_mask, mask = split_mask(encoded_mask, q, k)
        out, _ = target.run_call(replace(call, key_mask=split_key_mask, mask=mask))
        torch.testing.assert_close(out, expected_out, atol=torch.finfo(q.dtype).eps, rtol=0)


@parametrize_targets()
def test_all_true_key_mask_equals_no_mask(target):
    call = target.make_call(*target.make_qkv())
    target.run_and_check(replace(call, key_mask=torch.ones_like(make_random_key_mask(call.k))), expected=call)


@parametrize_targets(lambda target: target.kind == "dense")
def test_square_padding_mask_also_masks_padded_queries(target):
    q, k, v = target.make_qkv()
    is_valid = make_random_key_mask(k)
    call = target.make_call(q, k, v, key_mask=is_valid)
    target.run_and_check(replace(call, key_mask=None, mask=is_valid[:, None, :, None] & is_valid[:, None, None]))


@parametrize_targets(lambda target: target.kind == "dense")
@pytest.mark.parametrize("side", ["middle", "left"])
def test_left_and_middle_padding_equal_unpadded_call(target, side):
    q, k, v = target.make_qkv()
    position = torch.arange(300, device=q.device)
    text_len = torch.tensor([[64], [7]], device=q.device)
    key_mask = (position < text_len) | (position >= 64) if side == "middle" else position >= 64 - text_len
    out, _ = target.run_call(target.make_call(q, k, v, key_mask=key_mask))
    for i, is_valid in enumerate(key_mask):
        unpadded_call = target.make_call(q[i : i + 1], k[i : i + 1, is_valid], v[i : i + 1, is_valid])
        target.assert_matches(unpadded_call, out[i : i + 1])


@parametrize_targets(lambda target: target.fake is None and (target.name, target.device) != ("flex", "cpu"))
def test_small_probabilities_of_65536_keys_do_not_underflow(target):
    q, k, v = (x.zero_() for x in target.make_qkv(1, 16, 1, kv_seq_len=65536))
    q[..., 0], k[:, 0, :, 0], v[:, 1:] = 7.5, 21.125, 1  # The first key's logit is 14.
    plan = target.make_plan(q, k, density=1) if target.kind == "sparse" else None
    out, _ = target.run_call(target.make_call(q, k, v, plan=plan))
    torch.testing.assert_close(out.float(), torch.full_like(out.float(), 0.0517), atol=0.004, rtol=0)


@parametrize_targets(lambda target: target.kind == "dense" and (target.name, target.device) != ("flex", "cpu"))
def test_rounding_error_is_unbiased_over_many_keys(target):
    """The output shrinks as keys are added, so a rounding error that all values share would dominate it."""
    target.run_and_check(target.make_call(*target.make_qkv(1, 32, 1, kv_seq_len=32768)))


def is_bundled_8_bit_kernel(target):
    return target.precision != "full" and target.name in ("hopper", "mma", "triton", "torch")


@parametrize_targets(is_bundled_8_bit_kernel)
@pytest.mark.parametrize("case", ["unbalanced_channels", "two_values", "skewed_values"])
def test_non_gaussian_inputs_stay_within_twice_the_gaussian_error(target, case):
    def compute_relative_error(q, k, v):
        plan = target.make_plan(q, k, summary=32) if target.kind == "sparse" else None
        call = target.make_call(q, k, v, plan=plan)
        expected = compute_reference(call)[0]
        return (target.run_call(call)[0] - expected).norm() / expected.norm()

    q, k, v = target.make_qkv(1, 128, 1, kv_seq_len=16384)
    gaussian_error = compute_relative_error(q, k, v)
    if case == "unbalanced_channels":
        k[..., :2] *= 50
        q[..., :2] /= 50
    else:
        v = v.sign() if case == "two_values" else torch.where(v > 0.5, 0.69, -0.31).to(v.dtype)
    assert compute_relative_error(q, k, v) < 2 * gaussian_error


@parametrize_targets(lambda target: target.name in ("hopper", "mma", "triton", "torch"))
@pytest.mark.parametrize("positive", [0.5, 0.9])
def test_maximum_fp16_values_do_not_overflow(target, positive):
    q, k, v = target.make_qkv(dtype=torch.float16)
    v = torch.where(v < v.float().quantile(positive), 65504.0, -65504.0).half()
    plan = target.make_plan(q, k, summary=32) if target.kind == "sparse" else None
    call = target.make_call(q * 16, k, v, plan=plan)
    out, expected = target.run_call(call)[0], compute_reference(call)[0]
    assert out.isfinite().all()
    assert (out - expected).norm() < {"full": 0.01, "fp8": 0.2}.get(target.precision, 0.08) * expected.norm()


@parametrize_targets(is_bundled_8_bit_kernel)
def test_nan_query_does_not_affect_other_queries(target):
    call = target.make_call(*target.make_qkv())
    q_with_nan = call.q.clone()
    q_with_nan[:, 5] = torch.nan
    out = attnproc.backends.dispatch.dispatch_attention(replace(call, q=q_with_nan), target.name, target.precision)[0]
    expected, other_queries = compute_reference(call)[0], torch.arange(300) != 5
    assert (out - expected)[:, other_queries].norm() < MAX_RELATIVE_L2[target.precision] * expected.norm()


@parametrize_targets(is_on_gpu)
def test_offsets_beyond_32_bits_match_reference(target):
    rows = torch.empty(4200, 2**19, dtype=torch.bfloat16, device="cuda")
    views = rows[None, :, None, : 3 * 128].chunk(3, -1)
    q, k, v = (view.copy_(x) for view, x in zip(views, target.make_qkv(1, 4200, 1), strict=True))
    out, _ = target.run_and_check(target.make_call(q, k, v))
    assert out[:, -64:].float().std() > 0.01


@parametrize_targets(lambda target: target.kind == "dense")
def test_halves_merge_by_lse_despite_key_smoothing(target):
    q, k, v = target.make_qkv(kv_seq_len=600)
    k[:, :300] += 0.5
    k[:, 300:] -= 0.5
    halves = [
        target.run_call(target.make_call(q, k[:, s], v[:, s], return_lse=True)) for s in (slice(300), slice(300, 600))
    ]
    weights = torch.stack([lse for _, lse in halves]).softmax(0).transpose(2, 3)[..., None]
    merged = (torch.stack([out for out, _ in halves]) * weights).sum(0)
    target.assert_matches(target.make_call(q, k, v), merged.to(q.dtype))


@parametrize_targets(is_on_gpu)
def test_call_on_side_stream_waits_for_its_inputs(target):
    call = target.make_call(*target.make_qkv())
    target.run_call(call)
    new_v, side_stream = randn(*call.v.shape, seed=8, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(20_000_000)
        call.v.copy_(new_v)
        out = attnproc.backends.dispatch.dispatch_attention(call, target.name, target.precision)[0]
    torch.cuda.synchronize()
    target.assert_matches(call, out)


@parametrize_targets(lambda target: is_on_gpu(target) and target.name != "sage")
def test_cuda_graph_replay_reads_updated_values(target):
    q, k, v = target.make_qkv()
    call = target.make_call(q, k, v)
    options = {"backend": target.name, "precision": target.precision, "return_lse": call.return_lse}
    target.run_call(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        if call.plan is None:
            result = attnproc.attention(q, k, v, **options)
        else:
            result = attnproc.block_sparse_attention(q, k, v, call.plan.block_mask, **options)
    v.copy_(randn(*v.shape, seed=8, device="cuda"))
    graph.replay()
    target.assert_matches(call, *(result if call.return_lse else (result,)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_targets(is_on_gpu)
def test_inputs_may_be_on_a_non_current_gpu(target):
    with torch.cuda.device(0):
        target.run_and_check(target.make_call(*target.make_qkv()))
        second_target = replace(target, device="cuda:1")
        second_target.run_and_check(second_target.make_call(*second_target.make_qkv()))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("device", "head_dim"),
    [("cpu", head_dim) for head_dim in (32, 40, 72, 80, 96, 160, 256)]
    + [pytest.param("cuda", head_dim, marks=pytest.mark.gpu) for head_dim in (72, 160)],
)
def test_auto_supports_unusual_head_dims_and_mixed_dtypes(device, head_dim):
    q, k, v = make_qkv(1, 300, 4, head_dim, num_kv_heads=2, device=device)
    plan = make_random_plan(q, k)
    dense = attnproc.attention(q.float(), k.float(), v)
    sparse = attnproc.sparse_attention(q.float(), k.float(), v, plan)
    assert dense.dtype == sparse.dtype == v.dtype
    assert_matches(make_call(q, k, v), dense)
    assert_matches(make_call(q, k, v, plan=plan), sparse)


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "torch"), pytest.param("cuda", "triton", marks=pytest.mark.gpu)]
)
@pytest.mark.filterwarnings("error:attnproc")
def test_ideogram_4_runs_sparse_at_head_dim_256(device, backend):
    case = zoo.build_ideogram4()
    case.model = zoo.build_tiny_model(
        "Ideogram4Transformer2DModel", attention_head_dim=256, adaln_dim=8, llm_features_dim=8
    )
    stock_output = case.to(device, torch.bfloat16 if device == "cuda" else torch.float32)().float()
    attnproc.apply(case.model, attnproc.SparseClusterProcessor(sparsity=0.5, **tiny.ALWAYS_SPARSE))
    assert (case() - stock_output).norm() < 0.2 * stock_output.norm()
    row = attnproc.report(case.model)[case.layer]
    assert row.backend == backend and row.density < 0.8
