"""The synthetic heads of the `quality` study."""

import json

import pytest
import torch
from benchmarks import synthetic_heads
from benchmarks.cli import main

import attnproc

GRID = (4, 16, 16)


@pytest.mark.parametrize(("kind", "local_axes"), [("local", (0, 1, 2)), ("temporal", (1, 2)), ("spatial", (0,))])
def test_head_attends_locally_only_along_the_axes_of_its_kind(kind, local_axes):
    head = synthetic_heads.make_rotary_head((8, 8, 8), kind, 0.3, torch.Generator().manual_seed(0))
    q, k, _ = (x[0, :, 0] for x in head)
    positions = torch.cartesian_prod(*[torch.arange(8.0)] * 3)
    weights = (q @ k.T / 128**0.5).softmax(1)
    mean_distance = (weights[..., None] * (positions[:, None] - positions).abs()).sum(1).mean(0)
    assert tuple((mean_distance < 1).nonzero().flatten().tolist()) == local_axes


def test_reported_error_equals_that_of_a_direct_sparse_call(tmp_path, capsys):
    flags = "--yardstick heads --method svg --sparsity 0.9 --seed 3 --device cpu --grid"
    main(["quality", *flags.split(), *map(str, GRID), "--json", str(tmp_path / "out.json")])
    rows = json.loads((tmp_path / "out.json").read_text())["heads"]["results"]
    assert len(rows) == 6 and "temporal, noise 0.3" in capsys.readouterr().out
    for row, (name, (q, k, v)) in zip(rows, synthetic_heads.iterate_heads(GRID, 3), strict=True):
        plan, dense = attnproc.masks.SVG(0.9).plan(q, k, v, attnproc.TokenLayout(GRID)), attnproc.attention(q, k, v)
        expected = (attnproc.sparse_attention(q, k, v, plan) - dense).norm() / dense.norm()
        assert row["case"] == name and row["error"] == pytest.approx([expected.item()], rel=1e-3, abs=1e-6)
