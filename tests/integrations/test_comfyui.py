"""The ComfyUI node against a mock of ComfyUI. test_comfyui_itself.py runs it in a real installation."""

import ast
import gc
import inspect
import json
import logging
import os
import re
import runpy
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import attnproc
from attnproc import DenseProcessor, Recipe, SparseSLAProcessor, StepCache, TokenLayout
from attnproc.cli import comfyui_bundle
from attnproc.cli.main import main
from attnproc.integrations.comfyui import NODE_CLASS_MAPPINGS, comfy_api
from attnproc.integrations.comfyui.device_state import DeviceStats
from attnproc.integrations.comfyui.layout import LatentLayout
from attnproc.integrations.comfyui.node import METHODS
from attnproc.integrations.comfyui.schedule import SigmaRange
from attnproc.recipes.model_signature import ModelSize
from tests.integrations.comfy_mock import (
    GRID,
    INNER_DIM,
    LATENT_SHAPE,
    OVERRIDE,
    TEXT_LENGTH,
    WITHOUT_PACKAGES,
    WORKFLOWS,
    Container,
    HunyuanVideo,
    Patcher,
    QwenImage21Transformer2DModel,
    WanModel,
    attention,
    percent_to_sigma,
    run_sampler,
    stock_attention,
)
from tests.reference import randn

(Node,) = NODE_CLASS_MAPPINGS.values()
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def version(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfyui_version", module := SimpleNamespace(__version__=comfy_api.MIN_VERSION))
    return module


@pytest.fixture
def sparse_calls(monkeypatch):
    """The plan, query layout and key layout of each sparse call."""
    calls, sparse = [], DeviceStats.add_sparse_call
    monkeypatch.setattr(DeviceStats, "add_sparse_call", lambda *args: (calls.append(args[1:]), sparse(*args))[1])
    return calls


def apply_node(model, **inputs):
    (patched,) = getattr(Node(), Node.FUNCTION)(model, **{"method": "sla", "sparsity": 0.5, "min_tokens": 0, **inputs})
    return patched


def compare_steps(first, second):
    return [torch.allclose(a, b, atol=1e-5) for a, b in zip(first, second, strict=True)]


@pytest.fixture
def read_log(caplog):
    caplog.set_level(logging.INFO, "attnproc")

    def read_only_line():
        (record,) = [x for x in caplog.records if x.name == "attnproc"]
        caplog.clear()
        return f"{record.levelname} {record.message}"

    return read_only_line


def test_widgets_match_the_arguments_of_patch():
    widgets = {name: x for group in Node.INPUT_TYPES().values() for name, x in group.items()}
    parameters = inspect.signature(Node().patch).parameters
    assert list(widgets) == list(parameters) and widgets.pop("model") == Node.RETURN_TYPES
    for name, (kind, options) in widgets.items():
        assert parameters[name].default == (kind[0] if isinstance(kind, list) else options["default"])


@pytest.mark.parametrize("network", [WanModel, HunyuanVideo])
@pytest.mark.parametrize("method", METHODS)
def test_sparsity_zero_matches_the_unpatched_model(network, method):
    model = Patcher(network())
    assert all(compare_steps(run_sampler(apply_node(model, method=method, sparsity=0.0), 2), run_sampler(model, 2)))


@pytest.mark.parametrize(("network", "text"), [(WanModel, 0), (HunyuanVideo, TEXT_LENGTH)])
def test_only_steps_between_start_and_end_are_sparse(network, text, read_log, sparse_calls):
    model = Patcher(network())
    before = run_sampler(model)
    patched = apply_node(apply_node(model, sparsity=0.1, start=0), start=0.4, end=0.8)
    for _ in range(2):
        assert compare_steps(run_sampler(patched), before) == [True, True, False, False, False]
        assert read_log().startswith(
            "INFO attnproc: sla at sparsity 0.5: steps 3 to 4 of 5 sparse in 2 of 3 blocks, keeping"
        )
    assert [x[1] for x in sparse_calls] == [TokenLayout(GRID, prefix=text)] * 8
    assert (
        not model.wrappers
        and not model.model_options["transformer_options"]
        and all(compare_steps(run_sampler(model), before))
    )


def test_log_error_names_the_block_and_step_of_the_largest_error(read_log, monkeypatch):
    errors, add_error = [], DeviceStats.add_error
    monkeypatch.setattr(DeviceStats, "add_error", lambda *args: (errors.append(args[1:]), add_error(*args)))
    model = Patcher(WanModel())
    expected = run_sampler(apply_node(model))
    assert "error" not in read_log() and not errors
    assert all(map(torch.equal, run_sampler(apply_node(model, log_error=True)), expected))
    error, step, layer_name = max(errors)
    assert error > 1e-3 and len({float(x[0]) for x in errors}) > 1
    assert f"The largest attention error was {error:.3g}, in {layer_name} at step {step + 1}." in read_log()


def test_error_bounds_add_blocks_and_make_the_warmup_sparse(read_log, sparse_calls):
    model = Patcher(WanModel())
    run_sampler(apply_node(model, method="cluster", sparsity=0.9), steps=2)
    assert "steps 2 to 2 of 2 sparse in 2 of 3 blocks" in read_log()
    density = sparse_calls[-1][0].density
    run_sampler(apply_node(model, method="cluster", sparsity=0.9, max_error=0.02, warmup_max_error=0.01), steps=2)
    assert "max_error 0.02, warmup_max_error 0.01: steps 1 to 2 of 2 sparse in 3 of 3 blocks" in read_log()
    assert sparse_calls[-1][0].density > density
    with pytest.raises(ValueError, match="max_error must be 0 unless method is cluster"):
        apply_node(model, max_error=0.1)


def test_short_run_keeps_one_warmup_step(read_log):
    run_sampler(apply_node(Patcher(WanModel())), steps=4)
    assert "steps 2 to 4 of 4" in read_log()


@pytest.mark.filterwarnings("ignore:.*emulates")
def test_precision_input_applies_to_the_dense_method(read_log):
    model = Patcher(WanModel())
    assert compare_steps(
        run_sampler(apply_node(model, method="dense", precision="int8"), 1), run_sampler(model, 1)
    ) == [False]
    assert read_log() == "INFO attnproc: dense: 3 of 3 blocks on torch (int8)."


@pytest.mark.parametrize("comes_first", [True, False])
def test_override_that_modifies_the_call_keeps_its_effect(comes_first, read_log):
    def zero_values(func, q, k, v, *args, **kwargs):
        return func(q, k, v * 0, *args, **kwargs)

    model_with_override = Patcher(WanModel())
    patched = None if comes_first else apply_node(model_with_override)
    (patched or model_with_override).model_options["transformer_options"][OVERRIDE] = zero_values
    latents = run_sampler(patched or apply_node(model_with_override))
    model_with_override.model_options["transformer_options"][OVERRIDE] = zero_values
    assert all(compare_steps(latents, run_sampler(model_with_override))) and "steps 2 to 5" in read_log()


def test_another_attention_override_gets_the_dense_calls(read_log):
    calls, model = [], Patcher(WanModel())
    expected = run_sampler(apply_node(model))
    model.model_options["transformer_options"][OVERRIDE] = lambda _, *a, **k: (
        calls.append(1),
        stock_attention(*a, **k),
    )[1]
    read_log()
    assert all(compare_steps(run_sampler(apply_node(model)), expected))
    assert len(calls) == 5 * 6 - 4 * 2 and "Another node's attention" in read_log()


class ReorderedHunyuanVideo(HunyuanVideo):
    """Overrides the method that assembles the sequence, so the order of its tokens is unknown."""

    def forward_orig(self, x, text, options):
        return super().forward_orig(x, text, options)


def test_subclass_that_inherits_the_sequence_methods_uses_its_base_layout(sparse_calls):
    run_sampler(apply_node(Patcher(type("Subclass", (HunyuanVideo,), {})())), 2)
    assert [x[1] for x in sparse_calls] == [TokenLayout(GRID, prefix=TEXT_LENGTH)] * 2


@pytest.mark.parametrize(("suffix", "expected"), [(0, 0), (5, 0), (35, 30)])
def test_trailing_text_is_not_counted_as_references(suffix, expected):
    latent_layout = LatentLayout(type("Flux3", (), {})(), LATENT_SHAPE, 0, {"txt_states": torch.empty(1, 5, 1)})
    assert latent_layout.count_reference_tokens(TokenLayout(GRID, suffix=suffix)) == (0, expected)


@pytest.mark.parametrize(
    ("is_overridable", "tiling", "expected"),
    [
        (False, (True, True), "because Seamless Tiling computes"),
        (False, None, "no self-attention call of this model reached"),
        (True, (True, True), "sparse in 2 of 3 blocks"),
    ],
)
def test_log_names_seamless_tiling_only_if_it_bypassed_the_override(is_overridable, tiling, expected, read_log):
    model = Patcher(WanModel() if is_overridable else LinearVelocityModel(calls=[]))
    model.model_options["transformer_options"]["seamless_tiling"] = tiling
    run_sampler(apply_node(model), 2)
    assert expected in read_log()


@pytest.mark.parametrize(
    ("network", "inputs", "reason"),
    [
        (WanModel(), {"min_tokens": 4096}, "shorter than min_tokens=4096"),
        (WanModel(low_precision_attention=False), {}, "calls with low_precision_attention"),
        (WanModel(sinks=1.0), {}, "calls with sinks"),
        (ReorderedHunyuanVideo(), {}, "no grid fits the sequence"),
    ],
)
def test_unsupported_calls_run_in_comfyui_and_log_the_reason(network, inputs, reason, read_log):
    model = Patcher(network)
    assert torch.equal(run_sampler(apply_node(model, **inputs), 2)[1], run_sampler(model, 2)[1])
    assert read_log() == f"WARNING attnproc: sla at sparsity 0.5: no sparse call. Dense: {reason}."


def test_cross_attention_to_text_of_the_target_length_is_exact(read_log):
    model = Patcher(WanModel())
    assert torch.equal(run_sampler(apply_node(model), 2, text=256)[1], run_sampler(model, 2, text=256)[1])
    assert read_log().endswith("no sparse call. Dense: the latent has as many tokens as the text or the audio.")


def make_latent(count, side=16):
    return torch.empty(1, 1, count, side, side)


def make_segment_option(*lengths):
    ends = torch.tensor([0, *lengths]).cumsum(0).tolist()
    segments = list(zip(ends, ends[1:], ("text", "audio", "video", "trailer"), strict=False))
    return {"minimax_h3_layout": SimpleNamespace(segments=segments, seq_len=ends[-1])}


@pytest.mark.parametrize(
    ("name", "inputs", "options", "others", "expected"),
    [
        ("Flux", {"ref_latents": [make_latent(1), make_latent(1, 3)]}, {}, 77, (9, 68)),
        ("Flux", {}, {}, 5, None),
        ("Flux", {}, {}, 10, None),
        (
            "WanModel",
            {"reference_latent": make_latent(1)[:, :, 0], "time_dim_concat": make_latent(2)},
            {},
            192,
            (64, 128),
        ),
        ("WanModel", {"context_latents": [make_latent(4)]}, {}, 256, (0, 256)),
        ("WanModel", {}, {}, 256, None),
        ("HumoWanModel", {}, {}, 100, (0, 100)),
        ("MiniMaxH3Model", {}, make_segment_option(9, 40, 256), 49, (49, 0)),
        ("MiniMaxH3Model", {}, make_segment_option(9, 40, 256, 7), 56, (49, 7)),
        ("MiniMaxH3Model", {}, make_segment_option(9, 40, 256), 50, None),
        ("Flux3", {"txt_states": torch.empty(1, 5, 1)}, {}, 35, (0, 35)),
        ("SingleStreamDiT", {"ref_latents": [make_latent(1)]}, {}, 73, (9, 64)),
        ("NextDiT", {"ref_frames": [make_latent(1)[:, :, 0]]}, {}, 73, (9, 64)),
        ("UnknownModel", {}, {}, 0, (0, 0)),
        ("UnknownModel", {}, {}, 9, None),
    ],
)
def test_layout_is_found_only_if_the_inputs_account_for_the_length(name, inputs, options, others, expected):
    latent_layout = LatentLayout(type(name, (), {"patch_size": 2})(), LATENT_SHAPE, TEXT_LENGTH, inputs)
    latent_layout.options = options
    assert latent_layout.get_layouts(256 + others, 256 + others) == (expected and (TokenLayout(GRID, *expected),) * 2)


@pytest.mark.parametrize(("zero_frames", "references"), [(0, 0), (1, 1), (4, 0)])
def test_vace_references_are_the_leading_frames_without_control(zero_frames, references):
    controls = torch.ones(1, 2, 96, *LATENT_SHAPE[2:])
    controls[:, 1, LATENT_SHAPE[1] :, :zero_frames] = 0.01
    latent_layout = LatentLayout(
        type("VaceWanModel", (), {"patch_size": 2})(), LATENT_SHAPE, TEXT_LENGTH, {"vace_context": controls}
    )
    layout = TokenLayout((4 - references, 8, 8), 64 * references)
    assert latent_layout.get_layouts(256, 256) == (layout, layout) and latent_layout.count_reference_tokens(layout) == (
        64 * references,
        0,
    )


@pytest.mark.parametrize("method", ["cluster", "sla", "svg"])
def test_key_only_prefix_stays_exact(method, sparse_calls):
    """The reference has as many tokens as the target."""
    model, references = Patcher(QwenImage21Transformer2DModel()), [randn(*LATENT_SHAPE, dtype=torch.float32, seed=2)]
    before, others = run_sampler(model, 2, ref_latents=references), model.network.non_target_outputs
    assert all(
        compare_steps(run_sampler(apply_node(model, method=method, sparsity=0.0), 2, ref_latents=references), before)
    )
    sparse_calls.clear()
    assert compare_steps(
        run_sampler(apply_node(model, method=method, sparsity=0.7), 2, ref_latents=references), before
    ) == [
        True,
        False,
    ]
    assert [x[1:] for x in sparse_calls] == [(TokenLayout(GRID), TokenLayout(GRID, TEXT_LENGTH + 256))] * 2
    assert all(map(torch.equal, model.network.non_target_outputs, others))


def test_step_index_follows_from_sigma():
    descending, ascending = SigmaRange([14.6, 5.0, 1.0, 0.0]), SigmaRange([0.0, 1.0, 5.0, 14.6])
    assert [descending.find_step(x) for x in (15, 14.6, 9, 5.000001, 5, 2, 1, 0.01, 0)] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert [ascending.find_step(x) for x in (0.0001, 1, 5, 14.6)] == [0, 1, 2, 2]
    assert (
        SigmaRange.from_sigmas([0.0, 0.5, 1.0], percent_to_sigma)[1:]
        == SigmaRange.from_sigmas([0.999, 0.1, 0.0], percent_to_sigma)[1:]
        == (0, 0)
    )


@pytest.mark.parametrize(
    ("part", "inputs", "expected"),
    [
        (slice(0, 11), {}, "steps 3 to 10 of 10"),
        (slice(0, 11), {"end": 0.8}, "steps 3 to 8 of 10"),
        (slice(10, None), {}, "steps 1 to 10 of 10"),
        (slice(10, None), {"end": 0.8}, "steps 1 to 8 of 10"),
        (slice(1, None), {}, "steps 4 to 19 of 19"),
    ],
)
def test_steps_before_a_samplers_first_sigma_count_as_warmup(part, inputs, expected, read_log):
    run_sampler(apply_node(Patcher(WanModel()), **inputs), 20, part=part)
    assert expected in read_log()


def test_guidance_branches_on_two_threads_keep_separate_state(read_log):
    """The branches have different text lengths, set no block index, and synchronize before every call."""
    barrier = threading.Barrier(2, timeout=60)

    def forward_orig(self, x, text, options):
        x = torch.cat([text, x], 1)
        for _ in range(3):
            self.pack(None)
            x = x + attention(x, x.flip(2), x, 2, transformer_options=options)
        return x[:, text.shape[1] :]

    kind = type("MiniMaxH3Model", (WanModel,), {"forward_orig": forward_orig})
    sequential, line = run_sampler(apply_node(Patcher(kind())), text=(9, 70)), read_log()
    parallel = run_sampler(apply_node(Patcher(kind(lambda _: barrier.wait()))), text=(9, 70), threads=True)
    assert all(compare_steps(parallel, sequential)) and read_log() == line and "sparse in 2 of 3 blocks" in line


@pytest.mark.parametrize("pack", [Container, lambda x: x])
def test_unhandled_calls_use_the_checkpoints_preferred_kernel(pack):
    kinds = []

    def function(*args, **kwargs):
        kinds.append(type(args[0]))
        return attention(*args, **kwargs)

    model = Patcher(WanModel(pack, preferred_attention=SimpleNamespace(function=function)))
    before = run_sampler(model, 2)
    assert torch.equal(run_sampler(apply_node(model, min_tokens=4096), 2)[1], before[1]) and kinds == kinds[:6] * 2
    assert compare_steps(run_sampler(apply_node(model), 2), before) == [True, False]


@pytest.mark.parametrize("as_override", [False, True])
def test_container_kernel_can_free_its_inputs(as_override, monkeypatch):
    freed, model = [], Patcher(WanModel(lambda x: Container(x.clone())))

    def kernel(*args, **kwargs):
        storage_ref = weakref.ref(args[0].peek().untyped_storage())
        out = stock_attention(*(x.take() for x in args), **kwargs)
        freed.append(storage_ref() is None)
        return out

    if as_override:
        model.model_options["transformer_options"][OVERRIDE] = other = lambda func, *a, **k: func(*a, **k)
    monkeypatch.setattr(other if as_override else attention, "container_function", kernel, raising=False)
    run_sampler(apply_node(model, min_tokens=4096), 1)
    assert freed == [True] * 3


@pytest.mark.parametrize("method", ["cluster", "sla"])
def test_no_tensor_outlives_its_block(method):
    """Each runner's handle, a one-element CPU tensor, is not counted."""
    counts = []

    def count(x):
        gc.collect()
        counts.append(sum(type(x) is torch.Tensor and x.shape != (1,) for x in gc.get_objects()))
        return x

    gc.freeze()  # Excludes existing objects from the scan.
    try:
        run_sampler(apply_node(Patcher(WanModel(count)), method=method, start=0, dense_layers=0), 1)
    finally:
        gc.unfreeze()
    assert counts[3:6] == counts[6:9]


def test_cached_plans_are_allocated_outside_the_block_allocator(tmp_path, monkeypatch):
    pauses = []

    @contextmanager
    def pause_malloc_graph():
        yield pauses.append(1)

    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", SimpleNamespace(pause_malloc_graph=pause_malloc_graph))
    for refresh_steps, expected in ((1, 0), (2, 6)):
        attnproc.save(Recipe(processors=SLA.replace_arguments(refresh_steps=refresh_steps)), tmp_path / "mine.json")
        run_sampler(apply_node(Patcher(WanModel()), recipe=str(tmp_path / "mine.json")))
        assert len(pauses) == expected


class LinearVelocityModel(WanModel):
    """Its velocity changes linearly from step to step, while the denoised latent does not."""

    def forward(self, x, text, options):
        self.extra["calls"].append(1)
        return torch.ones_like(x) / (3 - 2 * options["sigmas"]) * options["sigmas"]


@pytest.mark.parametrize("part", [slice(None), slice(0, 16), slice(15, None)])
def test_the_cache_forecasts_the_velocity(part, read_log):
    model = Patcher(LinearVelocityModel(calls=(calls := [])))
    actual, computed = run_sampler(apply_node(model, cache="balanced"), 30, part=part), len(calls)
    assert all(compare_steps(actual, run_sampler(model, 30, part=part)))
    assert (
        computed < 0.8 * len(actual)
        and f"The cache skipped {len(actual) - computed} of {len(actual)} steps." in read_log()
    )


def test_a_recipes_cache_is_applied(tmp_path, read_log):
    attnproc.save(Recipe(cache=StepCache(interval=2, first_steps=2)), tmp_path / "mine.json")
    run_sampler(apply_node(Patcher(LinearVelocityModel(calls=(calls := []))), recipe=str(tmp_path / "mine.json")), 8)
    assert len(calls) == 5 and "The cache skipped 3 of 8 steps." in read_log()


@pytest.mark.parametrize(("steps", "options", "reason"), [(6, {}, "too few steps"), (20, {"easycache": 1}, "another")])
def test_cache_logs_why_it_skipped_no_step(steps, options, reason, read_log):
    model = Patcher(LinearVelocityModel(calls=(calls := [])))
    model.model_options["transformer_options"] |= options
    run_sampler(apply_node(model, cache="fast"), steps)
    assert len(calls) == steps and re.search(f"skipped 0 of {steps} steps: .*{reason}", read_log())


@pytest.mark.parametrize("old", ["0.12.1", "0.3.64", None])
def test_older_comfyui_version_is_rejected(version, old, monkeypatch):
    version.__version__ = "0.100.0"
    apply_node(Patcher(WanModel()))
    monkeypatch.setitem(sys.modules, "comfyui_version", old and SimpleNamespace(__version__=old))
    with pytest.raises(
        RuntimeError, match=f"{comfy_api.MIN_VERSION} or newer, and this one is {old or 'of an unknown'}"
    ):
        apply_node(Patcher(WanModel()))


@pytest.mark.parametrize(
    "inputs",
    [
        {"start": 0.6, "end": 0.5},
        {"method": "x"},
        {"sparsity": 1.5},
        {"precision": "x"},
        {"cache": "x"},
        {"references": "x"},
        {"references": "sparse", "method": "svg"},
    ],
)
def test_invalid_node_inputs_raise(inputs):
    with pytest.raises(ValueError, match=next(iter(inputs))):
        apply_node(Patcher(WanModel()), **inputs)


SLA = SparseSLAProcessor(sparsity=0.5, min_tokens=0, dense_steps=3, dense_layers=0)


@pytest.mark.parametrize(
    ("network", "processors", "blocks"),
    [
        (WanModel, SLA, 3),
        (WanModel, {"transformer.blocks.*": SLA, "blocks.0.attn1.processor": DenseProcessor()}, 2),
        (WanModel, {"blocks.1.self_attn": SLA, "blocks.1.cross_attn": None}, 1),
        (HunyuanVideo, {"*": SLA, "transformer_blocks.*": None}, 1),
    ],
)
def test_recipe_assigns_a_processor_to_each_block(tmp_path, read_log, network, processors, blocks):
    path = tmp_path / "mine.json"
    attnproc.save(Recipe(processors=processors, compile=True, models=(ModelSize("Wan", 6, INNER_DIM),)), path)
    run_sampler(apply_node(Patcher(network()), recipe=f' "{path}"'))
    assert f"mine.json without its compile: steps 4 to 5 of 5 sparse in {blocks} of 3 blocks" in read_log()
    before = Node.IS_CHANGED(recipe=str(path), method="sla")
    os.utime(path, (1, 1))
    assert Node.IS_CHANGED(recipe=str(path)) != before


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Recipe(processors=SLA, models=(ModelSize("Wan", 80, 5120),)), "this model's width is 32"),
        (Recipe(processors={"transformer_2.blocks.*": SLA}), "two transformers"),
        (Recipe(processors={"*": SLA, "Blocks.1.*": None}), r"'Blocks\.1\.\*' matches no attention layer"),
        (Recipe(processors={"blocks.3.attn1": SLA}), "matches no attention layer"),
    ],
)
def test_recipe_for_another_model_is_rejected(tmp_path, recipe, message):
    attnproc.save(recipe, tmp_path / "mine.json")
    with pytest.raises(ValueError, match=message):
        apply_node(Patcher(WanModel()), recipe=str(tmp_path / "mine.json"))


def test_wildcard_after_other_recipe_keys_logs_a_warning(tmp_path, read_log):
    attnproc.save(Recipe(processors={"blocks.1.*": None, "*": SLA}), tmp_path / "mine.json")
    apply_node(Patcher(WanModel()), recipe=str(tmp_path / "mine.json"))
    assert read_log().startswith('WARNING attnproc: mine.json: later keys win, so "*" cancels')


@pytest.mark.parametrize("given", ["", "ComfyUI", "ComfyUI/custom_nodes"])
def test_the_command_installs_the_node(tmp_path, given):
    (directory := tmp_path / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    for _ in range(2):
        main(["comfyui", str(tmp_path / given)])
    (file,) = directory.iterdir()
    assert runpy.run_path(file)["NODE_CLASS_MAPPINGS"] is NODE_CLASS_MAPPINGS


def test_install_command_rejects_other_directories_and_foreign_files(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["comfyui", str(tmp_path)])
    assert "no custom_nodes" in capsys.readouterr().err and not list(tmp_path.iterdir())
    (tmp_path / "custom_nodes").mkdir()
    (foreign_file := tmp_path / "custom_nodes" / "attnproc_node.py").write_text("mine = 1")
    with pytest.raises(SystemExit, match="2"):
        main(["comfyui", str(tmp_path)])
    assert foreign_file.read_text() == "mine = 1"


def test_the_bundle_runs_without_attnproc_and_diffusers(tmp_path):
    main(["comfyui", "--bundle", str(directory := tmp_path / "comfyui-attnproc")])
    (tmp_path / "comfyui_version.py").write_text(f"__version__ = {comfy_api.MIN_VERSION!r}")
    program = f"""{WITHOUT_PACKAGES}
import runpy
(Node,) = runpy.run_path({str(directory / "__init__.py")!r})["NODE_CLASS_MAPPINGS"].values()
sys.path.append({str(ROOT)!r})
from tests.integrations.comfy_mock import *
print(len(run_sampler(*Node().patch(Patcher(WanModel()), min_tokens=0, cache="fast"), 2)), comfyui.__file__)
"""
    out = subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert out.stdout.startswith(f"2 {directory}")


def test_bundle_contains_the_files_that_the_registry_requires(tmp_path, capsys):
    tomllib = pytest.importorskip("tomllib")
    main(["comfyui", "--bundle", str(directory := tmp_path / "node")])
    bundle_config, package_config = (
        tomllib.loads((x / "pyproject.toml").read_text("utf-8")) for x in (directory, ROOT)
    )
    assert (
        bundle_config["tool"]["comfy"]["PublisherId"] == ""
        and bundle_config["project"]["version"] == attnproc.__version__
    )
    requirements = [
        x
        for x in package_config["project"]["dependencies"]
        if not x.startswith(("torch", "tqdm", "diffusers", "accelerate"))
    ]
    assert (
        bundle_config["project"]["dependencies"]
        == (directory / "requirements.txt").read_text().splitlines()
        == requirements
    )
    assert "Apache License" in (directory / "LICENSE").read_text() and list(directory.rglob("*.cu"))
    assert len(list(directory.glob("example_workflows/*.json"))) == 2 and not list(directory.rglob("*.pyc"))
    for invalid_path in (directory, Path(comfyui_bundle.__file__).parent / "node", directory / "LICENSE" / "node"):
        with pytest.raises(SystemExit, match="2"):
            main(["comfyui", "--bundle", str(invalid_path)])
        assert str(invalid_path) in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [directory]


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_example_workflows_set_every_node_input(path, read_log):
    names = list(inspect.signature(Node().patch).parameters)[1:]
    nodes = [x for x in json.loads(path.read_bytes())["nodes"] if x["type"] in NODE_CLASS_MAPPINGS]
    assert nodes
    for node in nodes:
        run_sampler(
            apply_node(Patcher(WanModel()), **dict(zip(names, node["widgets_values"], strict=True)) | {"min_tokens": 0})
        )
        assert "sparse in 2 of 3 blocks" in read_log()


def test_docs_quote_only_messages_that_the_package_emits():
    nodes = (x for path in (ROOT / "attnproc").rglob("*.py") for x in ast.walk(ast.parse(path.read_bytes())))
    strings = "\n".join(x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str))
    page = (ROOT / "docs/comfyui.md").read_text("utf-8")
    quotes = re.findall(r"^\| `(.*?)` \|", page.partition("## Troubleshooting")[2], re.MULTILINE)
    assert quotes and [x for x in quotes if x not in strings] == [] and comfy_api.MIN_VERSION in page


def test_cache_computes_every_step_under_another_nodes_block_patch(read_log):
    model = Patcher(LinearVelocityModel(calls=(calls := [])))
    model.model_options["transformer_options"]["patches_replace"] = {"dit": {("double_block", 0): lambda *_: None}}
    run_sampler(apply_node(model, cache="balanced"), 30)
    assert len(calls) == 30 and "skipped 0 of 30 steps: another node patches" in read_log()
