"""`attnproc bench` at tiny sizes: what it reports and in which order it times candidates, never how fast they are."""

import itertools
import json
from dataclasses import replace

import pytest
import torch

from attnproc import Call, Plan
from attnproc.cli.bench import accuracy
from attnproc.cli.bench.shapes import SHAPES
from attnproc.cli.bench.timing import BenchmarkCandidate, TimingConfig, benchmark_candidates
from attnproc.cli.main import main
from tests.reference import compute_reference, make_qkv

TWO_ROUNDS = TimingConfig(device=torch.device("cpu"), num_rounds=2, min_round_seconds=0, warmup_seconds=0)
VIDEO_SHAPE = "5x12x13:2x32"


@pytest.fixture
def run_suite(tmp_path):
    """A function that runs one suite, asserts that no row failed, and returns each table's JSON rows by name."""

    def run(suite, *flags, shape=VIDEO_SHAPE):
        path = tmp_path / "bench.json"
        single_call = ["--device", "cpu", "--rounds", "1", "--seconds", "0", "--heat", "0"]
        with torch.random.fork_rng(devices=[]):
            main(["bench", "--suite", suite, "--shape", shape, *single_call, "--json", str(path), *flags])
        tables = [{row["name"]: row for row in table["rows"]} for table in json.loads(path.read_text())["results"]]
        assert [row["failure"] for table in tables for row in table.values() if row["failure"]] == []
        return tables

    return run


def test_kernels_suite_prints_the_same_speedup_as_its_json(run_suite, capsys):
    (rows,) = run_suite("kernels", "--density", "1", "0.25", "--skip", "*flex", shape="8x32x32:1x16")
    assert list(rows) == ["dense sdpa", "dense torch full", "25% torch full"]
    sparse = rows["25% torch full"]
    assert sparse["density"] == 0.25 and 0 < sparse["error"] < 1e-5
    assert sparse["speedups"] == {"dense sdpa": rows["dense sdpa"]["ms"] / sparse["ms"]}
    stdout = capsys.readouterr().out
    assert "8,192 tokens" in stdout and f"{sparse['speedups']['dense sdpa']:.2f}x" in stdout


def test_training_suite_checks_the_gradients_of_every_sparse_row(run_suite):
    (rows,) = run_suite("training", "--skip", "step *", "--density", "1", "0.5", shape="2x16x16:2x32")
    assert list(rows) == ["dense sdpa", "sla 0.9", "cluster 0.9", "svg", "50% attnproc full", "50% attnproc auto"]
    assert all(row["error"] < 1e-5 and row["density"] < 1 for row in list(rows.values())[1:])


@pytest.mark.matrix
def test_training_suite_runs_a_sparse_lora_step(run_suite, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setitem(SHAPES, "small-training", replace(SHAPES["small-training"], grid=(2, 16, 16), head_dim=32))
    with torch.compiler.set_stance(force_backend="eager"):
        (rows,) = run_suite("training", "--only", "step sla*", shape="small-training")
    assert list(rows) == ["step stock", "step sla 0.9"] and rows["step sla 0.9"]["density"] < 1


def test_methods_suite_matches_float64_under_each_plan(run_suite):
    calls, mask_rows = run_suite("methods")
    assert len(calls) == 12 and all(row["error"] < 1e-5 for row in calls.values())
    assert calls["cluster bound met auto"]["density"] == calls["cluster auto"]["density"] < 0.11
    assert calls["cluster bound dense auto"]["density"] == calls["cluster all blocks auto"]["density"] == 1
    assert calls["sla auto"]["density"] == 1 / 7
    assert len(mask_rows) == 5 and all(row["ms"] > 0 for row in mask_rows.values())


@pytest.mark.gpu
def test_speedups_are_computed_against_comfy_kitchen_if_installed(run_suite):
    pytest.importorskip("comfy_kitchen")
    flags = ("--device", "cuda", "--density", "1", "--only", "*mma*", "dense comfy*", "sol*")
    (dense,), (sparse,) = (run_suite(suite, *flags, shape="8x32x32:2x128") for suite in ("kernels", "methods"))
    assert 0 < dense["dense comfy-kitchen"]["error"] < 0.05
    assert "dense comfy-kitchen" in dense["dense mma int8"]["speedups"]
    assert "sol comfy-kitchen" in sparse["cluster mma"]["speedups"]


def test_only_flag_keeps_the_baseline_row(run_suite):
    assert [list(table) for table in run_suite("methods", "--only", "sla a*")] == [["dense sdpa", "sla auto"]]


def test_blocks_suite_runs_sparse_and_weights_its_mean_by_dense_calls(run_suite):
    with torch.compiler.set_stance(force_backend="eager"):
        (rows,) = run_suite("blocks")
    assert rows["dense auto compiled"]["error"] < 1e-5
    for name in ("svg full eager", "svg auto compiled", "cluster auto compiled"):
        assert rows[name]["density"] < 1 and rows[name]["error"] > 1e-5
    assert set(rows["svg auto compiled"]["speedups"]) == {"stock eager", "stock compiled"}
    # The dense calls are 10 of 50 steps in all 40 layers, and layer 0 in the other 40 steps.
    expected_ms = (440 * rows["dense auto compiled"]["ms"] + 1560 * rows["cluster auto compiled"]["ms"]) / 2000
    assert rows["cluster 50 steps compiled"]["ms"] == pytest.approx(expected_ms)


def test_blocks_suite_uses_flux_for_images_and_qwen_for_references(run_suite, monkeypatch, capsys):
    (rows,) = run_suite("blocks", "--only", "cluster*eager", "svg*", shape="1x24x24:2x32")
    assert list(rows) == ["stock eager", "cluster auto eager"] and rows["cluster auto eager"]["density"] < 1
    small_shape = replace(SHAPES["qwen-edit"], grid=(1, 24, 24), num_heads=2, head_dim=32, text_seq_len=32)
    monkeypatch.setitem(SHAPES, "qwen-edit", small_shape)
    (rows,) = run_suite("blocks", "--only", "cluster*eager", shape="qwen-edit")
    assert rows["cluster sparse references eager"]["density"] < 0.5 < 0.85 < rows["cluster auto eager"]["density"]
    stdout = capsys.readouterr().out
    assert "Flux block" in stdout and "Qwen-Image-Edit block, qwen-edit (batch 1, 1,760 tokens" in stdout


@pytest.mark.parametrize("shape", [VIDEO_SHAPE, "1x24x24:2x32"])
def test_overhead_suite_outputs_match_stock(run_suite, shape):
    tables = run_suite("overhead", shape=shape)
    assert [len(table) for table in tables] == [4, 4, 9]
    assert all(row["error"] < 1e-5 for table in tables for row in table.values())


def test_startup_suite_times_its_calls_in_a_child_process(run_suite, monkeypatch):
    for name in ("attention", "sparse_attention"):  # A call in this process would fail its row.
        monkeypatch.setattr(f"attnproc.{name}", None)
    (rows,) = run_suite("startup", "--only", "svg*", "dense full")
    assert list(rows) == ["dense full", "svg auto", "svg auto, new length"]
    assert all(row["first_call_s"] > 0 for row in rows.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "0x4x4:2x8"], "wan-720p"),
        (["--density", "25"], "--density"),
        (["--rounds", "0"], "--rounds"),
        (["--seconds", "nan"], "--seconds"),
        (["--device", "gpu"], "--device"),
        (["--only", "no such row"], "nothing was measured"),
        (["--json", "."], "--json"),
    ],
)
def test_invalid_flag_is_named_in_the_error(run_suite, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run_suite("kernels", *flags)
    assert message in capsys.readouterr().err


def test_rounds_are_interleaved_and_shuffled():
    calls = []
    entries = [BenchmarkCandidate(name, lambda name=name: lambda: calls.append(name)) for name in "abc"]
    rows = benchmark_candidates(entries, replace(TWO_ROUNDS, num_rounds=8))
    rounds = [calls[start : start + 3] for start in range(len(calls) - 24, len(calls), 3)]
    assert all(sorted(order) == list("abc") for order in rounds)
    assert any(first != second for first, second in itertools.pairwise(rounds))
    assert [len(row.rounds_ms) for row in rows] == [8, 8, 8]


def test_failing_candidate_gets_a_failure_row_and_others_are_still_timed():
    def set_nan_error(row, _):
        row.error = float("nan")

    entries = [
        BenchmarkCandidate("fails in build", lambda: 1 / 0),
        BenchmarkCandidate("fails in a round", lambda: iter(range(3)).__next__),
        BenchmarkCandidate("not finite", lambda: list, set_nan_error),
        BenchmarkCandidate("succeeds", lambda: list),
    ]
    *failed, succeeded = benchmark_candidates(entries, TWO_ROUNDS)
    assert [row.failure.split(":")[0] for row in failed] == ["ZeroDivisionError", "StopIteration", "FloatingPointError"]
    assert all(row.ms is None for row in failed)
    assert succeeded.ms > 0 and succeeded.speedups == {}


@pytest.mark.parametrize("summary", [0, 32])
def test_sampled_error_agrees_with_the_full_reference(summary):
    q, k, v = make_qkv(2, 300, 3, 16)
    rng = torch.Generator().manual_seed(0)
    orders = torch.rand(2, 2, 3, 300, generator=rng).argsort().int()
    mask = (torch.rand(2, 1, 5, 3, generator=rng) < 0.5) | torch.tensor([False, False, True])
    plan = Plan(block_mask=mask, block_size=(64, 128), query_order=orders[0], key_order=orders[1], summary=summary)
    call = Call(q=q, k=k, v=v, scale=0.3, plan=plan, key_mask=torch.rand(2, 300, generator=rng) < 0.8)
    expected = compute_reference(call)[0]
    assert accuracy.compute_sampled_error(call, expected) < 1e-12
    assert accuracy.compute_sampled_error(call, expected * 1.05) == pytest.approx(0.05)
    assert accuracy.compute_sampled_error(replace(call, plan=None), expected) > 0.1
