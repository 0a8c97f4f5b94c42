"""The Triton attention backward, on the GPU if there is one and otherwise in Triton's interpreter."""

import functools
import json
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from torch.utils.checkpoint import checkpoint

from attnproc.backends import CallRequirements, dispatch, get_registered_backends
from attnproc.backends.backward import attend_with_shared_backward
from attnproc.kernels import torch as torch_kernels
from tests.kernels.cases import call_strategy, make_call, make_random_key_mask, make_random_plan
from tests.matrix import mark_matrix_rows
from tests.reference import assert_gradients_match, make_qkv, randn

pytest.importorskip("triton")

from attnproc.kernels.triton import backward
from attnproc.kernels.triton.backward.tile_scheduler import build_tile_schedule
from attnproc.kernels.triton.hardware import Hardware, get_hardware
from tests.kernels.test_triton import device, make_large_head_call, poison_new_buffers, without_gpu  # noqa: F401
from tests.kernels.triton_interpreter import patch_interpreter

# ruff: noqa: F811

attend_with_torch_forward = functools.partial(
    attend_with_shared_backward, torch_kernels.compute_attention, torch_kernels.compute_attention
)


def make_output_gradients(call):
    """Return seeded random gradients of the output, which is not contiguous, and of the log-sum-exp."""
    batch_size, num_queries, num_heads, _ = call.q.shape
    d_out = randn(batch_size, num_heads, num_queries, call.q.shape[3], seed=7, dtype=call.q.dtype, device=call.q.device)
    return d_out.transpose(1, 2), randn(
        batch_size, num_heads, num_queries, seed=8, dtype=call.q.dtype, device=call.q.device
    ).float()


def compute_input_gradients(call, attend):
    """Backpropagate `make_output_gradients` through `attend`, and return the gradients of q, k and v."""
    q, k, v = (x.detach().requires_grad_() for x in (call.q, call.k, call.v))
    with poison_new_buffers():
        return torch.autograd.grad(
            attend(replace(call, q=q, k=k, v=v, return_lse=True)), (q, k, v), make_output_gradients(call)
        )


def assert_backward_matches_reference(call, capability=90):
    """Check and return the gradients from the code path of `capability`, after the PyTorch forward."""
    actual_hardware = get_hardware(call.q.device) if call.q.is_cuda else Hardware(90)
    hardware = actual_hardware if capability == 90 else Hardware(capability)
    inputs = [x.clone() for x in (call.q, call.k, call.v)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backward, "get_hardware", lambda device: hardware)
        gradients = compute_input_gradients(call, attend_with_torch_forward)
    assert_gradients_match(call, gradients, *make_output_gradients(call))
    torch.testing.assert_close([call.q, call.k, call.v], inputs, atol=0, rtol=0, equal_nan=True)
    return gradients


@without_gpu
@pytest.mark.matrix
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(call_strategy(dims=[40, 64, 128], dtypes=[torch.bfloat16, torch.float16], precisions=["full"], max_tokens=200))
def test_random_calls_match_float64_reference(monkeypatch, call):
    with monkeypatch.context() as patch:
        patch_interpreter(patch)
        assert_backward_matches_reference(call)


@pytest.mark.parametrize(
    ("capability", "batch_size", "num_heads", "head_dim", "block_size", "summary"),
    [(90, 1, 2, 128, (128, 128), 32), *mark_matrix_rows((90, 2, 1, 64, (128, 64), 64), (80, 1, 2, 72, (64, 256), 128))],
)
def test_gqa_key_mask_orders_and_summaries_together_match_reference(
    device, capability, batch_size, num_heads, head_dim, block_size, summary
):
    dtype = torch.bfloat16 if head_dim == 128 else torch.float16
    q, k, v = make_qkv(batch_size, 130, num_heads, head_dim, kv_seq_len=300, num_kv_heads=1, device=device, dtype=dtype)
    key_mask = make_random_key_mask(k)
    key_mask[0, :128] = False
    k[~key_mask], v[~key_mask] = 50, torch.nan
    plan = make_random_plan(q, k, block_size, ordered=True, summary=summary)
    plan.key_order[0, 0] = torch.arange(300, device=device)
    _, d_k, d_v = assert_backward_matches_reference(make_call(q, k, v, plan=plan, key_mask=key_mask), capability)
    assert not d_k[~key_mask].any() and not d_v[~key_mask].any()


@pytest.mark.parametrize(
    ("capability", "head_dim", "block_size", "summary"),
    [(90, 256, (128, 64), 32), *mark_matrix_rows((80, 160, (64, 128), 0))],
)
def test_head_dims_above_128_match_reference(device, capability, head_dim, block_size, summary):
    assert_backward_matches_reference(make_large_head_call(device, head_dim, block_size, summary), capability)


def test_empty_block_rows_and_columns_of_a_view_get_zero_gradients(device):
    buffers = torch.full((1, 256, 3, 1, 64), torch.nan, dtype=torch.bfloat16, device=device).unbind(2)
    q, k, v = (buffer[:, :150].copy_(x) for buffer, x in zip(buffers, make_qkv(1, 150, 1, 64), strict=True))
    plan = make_random_plan(q, k, (64, 64), density=1)
    plan.block_mask[:, :, 1], plan.block_mask[..., 0] = 0, 0
    d_q, d_k, _ = assert_backward_matches_reference(make_call(q, k, v, plan=plan))
    assert not d_q[:, 64:128].any() and not d_k[:, :64].any()


def test_int8_forward_has_full_precision_gradients(device):
    """The scores are so large that reusing the 8-bit log-sum-exp would give some rows very wrong probabilities."""
    q, k, v = make_qkv(1, 64, 1, 64, device=device)
    assert_backward_matches_reference(make_call(16 * q, k, v, precision="int8"))


def test_compile_failure_warns_and_falls_back_to_torch_gradients(monkeypatch):
    monkeypatch.setattr(backward, "compute_gradients", lambda *arguments: json.loads('{"truncated'))
    q, k, v = make_qkv(1, 130, 1, 64)
    call = make_call(q, k, v, plan=make_random_plan(q, k, ordered=True, summary=32), key_mask=make_random_key_mask(k))
    with pytest.warns(UserWarning, match="slow PyTorch code.*JSONDecodeError"):
        assert_gradients_match(
            call, compute_input_gradients(call, attend_with_torch_forward), *make_output_gradients(call)
        )


def test_block_mask_modified_before_backward_raises():
    q, k, v = (x.requires_grad_() for x in make_qkv(1, 130, 1, 64))
    plan = make_random_plan(q, k)
    out, _ = attend_with_torch_forward(make_call(q, k, v, plan=plan))
    plan.block_mask.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_tile_schedule_orders_by_head_and_starts_long_blocks_first():
    work = torch.full((1, 8, 256), 20)
    assert torch.equal(build_tile_schedule(work, 1, 8), torch.arange(2048))
    work[0, 7, 9] = 256
    assert build_tile_schedule(work, 1, 8)[0] == 7 * 256 + 9


def assert_backend_gradients_match(call, backend, precision=None):
    """Check the gradients of `call` on `backend`, or skip the test if the device does not support that backend."""
    if reason := get_registered_backends()[backend].get_unsupported_device_reason(call.q.device):
        pytest.skip(reason)
    gradients = compute_input_gradients(call, lambda x: dispatch.dispatch_attention(x, backend, precision)[:2])
    assert_gradients_match(call, gradients, *make_output_gradients(call))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_plans_match_reference_on_each_backend(seed):
    choose = random.Random(seed).choice
    (num_heads, num_kv_heads), dtype = choose([(3, 3), (4, 2), (2, 1)]), (torch.bfloat16, torch.float16)[seed // 12]
    shape = choose([1, 2]), choose([77, 1000, 2300]), num_heads, choose([64, 128])
    q, k, v = make_qkv(
        *shape, kv_seq_len=choose([130, 1024, 4700]), num_kv_heads=num_kv_heads, seed=seed, device="cuda", dtype=dtype
    )
    block_size = [(128, 128), (128, 64), (64, 64), (64, 128), (256, 256), None][seed % 6]
    options = {
        "ordered": choose([True, True, False]),
        "shared": choose([True, False, False]),
        "density": choose([0.1, 0.5]),
    }
    plan = block_size and make_random_plan(
        q, k, block_size, summary=choose([0, 16, 32, block_size[1]]), seed=seed, **options
    )
    call = make_call(q, k, v, plan=plan, key_mask=choose([None, make_random_key_mask(k, seed)]))
    backend = ("hopper", "triton", "hopper", "mma")[seed // 6]
    assert_backend_gradients_match(call, backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "precision"), [("hopper", "int8_qk"), ("hopper", "int8"), ("hopper", "fp8"), ("triton", "int8")]
)
def test_each_8_bit_kernel_has_full_precision_gradients(backend, precision):
    q, k, v = make_qkv(1, 1000, 2, 128, kv_seq_len=2300, device="cuda")
    call = make_call(q, k, v, plan=make_random_plan(q, k, (128, 64), ordered=True, summary=32))
    assert_backend_gradients_match(call, backend, precision)


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "precision"), [(256, "full"), (256, "int8"), (256, "fp8"), (160, "full")])
def test_head_dims_above_128_match_reference_through_the_dispatcher(head_dim, precision):
    call = make_large_head_call("cuda", head_dim, (128, 64) if head_dim == 256 else (64, 64), 32)
    assert_backend_gradients_match(call, "triton", precision)


@pytest.mark.gpu
def test_gradients_are_bitwise_equal_under_checkpointing_and_graph_capture():
    q, k, v = make_qkv(1, 9000, 4, 128, device="cuda")
    call = make_call(q, k, v, plan=make_random_plan(q, k, ordered=True, summary=32, density=0.2))
    requirements = CallRequirements.from_call(replace(call, q=q.clone().requires_grad_()))
    assert dispatch.select_backend(requirements).backend.name in ("hopper", "triton")

    def attend(call):
        return dispatch.dispatch_attention(call, "auto", "auto")[:2]

    expected = compute_input_gradients(call, attend)
    torch.use_deterministic_algorithms(True)
    try:
        checkpointed = compute_input_gradients(call, functools.partial(checkpoint, attend, use_reentrant=False))
    finally:
        torch.use_deterministic_algorithms(False)
    inputs, output_gradients = [x.requires_grad_() for x in (q, k, v)], make_output_gradients(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = torch.autograd.grad(attend(call), inputs, output_gradients)
    graph.replay()
    assert all(map(torch.equal, expected, checkpointed)) and all(map(torch.equal, expected, captured))
