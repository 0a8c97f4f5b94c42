"""`load_trained`: key formats, sources, and checkpoints that do not fit the model."""

import json
import re

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file
from torch import nn

import attnproc
from attnproc import SparseSLAProcessor, SparseVSAProcessor
from tests.models import tiny
from tests.models.tiny import build_wan_pipeline, generate
from tests.trained.cases import KEY_FORMATS, SLA, VSA, make_checkpoint

STEM, CONFIG_NAME = "diffusion_pytorch_model", "fastvideo_inference.json"
GATE = "blocks.1.to_gate_compress.weight"
pytestmark = pytest.mark.filterwarnings("error:attnproc")


@pytest.fixture
def model():
    return tiny.build_wan().model


def assert_branch_state(model, state):
    actual = [x for name, x in model.state_dict().items() if ".processor." in name]
    torch.testing.assert_close(actual, list(state.values()), rtol=0, atol=0)


def write_checkpoint(directory, state, shards=1):
    """Write `state` in diffusers' directory format."""
    directory.mkdir(parents=True, exist_ok=True)
    if shards == 1:
        return save_file(state, directory / f"{STEM}.safetensors")
    files = {key: f"{STEM}-{index % shards}.safetensors" for index, key in enumerate(state)}
    for name in set(files.values()):
        save_file({key: x for key, x in state.items() if files[key] == name}, directory / name)
    files["unrelated.weight"] = f"{STEM}-absent.safetensors"
    (directory / f"{STEM}.safetensors.index.json").write_text(json.dumps({"weight_map": files}), "utf-8-sig")


@pytest.mark.parametrize("prefix", ["", "net.", "model._orig_mod."])
@pytest.mark.parametrize("key_format", KEY_FORMATS)
def test_each_published_key_format_loads(model, key_format, prefix):
    state = make_checkpoint(key_format)
    attnproc.load_trained(model, {prefix + key: x for key, x in reversed(state.items())})
    assert_branch_state(model, state)
    expected_processor = (
        SparseVSAProcessor(sparsity=0.8) if key_format == VSA else SparseSLAProcessor(linear_branch=True, sparsity=0.9)
    )
    assert {name: row.processor for name, row in attnproc.report(model).items()} == {
        f"blocks.{block}.attn1": expected_processor for block in (0, 1)
    }
    for weight in model.parameters():
        weight.data.zero_()
    torch.testing.assert_close(state, make_checkpoint(key_format))


def test_block_1_does_not_match_the_keys_of_block_11():
    model, state = tiny.build_wan(num_layers=12).model, make_checkpoint(SLA, blocks=12)
    attnproc.load_trained(model, state)
    assert_branch_state(model, state)


@pytest.mark.parametrize(
    "source", ["one", f"one/{STEM}.safetensors", "shards", "pipeline", "nested.pth", "old/x.pt", "old"]
)
def test_each_file_and_directory_format_loads(model, source, tmp_path):
    state = make_checkpoint(VSA)
    write_checkpoint(tmp_path / "one", state)
    write_checkpoint(tmp_path / "shards", state, 3)
    write_checkpoint(tmp_path / "pipeline" / "transformer", state, 2)
    torch.save({"step": 7, "state_dict": state}, tmp_path / "nested.pth")
    (tmp_path / "old").mkdir()
    torch.save(state, tmp_path / "old" / "x.pt", _use_new_zipfile_serialization=False)
    attnproc.load_trained(model, str(tmp_path / source))
    assert_branch_state(model, state)


def test_hub_name_loads_with_or_without_a_subpath(model, tmp_path, monkeypatch):
    """The repository is read offline, from the Hub's local cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--someone--wan", "0" * 40
    write_checkpoint(repository / "snapshots" / commit / "transformer", make_checkpoint(VSA), 2)
    torch.save(make_checkpoint(VSA, seed=1), repository / "snapshots" / commit / "other.pth")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    attnproc.load_trained(model, "someone/wan")
    assert_branch_state(model, make_checkpoint(VSA))
    attnproc.load_trained(model, "someone/wan/other.pth")
    assert_branch_state(model, make_checkpoint(VSA, seed=1))
    for name in ("someone/else", "someone/wan/absent.pth", "./someone/wan"):
        with pytest.raises(FileNotFoundError, match=name):
            attnproc.load_trained(model, name)


def test_each_of_two_transformers_gets_its_own_checkpoint(tmp_path):
    pipe, states = (
        build_wan_pipeline(two=True),
        {"transformer": make_checkpoint(SLA), "transformer_2": make_checkpoint(SLA, seed=1)},
    )
    with pytest.raises(ValueError, match="need a checkpoint each"):
        attnproc.load_trained(pipe, states["transformer"])
    write_checkpoint(tmp_path / "transformer", states["transformer"])
    write_checkpoint(tmp_path / "transformer_2", make_checkpoint(SLA, blocks=1))
    with pytest.raises(ValueError, match="Keys missing"):
        attnproc.load_trained(pipe, tmp_path)
    assert not attnproc.report(pipe)
    with pytest.raises(ValueError, match="has two transformers"):
        attnproc.load_trained(pipe.transformer_2, tmp_path)
    write_checkpoint(tmp_path / "transformer_2", states["transformer_2"])
    attnproc.load_trained(pipe, tmp_path)
    generate(pipe, 4)
    assert all(row.sparse_calls and not row.dense_calls for row in attnproc.report(pipe).values())
    for name, state in states.items():
        assert_branch_state(getattr(pipe, name), state)


def test_arguments_update_the_current_processor_settings(model):
    attnproc.apply(model, SparseVSAProcessor(sparsity=0.5, precision="full"))
    attnproc.load_trained(model, make_checkpoint(VSA), dense_layers=1)
    assert model.blocks[0].attn1.processor == SparseVSAProcessor(sparsity=0.5, precision="full", dense_layers=1)
    attnproc.remove(model, trained=True)
    attnproc.load_trained(model, make_checkpoint(VSA), 0.6, layers=[0])
    assert [row.processor for row in attnproc.report(model).values()] == [SparseVSAProcessor(sparsity=0.6)]


@pytest.mark.parametrize("source", ["", "transformer", f"transformer/{STEM}.safetensors"])
def test_inference_config_gives_the_default_sparsity(model, source, tmp_path):
    write_checkpoint(tmp_path / "transformer", make_checkpoint(VSA))
    (tmp_path / CONFIG_NAME).write_text(json.dumps({"vsa_sparsity": 0.7, "vsa_tile_size": 64, "task": "t2av"}))
    for argument, expected in ((None, 0.7), (0.5, 0.5), (None, 0.7)):
        attnproc.load_trained(model, tmp_path / source, argument)
        assert model.blocks[0].attn1.processor == SparseVSAProcessor(sparsity=expected)


@pytest.mark.parametrize(
    ("config_text", "message"),
    [
        ('{"vsa_tile_size": 128}', "has vsa_tile_size=128"),
        ('{"vsa_tile_size": 64, "vsa_ref_keep_rate": 0.1}', "has vsa_ref_keep_rate=0.1"),
        ('{"vsa_sparsity": "high"}', "sparsity"),
        ("[0.9]", "is not a JSON object"),
        ('{"vsa_spa', "is not a JSON object"),
    ],
)
def test_invalid_or_unsupported_inference_config_raises(model, config_text, message, tmp_path):
    write_checkpoint(tmp_path / "transformer", make_checkpoint(VSA))
    (tmp_path / CONFIG_NAME).write_text(config_text)
    with pytest.raises(ValueError, match=message):
        attnproc.load_trained(model, tmp_path)
    assert not attnproc.report(model)


@pytest.mark.parametrize("subpath", ["", "/transformer", f"/transformer/{STEM}.safetensors"])
def test_inference_config_is_downloaded_with_the_weights(model, subpath, tmp_path, monkeypatch):
    def download(name, allow_patterns):
        write_checkpoint(tmp_path / "transformer", make_checkpoint(VSA))
        for file in filter_repo_objects([CONFIG_NAME], allow_patterns=allow_patterns):
            (tmp_path / file).write_text('{"vsa_sparsity": 0.7}')
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    attnproc.load_trained(model, f"someone/model{subpath}")
    assert model.blocks[0].attn1.processor == SparseVSAProcessor(sparsity=0.7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({GATE: None}, f"Keys missing: {GATE}."),
        ({GATE: torch.zeros(32, 16)}, f"Keys with invalid tensors: {GATE} (shape [32, 16], expected [32, 32])."),
        ({GATE: torch.zeros(32, 32, dtype=torch.int8)}, f"{GATE} (quantized to torch.int8)"),
        ({GATE: torch.full((32, 32), torch.nan)}, f"{GATE} (not finite"),
        ({GATE: torch.empty(32, 32, device="meta")}, f"{GATE} (on the meta device"),
        ({f"ema.{GATE}": torch.zeros(32, 32)}, f"Keys duplicated: {GATE} and ema.{GATE}."),
        ({"blocks.2.to_gate_compress.bias": torch.zeros(32)}, "Keys unexpected: blocks.2.to_gate_compress.bias."),
        (make_checkpoint(SLA), "has both VSA's"),
        (dict.fromkeys(make_checkpoint(VSA)), "has neither VSA's"),
    ],
)
@pytest.mark.parametrize("has_weights", [False, True])
def test_invalid_keys_are_listed_and_the_model_is_unchanged(model, change, message, has_weights):
    if has_weights:
        attnproc.load_trained(model, make_checkpoint(VSA, seed=1))
    processors, before = model.attn_processors, {key: x.clone() for key, x in model.state_dict().items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        attnproc.load_trained(model, make_checkpoint(VSA) | change, 0.5)
    assert all(x is processors[name] for name, x in model.attn_processors.items())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class CodePayload:
    def __reduce__(self):
        return pytest.fail, ("code in a checkpoint ran",)


def test_invalid_files_raise_without_running_code(model, tmp_path):
    torch.save(make_checkpoint(VSA) | {"extra": CodePayload()}, tmp_path / "code.pt")
    write_checkpoint(tmp_path, make_checkpoint(VSA))
    valid_file = tmp_path / f"{STEM}.safetensors"
    (tmp_path / "short.safetensors").write_bytes(valid_file.read_bytes()[:-9])
    (tmp_path / "pointer.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "stale.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(make_checkpoint(SLA), valid_file.name)})
    )
    messages = dict.fromkeys(
        ("code.pt", "short.safetensors", "pointer.pth"), "corrupt, or contains objects other than weights"
    )
    for name, message in (
        messages | {"config.json": "is not a shard index", "stale.json": "the index lists it there"}
    ).items():
        with pytest.raises(ValueError, match=message):
            attnproc.load_trained(model, tmp_path / name)
    assert not attnproc.report(model)


def test_a_checkpoint_of_another_model_gets_a_warning(model):
    query_weight = model.blocks[0].attn1.to_q.weight.detach()
    attnproc.load_trained(model, make_checkpoint(SLA) | {"blocks.0.self_attn.q.weight": query_weight.bfloat16()})
    with pytest.warns(UserWarning, match="differs from the model's"):
        attnproc.load_trained(model, make_checkpoint(SLA) | {"blocks.0.self_attn.q.weight": query_weight + 1e-3})


def test_the_base_checkpoint_loads_under_a_lora_on_every_linear_layer(model):
    peft = pytest.importorskip("peft")
    attnproc.load_trained(model, make_checkpoint(VSA, seed=1))
    model.add_adapter(
        peft.LoraConfig(r=2, target_modules=[x for x, y in model.named_modules() if type(y) is nn.Linear])
    )
    state = make_checkpoint(VSA)
    for source in (state, model.state_dict()):
        attnproc.load_trained(model, source, sparsity=0.5)
        assert torch.equal(model.blocks[1].attn1.processor.branch.to_gate_compress.base_layer.weight, state[GATE])


def test_model_with_meta_weights_raises_with_the_cause(model, tmp_path):
    model.save_pretrained(tmp_path)
    fastvideo_state = {re.sub(r"attn1\.to_", "to_", key): x for key, x in model.state_dict().items()}
    save_file(fastvideo_state | make_checkpoint("converted"), tmp_path / f"{STEM}.safetensors")
    with pytest.raises(ValueError, match=r"never loaded.*FastVideo's own names, such as blocks.0.to_q.weight"):
        attnproc.load_trained(type(model).from_pretrained(tmp_path), tmp_path)


@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.6, 0.99])
def test_truncated_file_raises_with_its_name(model, tmp_path, fraction):
    torch.save(make_checkpoint(VSA), file := tmp_path / "gates.pt")
    file.write_bytes(file.read_bytes()[: int(fraction * file.stat().st_size)])
    with pytest.raises(ValueError, match=r"gates\.pt is corrupt"):
        attnproc.load_trained(model, file)
