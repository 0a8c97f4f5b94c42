import re

import diffusers
import finetune
import miniwan
import pytest
import torch
from accelerate.state import AcceleratorState

import attnproc
from tests.models.tiny import save_wan_pipeline


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run_finetune(output, *options):
    finetune.main(["--steps", "1", "--updates", "3", "--batch", "1", "--output", str(output), *map(str, options)])
    model = diffusers.WanTransformer3DModel.from_pretrained(output)
    attnproc.load_trained(model, output, 0.95)
    assert all(x.any() for x in model.blocks[0].attn1.processor.parameters())
    return model


def test_miniwan_is_trained_measured_and_saved(tmp_path, capsys):
    model = run_finetune(tmp_path, "--size", 17, 16, 32, "--clips", 2)
    assert re.search(r"VSA.* on 8 unseen clips: [\d.]+ dB before.* dB after 3 updates", capsys.readouterr().out, re.S)
    assert not torch.equal(model.proj_out.weight, miniwan.load().transformer.proj_out.weight)


def test_a_checkpoint_is_trained_on_a_file_of_prompts(tmp_path, capsys):
    save_wan_pipeline(tmp_path / "wan")
    (tmp_path / "prompts.txt").write_text("cat\r\n\r\ncat cat\r\nKätzchen\r\ndog\r\n", "utf-8-sig")
    files = "--checkpoint", tmp_path / "wan", "--prompts", tmp_path / "prompts.txt"
    model = run_finetune(tmp_path / "out", *files, "--method", "sla", "--size", 5, 32, 48, "--clips", 1)
    assert model.blocks[0].attn1.processor.linear_branch and "on 1 unseen clips" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"), [(["--sparsity", "2"], "sparsity"), (["--checkpoint", "."], "--prompts")]
)
def test_invalid_options_exit_with_a_message(options, message, capsys):
    with pytest.raises(SystemExit):
        finetune.main(options)
    assert message in capsys.readouterr().err.splitlines()[-1]
