"""The command, and what a wheel must hold."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import attnproc
from attnproc.cli.main import main

ROOT = Path(__file__).parents[1]


def read_extra(name):
    tomllib = pytest.importorskip("tomllib")
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][name]


def test_the_command_gives_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"attnproc {attnproc.__version__}\n"


def test_fast_extra_excludes_the_diffusers_that_cannot_import_its_torchao():
    requirements = {x.name: x.specifier for x in map(Requirement, read_extra("fast"))}
    assert "0.36.0" not in requirements["diffusers"] and "0.37.0" in requirements["diffusers"]


def test_every_test_dependency_is_pinned():
    lines = (ROOT / "tests/constraints.txt").read_text().splitlines()
    pinned = {x.name for x in map(Requirement, lines) if str(x.specifier).startswith("==")}
    extras = [name for extra in ("test", "bench", "demo", "fast", "plot", "video") for name in read_extra(extra)]
    assert {"torch", "diffusers", *(Requirement(x).name for x in extras)} - pinned == {"attnproc"}


def test_a_closed_pipe_ends_the_command_quietly(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        with pytest.raises(SystemExit, match="1"):
            main(["info"])


def test_a_wheel_holds_the_licence_the_version_and_every_source(tmp_path):
    for package in ("attnproc", "attnproc_plugins"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {x.relative_to(tmp_path).as_posix() for x in tmp_path.glob("attnproc*/**/*") if x.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    info = f"attnproc-{attnproc.__version__}.dist-info"
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if not name.startswith(info)} == sources
        assert b"Apache License" in wheel.read(f"{info}/licenses/LICENSE")
        assert b"License-Expression: Apache-2.0" in wheel.read(f"{info}/METADATA")
