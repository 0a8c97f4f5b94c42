"""Calls that attnproc does not accelerate run on the attention backend that the user selected in diffusers."""

import contextlib
import copy
import os
import subprocess
import sys

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName

import attnproc
from attnproc import DenseProcessor, Recipe
from tests.models import tiny
from tests.models.tiny import make_sla_processor

REGISTRY, BACKEND, REPORT_NAME = attention_dispatch._AttentionBackendRegistry, "_native_math", "diffusers:_native_math"


@pytest.fixture(autouse=True)
def restore_active_backend(monkeypatch):
    """In some diffusers versions, `set_attention_backend` also changes the process-wide backend."""
    monkeypatch.setattr(REGISTRY, "_active_backend", AttentionBackendName.NATIVE)


@pytest.fixture
def backend_calls(monkeypatch):
    """Replace BACKEND by one that doubles its output, and return a list of the key lengths of its calls."""
    key_lengths, original = [], REGISTRY._backends[AttentionBackendName(BACKEND)]

    def compute_doubled(**arguments):
        key_lengths.append(arguments["key"].shape[1])
        return 2 * original(**arguments)

    monkeypatch.setitem(REGISTRY._backends, AttentionBackendName(BACKEND), compute_doubled)
    return key_lengths


def get_backends(model):
    return [row.backend for row in attnproc.report(model).values()]


@pytest.mark.parametrize("is_selected_first", [True, False])
@pytest.mark.parametrize("selection", ["set_attention_backend", "context manager"])
def test_dense_calls_run_on_selected_backend_and_sparse_calls_do_not(selection, is_selected_first, backend_calls):
    case = tiny.build_wan()
    with contextlib.ExitStack() as stack:

        def select_backend():
            if selection == "context manager":
                stack.enter_context(diffusers.attention_backend(BACKEND))
            else:
                case.model.set_attention_backend(BACKEND)

        def set_processor():
            attnproc.optimize(case.model, Recipe(processors=make_sla_processor(dense_steps=0)))
            case(), case()  # The second call enables the fast path, if it is allowed.

        for action in (select_backend, set_processor)[:: 1 if is_selected_first else -1]:
            action()
        backend_calls.clear()
        case()
    assert backend_calls == [576, tiny.TEXT_LENGTH, tiny.TEXT_LENGTH]
    assert get_backends(case.model) == [REPORT_NAME, REPORT_NAME, "torch", REPORT_NAME]


def test_environment_variable_selects_backend():
    script = (
        "import attnproc; from tests.models import tiny; case = tiny.build_wan();"
        "attnproc.apply(case.model, attnproc.DenseProcessor()); case();"
        "print(*{row.backend for row in attnproc.report(case.model).values()})"
    )
    environment = {**os.environ, "DIFFUSERS_ATTN_BACKEND": BACKEND}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == [REPORT_NAME]


@pytest.mark.parametrize("build_case", [tiny.build_wan, tiny.build_hunyuan_video_15, tiny.build_ltx])
def test_unaccelerated_model_matches_stock_model_on_selected_backend(build_case, backend_calls):
    case = build_case()
    native_output = case()
    case.model.set_attention_backend(BACKEND)
    expected = case()
    assert not torch.allclose(expected, native_output, atol=1e-3)
    attnproc.apply(case.model, DenseProcessor())
    for model in (case.model, case.model, copy.deepcopy(case.model)):
        torch.testing.assert_close(case(model), expected)


def test_compiled_blocks_use_selected_backend(backend_calls):
    torch.compiler.reset()
    case = tiny.build_wan()
    attnproc.apply(case.model, make_sla_processor(dense_steps=0))
    case.model.set_attention_backend(BACKEND)
    expected = case()
    case.model.compile_repeated_blocks(fullgraph=True, backend="eager")
    torch.testing.assert_close(case(), expected)
    assert get_backends(case.model) == [REPORT_NAME, REPORT_NAME, "torch", REPORT_NAME]


def test_backend_named_in_attnproc_takes_precedence(backend_calls, monkeypatch):
    case = tiny.build_wan()
    case.model.set_attention_backend(BACKEND)
    with attnproc.apply(case.model, attnproc.SDPAProcessor()):
        case()
        assert set(get_backends(case.model)) == {"native"}
    monkeypatch.setenv("ATTNPROC_BACKEND", "torch")
    attnproc.apply(case.model, make_sla_processor(dense_steps=0))
    case()
    assert set(get_backends(case.model)) == {"torch"} and not backend_calls


@pytest.mark.parametrize("limitation", ["raises on mask", "drops mask", "drops gradients"])
def test_unsupported_call_falls_back_with_correct_output_and_reason(limitation, monkeypatch):
    backend = AttentionBackendName(BACKEND)
    original = REGISTRY._backends[backend]

    def compute_limited(**arguments):
        if limitation == "raises on mask" and arguments["attn_mask"] is not None:
            raise ValueError("`attn_mask` is not supported")
        return original(**arguments).detach()

    monkeypatch.setitem(REGISTRY._backends, backend, compute_limited)
    if limitation == "drops mask":
        monkeypatch.setitem(REGISTRY._supported_arg_names, backend, {"query", "key", "value"})
    case = tiny.build_ltx()  # Its cross-attention has a padding mask.
    expected = case()
    case.model.set_attention_backend(BACKEND)
    setup = attnproc.optimize(case.model, Recipe(processors=DenseProcessor()))
    with torch.set_grad_enabled(limitation == "drops gradients"):
        torch.testing.assert_close(case.model(**case.inputs).sample, expected)
    (reason,) = [line.strip() for line in repr(setup).splitlines() if REPORT_NAME in line]
    assert reason.startswith(f"{REPORT_NAME} was not used") and limitation.split()[-1] in reason
    row = attnproc.report(case.model)["transformer_blocks.0.attn2"]
    assert row.backend == "native" and reason in row.reason
