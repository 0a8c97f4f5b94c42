"""A replayed launch list gives the result of a direct call, and a function that it cannot reproduce is not replayed."""

import ctypes
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import attnproc
from attnproc import PlanContext, TokenLayout
from attnproc.kernels import replay
from attnproc.kernels.cuda import driver
from attnproc.kernels.cuda.build import KernelVariant
from attnproc.kernels.cuda.sm80 import attention as sm80
from attnproc.kernels.cuda.sm90 import attention as sm90
from attnproc.masks import Cluster
from tests.kernels.cases import make_call, make_random_key_mask, make_random_plan
from tests.reference import make_qkv, randn

CPU = torch.device("cpu")
GRID = (3, 20, 23)
MOCK_STREAM = 7


class CopyParams(ctypes.Structure):
    _fields_ = (("dst", ctypes.c_void_p), ("src", ctypes.c_void_p), ("num_bytes", ctypes.c_int))


@pytest.fixture
def driver_calls(monkeypatch):
    """Mock the CUDA driver, and return the list of the names that it is called with. Its kernel "copy" is a memmove."""
    names = []

    def execute_calls(device, calls):
        for name, args in calls:
            names.append(name)
            if name == "cuMemsetD32Async":
                assert args[3].value == MOCK_STREAM
                ctypes.memset(args[0], args[1], 4 * args[2].value)
            elif name == "cuLaunchKernelEx" and args[1] == "copy":
                assert args[0]._obj.stream == MOCK_STREAM
                params = CopyParams.from_address(args[2][0])
                ctypes.memmove(params.dst, params.src, params.num_bytes)

    monkeypatch.setattr(driver, "execute_calls", execute_calls)
    monkeypatch.setattr(driver, "load_kernel", lambda variant, name, device: name)
    monkeypatch.setattr(driver, "get_current_stream", lambda device: MOCK_STREAM)
    monkeypatch.setattr(driver, "get_sm_count", lambda device: 132)
    monkeypatch.setattr(driver, "_get_driver_version", lambda: 13000)
    return names


def launch_copy(dst, src):
    """Copy the memory of `src` to `dst` with the mock driver's kernel, and return `dst`."""
    variant = KernelVariant(80, "copy", 64, torch.bfloat16, "full")
    replay.launch_cuda(variant, "copy", CPU, (1, 1), 1, CopyParams(dst.data_ptr(), src.data_ptr(), src.nbytes))
    return dst


def copy_to_scratch(x):
    return launch_copy(replay.allocate_scratch(x, *x.shape, dtype=x.dtype), x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_replay_redirects_pointers_to_its_own_inputs_outputs_and_workspace(driver_calls, mode):
    def swap_rows(x):
        """Uses views of every kind of buffer, and ops that would copy if `x` were not contiguous fp32."""
        first, second = copy_to_scratch(x.contiguous().float()), copy_to_scratch(x.reshape(-1))
        out = replay.allocate_scratch(x, 2, 5)
        launch_copy(out[0], first.unbind()[1])
        launch_copy(out[1], second[:5])
        return out, replay.allocate_counter(x)

    with mode():
        x, y = torch.arange(20.0).view(2, 2, 5)
        (out, counter), launch_list = replay.record_launches(lambda: swap_rows(x), [0, x.data_ptr()])
        assert counter.item() == 0
        driver_calls.clear()
        replayed_out, replayed_counter = launch_list.replay([0, y.data_ptr()], CPU)
    assert torch.equal(out, x.flip(0)) and torch.equal(replayed_out, y.flip(0))
    assert replayed_counter.item() == 0 and driver_calls == ["cuLaunchKernelEx"] * 4 + ["cuMemsetD32Async"]


UNRELATED_TENSOR = torch.ones(2, 2)
NOT_REPLAYABLE = {
    "contiguous copy of an input": lambda x: (copy_to_scratch(x.T.contiguous()),),
    "reshape that copies": lambda x: (copy_to_scratch(x.T.reshape(-1)),),
    "dtype conversion": lambda x: (copy_to_scratch(x.half()),),
    "copy_ into scratch": lambda x: (replay.allocate_scratch(x, 2, 2).copy_(x),),
    "in-place op on scratch": lambda x: (copy_to_scratch(x).mul_(2),),
    "op with out=": lambda x: (torch.neg(x, out=replay.allocate_scratch(x, 2, 2)),),
    "read of a value on the host": lambda x: (copy_to_scratch(x[: int(x[0, 1])]),),
    "tensor that is not an input": lambda x: (copy_to_scratch(UNRELATED_TENSOR),),
    "output that is an input": lambda x: (x,),
    "output that is part of scratch": lambda x: (copy_to_scratch(x)[0],),
    "transposed output": lambda x: (copy_to_scratch(x).T,),
    "same output twice": lambda x: 2 * (copy_to_scratch(x),),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", NOT_REPLAYABLE)
def test_function_that_a_replay_cannot_reproduce_gets_no_launch_list(driver_calls, name, mode):
    with mode():
        x = torch.arange(4.0).view(2, 2)
        outputs, launch_list = replay.record_launches(lambda: NOT_REPLAYABLE[name](x), [x.data_ptr()])
        assert launch_list is None
        torch.testing.assert_close(outputs, NOT_REPLAYABLE[name](x), atol=0, rtol=0)


def test_freed_tensor_whose_memory_is_reused_as_scratch_gets_no_launch_list(driver_calls):
    temporary = torch.ones(4)
    reusing_allocator = SimpleNamespace(new_empty=lambda shape, dtype: temporary)

    def launch_then_reuse():
        out = copy_to_scratch(temporary)
        replay.allocate_scratch(reusing_allocator, 4)
        return (out,)

    assert replay.record_launches(launch_then_reuse, [])[1] is None


def test_launches_are_recorded_while_another_thread_compiles(driver_calls, monkeypatch):
    x, y = torch.arange(8.0).view(2, 4)

    def copy_during_compilation():
        out = replay.allocate_scratch(x, 4)
        with monkeypatch.context() as patch:
            patch.setattr(torch.compiler, "is_compiling", lambda: True)  # PyTorch's flag is process-wide.
            return (launch_copy(out, x),)

    _, launch_list = replay.record_launches(copy_during_compilation, [x.data_ptr()])
    assert torch.equal(launch_list.replay([y.data_ptr()], CPU)[0], y)


def test_scratch_is_freed_as_soon_as_the_outputs_are(driver_calls):
    """A reference cycle through the recorder would retain device memory until the garbage collector runs."""
    x = torch.ones(4)
    outputs, launch_list = replay.record_launches(lambda: (copy_to_scratch(x),), [x.data_ptr()])
    reference = weakref.ref(outputs[0])
    del outputs
    assert launch_list is not None and reference() is None


def test_exception_ends_the_recording():
    with pytest.raises(ZeroDivisionError):
        replay.record_launches(lambda: 1 / 0, [])
    assert replay._get_active_recorder() is None and not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("kind", ["dense", "block_mask", "all_features"])
@pytest.mark.parametrize(
    ("kernel", "precision"), [(sm80, "int8"), *((sm90, x) for x in ("full", "int8", "fp8", "int8_qk"))]
)
def test_cuda_attention_is_replayable(driver_calls, monkeypatch, kernel, precision, kind):
    def record_and_replay(function, inputs, *settings):
        addresses = [0 if x is None else x.data_ptr() for x in inputs]
        _, launch_list = replay.record_launches(function, addresses)
        assert launch_list is not None
        num_direct_launches = driver_calls.count("cuLaunchKernelEx")
        launch_list.replay(addresses, CPU)
        launch_counts.append((num_direct_launches, driver_calls.count("cuLaunchKernelEx") - num_direct_launches))

    launch_counts, has_features = [], kind == "all_features"
    monkeypatch.setattr(replay, "run_with_replay", record_and_replay)
    q, k, v = make_qkv(2, 300, 4, 128, kv_seq_len=200, num_kv_heads=2)
    plan = None if kind == "dense" else make_random_plan(q, k, ordered=has_features, summary=32 * has_features)
    key_mask = make_random_key_mask(k) if has_features else None
    kernel.compute_attention(make_call(q, k, v, plan=plan, key_mask=key_mask, precision=precision))
    ((num_direct, num_replayed),) = launch_counts
    assert num_direct == num_replayed > 0


@pytest.mark.parametrize("grid", [None, (2, 16, 16)])
def test_cluster_stages_run_no_pytorch_op_that_prevents_a_replay(monkeypatch, grid):
    stages = pytest.importorskip("attnproc.kernels.triton.cluster")
    launch_lists = []

    def record(function, inputs, *settings):
        outputs, launch_list = replay.record_launches(function, [0 if x is None else x.data_ptr() for x in inputs])
        launch_lists.append(launch_list)
        return outputs

    def track_pointers(kernel, grid, *args, **constants):
        for x in filter(torch.is_tensor, args):
            replay._get_active_recorder().track_pointer(ctypes.c_void_p(x.data_ptr()))

    for name, module in list(sys.modules.items()):
        if name.startswith(stages.__name__) and hasattr(module, "launch_triton"):
            monkeypatch.setattr(module, "launch_triton", track_pointers)
    monkeypatch.setattr(replay, "run_with_replay", record)
    monkeypatch.setattr("attnproc.masks.cluster.run_with_torch_fallback", lambda name, device, run, *others: run())
    q, k, v = make_qkv(1, 512, 2, 64)
    layout, context = TokenLayout(grid), PlanContext(key_mask=make_random_key_mask(k))
    Cluster().plan(q, k, v, layout, context)
    Cluster().plan(with_strided_channels(q), with_strided_channels(k), v, layout, context)
    assert [launch_list is not None for launch_list in launch_lists] == [True, False]


def with_strided_channels(x):
    """Return a tensor equal to `x` whose last stride is not 1."""
    return x.transpose(1, 3).contiguous().transpose(1, 3)


def make_cuda_qkv(seed, grid=GRID):
    """Return q, k and v as views of one tensor, as a fused projection gives them."""
    return randn(2, grid[0] * grid[1] * grid[2], 3, 4, 128, seed=seed, device="cuda").unbind(2)


def plan_and_attend(q, k, v, grid=GRID, key_mask=None, **options):
    """Return the output of sparse attention with a Cluster plan. The plan and the attention have one list each."""
    plan = Cluster(0.7).plan(q, k, v, TokenLayout(grid), PlanContext(key_mask=key_mask))
    return attnproc.sparse_attention(q, k, v, plan, key_mask=key_mask, **options)


def run_without_replay(*args, **options):
    """Clear the launch lists and run `plan_and_attend`, which records new ones."""
    replay.clear_launch_lists()
    return plan_and_attend(*args, **options)


@pytest.fixture
def replayed_lists(monkeypatch):
    """A list to which each replay appends its `LaunchList`."""
    lists, original = [], replay.LaunchList.replay
    monkeypatch.setattr(replay.LaunchList, "replay", lambda self, *args: lists.append(self) or original(self, *args))
    return lists


@pytest.mark.gpu
@pytest.mark.parametrize("has_key_mask", [False, True])
@pytest.mark.parametrize(
    ("backend", "precision"), [*(("auto", x) for x in ("full", "int8", "fp8", "int8_qk")), ("mma", "int8")]
)
def test_replay_on_other_tensors_equals_a_direct_call(replayed_lists, backend, precision, has_key_mask):
    inputs = [make_cuda_qkv(seed) for seed in range(2)]
    masks = [randn(2, 1380, seed=seed, device="cuda") > -1 if has_key_mask else None for seed in range(2)]
    options = {"backend": backend, "precision": precision}
    expected = run_without_replay(*inputs[1], key_mask=masks[1], **options)
    run_without_replay(*inputs[0], key_mask=masks[0], **options)
    replayed_lists.clear()
    assert torch.equal(plan_and_attend(*inputs[1], key_mask=masks[1], **options), expected)
    assert len(replayed_lists) == 2 or (len(replayed_lists) == 1 and torch.cuda.get_device_capability()[0] != 9)


@pytest.mark.gpu
@pytest.mark.parametrize("strided_names", ["q", "k", "qk", "qkv"])
def test_later_plans_equal_the_first_when_the_last_stride_is_not_1(replayed_lists, strided_names):
    """The stages copy such inputs, and the allocator may reuse a freed copy's memory for later scratch."""

    def compute_plan_tensors(seed):
        tensors = zip("qkv", make_cuda_qkv(seed), strict=True)
        q, k, v = (with_strided_channels(x) if name in strided_names else x for name, x in tensors)
        plan = Cluster(0.7).plan(q, k, v, TokenLayout(GRID))
        return plan.block_mask, plan.query_order, plan.key_order

    expected = []
    for seed in range(2):
        replay.clear_launch_lists()
        expected.append(compute_plan_tensors(seed))
    assert not torch.equal(expected[0][1], expected[1][1])
    for seed in (0, 1, 0):
        assert all(map(torch.equal, compute_plan_tensors(seed), expected[seed]))
    assert not replayed_lists


@pytest.mark.gpu
def test_calls_with_different_signatures_or_settings_do_not_share_a_list():
    q, k, v = make_cuda_qkv(0)
    misaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape)
    cases = [
        ((q, q, q), {}), ((q, k, v), {}), ((q, k, k), {}), ((q.contiguous(), k, v), {}), ((misaligned, k, v), {}),
        ((q, k, v), {"scale": 0.3}), ((q, k, v), {"grid": (20, 3, 23)}), ((q.half(), k.half(), v.half()), {}),
        (make_cuda_qkv(1, (2, 20, 23)), {"grid": (2, 20, 23)}),
    ]  # fmt: skip
    expected_outputs = [run_without_replay(*tensors, **options) for tensors, options in cases]
    for (tensors, options), expected in zip(2 * cases, 2 * expected_outputs, strict=True):
        assert torch.equal(plan_and_attend(*tensors, **options), expected)


@pytest.mark.gpu
def test_replay_reads_the_orders_of_its_own_plan_context():
    def compute_block_mask(seed):
        tensors, layout = make_cuda_qkv(seed), TokenLayout(GRID)
        other = Cluster().plan(*make_cuda_qkv(seed + 10), layout)
        context = replace(PlanContext(), orders=(other.query_order, other.key_order))
        return Cluster().plan(*tensors, layout, context).block_mask

    replay.clear_launch_lists()
    expected = compute_block_mask(1)
    replay.clear_launch_lists()
    assert not torch.equal(compute_block_mask(0), expected) and torch.equal(compute_block_mask(1), expected)


@pytest.mark.gpu
def test_threads_replay_one_list_concurrently_on_separate_streams():
    inputs = [make_cuda_qkv(seed) for seed in range(4)]
    expected_outputs = [run_without_replay(*tensors) for tensors in inputs]
    torch.cuda.synchronize()

    def matches_on_new_stream(tensors, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all((out == expected).all() for out in [plan_and_attend(*tensors) for _ in range(30)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(matches_on_new_stream, inputs, expected_outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("is_recorded", [False, True])
def test_cuda_graph_captures_a_recording_or_a_replay(is_recorded):
    tensors, new_values = make_cuda_qkv(0), make_cuda_qkv(1)
    expected, graph = run_without_replay(*new_values), torch.cuda.CUDAGraph()
    if not is_recorded:
        replay.clear_launch_lists()
    with torch.cuda.graph(graph):
        out = plan_and_attend(*tensors)
    replay.clear_launch_lists()
    torch._foreach_copy_(tensors, new_values)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_lists_hold_no_device_memory_and_remove_clears_them(pipe):
    tensors = make_cuda_qkv(0)
    run_without_replay(*tensors)
    replay.clear_launch_lists()
    allocated_before = torch.cuda.memory_allocated()
    plan_and_attend(*tensors)
    assert torch.cuda.memory_allocated() == allocated_before and replay._get_cache_entry.cache_info().currsize == 2
    attnproc.remove(pipe)
    assert replay._get_cache_entry.cache_info().currsize == 0
