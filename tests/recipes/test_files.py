"""`save` and `load`."""

import json
import os
from dataclasses import replace

import plain_model
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc import Recipe, SparseProcessor, SparseSLAProcessor, StepCache, masks
from attnproc.recipes import files
from attnproc.recipes.presets import build_presets
from tests.models import tiny
from tests.models.tiny import SMALL_BLOCKS, TEXT_LENGTH, build_wan_pipeline, generate

PRESETS = build_presets()
SLA = SparseSLAProcessor(sparsity=(0.3, 0.7), min_tokens=0, **SMALL_BLOCKS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "wan.json"


def save_and_load(setup, path):
    attnproc.save(setup, path)
    return attnproc.load(str(path))


def test_every_processor_and_preset_round_trips(path):
    for processor_class in set(files._PROCESSOR_CLASSES.values()) - {
        attnproc.SparseVSAProcessor
    }:  # That one has weights.
        assert save_and_load(processor_class(), path) == Recipe(processors=processor_class())
    for name, preset in PRESETS.items():
        assert save_and_load(name, path) == save_and_load(preset, path) == preset
    generic = {"a": SparseProcessor(masks.SLA(0.4), dense_steps=1), "b": SparseProcessor(masks.SLA(), sparsity=(0, 1))}
    named = {"a": SparseSLAProcessor(sparsity=0.4, dense_steps=1), "b": SparseSLAProcessor(sparsity=(0, 1))}
    assert save_and_load(generic, path).processors == named


STEP_COUNTS = st.integers(0, 9) | st.sampled_from([0.0, 0.25, 1.0])


@given(STEP_COUNTS, STEP_COUNTS, st.floats(0, 1) | st.tuples(st.floats(0, 1), st.floats(0, 1)))
def test_step_counts_and_fractions_keep_their_types(tmp_path_factory, first, last, sparsity):
    processor = SparseSLAProcessor(sparsity=sparsity, dense_steps=first, dense_last_steps=last)
    recipe = Recipe(processors={"*": processor, "x": None}, cache=StepCache(interval=first, last_steps=last))
    assert repr(save_and_load(recipe, tmp_path_factory.mktemp("recipe") / "a.json")) == repr(recipe)


@pytest.mark.parametrize("two", [False, True])
def test_a_saved_setup_gives_the_same_output_on_another_pipeline(path, two):
    pipe, other = build_wan_pipeline(two=two), build_wan_pipeline(two=two)
    attnproc.optimize(pipe, Recipe(processors=SLA, cache=StepCache(interval=2)))
    attnproc.apply(pipe, None, layers="*.attn2")
    attnproc.optimize(other, save_and_load(pipe, path))
    assert torch.equal(generate(other), generate(pipe))
    assert json.loads(path.read_text())["models"] == [
        {"class": "WanTransformer3DModel", "attention_layers": 4, "width": 32}
    ]
    attnproc.optimize(pipe, "balanced")
    assert replace(save_and_load(pipe, path), models=()) == replace(
        PRESETS["balanced"],
        vae=False,
        quantize=None,
        quantize_warmup=True,  # It has no VAE, and no wide layers.
    )


def test_fusion_and_quantization_settings_are_saved_and_default_to_off_in_older_files(path):
    model, recipe = tiny.build_wan().to("cpu", torch.bfloat16).model, Recipe(quantize="int8", quantize_warmup=False)
    attnproc.optimize(model, recipe)
    assert replace(save_and_load(model, path), models=()) == recipe
    path.write_text('{"format": "attnproc recipe", "version": 2, "compile": true, "quantize": "auto"}')
    assert attnproc.load(path) == Recipe(fuse=False, compile=True, quantize="auto", quantize_warmup=True)


def test_a_saved_calibration_rejects_other_models(pipe, path):
    call = dict(prompt_embeds=torch.randn(1, TEXT_LENGTH, 8), guidance_scale=1, num_inference_steps=3, num_frames=9)
    calibration = attnproc.calibrate(
        pipe, methods=[masks.SLA(**SMALL_BLOCKS)], min_tokens=0, height=128, width=128, **call
    )
    recipe = save_and_load(calibration.within(1), path)
    assert recipe.processors == calibration.within(1)
    attnproc.apply(pipe, recipe)
    assert attnproc.report(pipe)["blocks.1.attn1"].processor == recipe.processors["blocks.1.attn1.processor"]
    for apply_recipe in (attnproc.apply, attnproc.optimize):
        for case, description in (
            (tiny.build_wan(num_layers=3), "6 attention"),
            (tiny.build_wan(32), "64"),
            (tiny.build_flux(), "Flux"),
        ):
            with pytest.raises(ValueError, match=f"made for a WanTransformer3DModel with 4 .* not for .*{description}"):
                apply_recipe(case.model, recipe)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4, "novel": 1', "version 4 is newer"),
        ('"tuned_for": []', '"tuned_for": [{"steps": "4"}]', "steps must be an integer"),
        ('"version": 3', '"version": "1"', "positive integer"),
        ('"attnproc recipe"', '"other"', "not a recipe"),
        ('"compile"', '"compiled"', "unknown key 'compiled' in the recipe"),
        ('"interval"', '"every"', "unknown key 'every' in cache"),
        ('"dense_layers"', '"dense_blocks"', "unknown key 'dense_blocks' in the processor for '\\*'"),
        ('"dense_layers": 1', '"dense_layers": 1, "dense_layers": 2', "'dense_layers' appears twice"),
        ('"dense_layers": 1', '"dense_layers": NaN', "processor for '\\*', dense_layers must be"),
        ('"SparseClusterProcessor"', '"os.system"', "unknown class 'os.system'"),
        ('"SparseClusterProcessor"', '"SparseProcessor"', "unknown class"),
        ('"models": []', '"models": [{"class": "Wan"}]', "'attention_layers' is missing"),
        ('"compile": true', '"compile": "no"', "True or False"),
        ('"compile": true', '"compile": True', "not valid JSON.*line 7"),
        ('"vae": true', '"vae": ' + "[" * 200_000, "nested too deeply"),
        ("{\n", "{" + " " * files.MAX_FILE_BYTES, "too large"),
    ],
    ids=lambda x: x[:24],
)
def test_an_invalid_file_raises_with_its_cause(path, old, new, message):
    attnproc.save("balanced", path)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"wan.json: .*{message}"):
        attnproc.load(path)


def test_truncated_binary_and_windows_files(path):
    attnproc.save("fast", path)
    text = path.read_text()
    for end in range(0, len(text) - 1, 7):
        path.write_text(text[:end])
        with pytest.raises(ValueError, match="truncated"):
            attnproc.load(path)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert attnproc.load(path) == PRESETS["fast"]
    torch.save(SLA, path)
    with pytest.raises(ValueError, match="not JSON"):
        attnproc.load(path)


def test_a_failed_save_leaves_the_old_file_intact(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    attnproc.save("fast", path)
    with pytest.raises(ValueError, match="a file holds no code"):
        attnproc.save(SparseProcessor(tiny.SpyGenerator()), path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        attnproc.save("balanced", path)
    assert attnproc.load(path) == PRESETS["fast"] and list(path.parent.iterdir()) == [path]
    with pytest.raises(FileNotFoundError, match="no directory"):
        attnproc.save("fast", path.parent / "missing" / "a.json")


def test_reordered_keys_that_override_each_other_warn(pipe, path):
    attnproc.save({"*": SLA, "blocks.1.*": None}, path)
    data = json.loads(path.read_text())
    path.write_text(json.dumps({**data, "processors": dict(reversed(data["processors"].items()))}))
    with pytest.warns(UserWarning, match="overrides all keys before it"):
        attnproc.optimize(pipe, attnproc.load(path))


@pytest.mark.parametrize("layers", ["blocks.*", "blocks.*.self_attn"])
@pytest.mark.parametrize("apply_recipe", [attnproc.apply, attnproc.optimize])
def test_a_plain_models_saved_setup_applies_to_a_new_instance(path, layers, apply_recipe):
    model, fresh = plain_model.VideoModel(), plain_model.VideoModel()
    attnproc.apply(model, SLA, layers=layers)
    apply_recipe(fresh, save_and_load(model, path))
    assert attnproc.report(fresh) == attnproc.report(model) and len(attnproc.report(fresh)) == 3
    attnproc.remove(fresh)
    attnproc.optimize(fresh, Recipe(processors={layers: SLA}, compile=True))
    assert attnproc.report(fresh) == attnproc.report(model)
