"""`attnproc.sdpa` against PyTorch's `scaled_dot_product_attention`."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode

import attnproc
from attnproc.backends import dispatch
from attnproc.integrations import sdpa as sdpa_module
from attnproc.internals.torch import torch_sdpa
from tests.reference import randn


def record_backends(monkeypatch, backend="torch"):
    """Treat every call as long and prefer `backend`. Returns a list that gets the name of each backend that runs."""
    names, dispatch_attention = [], dispatch.dispatch_attention

    def dispatch_and_record(*args, **kwargs):
        with monkeypatch.context() as patch:  # Under autocast the dispatcher calls itself, which must not count twice.
            patch.setattr(dispatch, "dispatch_attention", dispatch_attention)
            result = dispatch_attention(*args, **kwargs)
        names.append(result[2])
        return result

    monkeypatch.setattr(sdpa_module, "MIN_SEQ_LEN", 1)
    monkeypatch.setenv("ATTNPROC_BACKEND", backend)
    monkeypatch.setattr(dispatch, "dispatch_attention", dispatch_and_record)
    return names


@pytest.fixture
def used_backends(monkeypatch):
    return record_backends(monkeypatch)


def make_inputs(*shape, dtype=torch.float32, **options):
    return [randn(*shape, seed=seed, dtype=dtype, **options) for seed in range(3)]


def test_signature_equals_aten_schema():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    actual = inspect.signature(attnproc.sdpa).parameters.values()
    assert [(x.name, x.kind is x.KEYWORD_ONLY, None if x.default is x.empty else x.default) for x in actual] == [
        (x.name, x.kwarg_only, x.default_value) for x in schema
    ]


@st.composite
def call_strategy(draw):
    """Draw (inputs, options, requires_grad) for an SDPA call that may be invalid."""
    leading_dims = draw(st.sampled_from([(), (4,), (4,), (2, 4), (2, 4), (2, 4), (1, 4), (2, 1, 4)]))
    query_len, key_len = draw(st.sampled_from([(2, 9), (9, 9), (9, 9), (12, 5), (4, 4), (1, 7), (0, 3)]))
    key_leading_dims = (
        draw(st.sampled_from([leading_dims] * 4 + [(*leading_dims[:-1], n) for n in (1, 2, 3)] + [(1, 4)]))
        if leading_dims
        else ()
    )
    shapes = (
        (*leading_dims, query_len, 8),
        (*key_leading_dims, key_len, 8),
        (*key_leading_dims, key_len, draw(st.sampled_from([8, 4]))),
    )
    inputs = [randn(*shape, seed=seed, dtype=torch.float64) for seed, shape in enumerate(shapes)]
    if draw(st.booleans()) and leading_dims:
        inputs = [x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in inputs]
    if kind := draw(st.sampled_from([None, None, "bool", "bool", "bias", "bias", "padding", "int"])):
        scores_shape = (*leading_dims, query_len, key_len)[draw(st.integers(0, len(leading_dims))) :]
        values = randn(*[draw(st.sampled_from([n, n, 1])) for n in scores_shape], seed=3, dtype=torch.float64)
        masks = {"bool": values > -0.5, "bias": values, "padding": (values > -0.5).double().log(), "int": values.int()}
        inputs.append(masks[kind])
    options = {
        "is_causal": draw(st.sampled_from([False, False, True])),
        "scale": draw(st.sampled_from([None, None, 0.3, 2.0, 1, -0.5])),
        "enable_gqa": draw(st.booleans()),
        "dropout_p": draw(st.sampled_from([0.0] * 5 + [0.5])),
    }
    return inputs, options, draw(st.booleans())


def get_results_or_error(function, inputs, options, requires_grad):
    """Return the output followed by the input gradients, or the error message if `function` raises."""
    inputs = [x.clone().requires_grad_(requires_grad and x.is_floating_point()) for x in inputs]
    torch.manual_seed(0)
    try:
        out = function(*inputs, **options)
    except (RuntimeError, IndexError) as error:
        return str(error)
    grad_inputs = [x for x in inputs if x.requires_grad] if out.requires_grad else []
    weights = randn(*out.shape, seed=9, dtype=out.dtype)
    return out, *(torch.autograd.grad(out, grad_inputs, weights, materialize_grads=True) if grad_inputs else ())


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_outputs_gradients_and_errors_match_pytorch(monkeypatch, backend):
    used_backends = record_backends(monkeypatch, backend)

    @settings(max_examples=200)
    @given(call_strategy())
    def check(call):
        actual, expected = get_results_or_error(attnproc.sdpa, *call), get_results_or_error(torch_sdpa, *call)
        if isinstance(expected, str):
            assert actual == expected
        else:
            torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-9, equal_nan=True)

    check()
    assert used_backends.count("native" if backend == "auto" else backend) > 20


def test_only_long_calls_reach_the_dispatcher(used_backends, monkeypatch):
    monkeypatch.setattr(sdpa_module, "MIN_SEQ_LEN", 16)
    short, long = make_inputs(1, 2, 15, 8), make_inputs(1, 2, 16, 8)
    for inputs in (short, [long[0], *short[1:]]):
        assert torch.equal(attnproc.sdpa(*inputs), torch_sdpa(*inputs))
    assert used_backends == []
    assert attnproc.sdpa(*long).view(2, 16, 8).isfinite().all()
    assert used_backends == ["torch"]


def test_autocast_dtype_matches_pytorch(used_backends):
    q, k, v = make_inputs(1, 2, 16, 8)
    with torch.autocast("cpu"):
        torch.testing.assert_close(attnproc.sdpa(q, k, v.bfloat16()), torch_sdpa(q, k, v.bfloat16()))
    assert used_backends == ["torch"]
    with pytest.raises(RuntimeError, match="same dtype"):
        attnproc.sdpa(q, k, v.bfloat16())


@pytest.mark.parametrize("backend", ["auto", "torch", "_native_math"])
def test_replacing_pytorch_sdpa_does_not_recurse(monkeypatch, backend):
    used_backends, layer = record_backends(monkeypatch, backend), torch.nn.MultiheadAttention(16, 2, batch_first=True)
    x = randn(2, 12, 16, dtype=torch.float32)
    expected = layer(x, x, x, need_weights=False)[0]
    monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.sdpa)
    torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], expected)
    with torch.device("cpu"):  # This activates a TorchFunctionMode.
        torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], expected)
        F.scaled_dot_product_attention(x, x, x)
    assert len(used_backends) == 3


@pytest.mark.parametrize("assigned", [False, True])
def test_causal_bias_subclass_is_applied(used_backends, monkeypatch, assigned):
    q, (k, v, _) = randn(1, 2, 4, 8, dtype=torch.float32), make_inputs(1, 2, 9, 8)
    expected = torch_sdpa(q, k, v, torch.ones(4, 9, dtype=torch.bool).tril(5))
    if assigned:
        monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.sdpa)
    torch.testing.assert_close(attnproc.sdpa(q, k, v, causal_lower_right(4, 9)), expected)


def test_torch_function_mode_still_intercepts_sdpa(used_backends, monkeypatch):
    class ReturnValuesMode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[2] if func is F.scaled_dot_product_attention else func(*args, **(kwargs or {}))

    monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.sdpa)
    q, k, v = make_inputs(1, 2, 9, 8)
    with ReturnValuesMode():
        assert F.scaled_dot_product_attention(q, k, v) is v


@pytest.mark.filterwarnings("ignore")
def test_pytorch_only_features_bypass_the_dispatcher(used_backends):
    q, k, v = make_inputs(3, 2, 9, 8)
    expected = torch_sdpa(q, k, v)
    torch.testing.assert_close(torch.vmap(attnproc.sdpa)(q, k, v), expected)
    traced = torch.jit.trace(lambda *qkv: attnproc.sdpa(*qkv), (v, q, k), check_trace=False)
    torch.testing.assert_close(traced(q, k, v), expected)
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(attnproc.sdpa(q, k, v), torch_sdpa(q, k, v))
    nested = torch.nested.nested_tensor([q[0], q[1, :, :5]])
    torch.testing.assert_close(attnproc.sdpa(*[nested] * 3).unbind(), torch_sdpa(*[nested] * 3).unbind())
    assert attnproc.sdpa(*(x.to("meta") for x in (q, k, v))).shape == q.shape
    with pytest.raises(TypeError, match="must be Tensor"):
        attnproc.sdpa(q, None, v)
    assert used_backends == []


@pytest.mark.parametrize("assigned", [False, True])
def test_compiles_without_a_graph_break(used_backends, monkeypatch, assigned):
    if assigned:
        monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.sdpa)
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: attnproc.sdpa(*inputs), fullgraph=True, backend="aot_eager")
    inputs = *make_inputs(2, 9, 8), randn(9, 9) > -1
    torch.testing.assert_close(compiled(*inputs), torch_sdpa(*inputs))
    assert used_backends == ["torch"]


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_long_gpu_call_is_within_twice_pytorch_error(monkeypatch, padded):
    monkeypatch.setattr(F, "scaled_dot_product_attention", attnproc.sdpa)
    inputs = make_inputs(1, 2, 8200, 128, dtype=torch.bfloat16, device="cuda")
    mask = (torch.arange(8200, device="cuda") < 8000)[None] if padded else None
    expected = torch_sdpa(*(x.double() for x in inputs), mask)
    out = F.scaled_dot_product_attention(*inputs, mask)
    assert out.is_contiguous()
    assert (out - expected).abs().max() <= 2 * (torch_sdpa(*inputs, mask) - expected).abs().max()
