"""`record(error=True)`, and its results in `report`, `plot_errors` and `compare`."""

import json
import math
import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnproc
from attnproc import DenseProcessor, Recipe, StepCache
from attnproc.call import Call
from attnproc.runtime import exact_rows
from attnproc.runtime.records import find_max_error
from attnproc.runtime.runner import LayerRunner
from tests.blocks.conftest import fused_device  # noqa: F401
from tests.models import tiny
from tests.models.tiny import generate, make_sla_processor
from tests.reference import compute_reference, make_qkv

LAYER = "blocks.1.attn1"


@pytest.fixture
def true_errors(monkeypatch):
    """The float64 error over all rows of each call, as lists by (layer name, step). Only the worst sample counts."""
    errors, compute_attention = {}, LayerRunner.compute_attention

    def compute_and_check(runner, q, k, v, mask, dropout_p, is_causal, scale, *args, **kwargs):
        output = compute_attention(runner, q, k, v, mask, dropout_p, is_causal, scale, *args, **kwargs)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        expected = compute_reference(Call(q=q, k=k, v=v, mask=mask, scale=scale or q.shape[3] ** -0.5))[0]
        error = (output - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        errors.setdefault((runner.name, runner.get_context().forward.step_info.step), []).append(error.max().item())
        return output

    monkeypatch.setattr(LayerRunner, "compute_attention", compute_and_check)
    return errors


@pytest.mark.filterwarnings("ignore:.*emulates")
@pytest.mark.parametrize(
    "processor",
    [
        make_sla_processor(sparsity=0.6),
        attnproc.SparseClusterProcessor(sparsity=0.7, min_tokens=0, block_size=(64, 64)),
        DenseProcessor(backend="torch", precision="int8"),
    ],
    ids=["sla", "cluster", "int8"],
)
def test_errors_by_step_are_close_to_the_error_over_all_rows(pipe, processor, true_errors):
    attnproc.apply(pipe, processor)
    with attnproc.record(error=True):
        generate(pipe, steps=3, guidance=2.0, grid=(3, 8, 16))
    layer = attnproc.report(pipe)[LAYER]
    assert layer.errors == pytest.approx({step: max(true_errors[LAYER, step]) for step in range(3)}, rel=0.2, abs=1e-5)
    assert layer.error == max(layer.errors.values()) > 1e-3


@pytest.mark.parametrize("build", [tiny.build_hunyuan_video, tiny.build_hunyuan_video_15, tiny.build_qwen_image])
def test_error_with_a_padding_mask_is_that_of_the_final_output(build, true_errors, monkeypatch):
    monkeypatch.setattr(exact_rows.select_row_indices, "__defaults__", (10**6,))
    case = build()
    attnproc.apply(case.model, make_sla_processor(sparsity=0.6, dense_steps=0, dense_layers=0))
    with attnproc.record(error=True), torch.no_grad():
        case()
    sparse_layers = {name: row for name, row in attnproc.report(case.model).items() if row.sparse_calls}
    assert sparse_layers
    for name, row in sparse_layers.items():
        assert row.errors == pytest.approx({step: max(true_errors[name, step]) for step in row.errors}, rel=1e-3)
        assert row.error > 1e-3


@pytest.mark.parametrize("processor", [make_sla_processor(), DenseProcessor()], ids=["sparse", "dense"])
def test_recording_is_repeatable_and_changes_no_output_or_random_state(pipe, processor):
    attnproc.apply(pipe, processor)
    states, reports = (torch.get_rng_state(), random.getstate()), []
    with attnproc.record(error=True):
        outputs = [(generate(pipe, steps=3), reports.append(attnproc.report(pipe).to_dict()))[0] for _ in range(2)]
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert reports[0] == reports[1] and list(reports[0]["layers"][f"transformer.{LAYER}"]["errors"]) == ["0", "1", "2"]
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], generate(pipe, steps=3))


def test_nothing_is_measured_by_default(pipe, monkeypatch):
    monkeypatch.delattr(exact_rows, "estimate_error")
    attnproc.apply(pipe, make_sla_processor())
    generate(pipe, steps=2)
    layers = attnproc.report(pipe)
    assert layers.error is None and layers[LAYER].errors == {} and "error" not in str(layers)
    with pytest.raises(ValueError, match=r"record\(error=True\)"):
        attnproc.plot_errors(pipe)


def test_estimate_reads_no_tensor_value_on_the_host():
    """A meta tensor has no values, so any operation that would synchronize with a device raises here."""
    q, k, v = make_qkv(1, 300, 2, 8, device="meta")
    call = Call(q=q, k=k, v=v, scale=1, key_mask=k[:, :, 0, 0] > 0, mask=q.new_empty(1, 1, 300, 300), is_causal=True)
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())  # It rejects the meta device.
        assert exact_rows.estimate_error(call, q).shape == (1,)


def test_compiled_blocks_measure_the_same_errors_without_recompiling(pipe, compiler):
    attnproc.optimize(pipe, Recipe(processors=make_sla_processor()))
    with attnproc.record(error=True):
        generate(pipe, steps=3)
    expected = attnproc.report(pipe)[LAYER].errors
    attnproc.optimize(pipe, Recipe(processors=make_sla_processor(), compile=True))
    output, graph_count = generate(pipe, steps=3), compiler.frame_count
    with attnproc.record(error=True):
        assert torch.equal(generate(pipe, steps=3), output)
    assert compiler.frame_count == graph_count > 0
    assert attnproc.report(pipe)[LAYER].errors == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_fused_blocks_measure_the_same_errors(fused_device):  # noqa: F811
    case, errors = tiny.build_wan(), []
    inputs = {name: x.to(fused_device) if torch.is_tensor(x) else x for name, x in case.inputs.items()}
    for fuse in (False, True):
        recipe = Recipe(processors=make_sla_processor(dense_steps=0), fuse=fuse)
        with attnproc.optimize(case.model.to(fused_device), recipe) as setup, torch.no_grad():
            for _ in range(2):  # The first forward also checks each fused block against the original.
                with attnproc.record(error=True):
                    case.model(**inputs)
            assert setup.acted("fuse") == fuse
            errors.append(attnproc.report(case.model)[LAYER].error)
    assert errors[1] == pytest.approx(errors[0], rel=0.01) and errors[0] > 1e-3


def test_gradients_and_dispatch_modes_do_not_see_the_measurement():
    class OpCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten.bmm.default
            return func(*args, **kwargs or {})

    case, results = tiny.build_wan(), []
    case.model.enable_gradient_checkpointing()
    attnproc.apply(case.model, make_sla_processor(dense_steps=0))
    for error in (False, True):
        with attnproc.record(error=error), OpCounter() as counter, torch.enable_grad():
            output = case.model(**case.inputs)[0]
            results.append((*torch.autograd.grad(output.sum(), case.model.patch_embedding.weight), counter.count))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert attnproc.report(case.model)[LAYER].error > 0


def test_nan_is_the_largest_error():
    assert math.isnan(find_max_error([0.1, math.nan, None, math.inf])) and find_max_error([None]) is None


def test_report_and_plot_show_each_layer_and_step(pipe):
    attnproc.optimize(pipe, Recipe(processors=make_sla_processor(), cache=StepCache(interval=2)))
    with attnproc.record(error=True):
        generate(pipe, steps=8)
    layers = attnproc.report(pipe)
    errors, skipped_steps = layers[LAYER].errors, [x.step for x in layers.steps if x.kind == "skipped"]
    assert skipped_steps and sorted([*errors, *skipped_steps]) == list(range(8))
    assert f"{layers.error:.3g}" in str(layers) and ">error<" in layers._repr_html_()
    assert layers["blocks.1.attn2"].error is None  # It runs on the stock processor's own attention.

    axis = attnproc.plot_errors(pipe).axes[0]
    row_index = [x.get_text() for x in axis.get_yticklabels()].index(f"transformer.{LAYER}")
    assert axis.images[0].get_array()[row_index].tolist() == [errors.get(step) for step in range(8)]


def test_dicts_of_reports_setups_and_comparisons_are_strict_json(pipe, arguments):
    recipe = Recipe(processors=make_sla_processor(), cache=StepCache(interval=2))
    results = attnproc.compare(pipe, {"recipe": recipe, "dense": DenseProcessor()}, measure_error=True, **arguments)
    with attnproc.optimize(pipe, recipe) as setup, attnproc.record(error=True):
        pipe(**arguments)
        layers, setup_status = attnproc.report(pipe), setup.to_dict()
    values = results.to_dict()
    assert json.loads(json.dumps(values, allow_nan=False)) == values
    assert values["recipe"]["report"] == layers.to_dict() and values["recipe"]["setup"] == setup_status
    assert values["recipe"]["error"] == layers.error > 1e-3 > values["dense"]["error"]
    assert values["recipe"]["psnr"] == results["recipe"].psnr and values["stock"]["psnr"] == "inf"
    assert setup_status["optimizations"] == [
        {"component": "transformer", "field": "cache", "state": "active", "fallback_reason": None}
    ]
    assert setup_status["recipe"]["processors"] == {"*": repr(recipe.processors)}
    assert "attention error" in repr(results)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["full", "auto"])
def test_errors_on_the_gpu_are_accurate_and_recorded_without_synchronization(pipe, precision, true_errors, monkeypatch):
    pipe.transformer = tiny.build_wan(dim=128).model.bfloat16()
    attnproc.apply(pipe.to("cuda"), attnproc.SparseClusterProcessor(sparsity=0.8, min_tokens=0, precision=precision))
    record_error = LayerRunner.record_error

    def record_error_without_synchronization(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            record_error(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(LayerRunner, "record_error", record_error_without_synchronization)
    monkeypatch.setattr(exact_rows, "_MAX_CHUNK_NUMEL", 2**20)
    prompt = torch.randn(1, tiny.TEXT_LENGTH, 8, generator=torch.Generator().manual_seed(1)).cuda()

    def generate_on_gpu():
        return pipe(
            prompt_embeds=prompt, guidance_scale=1.0, num_inference_steps=3, num_frames=13, height=512, width=512,
            output_type="latent", generator=torch.Generator().manual_seed(0),
        ).frames  # fmt: skip

    expected, rng_state = generate_on_gpu(), torch.cuda.get_rng_state()
    with attnproc.record(error=True):
        assert torch.equal(generate_on_gpu(), expected)
    layer = attnproc.report(pipe)[LAYER]
    assert layer.sparse_calls and torch.equal(torch.cuda.get_rng_state(), rng_state)
    assert layer.errors == pytest.approx({step: max(true_errors[LAYER, step]) for step in range(3)}, rel=0.25)
