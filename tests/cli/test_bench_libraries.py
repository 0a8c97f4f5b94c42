"""The benchmark candidates for comfy-kitchen, FlashAttention-4 and cuDNN Frontend, run against CPU fakes."""

from dataclasses import replace

import pytest
import torch

from attnproc import BackendError, Call, Plan, TokenLayout
from attnproc.cli.bench import candidates, comfy_kitchen, kernels, methods, training
from attnproc.cli.bench.shapes import BenchmarkShape
from attnproc.cli.bench.timing import TimingConfig, benchmark_candidates
from tests.cli import library_fakes
from tests.reference import compute_reference, make_qkv

ONE_ROUND = TimingConfig(device=torch.device("cpu"), num_rounds=1, min_round_seconds=0, warmup_seconds=0)


@pytest.fixture
def sol_calls(monkeypatch):
    return library_fakes.install_comfy_kitchen(monkeypatch)


@pytest.fixture
def cudnn_config(monkeypatch):
    """Installs the fake cuDNN Frontend, and gives a config that selects its rows and one of attnproc's."""
    library_fakes.install_cudnn_frontend(monkeypatch)
    torch.manual_seed(0)
    return replace(ONE_ROUND, densities=[0.6], only=["*cudnn-fe*", "*attnproc full"])


def make_call(seq_len, head_dim, **kwargs):
    q, k, v = (x.float() for x in make_qkv(1, seq_len, 2, head_dim))
    return Call(q=q, k=k, v=v, scale=0.1, **kwargs)


@pytest.mark.parametrize("name", comfy_kitchen.METHODS)
def test_sol_attention_computes_prefix_and_suffix_exactly(sol_calls, name):
    call, method = make_call(500, 64), comfy_kitchen.SolAttention(0.9, **comfy_kitchen.METHODS[name])
    out = method.compute_attention(call, TokenLayout(prefix=30, suffix=40))
    is_exact = (out - compute_reference(call)[0]).abs().amax((0, 2, 3)) < 1e-5
    assert is_exact[:30].all() and is_exact[-40:].all() and not is_exact[100:-40].any()


@pytest.mark.parametrize(
    ("sparsity", "head_dim", "message"), [(1, 64, "below 1, got 1"), (0, 64, "got 0"), (0.5, 32, "head dim 32")]
)
def test_sol_attention_rejects_settings_that_would_use_another_code_path(sol_calls, sparsity, head_dim, message):
    with pytest.raises(BackendError, match=message):
        comfy_kitchen.SolAttention(sparsity).compute_attention(make_call(100, head_dim), TokenLayout())
    assert sol_calls == []


def test_methods_suite_passes_the_documented_arguments_to_sol_attn(sol_calls):
    shape = BenchmarkShape("tiny", (1, 8, 16), 1, 64)
    _, *rows = next(methods.run_suite(shape, replace(ONE_ROUND, only=["*kitchen"]))).rows
    assert [row.failure for row in rows] == [None] * 3
    assert set(sol_calls) == {(0.1, 256, None), (0.1, 0, 0), (0.1, 0, None)}


def test_flash_4_candidate_matches_float64_under_the_mask(monkeypatch):
    library_fakes.install_flash_4(monkeypatch)
    mask = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 1]])
    call = make_call(300, 64, plan=Plan(block_mask=torch.stack([mask, mask.flip(0)])[None]))
    (row,) = benchmark_candidates([candidates.make_flash_4_sparse_candidate("flash_4", call, "flex")], ONE_ROUND)
    assert row.failure is None and row.error < 1e-5 and row.density == 2 / 3


# With 300 tokens, the last block of 128 holds only one block of 64, so at that size the rows have different counts.
@pytest.mark.parametrize(("seq_len", "max_padding_error"), [(384, 1e-5), (380, 0.02), (300, 0.3)])
def test_cudnn_frontend_candidates_match_float64_under_the_mask(cudnn_config, seq_len, max_padding_error):
    _, *unpadded, fp8 = next(kernels.run_suite(BenchmarkShape("tiny", (1, 1, seq_len), 2, 128), cudnn_config)).rows
    assert [row.name for row in unpadded] == ["60% cudnn-fe", "60% cudnn-fe 64"]
    assert all(row.failure is None and row.error < 1e-5 and row.density == 2 / 3 for row in unpadded)
    assert fp8.error < max_padding_error and fp8.note == ("zero-padded" if seq_len % 128 else "")


def test_training_suite_compares_the_backward_pass_with_cudnn_frontend(cudnn_config):
    shape = BenchmarkShape("tiny", (1, 1, 300), 2, 128)
    _, *cudnn_rows, attnproc_row = next(training.run_suite(shape, cudnn_config)).rows
    assert len(cudnn_rows) == 2 and all(row.failure is None and row.error < 1e-5 for row in (*cudnn_rows, attnproc_row))
    assert "60% cudnn-fe" in attnproc_row.speedups
