"""Edge cases of arguments, batch sizes, CUDA graphs and platforms."""

import ast
import re
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import attnproc
from attnproc import Plan, TokenLayout, tensor_checks
from attnproc.backends import adapter_utils, dispatch, get_registered_backends
from attnproc.backends.base import FEATURES
from attnproc.kernels import triton_support
from attnproc.masks import SVG, Radial, RainFusion, cache
from tests.backends import vendor_fakes
from tests.backends.cases import (  # noqa: F401
    DEVICES,
    clear_selection_cache,
    install_fake_backend,
    parametrize_targets,
    patch_backend,
    target,
)
from tests.kernels.cases import make_call, make_random_key_mask, make_random_plan
from tests.reference import assert_matches, make_qkv, randn

# ruff: noqa: F811

MANUAL = Path(__file__).parents[2] / "docs" / "backends.md"
FEATURES_BY_PHRASE = {
    "dense": {"dense"},
    "plan": {"sparse"},
    "any plan": {"summary"},
    "padding": {"key_mask"},
    "mask": {"key_mask", "mask"},
    "any mask": {"bias"},
    "causal": {"causal"},
    "dropout": {"dropout"},
    "LSE": {"lse"},
    "gradients": {"grad"},
    "everything": set(FEATURES),
}


@pytest.mark.parametrize("name", get_registered_backends())
def test_declaration_covers_the_backend_table_in_the_manual(name):
    """The conformance tests skip the calls that a backend rejects, so they cannot detect a missing feature."""
    rows = [line.strip("| ").split(" | ") for line in MANUAL.read_text("utf-8").splitlines()]
    ((_, _, _, head_dims, precisions, calls, extras, _),) = [x for x in rows if len(x) == 8 and f"`{name}`" in x[0]]
    if "varlen" not in name:
        extras = extras.replace("padding (varlen)", "")
    expected = {"gqa"}.union(*(x for phrase, x in FEATURES_BY_PHRASE.items() if phrase in calls + extras))
    backend = get_registered_backends()[name]
    assert set(backend.features) - {"value_dim", "bias"} <= expected <= set(backend.features)
    assert set(backend.precisions) == set(re.findall(r"full|int8_qk|int8|fp8|fp4", precisions))
    assert backend.dtypes is None or {torch.bfloat16, torch.float16} <= set(backend.dtypes)
    documented_head_dims = {int(x) for x in re.findall(r"\b\d+\b", head_dims.partition("(")[0])} | {128}
    assert backend.head_dims is None or documented_head_dims <= set(backend.head_dims)


@pytest.mark.parametrize("device", DEVICES)
def test_invalid_tensor_values_raise_without_device_side_assert(device):
    q, k, v = make_qkv(1, 200, 1, 64, device=device)
    block_mask, order = torch.ones(1, 1, 2, 2, dtype=torch.bool, device=device), torch.arange(200, device=device)
    for name in ("key_order", "query_order"):
        with pytest.raises(ValueError, match=f"{name} must hold every token"):
            Plan(block_mask=block_mask, **{name: order[None, None] + 1})
    with pytest.raises(ValueError, match="orthogonal"):
        attnproc.attention(q, k, v, precision="fp8", rotation=torch.ones(64, 64, device=device))
    assert_matches(make_call(q, k, v), attnproc.attention(q, k, v))


@parametrize_targets(lambda target: target.kind == "sparse")
def test_trusted_plan_with_invalid_orders_stays_in_bounds(target):
    q, k, v = target.make_qkv(batch=1)
    invalid_order = torch.arange(300, device=q.device)[None, None] * 2**20 - 2**27
    plan = replace(target.make_plan(q, k), query_order=invalid_order, key_order=invalid_order.int(), trusted=True)
    out, _ = target.run_call(target.make_call(q, k, v, plan=plan))
    assert out.cpu().shape == q.shape
    target.run_and_check(target.make_call(q, k, v))


@parametrize_targets(lambda target: target.kind == "sparse")
def test_any_nonzero_block_mask_value_keeps_the_block(target):
    q, k, v = target.make_qkv(batch=1)
    plan = target.make_plan(q, k)
    values = torch.tensor([3, -128, 2], dtype=torch.int8, device=q.device)[: plan.block_mask.shape[3]]
    integer_plan = replace(plan, block_mask=plan.block_mask * values)
    assert integer_plan.density == plan.density
    assert torch.equal(integer_plan.with_block_size((256, 256)).block_mask, plan.with_block_size((256, 256)).block_mask)
    target.run_and_check(target.make_call(q, k, v, plan=integer_plan))


def test_empty_block_row_is_not_passed_to_npu_operator(monkeypatch):
    install_fake_backend(monkeypatch, "npu_block_sparse", vendor_fakes.make_npu_sparse())
    q, k, v = make_qkv(1, 300, 1, 128)
    plan = Plan(block_mask=torch.tensor([[[[0, 1, 1], [0, 0, 0], [1, 0, 0]]]]))
    call = make_call(q, k, v, plan=plan)
    assert_matches(call, *dispatch.dispatch_attention(call, "npu_block_sparse")[:2])
    assert plan.block_mask.sum() == 3


def test_numpy_scalars_are_accepted_as_numbers():
    q, k, v = make_qkv(1, 200, 1, 16)
    block_mask = make_random_plan(q, k, (64, 128)).block_mask
    plan = Plan(block_mask=block_mask, block_size=tuple(np.array([64, 128])), summary=np.int64(32))
    assert {type(n) for n in (*plan.block_size, plan.summary)} == {int}
    assert repr(SVG(sample_rows=np.int32(8), seed=np.int64(1))) == repr(SVG(sample_rows=8, seed=1))
    out = attnproc.sparse_attention(q, k, v, plan, scale=np.float32(0.25))
    assert_matches(make_call(q, k, v, plan=plan, scale=0.25), out)
    out = attnproc.attention(q, k, v, dropout_p=np.float32(0), scale=np.int64(1))
    assert_matches(make_call(q, k, v, scale=1.0), out)


@pytest.mark.parametrize("is_current_gpu", [True, False])
def test_batch_above_launch_grid_limit_runs_in_chunks_on_the_gpu_of_its_inputs(monkeypatch, is_current_gpu):
    for module in (adapter_utils, dispatch):
        monkeypatch.setattr(module, "MAX_BATCH_SIZE", 2)
    q, k, v = make_qkv(5, 9, 1, 8)
    call, batch_sizes = make_call(q, k, v, key_mask=make_random_key_mask(k), mask=randn(1, 1, 9, 9)), []
    attend, device_guard = get_registered_backends()["torch"].attend, mock.MagicMock()
    patch_backend(monkeypatch, "torch", attend=lambda chunk: batch_sizes.append(len(chunk.q)) or attend(chunk))
    current_index = q.device.index if is_current_gpu else 1
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.multiple(torch.cuda, current_device=lambda: current_index, device=device_guard),
    ):
        out, lse, _, _ = dispatch.dispatch_attention(call, "torch")
    assert batch_sizes == [2, 2, 1]
    assert device_guard.call_args_list == ([] if is_current_gpu else [mock.call(q.device)] * 3)
    assert_matches(call, out, lse)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "int8"])
def test_auto_supports_batch_size_70000(precision):
    q, k, v = make_qkv(70_000, 16, 1, 64, device="cuda")
    out = attnproc.attention(q, k, v, precision=precision)
    for chunk in (slice(0, 50), slice(-50, None)):
        assert_matches(make_call(q[chunk], k[chunk], v[chunk], precision=precision or "full"), out[chunk])


def evict_mask_cache(device):
    """Plan more distinct layouts than the mask cache holds."""
    for suffix in range(cache.MAX_CACHE_ENTRIES + 6):
        x = torch.zeros(1, 8 + suffix, 1, 1, device=device)
        Radial().plan(x, x, x, TokenLayout((2, 2, 2), suffix=suffix))


def test_cached_tensor_read_during_graph_capture_is_never_evicted(monkeypatch):
    cpu, entries = torch.device("cpu"), {}
    monkeypatch.setattr(cache, "_captured_tensors", {})
    entries["eager"], entries["captured"] = (weakref.ref(cache.cached(torch.ones, cpu, n)) for n in (3, 4))
    with monkeypatch.context() as patch:
        patch.setattr(tensor_checks, "is_capturing", lambda device: True)
        assert cache.cached(torch.ones, cpu, 4) is entries["captured"]()
        with pytest.raises(RuntimeError, match="run the call once"):
            cache.cached(torch.ones, cpu, 5)
    evict_mask_cache(cpu)
    assert entries["eager"]() is None and entries["captured"]() is not None


@pytest.mark.gpu
@pytest.mark.parametrize("method", [Radial, RainFusion, SVG])
def test_graph_replay_is_correct_after_mask_cache_eviction(method):
    layout = TokenLayout((8, 16, 16), prefix=64)
    q, k, v = make_qkv(1, 2112, 2, 128, device="cuda")

    def run_step():
        return attnproc.sparse_attention(q, k, v, method().plan(q, k, v, layout))

    expected = run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run_step()
    evict_mask_cache("cuda")
    overwriting_tensors = [
        torch.full((n,), -1, dtype=torch.int32, device="cuda") for n in (128, 2112, 4224, 12672) * 64
    ]
    graph.replay()
    assert torch.equal(out, expected) and overwriting_tensors


@pytest.mark.gpu
def test_padding_mask_written_by_graph_replay_is_reread():
    q, k, v = make_qkv(1, 8192, 1, 128, device="cuda")
    mask = q.new_zeros(1, 8192)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask[:, 100:].fill_(-torch.inf)
    attnproc.attention(q, k, v, mask)
    graph.replay()
    assert_matches(make_call(q, k, v, mask=mask[:, None, None]), attnproc.attention(q, k, v, mask))


def test_windows_advice_names_triton_release_that_matches_torch(monkeypatch):
    assert triton_support.describe_version_mismatch("3.0.0") is None or sys.platform == "win32"
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    assert triton_support.describe_version_mismatch("3.5.1") is None
    assert 'pip install "triton-windows==3.5.*"' in triton_support.describe_version_mismatch("3.7.0")
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    assert (
        triton_support.describe_version_mismatch("3.7.0") is None
        and "triton-windows" in triton_support.get_install_advice()
    )


def test_no_module_uses_posix_only_names_or_paths():
    posix_names = {
        "fcntl",
        "resource",
        "pwd",
        "grp",
        "termios",
        "fork",
        "getuid",
        "sched_getaffinity",
        "SIGKILL",
        "SIGALRM",
    }
    for path in Path(attnproc.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            assert not {getattr(node, field, None) for field in ("name", "module", "attr")} & posix_names, path
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert not node.value.startswith(("/tmp", "/usr", "/proc", "/dev", "~/")), path
