"""The files in `released/` were written by the release that their directory is named for. Each must still load."""

import dataclasses
import importlib
import io
import json
import pickle
import pickletools
import zipfile
from pathlib import Path

import diffusers
import plain_model
import pytest
import torch
from torch.utils._pytree import tree_leaves

import attnproc
from attnproc import Recipe, SparseClusterProcessor, StepCache, stored
from attnproc.integrations.comfyui import NODE_CLASS_MAPPINGS
from attnproc.models.families import FAMILIES
from attnproc.patching import Patch, find_patches
from attnproc.runtime import dense_warnings
from tests.matrix import mark_matrix_values
from tests.models import tiny

RELEASED = Path(__file__).parent / "released"
pytestmark = pytest.mark.filterwarnings("error:attnproc")


def load_sample(name):
    return torch.load(RELEASED / name, weights_only=False)


def save_to_buffer(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return file


def test_processors_calibration_and_plan_of_0_1_0_load():
    saved = load_sample("0.1.0/settings.pt")
    *others, cluster = saved["processors"]
    assert [repr(x) for x in others] == saved["reprs"][:-1]
    assert [eval(text, vars(attnproc)) for text in saved["reprs"][:-1]] == others
    # 128 x 128 was Cluster's default block size in that release.
    assert cluster == eval(saved["reprs"][-1], vars(attnproc)).replace_arguments(block_size=(128, 128))
    choice = saved["calibration"]
    reprs = {name: repr(x).replace(" block_size=(128, 128),", "") for name, x in choice.items()}
    assert reprs == saved["calibration_reprs"]
    assert choice.within(choice.max_error) == choice == eval(repr(choice)) == pickle.loads(pickle.dumps(choice))
    plan, q = saved["plan"], torch.randn(1, 256, 1, 16)
    assert (plan.density, plan.block_size, plan.summary) == (0.125, (64, 64), 32)
    assert attnproc.sparse_attention(q, q, q, plan).isfinite().all()


@pytest.mark.parametrize("is_saved_again", [False, True], ids=["as released", "saved again"])
@pytest.mark.parametrize("name", ["0.1.0/model", "0.2.0/optimized", "0.2.0/compiled", "0.2.0/quantised", "0.2.0/plain"])
@torch.no_grad()
def test_model_gives_its_stored_output_and_remove_restores_stock(name, is_saved_again, compiler):
    saved = load_sample(f"{name}.pt")
    model = torch.load(save_to_buffer(saved["model"]), weights_only=False) if is_saved_again else saved["model"]
    with dense_warnings.suppress_warnings():  # The quantized sample is too short to go sparse.
        output = model(**saved["inputs"])[0]
    attnproc.remove(model)
    stock = model(**saved["inputs"])[0]
    if "quantised" in name:  # The sample has unrotated INT8, whose error on random weights is as large as ours.
        assert 0 < (output - stock).norm() < 1.25 * (saved["output"] - stock).norm()
    else:
        torch.testing.assert_close(output, saved["output"])
    assert not torch.allclose(stock, saved["output"]) and compiler.frame_count == ("compiled" in name)
    assert not model._forward_pre_hooks and not model._forward_hooks


@pytest.mark.parametrize("name", ["0.2.0/compiled", *mark_matrix_values("0.1.0/model")])
@torch.no_grad()
def test_a_model_can_be_compiled_whole_before_its_first_forward(name):
    torch.compiler.reset()
    saved = load_sample(f"{name}.pt")
    for model in (saved["model"], torch.load(save_to_buffer(copy_model(saved)), weights_only=False)):
        output = torch.compile(model, backend="eager", fullgraph=True)(**saved["inputs"]).sample
        torch.testing.assert_close(output, saved["output"])
        assert attnproc.report(model).sparse_calls == 2


def copy_model(saved):
    return torch.load(save_to_buffer(saved["model"]), weights_only=False)


def test_recipe_files_of_0_2_0_keep_their_meaning():
    recipe = attnproc.load(RELEASED / "0.2.0/recipe.json")
    assert recipe == load_sample("0.2.0/optimized.pt")["recipe"] and not recipe.vae
    assert [x and x.min_tokens for x in recipe.processors.values()] == [None, 0, None]
    assert recipe.processors["*"].block_size == (128, 128)
    processor = SparseClusterProcessor(sparsity=0.85, dense_steps=0.12, min_dense_steps=1)
    cache = StepCache(interval=0.08, first_steps=0.12)
    fast = Recipe(processors=processor, cache=cache, compile=True, quantize="auto")
    assert attnproc.load(RELEASED / "0.2.0/fast.json") == fast and len(cache.get_computed_steps(50)) == 18


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", ["families", "optimized", "quantized"])
@torch.no_grad()
def test_models_of_0_3_0_give_their_stored_outputs(name, is_saved_again):
    if name == "quantized":
        pytest.importorskip("torchao", "0.18")
    saved = load_sample(f"0.3.0/{name}.pt")
    for sample in saved.values() if name == "families" else [saved]:
        model = torch.load(save_to_buffer(sample["model"]), weights_only=False) if is_saved_again else sample["model"]

        def run_model(model=model, inputs=sample["inputs"]):
            with dense_warnings.suppress_warnings(), torch.compiler.set_stance("force_eager"):
                return torch.cat([x.flatten() for x in tree_leaves(model(**inputs)) if isinstance(x, torch.Tensor)])

        output, expected = run_model(), sample["output"].flatten()
        states = {patch.status.state for patch in find_patches([model], Patch)}
        attnproc.remove(model)
        if name == "quantized":  # CPUs differ in how they round bfloat16 matmuls, by up to one unit in the last place.
            assert (output - expected).float().norm() < 2**-7 * expected.float().norm()
            assert "active" in states and not torch.equal(output, run_model())
        else:
            torch.testing.assert_close(output, expected)
            assert not torch.allclose(run_model(), expected)


def test_calibration_and_recipe_files_of_0_3_0_keep_their_meaning():
    saved = load_sample("0.3.0/calibration.pt")
    choice = saved["calibration"]
    assert {name: repr(processor) for name, processor in choice.items()} == saved["reprs"]
    assert choice.within(choice.max_error) == choice == pickle.loads(pickle.dumps(choice)) and choice.models
    assert attnproc.load(RELEASED / "0.3.0/recipe.json") == load_sample("0.3.0/optimized.pt")["recipe"]
    processor = SparseClusterProcessor(sparsity=0.85, dense_steps=0.12, references="sparse")
    cache = StepCache(interval=0.11, first_steps=0.12)
    fast = Recipe(processors=processor, cache=cache, compile=True, vae=True, quantize="auto")
    assert attnproc.load(RELEASED / "0.3.0/fast.json") == fast


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_every_pickled_family_migrates_to_current_fields_and_functions(release):
    """Each file holds that release's whole table of families. Models pickled by it hold one row each."""
    table = pickle.loads((RELEASED / release / "family_table.pickle").read_bytes())
    for name, row in table.items():
        family = stored.migrate_tracker_state({"family": row})["family"]
        assert len(vars(row)) == len(set(vars(family)) & {stored._FAMILY_FIELDS.get(x, x) for x in vars(row)})
        assert family.grid.__module__ == "attnproc.models.grids"
        assert (family.is_packed, family.is_multiscale) == (row.packed, row.levels)
        if release == "0.2.0" and name in ("FluxTransformer2DModel", "LTX2VideoTransformer3DModel"):
            assert family == dataclasses.replace(FAMILIES[name], count_references=None, find_reference_keys=None)


def test_modules_that_only_pickles_name_hold_nothing_else():
    for module_name, names in stored._PICKLED_NAMES.items():
        module = importlib.import_module(f"attnproc.{module_name}")
        assert all(getattr(module, name) for name in names)
        if module.__spec__.origin is None:
            assert [name for name in vars(module) if not name.startswith("__")] == []


def test_min_tokens_4096_is_not_migrated_in_new_files(tmp_path):
    processor = SparseClusterProcessor(min_tokens=4096)
    attnproc.save(processor, tmp_path / "recipe.json")
    assert attnproc.load(tmp_path / "recipe.json").processors == pickle.loads(pickle.dumps(processor)) == processor


@torch.no_grad()
def test_trained_weights_give_their_stored_output():
    model, expected = (
        diffusers.WanTransformer3DModel.from_pretrained(RELEASED / "0.2.0/vsa"),
        load_sample("0.2.0/vsa/expected.pt"),
    )
    attnproc.load_trained(model, RELEASED / "0.2.0/vsa", sparsity=0.6)
    torch.testing.assert_close(model(**expected["inputs"]).sample, expected["output"])


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_node_inputs_keep_their_positions_and_defaults(release):
    def list_inputs(kinds):
        rows = [(name, *x, {})[:3] for group in kinds.values() for name, x in group.items()]
        return [(name, kind, options.get("default")) for name, kind, options in rows]

    for name, kinds in json.loads((RELEASED / release / "node.json").read_bytes()).items():
        assert list_inputs(NODE_CLASS_MAPPINGS[name].INPUT_TYPES())[: len(list_inputs(kinds))] == list_inputs(kinds)


def test_a_new_pickle_names_no_module_but_those_of_the_public_classes():
    pytest.importorskip("attnproc.recipes.quantized_matmul", exc_type=ImportError)
    model, plain = tiny.build_wan().to("cpu", torch.bfloat16).model, plain_model.VideoModel()
    attnproc.optimize(model, "fast", quantize="int8")
    attnproc.apply(plain, attnproc.SparseSLAProcessor())
    with zipfile.ZipFile(save_to_buffer([model, plain])) as file:
        data = file.read(next(name for name in file.namelist() if name.endswith("data.pkl")))
    modules = {
        text.split()[0] for op, text, _ in pickletools.genops(data) if op.name == "GLOBAL" and "attnproc" in text
    }
    public = (SparseClusterProcessor, StepCache, attnproc.masks.Cluster, attnproc.masks.SLA)
    assert modules == {"attnproc.stored", *(cls.__module__ for cls in public)}
