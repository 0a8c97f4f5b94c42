"""VSA on MiniMax-H3, whose video follows text, key frames and audio in one sequence."""

import copy
import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

import attnproc
from attnproc import SparseVSAProcessor, TokenLayout
from attnproc.models.families import FAMILIES
from tests.matrix import mark_matrix_rows
from tests.models import zoo
from tests.models.tiny import TEXT_LENGTH, VIDEO_GRID
from tests.processors import pipelines
from tests.reference import randn
from tests.trained.cases import SingleLayerModel, make_video, sample_elements
from tests.trained.test_values import compute_with_gradients

pytestmark = pytest.mark.filterwarnings("error:attnproc")
SEGMENT_LENGTHS = (TEXT_LENGTH, 2 * zoo.FRAME_LENGTH, 70)  # Those of zoo.build_minimax_h3.


def compute_reference(q, k, v, gate, segment_lengths, grid, sparsity):
    """Tensors are [batch, num_heads, seq_len, head_dim]. The segments are text, key frames and audio."""
    names = [(kind, index // 64, 0, 0) for kind, count in enumerate(segment_lengths) for index in range(count)]
    names += [(3, *cell) for cell in (torch.cartesian_prod(*map(torch.arange, grid)) // 4).tolist()]
    names, tile = torch.tensor(names, device=q.device).unique(dim=0, return_inverse=True)
    members, is_video, scale = F.one_hot(tile).T.to(q), names[:, 0] == 3, q.shape[3] ** -0.5
    means = members / members.sum(1, keepdim=True)
    scores = (means @ q) @ (means @ k).mT * scale
    best = scores.masked_fill(~is_video, -torch.inf).topk(max(math.ceil((1 - sparsity) * int(is_video.sum())), 1))
    kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best.indices, True) | ~is_video | ~is_video[:, None]
    sparse = (q @ k.mT * scale).masked_fill(~kept[:, :, tile][..., tile], -torch.inf).softmax(-1) @ v
    return sparse + gate * (scores.softmax(-1) @ (means @ v))[:, :, tile]


def make_gate_weight(outputs, inputs, seed=10):
    return randn(outputs, inputs, seed=seed, dtype=torch.float32) * 2 / inputs**0.5


class PackedSequenceModel(SingleLayerModel):
    """One layer that takes MiniMax-H3's inputs."""

    def forward(self, hidden_states, audio_hidden_states, encoder_hidden_states, position_ids):
        key_frames, video = hidden_states.tensor_split([int((position_ids[:, 0] == -2).sum())], 1)
        return self.layer(torch.cat([encoder_hidden_states, key_frames, audio_hidden_states, video], 1), None)


FAMILIES[PackedSequenceModel] = replace(FAMILIES["MiniMaxH3Transformer3DModel"], layers=None)


def make_sequence(segment_lengths, grid, width=32, batch=1):
    """Give each segment a different mean, so that a tile that mixes two segments changes the output."""
    others = [
        make_video((1, 1, 1 + count), width, batch, seed)[:, 0, 0, 1:] for seed, count in enumerate(segment_lengths, 1)
    ]
    others = [x + randn(width, seed=seed, dtype=x.dtype) for seed, x in enumerate(others, 20)]
    return torch.cat([*others, make_video(grid, width, batch).flatten(1, 3)], 1)


def run_attnproc(model, x, weight, segment_lengths, grid, sparsity):
    """Return the output, and the gradients of the input and the weight."""
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    attnproc.load_trained(model, {"blocks.0.attn.to_gate_compress.weight": weight}, sparsity)
    text, key_frames, audio, video = x.split([*segment_lengths, math.prod(grid)], 1)
    ids = [torch.full((count, 3), -1 - kind) for kind, count in enumerate(segment_lengths)]
    ids = torch.cat([*ids, torch.cartesian_prod(*map(torch.arange, grid))])
    out = model(torch.cat([key_frames, video], 1), audio, text, ids)
    assert attnproc.report(model)["blocks.0.self_attn"].sparse_calls == 1
    return compute_with_gradients(out, x, *model.layer.processor.parameters())


def run_reference(model, x, weight, segment_lengths, grid, sparsity, dtype=torch.float64):
    x, weight = (each.to(x.device, dtype, copy=True).requires_grad_() for each in (x, weight))
    q, k, v = copy.deepcopy(model.layer).to(dtype).project(x)
    gate = F.linear(x, weight).unflatten(2, (q.shape[1], -1)).transpose(1, 2)
    return compute_with_gradients(
        compute_reference(q, k, v, gate, segment_lengths, grid, sparsity).transpose(1, 2).flatten(2), x, weight
    )


def assert_all_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        torch.testing.assert_close(x.double(), y.double(), rtol=0, atol=1e-5 * y.abs().max().item())


@given(
    segment_lengths=st.tuples(*[st.sampled_from([0, 1, 37, 64, 130])] * 3),
    grid=st.tuples(st.integers(1, 6), st.integers(2, 9), st.integers(2, 13)),
    sparsity=st.sampled_from([0, 0.5, 0.7, 0.99]),
)
@example(segment_lengths=(64, 0, 128), grid=(4, 8, 8), sparsity=0.5)
@example(segment_lengths=(3, 0, 61), grid=(4, 8, 8), sparsity=0.5)
def test_output_and_gradients_match_the_float64_reference(segment_lengths, grid, sparsity):
    case = (
        PackedSequenceModel(),
        make_sequence(segment_lengths, grid, batch=2),
        make_gate_weight(32, 32),
        segment_lengths,
        grid,
        sparsity,
    )
    assert_all_close(run_attnproc(*case), run_reference(*case))


def test_output_and_gradients_match_the_original_code():
    """makers.md gives the source of the stored values."""
    stored = json.loads(Path(__file__).with_name("makers.json").read_bytes())["FastVideo, MiniMax-H3"]
    segment_lengths, grid = (70, 126, 150), (5, 9, 14)
    actual = run_attnproc(
        PackedSequenceModel(2, 64),
        make_sequence(segment_lengths, grid, 128),
        make_gate_weight(128, 128),
        segment_lengths,
        grid,
        0.9,
    )
    for name, x in zip(("output", "input_gradient", "weight_gradient"), actual, strict=True):
        torch.testing.assert_close(sample_elements(x), torch.tensor(stored[name]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_16_bit_error_is_within_twice_that_of_pytorch(device):
    model, segment_lengths, grid, dtype = PackedSequenceModel(2, 128), (70, 66, 30), (5, 6, 11), torch.bfloat16
    for shift, weight in enumerate(model.parameters()):  # Permutations are exact, so all dtypes keep the same blocks.
        weight.data = torch.eye(256).roll(shift, 0)
    x, weight = make_sequence(segment_lengths, grid, 256).to(device, dtype), make_gate_weight(256, 256).to(dtype)
    case = model.to(device, dtype), x, weight, segment_lengths, grid, 0.6
    for actual, baseline, expected in zip(
        run_attnproc(*case), run_reference(*case, dtype=dtype), run_reference(*case), strict=True
    ):
        rounding_error = torch.finfo(dtype).eps * expected.abs().max()
        assert (actual - expected).abs().max() <= max(2 * (baseline - expected).abs().max(), rounding_error)


def make_gate_state(model):
    return {
        f"transformer_blocks.{index}.attn.to_gate_compress.weight": make_gate_weight(
            *block.attn.to_q.weight.shape, index
        )
        for index, block in enumerate(model.transformer_blocks)
    }


def patch_reference_attention(model, segment_lengths, grid, sparsity, monkeypatch):
    """Replace a stock model's attention with `compute_reference`, and return the gates' weights."""
    module, pending_gates = sys.modules[type(model).__module__], []
    stock = module.dispatch_attention_fn
    weights = [x.to(model.dtype).requires_grad_() for x in make_gate_state(model).values()]
    for block, weight in zip(model.transformer_blocks, weights, strict=True):
        block.attn.register_forward_pre_hook(
            lambda _, args, weight=weight: pending_gates.append(F.linear(args[0], weight))
        )

    def attend(q, k, v, **options):
        if not pending_gates:
            return stock(q, k, v, **options)
        tensors = (x.transpose(1, 2).double() for x in (q, k, v, pending_gates.pop().view_as(q)))
        return compute_reference(*tensors, segment_lengths, grid, sparsity).transpose(1, 2).to(q.dtype)

    monkeypatch.setattr(module, "dispatch_attention_fn", attend)
    return weights


def compute_gradients(case, weights):
    """Return both outputs, and the gradients of the text, the first query projection and the gates."""
    text, model = case.inputs["encoder_hidden_states"].clone().requires_grad_(), case.model
    out = torch.cat([x.flatten() for x in model(**case.inputs | {"encoder_hidden_states": text}, return_dict=False)])
    return compute_with_gradients(out, text, model.transformer_blocks[0].attn.to_q.weight, *weights)


@pytest.mark.parametrize("mode", ["eager", "checkpointed", "compiled blocks", "compiled whole"])
def test_model_output_and_gradients_match_the_reference(mode, monkeypatch):
    case = zoo.build_minimax_h3()
    reference_model = copy.deepcopy(case)
    with monkeypatch.context() as patch:
        expected = compute_gradients(
            reference_model, patch_reference_attention(reference_model.model, SEGMENT_LENGTHS, VIDEO_GRID, 0.7, patch)
        )
    attnproc.load_trained(case.model, case.model.state_dict() | make_gate_state(case.model), 0.7)
    weights = [x for name, x in case.model.named_parameters() if ".processor." in name]
    torch.compiler.reset()
    if mode == "checkpointed":
        case.model.enable_gradient_checkpointing()
    elif mode == "compiled blocks":
        case.model.compile_repeated_blocks(fullgraph=True, backend="eager")
    elif mode == "compiled whole":
        case.model = torch.compile(case.model, fullgraph=True, backend="eager")
    assert_all_close(compute_gradients(case, weights), expected)
    calls = {name: row.sparse_calls for name, row in attnproc.report(case.model).items()}
    assert calls == {f"transformer_blocks.{index}.attn": 1 for index in (0, 1)}


def test_changing_segment_lengths_does_not_recompile(monkeypatch):
    case, compiler = zoo.build_minimax_h3(), CompileCounterWithBackend("eager")
    other = {  # The first key frame's rows have become text.
        "encoder_hidden_states": torch.randn(2, TEXT_LENGTH + zoo.FRAME_LENGTH, 8),
        "hidden_states": case.inputs["hidden_states"][:, zoo.FRAME_LENGTH :],
        "text_indices": torch.arange(TEXT_LENGTH + zoo.FRAME_LENGTH),
        "video_indices": case.inputs["video_indices"][zoo.FRAME_LENGTH :],
    }
    with monkeypatch.context() as patch:
        patch_reference_attention(
            reference_model := copy.deepcopy(case.model),
            (TEXT_LENGTH + zoo.FRAME_LENGTH, zoo.FRAME_LENGTH, 70),
            VIDEO_GRID,
            0.7,
            patch,
        )
        expected = case(reference_model, **other)
    attnproc.load_trained(case.model, make_gate_state(case.model), 0.7)
    torch.compiler.reset()
    for block in case.model.transformer_blocks:
        block.compile(fullgraph=True, backend=compiler)
    case()
    assert_all_close([case(**other)], [expected])
    assert compiler.frame_count == 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("workflow", "key_frames"), [("fl2va", 4), *mark_matrix_rows(("t2va", 0), ("ref2va", 4))])
def test_pipeline_output_matches_the_reference(workflow, key_frames, compiled, monkeypatch, tmp_path):
    pipeline_case = pipelines.build_minimax_h3(workflow)
    name = "transformer_ref" if workflow == "ref2va" else "transformer"
    model = getattr(pipeline_case.pipe, name)

    def generate():
        return pipeline_case(generator=torch.Generator().manual_seed(0), output=["latents", "audio_latents"]).values()

    pipeline_case.pipe.update_components(**{name: (reference_model := copy.deepcopy(model))})
    with monkeypatch.context() as patch:
        patch_reference_attention(reference_model, (TEXT_LENGTH, key_frames, 414), (37, 2, 2), 0.8, patch)
        expected = generate()
    pipeline_case.pipe.update_components(**{name: model})
    (tmp_path / name).mkdir()
    torch.save(model.state_dict() | make_gate_state(model), tmp_path / name / "model.pt")
    (tmp_path / "fastvideo_inference.json").write_text(json.dumps({"vsa_sparsity": 0.8, "vsa_tile_size": 64}))
    attnproc.load_trained(pipeline_case.pipe, tmp_path)
    if compiled:
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert_all_close(generate(), expected)
    assert {(row.sparse_calls, row.dense_calls) for row in attnproc.report(pipeline_case.pipe).values()} == {
        (pipelines.NUM_STEPS, 0)
    }


def test_dense_layers_add_the_branch_too(monkeypatch):
    case = zoo.build_minimax_h3()
    with monkeypatch.context() as patch:
        patch_reference_attention(reference_model := copy.deepcopy(case.model), SEGMENT_LENGTHS, VIDEO_GRID, 0, patch)
        expected = case(reference_model)
    attnproc.load_trained(case.model, make_gate_state(case.model), 0, dense_layers=1)
    assert_all_close([case()], [expected])
    assert attnproc.report(case.model)["transformer_blocks.0.attn"].dense_calls == 1


def test_gates_have_fastvideos_shapes_and_survive_saving(tmp_path):
    case = zoo.build_minimax_h3()
    stock, state, reloaded = case(), make_gate_state(case.model), copy.deepcopy(case.model)
    case.model.set_attn_processor(SparseVSAProcessor(sparsity=0))
    new = {
        name.replace(".processor.branch", ""): x.shape for name, x in case.model.state_dict().items() if "gate" in name
    }
    assert new == {name: x.shape for name, x in state.items()}
    torch.testing.assert_close(case(), stock)
    attnproc.remove(case.model, trained=True)
    attnproc.load_trained(case.model, state, 0.7)
    case.model.save_pretrained(tmp_path)
    attnproc.load_trained(reloaded, tmp_path, 0.7)
    assert torch.equal(case(reloaded), case()) and not torch.allclose(case(), stock, atol=1e-3)


def test_default_sparsity_warns_without_an_inference_config():
    model = zoo.build_minimax_h3().model
    with pytest.warns(UserWarning, match="does not say at which sparsity"):
        attnproc.load_trained(model, make_gate_state(model))
    assert model.transformer_blocks[0].attn.processor == SparseVSAProcessor(sparsity=0.9)


def test_mismatched_checkpoints_models_and_layouts_raise():
    case, image = zoo.build_minimax_h3(), zoo.build_minimax_h3_image().model
    state = make_gate_state(case.model)
    with pytest.raises(ValueError, match=r"Keys missing: transformer_blocks.1.attn.to_gate_compress.weight\."):
        attnproc.load_trained(case.model, dict(list(state.items())[:1]), 0.9)
    with pytest.raises(ValueError, match="Keys unexpected"):
        attnproc.load_trained(case.model, state | {next(iter(state)).replace("weight", "bias"): torch.ones(32)}, 0.9)
    with pytest.raises(ValueError, match="VSA is not defined for MiniMaxH3Image"):
        attnproc.load_trained(image, make_gate_state(image), 0.9)
    attnproc.load_trained(case.model, state, 0.9)
    with pytest.raises(ValueError, match="VSA needs a known grid"):  # A layout has no segment lengths.
        for _ in attnproc.steps(case.model, [0.5], TokenLayout(VIDEO_GRID, sum(SEGMENT_LENGTHS))):
            case()
