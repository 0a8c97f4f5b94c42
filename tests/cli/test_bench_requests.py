"""`attnproc bench requests`."""

import json

import pytest
from diffusers import WanPipeline

from attnproc.cli.bench import requests
from attnproc.cli.main import main

SMALL = ["--model", "small", "--layers", "2", "--steps", "1", "--size", "1", "64", "64", "--device", "cpu"]


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_each_request_changes_what_its_name_says(monkeypatch):
    pytest.importorskip("peft")
    calls = []

    def record_call(pipe, *, prompt_embeds, height, **kwargs):
        layer = pipe.transformer.blocks[0].attn1.to_q
        scales = {name: layer.scaling[name] for name in getattr(layer, "active_adapters", ())}
        calls.append((height, *prompt_embeds.shape[:2], scales))

    monkeypatch.setattr(WanPipeline, "__call__", record_call)
    times = requests.measure_requests("small", "stock", "cpu", 1, 2, [1, 64, 64])
    assert calls[::2] == calls[1::2]
    assert dict(zip(times, calls[::2], strict=True)) == {
        "first request": (64, 1, 512, {}),
        "new size": (48, 1, 512, {}),
        "new prompt length": (64, 1, 77, {}),
        "batch of 2": (64, 2, 512, {}),
        "first LoRA": (64, 1, 512, {"first": 0.25}),
        "new LoRA strength": (64, 1, 512, {"first": 0.7 * 0.25}),
        "another LoRA": (64, 1, 512, {"second": 0.125}),
    }


def test_a_recipe_runs_twice_on_one_cache_directory_of_its_own(monkeypatch, tmp_path, capsys):
    runs = []
    monkeypatch.setattr(requests, "_run_child", lambda *run: runs.append(run) or {"first request": [len(runs), 0.5]})
    main(["bench", "requests", *SMALL, "--recipe", "fast", "--json", str(tmp_path / "times.json")])
    assert [arguments["recipe"] for arguments, _ in runs] == ["stock", "fast", "fast"]
    assert runs[0][1] != runs[1][1] == runs[2][1] and "+2.50 (0.50)" in capsys.readouterr().out
    assert list(json.loads((tmp_path / "times.json").read_text())["results"])[1:] == ["fast, cold", "fast, warm"]


@pytest.mark.matrix
def test_the_requests_run_in_a_child_process(capsys):
    main(["bench", "requests", *SMALL, "--recipe", "stock"])
    assert "batch of 2" in capsys.readouterr().out
