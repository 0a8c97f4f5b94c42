"""The Triton attention forward, on the GPU if there is one and otherwise in Triton's interpreter."""

import contextlib
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attnproc.plan import Plan
from tests.kernels.cases import call_strategy, make_call, make_random_key_mask, make_random_plan
from tests.matrix import mark_matrix_rows, mark_matrix_values
from tests.reference import MAX_RELATIVE_L2, assert_matches, compute_reference, make_qkv, randn

pytest.importorskip("triton")

from attnproc.kernels.triton.attention import compute_attention
from attnproc.kernels.triton.hardware import Hardware, get_hardware
from attnproc.kernels.triton.prepare_kv import prepare_kv
from tests.kernels.triton_compile import assert_kernels_compile_once_and_fit
from tests.kernels.triton_interpreter import patch_interpreter

HAS_GPU = torch.cuda.is_available()
PRECISIONS = ["full", "int8", "fp8"]
without_gpu = pytest.mark.skipif(HAS_GPU, reason="runs in Triton's interpreter")


@pytest.fixture(params=[pytest.param("cpu", marks=without_gpu), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        patch_interpreter(monkeypatch)
    return request.param


def run_kernels(call, capability=90):
    """Run the forward on the code path of `capability`. On a GPU, 90 or an unsupported one means the GPU's own."""
    hardware = Hardware(capability)
    if call.q.is_cuda:
        actual_hardware = get_hardware(call.q.device)
        if capability == 90 or (capability or 0) > (actual_hardware.capability or 0):
            hardware = actual_hardware
        if call.precision == "fp8" and not hardware.has_fp8:
            pytest.skip("needs FP8")
    with poison_new_buffers():
        return compute_attention(call, hardware)


@contextlib.contextmanager
def poison_new_buffers():
    """Fill every result of `new_empty` with 0xFF bytes, which are NaN, so that an uninitialized read fails a test."""
    new_empty = torch.Tensor.new_empty

    def new_poisoned(*args, **options):
        x = new_empty(*args, **options)
        x.view(-1).view(torch.uint8).fill_(255)
        return x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", new_poisoned)
        yield


def assert_matches_reference(call, capability=90):
    """Assert that the forward matches the float64 reference and does not modify q, k or v."""
    original_inputs = [x.clone() for x in (call.q, call.k, call.v)]
    assert_matches(call, *run_kernels(call, capability))
    torch.testing.assert_close([call.q, call.k, call.v], original_inputs, atol=0, rtol=0, equal_nan=True)


@without_gpu
@pytest.mark.matrix
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    call_strategy(dims=[40, 64, 128], dtypes=[torch.bfloat16, torch.float16], precisions=PRECISIONS, max_tokens=400),
    st.sampled_from([80, 89, 90, 120, None]),
)
def test_random_calls_match_float64_reference(monkeypatch, call, capability):
    with monkeypatch.context() as patch:
        patch_interpreter(patch)
        assert_matches_reference(
            call, 89 if call.precision == "fp8" and not Hardware(capability).has_fp8 else capability
        )


@pytest.mark.parametrize(
    ("precision", "capability", "head_dim", "block_size", "summary"),
    [
        ("full", 90, 128, (128, 128), 32),
        ("int8", 90, 128, (128, 128), 32),
        ("fp8", 89, 64, (256, 256), 16),
        ("full", 80, 72, (64, 256), 256),
        *mark_matrix_rows(("int8", 80, 64, (128, 64), 0)),
    ],
)
def test_gqa_key_mask_orders_and_summaries_together_match_reference(
    device, precision, capability, head_dim, block_size, summary
):
    dtype = torch.bfloat16 if capability == 90 else torch.float16
    q, k, v = make_qkv(2, 200, 2, head_dim, kv_seq_len=777, num_kv_heads=1, device=device, dtype=dtype)
    key_mask = make_random_key_mask(k)
    key_mask[0] = torch.arange(777, device=device) >= 256
    k[~key_mask], v[~key_mask] = 50, torch.nan
    plan = make_random_plan(q, k, block_size, ordered=True, summary=summary)
    plan.key_order[0, 0] = torch.arange(777, device=device)
    plan.block_mask[1, 1, 0] = 0
    assert_matches_reference(make_call(q, k, v, plan=plan, key_mask=key_mask, precision=precision), capability)


def make_large_head_call(device, head_dim, block_size, summary, precision="full"):
    """Return a call with GQA, a key mask, orders and summaries. It is short on the CPU, for the interpreter."""
    num_queries, num_keys = (700, 2300) if device == "cuda" else (66, 140)
    q, k, v = make_qkv(1, num_queries, 2, head_dim, kv_seq_len=num_keys, num_kv_heads=1, device=device)
    q, k, v = (x.to(torch.bfloat16 if head_dim == 256 else torch.float16) for x in (q, k, v))
    key_mask = make_random_key_mask(k)
    k[~key_mask], v[~key_mask] = 50, torch.nan
    plan = make_random_plan(q, k, block_size, ordered=True, summary=summary)
    plan.block_mask[..., 0, :2] = torch.tensor([1, 0])
    return make_call(q, k, v, plan=plan, key_mask=key_mask, precision=precision)


@pytest.mark.parametrize(
    ("precision", "capability", "head_dim", "block_size", "summary"),
    [
        ("full", 90, 256, (128, 64), 32),
        ("int8_qk", 90, 160, (64, 128), 128),
        *mark_matrix_rows(("int8", 90, 256, (128, 64), 32), ("fp8", 89, 200, (128, 64), 16)),
    ],
)
def test_head_dims_above_128_match_reference(device, precision, capability, head_dim, block_size, summary):
    assert_matches_reference(make_large_head_call(device, head_dim, block_size, summary, precision), capability)


def test_keys_with_head_dim_256_are_read_without_a_copy(device):
    q, k, v = make_qkv(1, 70, 2, 256, kv_seq_len=200, device=device)
    call = make_call(q, k, v, plan=make_random_plan(q, k, density=0.75))
    kv = prepare_kv(call, call.plan, None, None, Hardware(90), 64, 256)
    assert (kv.k.data_ptr(), kv.v.data_ptr()) == (k.data_ptr(), v.data_ptr())
    assert_matches_reference(call)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("num_keys", [1, 9, 63, 65, 127, 129, 503])
def test_nan_memory_after_the_last_key_does_not_reach_the_output(device, precision, num_keys):
    buffers = torch.full((3, 1, 640, 1, 128), torch.nan, dtype=torch.bfloat16, device=device)
    q, k, v = (
        buffer[:, : x.shape[1]].copy_(x)
        for buffer, x in zip(buffers, make_qkv(1, 70, 1, 128, kv_seq_len=num_keys), strict=True)
    )
    assert_matches_reference(make_call(q, k, v, precision=precision))


VIEWS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "fused": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "channels first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_views_match_reference(device, precision, view):
    q, k, v = map(VIEWS[view], make_qkv(2, 130, 2, 128, device=device))
    plan = Plan(block_mask=make_random_plan(q, k).block_mask.mT)
    assert_matches_reference(make_call(q, k, v, plan=plan, precision=precision))


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_element_offsets_beyond_32_bits_do_not_overflow(device, precision):
    seq_len, stride = 130, 2**24 + 2**20
    buffer = torch.empty(seq_len * stride, dtype=torch.bfloat16, device=device)
    views = (buffer.as_strided((1, seq_len, 1, 128), (seq_len * stride, stride, 128, 1), 128 * i) for i in range(3))
    q, k, v = (view.copy_(x) for view, x in zip(views, make_qkv(1, seq_len, 1, 128), strict=True))
    assert_matches_reference(make_call(q, k, v, precision=precision))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("scale", [-0.08, 0.0])
def test_negative_and_zero_scales_match_reference(device, precision, scale):
    assert_matches_reference(make_call(*make_qkv(1, 130, 1, 128, device=device), scale=scale, precision=precision))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("value", [0, 0.001, 1, 131072])
def test_constant_values_are_returned_exactly(device, precision, value):
    zeros = torch.zeros(1, 189, 1, 128, dtype=torch.bfloat16, device=device)
    assert torch.equal(run_kernels(make_call(zeros, zeros, zeros + value, precision=precision))[0], zeros + value)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_offset_shared_by_all_keys_stays_within_tolerance(device, precision):
    q, k, v = make_qkv(1, 130, 1, 128, device=device)
    k[..., :4] += 100
    assert_matches_reference(make_call(q, k, v, precision=precision))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("input_index", range(3))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_any_input_propagates_to_the_output(device, precision, input_index):
    inputs = make_qkv(1, 64, 1, 128, device=device)
    inputs[input_index][0, 5, 0, 7] = torch.nan
    assert run_kernels(make_call(*inputs, precision=precision))[0][0, 5, 0, 7].isnan()


def test_tile_list_of_more_than_256_tiles_matches_reference(device):
    q, k, v = make_qkv(1, 8, 1, 128, kv_seq_len=260 * 128, device=device)
    assert_matches_reference(make_call(q, k, v, plan=make_random_plan(q, k, density=0.1)))


def test_custom_rotation_matrix_is_applied(device):
    call = make_call(*make_qkv(1, 130, 1, 128, device=device), precision="fp8")
    rotated_call = replace(call, rotation=torch.linalg.qr(randn(128, 128, dtype=torch.float32)).Q.to(device))
    assert_matches_reference(rotated_call)
    assert not torch.equal(run_kernels(rotated_call)[0], run_kernels(call)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_8_bit_accumulation_over_120k_keys_stays_within_tolerance(precision):
    q, k, v = make_qkv(1, 128, 1, 128, kv_seq_len=120_000, device="cuda")
    ramp = torch.linspace(-1, 1, 120_000, device="cuda")[None, :, None, None]
    # With a trend in k and v, centering leaves partial sums far larger than the terms added to them.
    for call in make_call(q, k, v), make_call(q, (k + ramp / 2).bfloat16(), (v + 4 * ramp).bfloat16()):
        expected = compute_reference(call)[0]
        error = (run_kernels(replace(call, precision=precision))[0] - expected).norm() / expected.norm()
        assert error <= MAX_RELATIVE_L2[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_cuda_graph_replay_reads_updated_values(precision):
    q, k, v = make_qkv(1, 300, 2, 128, device="cuda")
    call = make_call(q, k, v, plan=make_random_plan(q, k), precision=precision)
    run_kernels(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compute_attention(call)
    v.neg_()
    graph.replay()
    assert_matches(call, *result)


SHARED_MEMORY_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99, "gfx942": 64, "gfx1100": 64}


@without_gpu
@pytest.mark.parametrize("arch", [89, *mark_matrix_values(80, 90, 120, "gfx942")])
def test_kernels_compile_once_for_all_lengths_and_fit_shared_memory(arch):
    # sm_80 has the same backward tiles as sm_89, and the GPU tests run those of sm_90.
    kinds = ["full", "fp8" if arch == 120 else "int8"] + ["backward"] * (arch not in (80, 90))
    assert_kernels_compile_once_and_fit(arch, kinds, 128, SHARED_MEMORY_KB[arch])


@without_gpu
@pytest.mark.parametrize("arch", mark_matrix_values(*SHARED_MEMORY_KB))
def test_kernels_for_head_dim_256_compile_once_and_fit_shared_memory(arch):
    kinds = ["full", "fp8" if arch == 120 else "int8", "int8_qk", "backward", "masks"]
    assert_kernels_compile_once_and_fit(arch, kinds, 256, SHARED_MEMORY_KB[arch])
