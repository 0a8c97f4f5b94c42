"""The demo, the calibration study and the notebook, at tiny sizes on the CPU."""

import os
import re
from pathlib import Path

import calibration_study
import demo
import pytest
from PIL import Image

from tests.models.tiny import save_wan_pipeline

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def force_cpu(monkeypatch):
    monkeypatch.setattr(demo, "ON_GPU", False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_demo_makes_sparse_calls_and_writes_a_gif(tmp_path, capsys):
    demo.main(["--grid", "6", "8", "16", "--steps", "2", "--output", str(tmp_path / "demo.gif")])
    assert re.search(r"^svg .* s .*x .* 10 +\d\d\.\d% +\d+\.\d dB +\d+\.\d dB$", capsys.readouterr().out, re.MULTILINE)
    with Image.open(tmp_path / "demo.gif") as clip:
        assert clip.n_frames == 6


def test_demo_loads_a_checkpoint_from_a_directory(tmp_path, capsys):
    save_wan_pipeline(tmp_path / "wan")
    size = ["--size", "5", "32", "48", "--steps", "2"]
    demo.main(["--checkpoint", str(tmp_path / "wan"), "--prompt", "cat", *size, "--output", str(tmp_path / "cat.gif")])
    assert re.search(r"^svg .* 2 +100\.0%", capsys.readouterr().out, re.MULTILINE)
    with Image.open(tmp_path / "cat.gif") as clip:
        assert clip.n_frames == 5


@pytest.mark.parametrize("flags", [["--sparsity", "2"], ["--steps", "0"], ["--output", "missing/demo.gif"]])
def test_demo_names_the_invalid_flag(flags, capsys):
    with pytest.raises(SystemExit):
        demo.main(flags)
    assert flags[0].strip("-") in capsys.readouterr().err.splitlines()[-1]


def test_calibration_study_baselines_are_at_least_as_dense_as_the_calibration(capsys):
    calibration_study.main(["--grid", "3", "8", "16", "--steps", "2", "--prompts", "1", "--max-error", "1"])
    calibrated, *baselines = map(float, re.findall(r" (\d+\.\d)% ", capsys.readouterr().out))
    assert len(baselines) >= 4 and min(baselines) >= calibrated


def test_notebook_shows_its_tables_and_plots_and_restores_stock_attention(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "examples" / "swap_per_layer.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    (parameters,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source = "GRID, NUM_STEPS = (5, 8, 16), 2"
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    outputs = [output.data for cell in cells for output in cell.outputs if "data" in output]
    assert sum("<table>" in data.get("text/html", "") for data in outputs) == 3
    assert sum("image/png" in data for data in outputs) == 2
    assert outputs[-1]["text/plain"] == "True"
