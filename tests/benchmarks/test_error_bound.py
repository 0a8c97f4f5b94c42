"""The `bound` and `warmup` studies."""

import json

import pytest
import torch
from benchmarks import captured_calls, error_bound
from benchmarks.cli import main

from attnproc import Call, TokenLayout
from attnproc.masks import Cluster
from tests.masks.test_error_bound import compute_errors, make_smooth_qkv
from tests.masks.test_hazards import assert_plans_equal


def test_fixed_plans_and_their_errors_match_cluster_and_the_reference():
    q, k, v = (x.float().expand(-1, -1, 2, -1) for x in make_smooth_qkv(1, 710, 710, head_dim=16))
    call, layout = Call(q=q, k=k, v=v, scale=0.25), TokenLayout((2, 17, 20), prefix=1, suffix=29)
    plans = error_bound.plan_fixed_sparsities(call, layout, (0.9, 0.6))
    assert_plans_equal(plans[1], Cluster(0.6).plan(q, k, v, layout))
    errors, norms = error_bound.compute_row_errors(call, plans)
    expected = torch.cat([compute_errors(q, k, v, plan) for plan in plans])
    torch.testing.assert_close((errors.sum((1, 2)) / norms.sum()).sqrt(), expected, rtol=1e-3, atol=0)


def test_bound_study_reuses_stored_activations(tmp_path, monkeypatch, capsys):
    arguments = (
        f"bound --device cpu --grid 2 12 16 --steps 1 --every 4 --max-error 0.05 --activations {tmp_path}".split()
    )
    main([*arguments, "--json", str(tmp_path / "bound.json")])
    table, results = capsys.readouterr().out, json.loads((tmp_path / "bound.json").read_text())["results"]
    assert len(results) == 2 and all(0 < x["error"] < 0.0625 and x["density"] < 1 for x in results)
    monkeypatch.setattr(captured_calls, "_capture_miniwan", lambda *_: pytest.fail("captured again"))
    main(arguments)
    assert capsys.readouterr().out == table


def test_warmup_study_reports_the_density_of_the_warmup_steps(tmp_path):
    path = tmp_path / "warmup.json"
    main(f"warmup --device cpu --grid 2 12 16 --steps 2 --prompts 1 --warmup-max-error 0.05 --json {path}".split())
    unbounded, bounded = json.loads(path.read_text())["results"]
    assert unbounded["warmup_density"] == [1] and 0.2 < bounded["warmup_density"][0] < 0.95
    assert bounded["psnr"] != unbounded["psnr"]
