"""The plug-ins in the engines' own models and denoising loops. `make test-engines` installs the engines.

Each engine needs its own process, because both create the default process group.
"""

import importlib
import importlib.util
import logging
import math
import os
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from attnproc import Recipe, TokenLayout
from attnproc.recipes.model_signature import ModelSize
from tests.integrations.serving import common

ENGINES = [name for name in ("sglang", "vllm_omni") if importlib.util.find_spec(name)]
pytestmark = pytest.mark.skipif(len(ENGINES) != 1, reason="needs exactly one engine; run `make test-engines`")

GRID = (3, 9, 15)
# The relative errors that rounding may cause: Wan runs in float32, and MiniMax-H3 in bfloat16.
WAN_TOLERANCE, H3_TOLERANCE = 1e-5, 2e-3
ENVIRONMENT = {**common.OFFLINE_ENVIRONMENT, "ATTNPROC_RECIPE": "balanced"}


def load_harness(rank, world_size, store_path):
    harness = importlib.import_module(f"tests.integrations.serving.{ENGINES[0]}_harness")
    harness.initialize(rank, world_size, store_path)
    return harness


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with mock.patch.dict(os.environ, ENVIRONMENT):
        yield load_harness(0, 1, tmp_path_factory.mktemp("engine") / "store")


@pytest.fixture
def log_messages(caplog):
    """The messages of both plug-ins' loggers. SGLang removes the root logger's handlers, including caplog's."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("attnproc", "vllm_omni.attnproc")]
    for logger in loggers:
        caplog.set_level(logging.INFO, logger.name)
        logger.addHandler(handler)
    yield messages
    for logger in loggers:
        logger.removeHandler(handler)


def check_generation(generate, layout, num_branches, tolerance):
    """Check `generate(is_selected)` against stock attention, and check which of its calls are sparse."""
    expected = generate(False)
    expected_calls = [
        (step, block, branch, layout) for step in (2, 3) for branch in range(num_branches) for block in (1, 2)
    ]
    errors = []
    for sparsity in (0, 0.7):
        with common.use_recipe(common.create_processor(sparsity)), common.record_sparse_calls() as calls:
            errors.append((generate(True) - expected).norm() / expected.norm())
        assert calls == expected_calls
    assert errors[0] < tolerance and 2 * tolerance < errors[1] < 0.1, errors


def check_h3_generation(engine):
    prefix = common.H3_TEXT_LEN + 2 * common.H3_AUDIO_FRAMES
    padding = -(prefix + math.prod(GRID)) % 64
    layout = TokenLayout(GRID, prefix, padding * engine.MASKS_H3_PADDING)
    check_generation(lambda is_selected: engine.generate_h3(is_selected, GRID), layout, 1, H3_TOLERANCE)


def test_wan_equals_stock_at_sparsity_0_and_is_sparse_after_the_warmup(engine):
    check_generation(lambda is_selected: engine.generate_wan(is_selected, GRID), TokenLayout(GRID), 2, WAN_TOLERANCE)


def test_packed_minimax_h3_equals_stock_at_sparsity_0_and_is_sparse_after_the_warmup(engine):
    check_h3_generation(engine)


def test_compiled_blocks_share_their_graphs_and_follow_the_step(engine):
    torch.compiler.reset()
    expected, counter = engine.generate_wan(False, GRID, num_layers=7), CompileCounter()
    with (
        common.use_recipe(common.create_processor(0)),
        common.record_sparse_calls() as calls,
        torch._dynamo.config.patch(recompile_limit=5, fail_on_recompile_limit_hit=True),  # Fewer graphs than blocks.
    ):
        output = engine.generate_wan(True, GRID, compile_backend=counter, num_layers=7)
    assert counter.frame_count > 0 and (output - expected).norm() / expected.norm() < WAN_TOLERANCE
    assert {(x.step, x.block) for x in calls} == {(step, block) for step in (2, 3) for block in range(1, 7)}


def test_preset_keeps_short_sequences_dense_and_logs_why(engine, log_messages):
    with common.record_sparse_calls() as calls:
        output = engine.generate_wan(True, GRID)
    torch.testing.assert_close(output, engine.generate_wan(False, GRID), atol=1e-4, rtol=1e-4)
    assert calls == [] and any("ran dense: shorter than min_tokens" in x for x in log_messages)


def test_recipe_for_another_model_is_rejected(engine):
    recipe = Recipe(processors=common.create_processor(0.7), models=(ModelSize("WanTransformer3DModel", 80, 5120),))
    with common.use_recipe(recipe), pytest.raises(ValueError, match="this model's width is 64"):
        engine.generate_wan(True, GRID)


def test_invalid_recipe_stops_the_model_from_being_built(engine, monkeypatch):
    monkeypatch.setenv("ATTNPROC_RECIPE", "balancd")
    with pytest.raises(RuntimeError, match="did you mean 'balanced'"):
        engine.generate_wan(True, GRID)


def test_loop_that_reports_no_step_stays_dense_and_logs_why(engine, log_messages):
    with common.use_recipe(common.create_processor(0.7)), common.record_sparse_calls() as calls, engine.hide_steps():
        output = engine.generate_wan(True, GRID)
    torch.testing.assert_close(output, engine.generate_wan(False, GRID), atol=1e-4, rtol=1e-4)
    assert calls == [] and sum("does not report" in x and "step" in x for x in log_messages) == 1


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("query_len", "num_kv_heads"), [(1, 1), (5, 1), (9, 4)])
def test_layers_of_other_models_equal_stock(engine, is_causal, query_len, num_kv_heads):
    """Text encoders get the backend too, with grouped heads and with keys from a KV cache."""
    q = common.create_noise(2, query_len, 4, common.HEAD_DIM)
    k, v = (common.create_noise(2, 9, num_kv_heads, common.HEAD_DIM, seed=seed) for seed in (1, 2))
    output, expected = (engine.run_layer(is_selected, q, k, v, is_causal) for is_selected in (True, False))
    torch.testing.assert_close(output, expected)


def test_ring_is_rejected(engine):
    with pytest.raises(RuntimeError, match=r"(?i)ring.*(does not call|does not declare)"):
        engine.build_ring_layer()


def check_ulysses_rank(rank, store_path):
    engine = load_harness(rank, 2, store_path)
    for options, grid, padding in engine.ULYSSES_CASES:

        def generate(is_selected, grid=grid, options=options):
            return engine.generate_wan(is_selected, grid, **options)

        check_generation(generate, TokenLayout(grid, suffix=padding), 2, WAN_TOLERANCE)
    check_h3_generation(engine)


def test_both_models_under_the_engines_ulysses_on_two_ranks(tmp_path):
    with mock.patch.dict(os.environ, ENVIRONMENT):
        torch.multiprocessing.spawn(check_ulysses_rank, (tmp_path / "store",), nprocs=2)
