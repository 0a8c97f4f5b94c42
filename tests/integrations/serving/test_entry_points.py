"""The entry points, before an engine selects them. These tests need no engine."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import attnproc_plugins


def test_unselected_plugins_import_neither_attnproc_nor_torch_nor_an_engine():
    script = (
        "import sys, attnproc_plugins as x; x.register_sglang(); x.register_vllm_omni(); "
        "print(sorted(sys.modules.keys() & {'attnproc', 'torch', 'sglang', 'vllm_omni'}))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ATTNPROC_RECIPE"}
    root = Path(attnproc_plugins.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment, text=True) == "[]\n"


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (attnproc_plugins.register_sglang, r"supports sglang 1\.0\.1, but 9\.0 is installed"),
        (attnproc_plugins.register_vllm_omni, r"supports vllm-omni 0\.32\.0rc1, but 9\.0 is installed"),
    ],
)
def test_unknown_engine_version_stops_the_process(monkeypatch, register, message):
    monkeypatch.setenv("ATTNPROC_RECIPE", "balanced")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.0")
    with pytest.raises(SystemExit, match=message):
        register()
