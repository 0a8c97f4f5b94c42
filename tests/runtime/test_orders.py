"""The guidance branches of a step share Cluster's token orders."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnproc
from attnproc import SparseClusterProcessor
from attnproc.kernels.torch import cluster as stages
from tests.models import tiny
from tests.models.tiny import ALWAYS_SPARSE, build_wan_pipeline, generate

LAYER_COUNT = 2


@pytest.fixture
def sort_calls(monkeypatch):
    calls, sort = [], stages.sort_tokens
    monkeypatch.setattr(stages, "sort_tokens", lambda *arguments: calls.append(None) or sort(*arguments))
    return calls


def get_cached_orders(model):
    return model._attnproc_tracker.latest_forward.run.orders


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("guidance", "share_orders", "sorting_forwards"), [(2, True, 5), (2, False, 8), (1, True, 4)])
def test_guidance_branches_share_orders_and_cache_is_empty_between_steps(
    guidance, share_orders, sorting_forwards, is_compiled, sort_calls
):
    def check_cache_is_empty(pipe, step, timestep, tensors):
        assert not get_cached_orders(pipe.transformer)
        return tensors

    pipe = build_wan_pipeline()
    pipe.transformer.set_attn_processor(SparseClusterProcessor(share_orders=share_orders, **ALWAYS_SPARSE))
    if is_compiled:
        torch.compiler.reset()
        pipe.transformer.compile(backend="aot_eager", fullgraph=True)
    generate(pipe, 4, guidance=guidance, callback_on_step_end=check_cache_is_empty)
    assert len(sort_calls) == LAYER_COUNT * sorting_forwards  # Both branches sort in the first step.


def test_unused_cached_orders_are_freed_when_run_ends():
    def disable_guidance(pipe, step, timestep, tensors):
        pipe._guidance_scale = 1.0
        cache_sizes.append(len(get_cached_orders(pipe.transformer)))
        return tensors

    pipe, cache_sizes = build_wan_pipeline(), []
    pipe.transformer.set_attn_processor(SparseClusterProcessor(**ALWAYS_SPARSE))
    generate(pipe, 2, guidance=2, callback_on_step_end=disable_guidance)
    assert cache_sizes == [0, LAYER_COUNT] and not get_cached_orders(pipe.transformer)


@pytest.mark.parametrize("second_input", ["same", "new tensor", "overwritten", "another window"])
def test_different_latents_at_same_step_are_sorted_separately(second_input, sort_calls):
    case = tiny.build_wan()
    attnproc.apply(case.model, SparseClusterProcessor(**ALWAYS_SPARSE))
    windows = torch.stack([case.inputs["hidden_states"], case.inputs["hidden_states"].flip(2)])
    get_second_latents = {
        "same": lambda: windows[0],
        "new tensor": lambda: windows[1].clone(),
        "overwritten": lambda: windows[0].neg_(),
        "another window": lambda: windows[1],
    }[second_input]
    for _ in attnproc.steps(case.model, range(2)):
        sort_calls.clear()
        case(hidden_states=windows[0])
        case(hidden_states=get_second_latents())
    assert len(sort_calls) == LAYER_COUNT * (1 if second_input == "same" else 2)


@pytest.mark.parametrize("transform", ["jvp", "vmap"])
def test_functorch_transforms_match_stock(transform):
    case = tiny.build_wan()
    x = case.inputs["hidden_states"]

    def forward(latents):
        return case.model(**case.inputs | {"hidden_states": latents}).sample

    def run():
        with sdpa_kernel(SDPBackend.MATH), torch.no_grad():
            return torch.func.jvp(forward, (x,), (x,)) if transform == "jvp" else torch.vmap(forward)(x[None])

    stock_output = run()
    attnproc.apply(case.model, attnproc.DenseProcessor())
    torch.testing.assert_close(run(), stock_output)
