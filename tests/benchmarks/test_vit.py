"""The vision transformer metrics of the `quality` study, on tiny models with random weights."""

import json
import statistics
import sys

import pytest
import torch
from benchmarks import sample_images, vit
from benchmarks.cli import main

import attnproc
from attnproc import masks
from attnproc.backends import Backend, registry

transformers = pytest.importorskip("transformers")
pytest.importorskip("skimage")

CPU = torch.device("cpu")
GRID = (16, 32)
TINY_MINIWAN_FLAGS = ("--grid", 1, 4, 4, "--steps", 1, "--prompts", 1)


@pytest.fixture(scope="module")
def vit_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.ViTConfig(image_size=16, patch_size=4, initializer_range=0.2, **sizes)
        transformers.ViTModel(config).save_pretrained(directory)
    preprocessing = {"image_mean": [0, 1, 0], "image_std": [1, 1, 0.5]}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return str(directory)


@pytest.fixture
def run_study(vit_directory, tmp_path, monkeypatch):
    """A function that runs the study with the tiny ViT as its default, and returns the contents of the JSON file."""
    monkeypatch.setattr(vit, "VIT_MODEL_ID", vit_directory)
    monkeypatch.setattr(vit, "VIT_GRID", GRID)

    def run(*flags):
        main(["quality", "--device", "cpu", "--json", str(tmp_path / "out.json"), *map(str, flags)])
        return json.loads((tmp_path / "out.json").read_text())

    return run


def capture_first_call(fixture):
    """Return the attention call of the first layer in a forward of `fixture`."""
    calls = []
    fixture.run_forward(lambda call: calls.append(call) or attnproc.attention(call.q, call.k, call.v))
    return calls[0]


def compute_sparse_error(q, k, v, plan):
    dense = attnproc.attention(q, k, v)
    return float((attnproc.sparse_attention(q, k, v, plan) - dense).norm() / dense.norm())


def test_layer_errors_equal_those_of_direct_calls_on_stock_activations(run_study, vit_directory, capsys):
    record = run_study("--yardstick", "vit", "--sparsity", 0, 0.75)
    rows = {(row["method"], row["sparsity"]): row for row in record["vit"]["results"]}
    assert {method for method, _ in rows} == {"int8_qk", "int8", "fp8", "sla", "rainfusion", "cluster"}
    assert record["results"] == [] and max(rows["cluster", 0]["error"]) < 1e-5 < min(rows["int8", None]["error"])
    assert max(rows["rainfusion", 0.75]["density"]) < 1

    fixture, projections = vit.load_vit(vit_directory, GRID, CPU), {"q": [], "k": [], "v": []}
    for name, module in fixture.model.named_modules():
        if (name := name.rpartition(".")[2]) in ("query", "key", "value", "q_proj", "k_proj", "v_proj"):
            module.register_forward_hook(
                lambda module, args, out, key=name[0]: projections[key].append(out.unflatten(2, (2, 16)))
            )
    with torch.no_grad():
        fixture.model(fixture.pixels, interpolate_pos_encoding=True)
    expected = []
    for layer, (q, k, v) in enumerate(zip(*projections.values(), strict=True)):
        plan = masks.SLA(sparsity=0.75).plan(q, k, v, attnproc.TokenLayout((1, *GRID), prefix=1))
        expected.append(compute_sparse_error(q, k, v, plan))
        assert rows["sla", 0.75]["density"][layer] == plan.density
    assert rows["sla", 0.75]["error"] == pytest.approx(expected, rel=1e-3)
    assert f"{statistics.fmean(expected):.4f}  {max(expected):.4f}" in capsys.readouterr().out


def test_pixels_are_normalized_by_the_preprocessor_config(vit_directory):
    red, green, blue = sample_images.make_collage((16, 24))[0]
    expected = torch.stack([red, green - 1, 2 * blue])[None]
    torch.testing.assert_close(vit.load_vit(vit_directory, (4, 6), CPU).pixels, expected)


def test_edited_copy_has_the_position_embeddings_of_the_original(vit_directory, monkeypatch):
    def capture_keys(with_edited_copy):
        return capture_first_call(vit.load_vit(vit_directory, (4, 6), CPU, with_edited_copy)).k

    original, with_copy = capture_keys(False), capture_keys(True)
    assert 0.001 < (with_copy[:, 25:] - original[:, 1:]).norm() / original.norm() < 0.5
    monkeypatch.setattr(sample_images, "make_edited_copy", torch.clone)
    torch.testing.assert_close(capture_keys(True), torch.cat([original, original[:, 1:]], 1))


def test_edited_copy_is_measured_with_exact_and_sparse_references(run_study, vit_directory):
    record = run_study("--yardstick", "twin", "--vit-grid", *GRID, "--sparsity", 0.8)
    rows = {(row["method"], row["case"]): row for row in record["twin"]["results"]}
    assert len(rows) == 4 and {method for method, _ in rows} == {"sla", "cluster"}
    call = capture_first_call(vit.load_vit(vit_directory, GRID, CPU, with_edited_copy=True))
    layouts = {"exact": attnproc.TokenLayout((1, *GRID), 1, 512), "sparse": attnproc.TokenLayout(prefix=1)}
    for mode, layout in layouts.items():
        plan, row = masks.SLA(0.8).plan(call.q, call.k, call.v, layout), rows["sla", f"references {mode}"]
        expected = compute_sparse_error(call.q, call.k, call.v, plan)
        assert row["density"][0] == plan.density and row["error"][0] == pytest.approx(expected, rel=1e-3)
    assert max(rows["cluster", "references sparse"]["density"]) < min(rows["cluster", "references exact"]["density"])


def test_vjepa_measures_only_encoder_layers_on_a_video_grid(run_study, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "crop_size": 64, "patch_size": 4}
    predictor = {"pred_hidden_size": 16, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    config = transformers.VJEPA2Config(frames_per_clip=8, **sizes, **predictor)
    transformers.VJEPA2Model(config).save_pretrained(tmp_path)
    record = run_study("--yardstick", "vjepa", "--vjepa", tmp_path, "--method", "svg", "--sparsity", 0, 0.9)["vjepa"]
    dense, sparse = record["results"]
    assert "4x16x16" in record["model"] and len(sparse["error"]) == 2 and max(sparse["density"]) < 1
    assert max(dense["error"]) < 1e-5 < min(sparse["error"])


def test_clip_changes_less_between_adjacent_frames_than_overall():
    frames = sample_images.make_clip(32, 32)
    assert frames.shape == (32, 3, 32, 32)
    assert 0 < frames.diff(dim=0).abs().mean() < (frames[0] - frames[-1]).abs().mean() / 2


def test_unmeasurable_method_has_a_reason_instead_of_errors(run_study, monkeypatch):
    backend = Backend(name="all_nan", attend=lambda call: (call.q * torch.nan, None), features=("dense", "sparse"))
    monkeypatch.setitem(registry._backends, backend.name, backend)
    record = run_study("--yardstick", "vit", "--method", "svg", "sla", "--sparsity", 0.5, "--backend", backend.name)
    svg, sla = record["vit"]["results"]
    assert svg["error"] == sla["error"] == [] and "single frame" in svg["note"] and "not finite" in sla["note"]


def test_default_metrics_are_psnr_and_vit(run_study):
    record = run_study("--method", "int8", *TINY_MINIWAN_FLAGS)
    assert len(record["results"][1]["psnr"]) == 1 and len(record["vit"]["results"][0]["error"]) == 2


@pytest.mark.parametrize("missing", ["skimage", "weights"])
def test_unavailable_vit_is_skipped_unless_requested(run_study, missing, monkeypatch, tmp_path, capsys):
    if missing == "weights":
        monkeypatch.setattr(vit, "VIT_MODEL_ID", str(tmp_path))
    else:
        monkeypatch.setitem(sys.modules, missing, None)
    record = run_study("--method", "int8", *TINY_MINIWAN_FLAGS)
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first == f"Skipping --yardstick vit: {record['skipped']['vit']}" and second.startswith("MiniWan")
    with pytest.raises(SystemExit, match="2"):
        run_study("--yardstick", "vit")


def test_invalid_flag_is_named_in_the_error(run_study, tmp_path, capsys):
    transformers.BertConfig().save_pretrained(tmp_path)
    for flags, message in [
        (["--vit", tmp_path], "not a ViT"),
        (["--vit-grid", 3, 4], "even"),
        (["--vit-grid", 0, 4], "from 2"),
        (["--yardstick", "vit", "--prompts", 2], "--prompts: cannot be used with"),
        (["--vjepa", tmp_path], "--vjepa: cannot be used with --yardstick psnr or vit"),
        (["--yardstick", "heads", "--vit-grid", 4, 4], "--vit-grid: cannot be used with"),
        (["--yardstick", "vjepa", "--vjepa", tmp_path], "not a V-JEPA 2"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            run_study(*flags)
        assert message in capsys.readouterr().err
