"""The implementation that both engines share. These tests need no engine."""

import itertools
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from attnproc import DenseProcessor, Recipe, TokenLayout, masks
from attnproc.integrations.serving import layer as layer_module
from attnproc.integrations.serving.layer import CallLocation, ServedLayer
from tests.integrations.serving.common import create_noise, create_processor, record_sparse_calls, use_recipe

GRID, START, SEQ_LEN = (3, 9, 15), 9, 420
LAYOUT = TokenLayout(GRID, START, 6)
SCALE = 0.4


class Request:
    pass


def create_layer(name="blocks.1.attn1", is_causal=False):
    return ServedLayer(name, SCALE, is_causal, logging.getLogger("attnproc"))


def create_location(step=3, request=None, **changes):
    return CallLocation(request or Request(), step, 4, GRID, START, SEQ_LEN)._replace(**changes)


def create_inputs(seq_len=SEQ_LEN):
    return [create_noise(1, seq_len, 2, 32, seed=seed) for seed in range(3)]


def compute_reference(q, k, v, mask=None, is_causal=False):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=SCALE).transpose(1, 2).float()


@pytest.fixture(autouse=True)
def sparse_recipe(caplog):
    caplog.set_level(logging.INFO, "attnproc")
    with use_recipe(create_processor(0.7)):
        yield


def test_each_request_is_sparse_after_its_warmup_steps_and_layers(caplog):
    layers, inputs = [create_layer(f"blocks.{index}.attn1") for index in range(2)], create_inputs()
    with record_sparse_calls() as calls:
        for request in (Request(), Request()):
            for step in (0, 0, 1, 1, 2, 2):  # Each step has two guidance branches.
                for layer in layers:
                    layer.compute_attention(*inputs, None, create_location(step, request))
    assert calls == [(2, 1, 0, LAYOUT), (2, 1, 1, LAYOUT)] * 2
    assert [x.removeprefix("attnproc: ").partition(",")[0] for x in caplog.messages] == [
        "using the attention of recipe.json.",
        "blocks.0.attn1 ran dense: warm-up layer (dense_layers=1).",
        "blocks.1.attn1 ran dense: warm-up steps (dense_steps=0.5).",
        "blocks.1.attn1 went sparse at step 3 of 4",
    ]


def test_sparse_call_keeps_other_tokens_exact_and_ignores_masked_padding():
    q, k, v = create_inputs()
    mask = (torch.arange(SEQ_LEN) < SEQ_LEN - 6)[None, None, None]
    v[:, -6:] = 1000
    output, expected = (
        create_layer().compute_attention(q, k, v, mask, create_location()),
        compute_reference(q, k, v, mask),
    )
    torch.testing.assert_close(output[:, :START], expected[:, :START], atol=1e-4, rtol=1e-4)
    assert (output - expected).abs().max() > 0.01 and output.abs().max() < 10


@pytest.mark.parametrize(
    ("name", "location", "reason", "level"),
    [
        ("blocks.1.attn1", "the engine gave no step", "the engine gave no step", logging.WARNING),
        ("blocks.1.attn1", create_location(999), "outside the schedule", logging.WARNING),
        ("blocks.1.attn1", create_location(seq_len=2 * SEQ_LEN), "does not cover the sequence", logging.WARNING),
        ("blocks.1.attn1", create_location(grid=(4, 9, 15)), "does not cover the sequence", logging.WARNING),
        ("token_refiner.blocks.1.attn", create_location(), "not the self-attention of", logging.INFO),
        ("blocks.1.attn2", create_location(), "not the self-attention of", logging.INFO),
        ("", create_location(), "not the self-attention of", logging.INFO),
    ],
)
def test_call_without_a_valid_location_is_exact_and_logged_once(caplog, name, location, reason, level):
    layer, inputs = create_layer(name), create_inputs()
    for _ in range(2):
        output = layer.compute_attention(*inputs, None, location)
    torch.testing.assert_close(output, compute_reference(*inputs), atol=1e-4, rtol=1e-4)
    assert [x.levelno for x in caplog.records if reason in x.getMessage()] == [level]


def test_call_is_dense_during_cuda_graph_capture(caplog, monkeypatch):
    monkeypatch.setattr(layer_module, "is_capturing", lambda device: True)
    with record_sparse_calls() as calls:
        create_layer().compute_attention(*create_inputs(), None, create_location())
    assert calls == [] and "CUDA graph" in caplog.text


@pytest.mark.parametrize("location", [create_location(), "no step"])
def test_causal_layer_stays_causal(location):
    inputs = create_inputs()
    output = create_layer(is_causal=True).compute_attention(*inputs, None, location)
    torch.testing.assert_close(output, compute_reference(*inputs, is_causal=True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("offsets", [(0, 420), (0, 420, 420), (0, 420, 450, 500), (0, 420, 460), (0, 100, 500)])
def test_packed_sequences_are_isolated_and_only_the_located_one_is_sparse(offsets):
    inputs = create_inputs(500 if offsets[-1] > SEQ_LEN else SEQ_LEN)
    with use_recipe(create_processor(0)), record_sparse_calls() as calls:
        output = create_layer().compute_packed_attention(*(x[0] for x in inputs), offsets, create_location())
    expected = torch.zeros_like(inputs[0])
    for start, end in itertools.pairwise(offsets):
        expected[:, start:end] = compute_reference(*(x[:, start:end] for x in inputs))
    torch.testing.assert_close(output, expected[0], atol=1e-4, rtol=1e-4)
    assert [x.layout for x in calls] == [LAYOUT] * (offsets[1] == SEQ_LEN)


def test_plans_are_reused_within_a_request_but_not_between_requests():
    first, second, inputs = Request(), Request(), create_inputs()
    with use_recipe(create_processor(0.7, dense_steps=0, refresh_steps=4)):
        layer = create_layer()
    with mock.patch.object(masks.Cluster, "plan", autospec=True, side_effect=masks.Cluster.plan) as plan:
        plan_counts = []
        for step, request in enumerate((first, first, second)):
            layer.compute_attention(*inputs, None, create_location(step, request))
            plan_counts.append(plan.call_count)
    assert plan_counts == [1, 1, 2]


def test_recipe_file_assigns_processors_by_the_layer_names_of_diffusers(caplog):
    processors = {"*": create_processor(0.7), "blocks.2.attn1": None, "transformer_blocks.3.attn": DenseProcessor()}
    with use_recipe(Recipe(processors=processors)), record_sparse_calls() as calls:
        for index in range(1, 5):
            create_layer(f"blocks.{index}.attn").compute_attention(*create_inputs(), None, create_location())
    assert [x.block for x in calls] == [1, 4] and "blocks.2.attn ran dense: the recipe gives" in caplog.text


def test_preset_logs_the_parts_that_it_does_not_apply(caplog, monkeypatch):
    monkeypatch.setenv("ATTNPROC_RECIPE", "fast")
    layer = ServedLayer("blocks.1.attn1", SCALE, False, logging.getLogger("attnproc.preset"))
    assert layer.runner.settings.generator.sparsity > 0
    assert "using the attention of fast, without its cache, compile" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [("balancd", "did you mean 'balanced'"), ("missing.json", "path of a recipe file"), (__file__, "not valid JSON")],
)
def test_invalid_recipe_variable_is_rejected(monkeypatch, source, message):
    monkeypatch.setenv("ATTNPROC_RECIPE", source)
    with pytest.raises(RuntimeError, match=f"ATTNPROC_RECIPE=.*{message}"):
        create_layer()


@pytest.mark.parametrize(
    ("key", "message"), [("block.1.attn1", "matches no attention layer"), ("transformer_2.*", "two transformers")]
)
def test_recipe_with_inapplicable_layer_names_is_rejected(key, message):
    with use_recipe(Recipe(processors={key: create_processor(0.7)})), pytest.raises(RuntimeError, match=message):
        create_layer()
