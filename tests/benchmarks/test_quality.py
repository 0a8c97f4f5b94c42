"""The PSNR metric of the `quality` study, on MiniWan at a tiny grid."""

import json

import miniwan
import pytest
from benchmarks.cli import main
from diffusers import DiffusionPipeline

import attnproc

GRID = (4, 8, 16)


def run_study(*flags):
    main(["quality", "--device", "cpu", "--yardstick", "psnr", *map(str, flags)])


def test_reported_psnr_equals_that_of_the_processor_against_stock(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    json_path, plot_path = tmp_path / "quality.json", tmp_path / "quality.png"
    flags = "--method int8 radial cluster --sparsity 0 default --steps 2 --prompts 1 --seed 3"
    run_study(*flags.split(), "--grid", *GRID, "--json", json_path, "--plot", plot_path)
    results = json.loads(json_path.read_text())["results"]
    expected_rows = [("stock", None), ("int8", None), ("radial", None), ("cluster", 0), ("cluster", 0.9)]
    assert [(row["method"], row["sparsity"]) for row in results] == expected_rows
    assert results[1]["ran"] == "torch int8" and results[3]["density"] == [1]
    assert results[4]["density"] == [3 / 32]
    assert all(row["attention_ms"][0] > 0 for row in results)

    pipe = miniwan.load()
    stock = miniwan.generate(pipe, "snow", 2, 3, GRID, 2)
    attnproc.apply(pipe, attnproc.SparseClusterProcessor(min_tokens=0))
    expected = miniwan.compute_psnr(miniwan.generate(pipe, "snow", 2, 3, GRID, 2), stock)
    assert results[4]["psnr"] == [pytest.approx(expected, abs=1e-3)]
    assert f"{expected:.2f}" in capsys.readouterr().out
    assert plot_path.read_bytes().startswith(b"\x89PNG")


def test_checkpoint_receives_its_prompts_and_a_dense_fallback_is_reported(monkeypatch, capsys):
    pipe, calls = miniwan.load(), []
    original_call = type(pipe).__call__

    def generate_from_text(self, prompt, generator, output_type, num_inference_steps, **size):
        calls.append((prompt, generator.initial_seed(), size))
        kwargs = miniwan.make_pipeline_kwargs(self, prompt, grid=(2, 4, 4), steps=num_inference_steps)
        return [miniwan.decode(original_call(self, **kwargs).frames).movedim(1, -1).numpy()]

    monkeypatch.setattr(type(pipe), "__call__", generate_from_text)
    monkeypatch.setattr(DiffusionPipeline, "from_pretrained", lambda name, torch_dtype: pipe)
    flags = "--checkpoint some/model --prompt day snow --size 5 32 48 --steps 1 --method sla"
    run_study(*flags.split())
    size = {"num_frames": 5, "height": 32, "width": 48}
    assert calls == [("day", 0, size), ("snow", 1, size)] * 3
    assert "stayed dense: shorter than min_tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--miniwan", "nowhere"], "a copy of examples/miniwan"),
        (["--sparsity", 90], "sparsity"),
        (["--prompts", 0], "--prompts"),
        (["--grid", 1, 1, 129], "at most 128"),
        (["--plot", "nowhere/plot.png"], "--plot"),
        (["--vit", "a/vit"], "cannot be used with --yardstick psnr"),
        (["--method", "sol"], "needs a CUDA device and comfy-kitchen"),
        (["--prompt", "a cat"], "--prompt: requires --checkpoint"),
        (["--checkpoint", ".", "--prompts", 2], "--prompts: cannot be used with --checkpoint"),
        (["--checkpoint", "."], "needs at least one --prompt"),
        (["--checkpoint", ".", "--prompt", "a cat"], "--checkpoint: "),
    ],
)
def test_invalid_flag_is_rejected_before_any_generation(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("diffusers.WanPipeline.__call__", lambda *args, **kwargs: pytest.fail("a generation started"))
    with pytest.raises(SystemExit, match="2"):
        run_study(*flags)
    assert message in capsys.readouterr().err
