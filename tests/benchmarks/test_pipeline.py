"""The `pipeline` study, on MiniWan at a tiny grid."""

import json
import subprocess
import sys
from pathlib import Path

import attnproc

ROOT = Path(__file__).parents[2]


def test_documented_command_gives_a_psnr_for_each_prompt(tmp_path):
    attnproc.save(attnproc.Recipe(cache=attnproc.StepCache(interval=2)), tmp_path / "cached.json")
    flags = "pipeline --model miniwan --grid 1 4 4 --steps 6 --prompts 2 --guidance 1 --device cpu"
    files = "--recipe", tmp_path / "cached.json", "--json", tmp_path / "out.json"
    command = [sys.executable, "examples/benchmarks", *flags.split(), *files]
    stdout = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    _, cached = json.loads((tmp_path / "out.json").read_text())["results"]
    assert cached["forwards"] == 4 and len(cached["psnr"]) == 2 and all(10 < x < 80 for x in cached["psnr"])
    assert "MiniWan tolerates step caches" in stdout
