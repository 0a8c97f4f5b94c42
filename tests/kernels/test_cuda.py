"""The CUDA kernels' accuracy against float64, and their memory safety."""

import math
import threading
from dataclasses import replace

import miniwan
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc.backends import base, get_registered_backends, probe_cache
from attnproc.call import Call
from attnproc.kernels import replay
from attnproc.kernels.cuda.build import compile_variant
from attnproc.plan import Plan
from attnproc.runtime import settings
from tests.kernels.cases import make_call
from tests.kernels.guard_regions import NAN_BYTE, GuardedAllocator
from tests.reference import assert_matches, compute_reference, make_qkv, randn

pytestmark = pytest.mark.gpu


def parametrize_kernels(predicate=lambda name, precision: True):
    """Parametrize `backend` and `precision` over the CUDA kernels that `predicate` accepts and this GPU can run."""

    def make_param(backend, precision):
        test_id = f"{backend.name}-{precision}"
        marks = [pytest.mark.xdist_group(test_id)]
        if torch.cuda.is_available() and (reason := backend.get_unsupported_device_reason(torch.device("cuda", 0))):
            marks.append(pytest.mark.skip(reason=f"{backend.name} {reason}"))
        return pytest.param(backend, precision, id=test_id, marks=marks)

    params = [
        make_param(backend, precision)
        for backend in (get_registered_backends()[name] for name in ("hopper", "mma"))
        for precision in backend.precisions
        if predicate(backend.name, precision)
    ]
    return pytest.mark.parametrize(("backend", "precision"), params)


all_kernels = parametrize_kernels()
quantized_kernels = parametrize_kernels(lambda name, precision: precision != "full")
int8_kernels_without_fp8 = parametrize_kernels(lambda name, precision: name == "mma" or precision == "int8_qk")
all_head_dims = pytest.mark.parametrize("head_dim", [64, 128])


def run_guarded(backend, call):
    """Run `call` with NaN-filled outputs and scratch buffers, and assert that nothing is written next to them."""
    with GuardedAllocator() as allocator:
        result = backend.attend(call)
    allocator.assert_guards_intact()
    return result


def assert_backend_matches(backend, call):
    assert_matches(call, *run_guarded(backend, call))


def make_cuda_call(*shape, precision, plan=None, key_mask=None, **qkv_options):
    """Return a call on the Gaussian inputs of `make_qkv(*shape, **qkv_options)`, on the GPU."""
    return make_call(*make_qkv(*shape, device="cuda", **qkv_options), precision=precision, plan=plan, key_mask=key_mask)


def make_random_mask(*shape, density):
    return (torch.rand(*shape, generator=torch.Generator().manual_seed(0)) < density).cuda()


def make_cuda_plan(
    batch_size, num_heads, query_len, key_len, *, block_size=(128, 128), ordered=True, density=0.5, **plan_options
):
    """Return a plan on the GPU with a random block mask, and with random int64 orders if `ordered` is set."""
    block_counts = -(-query_len // block_size[0]), -(-key_len // block_size[1])
    mask = make_random_mask(batch_size, num_heads, *block_counts, density=density)
    for seed, (name, seq_len) in enumerate((("query_order", query_len), ("key_order", key_len)) if ordered else ()):
        sort_keys = randn(batch_size, num_heads, seq_len, seed=seed, dtype=torch.float32, device="cuda")
        plan_options[name] = sort_keys.argsort(-1)
    return Plan(block_mask=mask, block_size=block_size, **plan_options)


@all_kernels
@all_head_dims
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dense_and_sparse_calls_match_float64(backend, precision, head_dim, dtype):
    call = make_cuda_call(2, 700, 4, head_dim, kv_seq_len=4500, num_kv_heads=2, precision=precision, dtype=dtype)
    assert_backend_matches(backend, call)
    assert_backend_matches(backend, replace(call, plan=make_cuda_plan(2, 4, 700, 4500, ordered=False)))
    plan, key_mask = make_cuda_plan(2, 4, 700, 4500, summary=32), make_random_mask(2, 4500, density=0.9)
    assert_backend_matches(backend, replace(call, plan=plan, key_mask=key_mask))


@all_kernels
@all_head_dims
@given(data=st.data())
def test_random_plans_match_float64(backend, precision, head_dim, data):
    def draw_from(*options):
        return data.draw(st.sampled_from(options))

    query_len, key_len = data.draw(st.integers(16, 700)), data.draw(st.integers(1, 2500))
    block_size = draw_from(128, 64, 256), draw_from(128, 64, 256)
    summary = min(draw_from(0, 32, 16, 128, 256), block_size[1])
    plan_shape = draw_from(2, 1), draw_from(4, 1), query_len, key_len
    plan = make_cuda_plan(*plan_shape, block_size=block_size, ordered=draw_from(1, 0), summary=summary)
    left_padding = (torch.arange(key_len, device="cuda") >= 300).expand(2, -1)
    key_mask = draw_from(None, make_random_mask(2, key_len, density=0.7), left_padding)
    kv_options = {"kv_seq_len": key_len, "num_kv_heads": draw_from(4, 2, 1)}
    call = make_cuda_call(2, query_len, 4, head_dim, precision=precision, plan=plan, key_mask=key_mask, **kv_options)
    assert_backend_matches(backend, call)


@all_kernels
@pytest.mark.parametrize("density", [None, 0.3], ids=["dense", "sparse"])
def test_more_work_tiles_than_sms_give_a_correct_and_deterministic_output(backend, precision, density):
    plan = density and make_cuda_plan(1, 48, 1100, 900, density=density)
    call = make_cuda_call(1, 1100, 48, 128, kv_seq_len=900, precision=precision, plan=plan)
    out, lse = run_guarded(backend, call)
    assert_matches(call, out, lse)
    assert all(torch.equal(run_guarded(backend, call)[0], out) for _ in range(5))


@all_kernels
def test_call_large_enough_for_head_groups_matches_float64(backend, precision):
    plan = make_cuda_plan(2, 30, 8500, 300)
    call = make_cuda_call(2, 8500, 30, 64, kv_seq_len=300, num_kv_heads=10, precision=precision, plan=plan)
    assert_backend_matches(backend, call)


@all_kernels
@pytest.mark.parametrize("scale", [-0.1, 0.0])
def test_negative_or_zero_scale_matches_float64(backend, precision, scale):
    call = make_cuda_call(1, 200, 2, 128, kv_seq_len=500, precision=precision)
    assert_backend_matches(backend, replace(call, scale=scale))


@parametrize_kernels(lambda name, precision: precision == "full")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("logit_step", [-300, 5, 300])
def test_logits_that_shift_with_every_tile_match_float64(backend, precision, dtype, logit_step):
    call = make_cuda_call(1, 256, 2, 128, kv_seq_len=1500, precision=precision, dtype=dtype)
    call.q[..., 0] = 4
    call.k[..., 0] = (torch.arange(1500, device="cuda") // 128 * logit_step / 4 / call.scale)[:, None]
    assert_backend_matches(backend, call)


@quantized_kernels
def test_steadily_increasing_row_maximum_matches_float64(backend, precision):
    call = make_cuda_call(1, 256, 2, 128, kv_seq_len=5000, precision=precision)
    call.q[..., :8] = 3
    call.k[..., :8] = (torch.arange(5000, device="cuda") % 2500 / 2500 * 8 - 4)[:, None, None]
    call = replace(call, v=call.v + 1)
    assert_matches(call, run_guarded(backend, call)[0])


@quantized_kernels
def test_accumulation_stays_accurate_over_120_000_keys(backend, precision):
    """The kept values have the same sign even after centering, so a low-precision accumulator would stop growing."""
    key_len = 120_064
    block_mask = (torch.arange(key_len // 128, device="cuda") < 700).expand(1, 1, 1, -1)
    call = make_cuda_call(1, 128, 1, 128, kv_seq_len=key_len, precision=precision, plan=Plan(block_mask=block_mask))
    call.v[:, : 700 * 128] += 1
    call.v[:, 700 * 128 :] -= 3
    out, expected = run_guarded(backend, call)[0], compute_reference(call)[0]
    assert (out - expected).abs().max() < 0.03


@all_kernels
def test_many_small_probabilities_after_one_large_logit_are_kept(backend, precision):
    q, k = torch.zeros(2, 1, 65_536, 1, 128, dtype=torch.bfloat16, device="cuda")
    v = torch.ones_like(k)
    q[..., 0], k[:, 0, :, 0], v[:, 0] = 1, 14, 0
    out, _ = run_guarded(backend, Call(q=q[:, :128], k=k, v=v, scale=1.0, precision=precision))
    assert (out / (65_535 / (65_535 + math.exp(14))) - 1).abs().max() < 0.045


@quantized_kernels
def test_logits_with_a_large_quantization_step_select_the_right_key(backend, precision):
    call = make_cuda_call(1, 256, 2, 128, precision=precision)
    out, _ = run_guarded(backend, replace(call, q=call.k * 300, k=call.k * 300))  # Query i attends only to key i.
    assert (out - call.v).float().norm() < 0.04 * call.v.float().norm()


@all_kernels
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_input_propagates_to_the_output(backend, precision, name):
    call = make_cuda_call(1, 130, 1, 128, kv_seq_len=9000, precision=precision)
    getattr(call, name)[0, 5, 0, 7] = torch.nan
    with GuardedAllocator(fill_byte=0):  # A NaN in the output can then only come from the input.
        out, _ = backend.attend(call)
    assert out[0, 5].isnan().any()


@all_kernels
def test_misaligned_transposed_and_broadcast_inputs_match_float64(backend, precision):
    q = randn(1, 300, 2, 131, device="cuda")[..., 1:129]
    k = randn(1, 128, 2, 300, seed=1, device="cuda").transpose(1, 3)
    v = randn(1, 300, 1, 128, seed=2, device="cuda").expand(-1, -1, 2, -1)
    assert_backend_matches(backend, Call(q=q, k=k, v=v, scale=0.09, precision=precision))


@parametrize_kernels(lambda name, precision: precision == "fp8")
def test_custom_rotation_is_used(backend, precision):
    call = make_cuda_call(1, 300, 2, 128, precision=precision)
    rotated = replace(call, rotation=torch.linalg.qr(randn(128, 128, dtype=torch.float32)).Q.cuda())
    assert_backend_matches(backend, rotated)
    assert not torch.equal(run_guarded(backend, rotated)[0], run_guarded(backend, call)[0])


@all_kernels
def test_new_sequence_length_compiles_nothing(backend, precision):
    compilation_counts = set()
    for seq_len in (300, 1, 128, 1000, 9001):
        key_mask = make_random_mask(1, seq_len, density=0.9)
        run_guarded(backend, make_cuda_call(1, seq_len, 2, 128, precision=precision, key_mask=key_mask))
        compilation_counts.add(compile_variant.cache_info().misses)
    assert len(compilation_counts) == 1


@all_kernels
def test_call_from_a_new_thread_matches_float64(backend, precision):
    call, results = make_cuda_call(1, 300, 2, 128, precision=precision), []
    thread = threading.Thread(target=lambda: results.extend(backend.attend(call)))
    thread.start()
    thread.join()
    assert_matches(call, *results)


@int8_kernels_without_fp8
@all_head_dims
@pytest.mark.parametrize("summary", [0, 32, 128])
def test_int8_error_has_no_outliers(backend, precision, head_dim, summary):
    """Each element's error is a sum of many small rounding errors, so an outlier would indicate a bug."""
    plan = make_cuda_plan(1, 2, 300, 20_000, density=0.2, summary=summary) if summary else None
    call = make_cuda_call(1, 300, 2, head_dim, kv_seq_len=20_000, precision=precision, plan=plan)
    expected = compute_reference(call)[0]
    error = run_guarded(backend, call)[0] - expected
    assert error.norm() < 0.02 * expected.norm()
    assert (error.abs() < 0.15 * expected.square().mean(3, keepdim=True).sqrt()).all()


@all_kernels
def test_few_kept_blocks_among_200_000_keys_match_float64(backend, precision):
    mask = torch.zeros(1, 1, 4, 3126, dtype=torch.bool, device="cuda")
    for row, blocks in enumerate(([0, 1023, 1024, 3125], [3000], [], [31, 32, 2047, 2048])):
        mask[0, 0, row, blocks] = True
    plan = Plan(block_mask=mask, block_size=(64, 64))
    assert_backend_matches(backend, make_cuda_call(1, 256, 1, 64, kv_seq_len=200_010, precision=precision, plan=plan))


@parametrize_kernels(lambda name, precision: name == "hopper")
@pytest.mark.parametrize("density", [None, 0.01])
def test_consecutive_work_tiles_with_several_subtile_lists_match_float64(backend, precision, density):
    plan_options = {"block_size": (128, 64), "ordered": False, "density": density, "summary": 32}
    plan = density and make_cuda_plan(1, 1, 100, 260_000, **plan_options)
    call = make_cuda_call(1, 100, 1, 64, kv_seq_len=260_000, precision=precision, plan=plan)
    out, lse = run_guarded(backend, replace(call, q=call.q.repeat(1, 1, 400, 1)))
    assert (out == out[:, :, :1]).all()
    assert_matches(call, out[:, :, -1:], lse[:, -1:])


@all_kernels
def test_batch_above_the_grid_limit_of_65_535_matches_float64(backend, precision):
    q, k, v = torch.randn(3, 70_000, 16, 1, 64, generator=torch.Generator("cuda").manual_seed(0), device="cuda").half()
    assert_backend_matches(backend, Call(q=q, k=k, v=v, scale=0.125, precision=precision))


def list_input_tensors(call):
    instances = (call,) if call.plan is None else (call, call.plan)
    return [x for instance in instances for x in vars(instance).values() if torch.is_tensor(x)]


def assert_memory_safe(backend, call):
    """Run `call` with guard regions around every input, output and scratch buffer, and return its output and LSE.

    It is recorded and replayed with each of two fill bytes. No run may write to a guard or an input. All results must
    be equal, so none depends on a guard or on uninitialized memory. Orders must be int32, or the kernels read a copy.
    """
    results = []
    for fill_byte in (NAN_BYTE, 0x3C):
        replay.clear_launch_lists()
        allocator = GuardedAllocator(fill_byte)
        guarded_call = allocator.copy_call(call)
        with allocator:
            results += [backend.attend(guarded_call) for _ in range(2)]
        allocator.assert_guards_intact()
        assert all(map(torch.equal, list_input_tensors(guarded_call), list_input_tensors(call)))
    assert all(torch.equal(out, results[0][0]) and torch.equal(lse, results[0][1]) for out, lse in results)
    return results[0]


@all_kernels
@all_head_dims
@pytest.mark.parametrize(("query_len", "key_len"), [(129, 385), (383, 575)], ids=["one_over", "one_under"])
@pytest.mark.parametrize("kind", ["dense", "key_mask", "block_mask", "all_features"])
def test_partial_tiles_are_memory_safe(backend, precision, head_dim, query_len, key_len, kind):
    plan = None
    if kind == "block_mask":
        plan = make_cuda_plan(2, 4, query_len, key_len, block_size=(64, 64), ordered=False)
    elif kind == "all_features":
        plan = make_cuda_plan(2, 4, query_len, key_len, summary=32)
        plan = replace(plan, query_order=plan.query_order.int(), key_order=plan.key_order.int())
    key_mask = make_random_mask(2, key_len, density=0.7) if kind in ("key_mask", "all_features") else None
    call = make_cuda_call(
        2, query_len, 4, head_dim, kv_seq_len=key_len, num_kv_heads=2, precision=precision, plan=plan, key_mask=key_mask
    )
    assert_matches(call, *assert_memory_safe(backend, call))


def make_out_of_range_plan(order_name):
    """Return a plan that keeps all of 300 tokens, but whose order points into both guard regions and far past them."""
    order = torch.arange(-150, 450, 2, dtype=torch.int32, device="cuda")
    order[0], order[-1] = -(10**9), 10**9
    return Plan(block_mask=make_random_mask(1, 1, 3, 3, density=1), trusted=True, **{order_name: order[None, None]})


@all_kernels
def test_out_of_range_key_order_is_clamped(backend, precision):
    plan = make_out_of_range_plan("key_order")
    call = make_cuda_call(1, 300, 2, 128, precision=precision, plan=plan)
    out, _ = assert_memory_safe(backend, call)
    clamped_plan = replace(plan, key_order=plan.key_order.clamp(0, 299), trusted=True)
    assert torch.equal(out, run_guarded(backend, replace(call, plan=clamped_plan))[0])


@all_kernels
def test_out_of_range_query_order_writes_only_the_clamped_rows(backend, precision):
    plan, allocator = make_out_of_range_plan("query_order"), GuardedAllocator()
    call = allocator.copy_call(make_cuda_call(1, 300, 2, 128, precision=precision, plan=plan))
    with allocator:
        out, _ = backend.attend(call)
    allocator.assert_guards_intact()
    is_written = torch.zeros(300, dtype=torch.bool, device="cuda")
    is_written[plan.query_order.flatten().clamp(0, 299).long()] = True
    assert out[:, is_written].isfinite().all() and out[:, ~is_written].isnan().all()


@parametrize_kernels(lambda name, precision: name == "mma")
@pytest.mark.parametrize(("num_heads", "max_fraction"), [(2, 0.75), (40, 0.5)])
def test_peak_allocation_is_a_fraction_of_the_input_size(backend, precision, num_heads, max_fraction):
    q, k, v = torch.zeros(3, 1, 32_760, num_heads, 128, dtype=torch.bfloat16, device="cuda")
    plan = make_cuda_plan(1, 1, 32_760, 32_760, density=0.1, summary=32)
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    backend.attend(Call(q=q, k=k, v=v, scale=1.0, precision=precision, plan=plan))
    assert torch.cuda.max_memory_allocated() - allocated_before < max_fraction * 3 * q.nbytes


def test_default_sparse_processor_runs_a_pipeline_on_mma(request):
    """Only the dispatcher and the default `min_tokens` see the mocked compute capability of an RTX 3090."""
    pipe = miniwan.load("cuda", torch.bfloat16)
    expected = miniwan.generate(pipe, grid=(20, 24, 40))
    request.addfinalizer(probe_cache.invalidate_selections)
    with pytest.MonkeyPatch.context() as patch:
        for module in (base, settings):
            patch.setattr(module, "get_compute_capability", lambda device: 86)
        probe_cache.invalidate_selections()
        pipe.transformer.set_attn_processor(attnproc.SparseSVGProcessor())
        video = miniwan.generate(pipe, grid=(20, 24, 40))
    rows = [row for name, row in attnproc.report(pipe).items() if "attn1" in name]
    assert {(row.backend, row.precision) for row in rows} == {("mma", "int8")}
    assert [row.sparse_calls for row in rows] == [0] + [32] * (len(rows) - 1)
    assert miniwan.compute_psnr(video, expected) > 25
