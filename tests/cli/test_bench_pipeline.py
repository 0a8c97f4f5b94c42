"""`attnproc bench pipeline`, at tiny sizes."""

import json
from dataclasses import replace

import pytest
import torch

import attnproc
from attnproc.cli.bench import architectures
from attnproc.cli.main import main


@pytest.fixture
def cache_recipe(tmp_path):
    """The path of a recipe file with a step cache."""
    attnproc.save(attnproc.Recipe(cache=attnproc.StepCache(interval=2)), tmp_path / "cached.json")
    return tmp_path / "cached.json"


@pytest.fixture
def run_pipeline(tmp_path):
    """A function that runs the command on the CPU with the given flags, and returns the rows of its JSON file."""

    def run(*flags):
        main(["bench", "pipeline", "--device", "cpu", "--json", str(tmp_path / "out.json"), *map(str, flags)])
        return json.loads((tmp_path / "out.json").read_text())["results"]

    return run


def shrink_model(monkeypatch, name):
    """Give the architecture `name` two small heads, and return flags that run it stock at a tiny size."""
    architecture = architectures.MODELS[name]
    shape = replace(architecture.shape, num_heads=2, head_dim=16, text_seq_len=32)
    monkeypatch.setitem(architectures.MODELS, name, architecture._replace(shape=shape))
    return ["--model", name, "--size", 32, 32, "--layers", 2, "--recipe", "stock"]


def test_rows_count_forwards_extrapolate_layers_and_report_failures(run_pipeline, cache_recipe, tmp_path, capsys):
    attnproc.save(attnproc.Recipe(processors={"nowhere": attnproc.DenseProcessor()}), tmp_path / "invalid.json")
    recipes = tmp_path / "invalid.json", cache_recipe, "fewer"
    stock, invalid, cached, fewer = run_pipeline("--size", 5, 32, 32, "--steps", 6, "--layers", 2, "--recipe", *recipes)
    assert (stock["forwards"], cached["forwards"], fewer["forwards"]) == (12, 8, 8) and not cached["psnr"]
    assert fewer["name"] == "stock at 4 steps"
    assert stock["full_seconds"] == pytest.approx(stock["seconds"] + 2 * stock["block_seconds"][1])
    assert 0 < sum(stock["block_seconds"]) < stock["seconds"]
    assert invalid["seconds"] is None and invalid["note"].startswith("FAILED") and "nowhere" in invalid["note"]
    stdout = capsys.readouterr().out
    assert "4 layers: vs stock" in stdout and "calculated" in stdout and "fixed schedule" in stdout


def test_compiled_recipe_compiles_the_blocks_and_is_a_second_baseline(run_pipeline, capsys):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=record_graph):
        _, compiled = run_pipeline("--size", 1, 32, 32, "--steps", 1, "--layers", 2, "--recipe", "compiled")
    assert graphs and compiled["forwards"] == 2 and compiled["note"] == ""
    assert "vs compiled" in capsys.readouterr().out


def test_z_image_extrapolates_only_the_blocks_of_its_main_stack(run_pipeline, monkeypatch):
    (stock,) = run_pipeline(*shrink_model(monkeypatch, "z-image"))
    assert stock["forwards"] == 8 and len(stock["block_seconds"]) == 4 + 2
    assert stock["full_seconds"] == pytest.approx(stock["seconds"] + 28 * stock["block_seconds"][-1])


def test_qwen_image_edit_gets_two_references_and_true_cfg_scale(run_pipeline, monkeypatch):
    monkeypatch.setattr("diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE", 32 * 32)
    image_shapes = []

    def record_image_shapes(module, args):
        if type(module).__name__ == "QwenEmbedRope":
            image_shapes.append(args[0])

    with torch.nn.modules.module.register_module_forward_pre_hook(record_image_shapes):
        (stock,) = run_pipeline(*shrink_model(monkeypatch, "qwen-edit"), "--steps", 3, "--guidance", 1)
    assert stock["forwards"] == 3 and stock["vae_seconds"] > 0
    assert image_shapes[0] == [[(1, 2, 2)] * 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 1", "--layers must be"),
        ("--model flux --layers 3", "--layers: cannot be used with --model flux"),
        ("--guidance -1", "--guidance"),
        ("--size 64 64", "FRAMES HEIGHT WIDTH"),
        ("--size 5 33 32", "stock pipeline failed"),
        ("--recipe fastest", "--recipe takes stock, compiled"),
    ],
)
def test_invalid_flag_is_named_in_the_error(run_pipeline, flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_pipeline(*flags.split())
    assert message in capsys.readouterr().err
