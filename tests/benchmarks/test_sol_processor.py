"""Sol-Attn and Spark-Attn in the `quality` study, run against a CPU fake of comfy-kitchen."""

import json
from types import SimpleNamespace

import pytest
import torch
from benchmarks import activations
from benchmarks.cli import main
from benchmarks.method_configs import build_method_configs
from benchmarks.vit import VisionModelFixture

from attnproc import TokenLayout
from tests.cli import library_fakes
from tests.reference import make_qkv


@pytest.fixture
def sol_calls(monkeypatch):
    return library_fakes.install_comfy_kitchen(monkeypatch)


def test_sol_attn_is_not_called_in_warmup_steps_and_dense_layers(sol_calls, tmp_path):
    flags = "--yardstick psnr --method sol spark --sparsity default --grid 2 8 16 --steps 5 --prompts 1 --device cpu"
    main(["quality", *flags.split(), "--json", str(tmp_path / "out.json")])
    _, *rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(row["ran"], row["density"], len(row["psnr"])) for row in rows] == [("comfy-kitchen int8", [], 1)] * 2
    assert all(row["psnr"][0] and row["note"].startswith("10.0% requested") for row in rows)
    num_sparse_calls = 4 * 5 * 2  # All steps but one and all layers but one, in both guidance branches.
    assert sol_calls == [(0.1, 256, None)] * num_sparse_calls + [(0.1, 0, 0)] * num_sparse_calls


def test_sol_row_has_layer_errors_or_the_kernel_exception(sol_calls):
    def model(pixels):
        torch.nn.functional.scaled_dot_product_attention(pixels, pixels.flip(2), pixels)

    model.config = SimpleNamespace(num_hidden_layers=1)
    options = SimpleNamespace(
        method=["sol", "spark"], sparsity=[0.9], backend="auto", precision="auto", checkpoint=None, yardstick="vit"
    )
    configs = build_method_configs(options, torch.device("cpu"))

    def measure_rows(grid):
        q = make_qkv(1, 1 + grid[1] * grid[2], 2, 64)[0].float()
        fixture = VisionModelFixture("", model, q.transpose(1, 2), TokenLayout(grid, prefix=1), {})
        return activations.measure_model(configs, fixture)

    assert all(row.error[0] > 0.01 and not row.density for row in measure_rows((1, 16, 32)))
    assert sol_calls == [(0.1, 256, None), (0.1, 0, 64)]
    sol, spark = measure_rows((1, 4, 4))
    assert sol.error[0] < 1e-5 and not spark.error and "start is outside the sequence" in spark.note
