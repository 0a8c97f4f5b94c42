"""A write that fails half-way leaves the old file as it was."""

import errno
from pathlib import Path

import pytest
import torch
from PIL import Image

import attnproc
from attnproc.cli.main import main
from attnproc.tools.compare import Comparison, GenerationResult


def save_comparison(path):
    measurements = dict(seconds=1, speedup=1, peak_memory=None, sparse_calls=0, density=None, psnr=0, rounding_psnr=0)
    Comparison(stock=GenerationResult(**measurements, frames=torch.rand(1, 2, 3, 8, 8))).save(path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("clip.gif", save_comparison),
        ("recipe.json", lambda path: attnproc.save("fast", path)),
        ("attnproc_node.py", lambda path: main(["comfyui", str(path.parent)])),
    ],
)
def test_a_full_disk_keeps_the_old_file(name, write, tmp_path, monkeypatch):
    def fail(path):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (directory := tmp_path / "custom_nodes").mkdir()
    write(directory / name)
    old = (directory / name).read_bytes()
    monkeypatch.setattr(Path, "write_text", lambda path, *_, **__: fail(path))
    monkeypatch.setattr(Image.Image, "save", lambda image, path, **_: fail(path))
    with pytest.raises((OSError, SystemExit)):
        write(directory / name)
    assert (directory / name).read_bytes() == old and [x.name for x in directory.iterdir()] == [name]
