"""Branch weights are model parameters: they train, move and save with the model, and only `remove` drops them."""

import copy
import io
import warnings

import accelerate
import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch._dynamo.testing import CompileCounterWithBackend

import attnproc
from attnproc import DenseProcessor, Recipe, SparseSLAProcessor, SparseVSAProcessor
from tests.matrix import mark_matrix_values
from tests.models import tiny
from tests.models.tiny import ALWAYS_SPARSE, build_wan_pipeline, generate
from tests.trained.cases import SLA, VSA, SingleLayerModel, make_checkpoint, make_video

PROCESSORS = {VSA: SparseVSAProcessor(), SLA: SparseSLAProcessor(linear_branch=True)}
parametrize_methods = pytest.mark.parametrize("key_format", [VSA, SLA])
pytestmark = pytest.mark.filterwarnings("error:attnproc")


def build_trained_case(key_format):
    case = tiny.build_wan()
    attnproc.load_trained(case.model, make_checkpoint(key_format))
    return case


def get_branch_weights(model):
    return {name: x for name, x in model.named_parameters() if ".processor.branch." in name}


def compute_gradients(case, *grids):
    """Return the parameter gradients of one backward pass through one forward on each grid."""
    torch.manual_seed(0)
    case.model.zero_grad()
    outputs = [
        case.model(**case.inputs | {"hidden_states": tiny.make_video_latents(grid)[:1]} | take_first_sample(case))
        for grid in grids
    ]
    sum(x.sample.square().sum() for x in outputs).backward()
    return [x.grad.clone() for x in case.model.parameters()]


def take_first_sample(case):
    return {name: case.inputs[name][:1] for name in ("timestep", "encoder_hidden_states")}


@parametrize_methods
def test_each_target_layer_gets_its_own_trainable_weights(key_format):
    case = tiny.build_wan()
    case.model.requires_grad_(False).set_attn_processor(PROCESSORS[key_format])
    weights = get_branch_weights(case.model)
    assert [name.split(".processor")[0] for name in weights] == ["blocks.0.attn1"] * 2 + ["blocks.1.attn1"] * 2
    assert not any(x.any() for x in weights.values()) and not list(PROCESSORS[key_format].parameters())
    target, optimizer, losses = build_trained_case(key_format)(), torch.optim.Adam(weights.values(), 0.02), []
    for _ in range(4):
        losses.append((case.model.train()(**case.inputs).sample - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and all(x.any() for x in weights.values())


def test_new_linear_branch_adds_nothing_in_joint_attention():
    case = tiny.build_hunyuan_video()
    attnproc.apply(case.model, SparseSLAProcessor(sparsity=0.9, block_size=(128, 64), **ALWAYS_SPARSE))
    without = case()
    attnproc.apply(case.model, PROCESSORS[SLA])
    assert len(get_branch_weights(case.model)) == 4 and torch.equal(case(), without)


@parametrize_methods
@pytest.mark.parametrize("cast_first", [True, False])
def test_weights_take_the_models_dtype(key_format, cast_first):
    case = tiny.build_wan().to("cpu", torch.bfloat16 if cast_first else torch.float32)
    attnproc.load_trained(case.model, make_checkpoint(key_format))
    assert case.to("cpu", torch.bfloat16)().dtype == torch.bfloat16
    for x, given in zip(get_branch_weights(case.model).values(), make_checkpoint(key_format).values(), strict=True):
        assert torch.equal(x, given.bfloat16())


OFFLOADS = {
    "layers": lambda model, device: accelerate.cpu_offload(model, device),
    "model": lambda model, device: accelerate.cpu_offload_with_hook(model, device),
    "leaves": lambda model, device: model.enable_group_offload(device, offload_type="leaf_level"),
    "blocks": lambda model, device: model.enable_group_offload(
        device, num_blocks_per_group=1, use_stream=device.type == "cuda"
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("offload_first", [True, False])
@pytest.mark.parametrize("kind", OFFLOADS)
def test_weights_are_offloaded_with_the_model(kind, offload_first, device):
    case, reference_case = tiny.build_wan(), build_trained_case(VSA).to(device, torch.float32)
    case.inputs = reference_case.inputs
    if not offload_first:
        attnproc.load_trained(case.model, make_checkpoint(VSA, seed=1))
    OFFLOADS[kind](case.model, torch.device(device))
    attnproc.load_trained(case.model, make_checkpoint(VSA))
    for _ in range(2):
        torch.testing.assert_close(case(), reference_case())
    assert {x.device for x in get_branch_weights(case.model).values()} == {
        case.model.blocks[0].attn1.to_q.weight.device
    }


def test_disk_offloading_requires_loading_the_weights_first(tmp_path):
    early, late = build_trained_case(VSA), tiny.build_wan()
    for name, case in (("early", early), ("late", late)):
        case.model.enable_group_offload(
            torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=tmp_path / name
        )
    torch.testing.assert_close(early(), build_trained_case(VSA)())
    for case in (early, late):
        with pytest.raises(ValueError, match="offloaded to disk"):
            attnproc.load_trained(case.model, make_checkpoint(VSA, seed=1))


@pytest.mark.parametrize("cast_first", [True, False])
def test_weights_load_before_or_after_layerwise_casting(cast_first):
    state = {key: x.to(torch.float8_e4m3fn).float() for key, x in make_checkpoint(SLA).items()}
    case, reference_case = tiny.build_wan(), tiny.build_wan()
    if not cast_first:
        attnproc.apply(case.model, PROCESSORS[SLA])
    for each in (case, reference_case):
        each.model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    before = reference_case()
    for each in (case, reference_case):
        attnproc.load_trained(each.model, state)
    assert torch.equal(case(), reference_case()) and not torch.allclose(case(), before, atol=0.01)


@parametrize_methods
def test_saved_and_copied_models_have_the_weights(key_format, tmp_path):
    case, file = build_trained_case(key_format), io.BytesIO()
    case.model.save_pretrained(tmp_path, max_shard_size="8KB")
    reloaded = diffusers.WanTransformer3DModel.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="does not say at which sparsity"):
        attnproc.load_trained(reloaded, tmp_path)
    by_state, by_processors = tiny.build_wan().model, tiny.build_wan().model
    attnproc.apply(by_state, PROCESSORS[key_format])
    by_state.load_state_dict(case.model.state_dict())
    by_processors.set_attn_processor(case.model.attn_processors)
    torch.save(case.model, file)
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected, copies = case(), (reloaded, by_state, by_processors, pickled, copy.deepcopy(case.model))
    for x in get_branch_weights(case.model).values():
        x.data.zero_()
    for model in copies:
        assert torch.equal(case(model), expected)


def test_weights_survive_new_settings_and_are_restored_after_a_remove_context():
    case = build_trained_case(VSA)
    expected, weights = case(), get_branch_weights(case.model)
    with attnproc.apply(case.model, SparseVSAProcessor(sparsity=0.5)):
        assert all(x is weights[name] for name, x in get_branch_weights(case.model).items())
        assert not torch.equal(case(), expected)
    with attnproc.remove(case.model, trained=True):
        assert not get_branch_weights(case.model) and torch.equal(case(), tiny.build_wan()())
    assert torch.equal(case(), expected)


REPLACEMENTS = {
    "dense": lambda model: attnproc.apply(model, DenseProcessor()),
    "other method": lambda model: attnproc.apply(model, PROCESSORS[SLA]),
    "none": lambda model: attnproc.apply(model, {"*": None}),
    "set_attn_processor": lambda model: model.set_attn_processor(SparseSLAProcessor()),
    "stock": lambda model: model.set_attn_processor(WanAttnProcessor()),
    "assignment": lambda model: setattr(model.blocks[0].attn1, "processor", WanAttnProcessor()),
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_another_processor_does_not_drop_trained_weights(replacement):
    case = build_trained_case(VSA)
    expected, state = case(), copy.deepcopy(case.model.state_dict())
    with pytest.warns(UserWarning, match="trained weights keep their processor"):
        REPLACEMENTS[replacement](case.model)
    torch.testing.assert_close(case.model.state_dict(), state, rtol=0, atol=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*made no sparse call")  # Only cross-attention got the new processor.
        assert torch.equal(case(), expected)


@pytest.mark.parametrize("replacement", ["dense", "none", "set_attn_processor", "stock"])
def test_another_processor_replaces_a_branch_that_is_still_zero(replacement):
    model = tiny.build_wan().model
    attnproc.apply(model, PROCESSORS[VSA])
    REPLACEMENTS[replacement](model)
    assert not get_branch_weights(model)


@pytest.mark.parametrize("offload", ["layers", "disk"])
def test_another_processor_does_not_drop_offloaded_weights(offload, tmp_path):
    case, cpu = build_trained_case(VSA), torch.device("cpu")
    expected = case()
    if offload == "disk":
        case.model.enable_group_offload(cpu, num_blocks_per_group=1, offload_to_disk_path=tmp_path)
        for placeholder in get_branch_weights(case.model).values():  # Uninitialized memory may be all zeros.
            placeholder.data = torch.zeros_like(placeholder)
    else:
        OFFLOADS[offload](case.model, cpu)
    with pytest.warns(UserWarning, match="trained weights keep their processor"):
        attnproc.apply(case.model, DenseProcessor())
    torch.testing.assert_close(case(), expected)


def test_checkpoint_of_the_other_method_does_not_replace_trained_weights():
    case = build_trained_case(VSA)
    expected = case()
    with pytest.raises(ValueError, match=r"another method.*trained=True"):
        attnproc.load_trained(case.model, make_checkpoint(SLA))
    assert torch.equal(case(), expected)


def test_optimize_and_compare_count_the_weights_as_part_of_the_model(tmp_path):
    pipe = build_wan_pipeline()
    attnproc.load_trained(pipe, make_checkpoint(VSA))
    expected, outputs = generate(pipe, 2), []
    with pytest.warns(UserWarning, match="2 layers keep the processor that they were trained for"):
        attnproc.optimize(pipe, Recipe(processors=DenseProcessor(), compile=False))
    torch.testing.assert_close(generate(pipe, 2), expected)
    with pytest.warns(UserWarning, match="2 layers keep") as warning_records:
        attnproc.optimize(pipe, compile=False, cache=None)
        torch.testing.assert_close(generate(pipe, 2), expected)
    assert len(warning_records) == 1
    same = {"same": SparseVSAProcessor()}
    attnproc.compare(lambda: outputs.append(generate(pipe, 2)) or outputs[-1][:, :3], same, models=pipe)
    for out in outputs:
        torch.testing.assert_close(out, expected)
    with pytest.raises(ValueError, match="holds no weights"):
        attnproc.save(pipe, tmp_path / "recipe.json")
    with pytest.raises(ValueError, match="has trained weights"):
        attnproc.calibrate(lambda: generate(pipe, 2), models=pipe)


@parametrize_methods
def test_checkpointed_blocks_are_recomputed_on_their_own_grid(key_format):
    case, grids = build_trained_case(key_format), [(5, 6, 7), (7, 5, 6)]
    expected = compute_gradients(case, *grids)
    case.model.enable_gradient_checkpointing()
    torch.testing.assert_close(compute_gradients(case, *grids), expected)


@pytest.mark.parametrize("key_format", [VSA, *mark_matrix_values(SLA)])
def test_all_layers_and_grids_share_one_compiled_graph(key_format):
    torch.compiler.reset()
    case = build_trained_case(key_format)
    compiler = CompileCounterWithBackend("aot_eager")
    grids = [(5, 6, 7), (7, 5, 6)]
    expected = compute_gradients(case, *grids)
    case.model.enable_gradient_checkpointing()
    case.model.compile_repeated_blocks(fullgraph=True, backend=compiler)
    torch.testing.assert_close(compute_gradients(case, *grids), expected, rtol=1e-4, atol=1e-3)
    assert compiler.frame_count == 1 and attnproc.report(case.model)[case.layer].sparse_calls == 1


def test_unsupported_models_masks_and_parallelism_raise():
    joint = tiny.build_flux()
    with pytest.raises(ValueError, match="VSA is not defined for FluxTransformer2DModel"):
        joint.model.set_attn_processor(SparseVSAProcessor())
    assert not attnproc.report(joint.model)
    model, video = SingleLayerModel(), make_video((2, 3, 4))
    attnproc.apply(model, SparseVSAProcessor())
    with pytest.raises(ValueError, match="no mask but bool key padding"):
        model(video, torch.ones(24, 24, dtype=torch.bool).tril())
    with pytest.raises(ValueError, match="VSA needs a known grid"):
        model.layer(video.flatten(1, 3)[:, :20], None)
    processor = build_trained_case(SLA).model.blocks[0].attn1.processor
    with pytest.raises(ValueError, match="does not run under context parallelism"):
        processor._parallel_config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ulysses_degree=2))


def test_linear_branch_argument_is_validated_and_round_trips_through_repr():
    with_branch = SparseSLAProcessor(linear_branch=True, dense_layers=1)
    assert eval(repr(with_branch), vars(attnproc)) == with_branch
    assert with_branch != SparseSLAProcessor(sparsity=0.9, block_size=(128, 64), dense_steps=0, min_tokens=0)
    with pytest.raises(ValueError, match="linear_branch must be"):
        SparseSLAProcessor(linear_branch="no")
