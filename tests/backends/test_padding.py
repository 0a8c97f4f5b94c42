"""The detection of key padding in general masks, and its cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc.backends import dispatch, padding
from attnproc.backends.padding import find_padding
from tests.kernels.cases import make_call
from tests.reference import assert_matches, make_qkv


@pytest.fixture
def mask_reads(monkeypatch):
    """Return a list that gets one entry each time the values of a mask are read."""
    calls, analyze_mask = [], padding._analyze_mask
    monkeypatch.setattr(padding, "_analyze_mask", lambda mask, batch: calls.append(1) or analyze_mask(mask, batch))
    return calls


def make_additive_mask():
    return torch.tensor([0, 0, -10000.0, 0]).view(1, 1, 1, 4).clone()


class Scope:
    """A weak-referenceable object in place of a model forward's context."""


def test_mask_is_read_once_per_scope_until_modified(mask_reads):
    mask, scope = make_additive_mask(), Scope()
    for _ in range(3):
        assert find_padding(mask[:], 2, scope=scope).key_mask.tolist() == [[True, True, False, True]] * 2
    assert len(mask_reads) == 1
    mask[..., 0] = -2
    assert find_padding(mask, 2, scope=scope) is None


def test_padding_cache_entry_is_evicted_when_mask_is_deleted():
    initial_size = len(padding._padding_cache)
    mask = make_additive_mask()
    find_padding(mask, 1, scope=Scope())
    assert len(padding._padding_cache) == initial_size + 1
    del mask
    assert len(padding._padding_cache) <= initial_size


@pytest.mark.parametrize("scope", [lambda: None, Scope], ids=["no scope", "a new scope"])
@pytest.mark.parametrize("values", [[-10000.0, 0, 0, 0], [0, 2.0, 0, -1]], ids=["other padding", "a bias"])
def test_mask_modified_through_data_is_reread_outside_its_scope(scope, values):
    mask = make_additive_mask()
    call = make_call(*make_qkv(1, 4, 1, 8), mask=mask)
    dispatch.dispatch_attention(call, "torch", scope=scope())
    mask.data.copy_(torch.tensor(values))
    assert_matches(call, *dispatch.dispatch_attention(call, "torch", scope=scope())[:2])


def test_inference_and_compiled_masks_are_not_cached():
    scope = Scope()
    with torch.inference_mode():
        mask = make_additive_mask()
        assert find_padding(mask, 1, scope=scope)
        mask[..., 0] = -2
        assert find_padding(mask, 1, scope=scope) is None
    mask = make_additive_mask()
    assert find_padding(mask, 1, scope=scope)
    mask.numpy()[..., 0] = -2
    assert find_padding(mask, 1, is_compiled=True, scope=scope) is None


def test_mask_is_not_read_for_sdpa_or_when_its_shape_shows_padding(mask_reads):
    q, k, v = make_qkv(1, 4, 1, 8)
    attnproc.attention(q, k, v, make_additive_mask())
    attnproc.attention(q, k, v, make_additive_mask() == 0, backend="torch")
    assert not mask_reads


@pytest.mark.parametrize("values", [[0, 1, 1, 0], [0, -2, 0, 0], [-10000] * 4, [0, torch.nan, 0, 0]], ids=str)
def test_biases_are_not_padding(values):
    assert find_padding(torch.tensor(values).float().view(1, 1, 1, 4), 1) is None


def test_trainable_zero_bias_receives_gradient():
    bias = torch.zeros(1, 4, requires_grad=True)
    attnproc.attention(*make_qkv(1, 4, 1, 8, dtype=torch.float32), bias, backend="torch").square().sum().backward()
    assert bias.grad.any()


@given(st.data())
def test_random_masks_match_reference(data):
    shape = [data.draw(st.sampled_from([1, n])) for n in (2, 2, 3, 3)]
    values = st.sampled_from([0.0, 0.0, *data.draw(st.sampled_from([[-torch.inf], [-10000.0], [-torch.inf, -1.0]]))])
    size = torch.Size(shape).numel()
    mask = torch.tensor(data.draw(st.lists(values, min_size=size, max_size=size))).view(shape)
    mask = mask == 0 if data.draw(st.booleans()) else mask
    q, k, v = make_qkv(2, 3, 2, 8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(padding, "_MAX_CHUNK_NUMEL", 1)
        out, lse = attnproc.attention(q, k, v, mask, backend="torch", return_lse=True)
    assert_matches(make_call(q, k, v, mask=mask), out, lse)


@pytest.mark.gpu
def test_cuda_graph_applies_float_mask_that_changes_from_padding_to_bias():
    q, k, v = make_qkv(1, 8192, 1, 128, device="cuda")
    mask = q.new_zeros(1, 8192)
    for backend in ("auto", "native"):
        attnproc.attention(q, k, v, mask, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attnproc.attention(q, k, v, mask)
    mask[:, :100] = 3
    graph.replay()
    assert_matches(make_call(q, k, v, mask=mask[:, None, None]), out)
