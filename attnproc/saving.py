"""Helpers for writing files: atomic replacement, which keeps the old file if a write fails, and JSON numbers."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path


@contextmanager
def replace_atomically(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix as `path`. Its file replaces `path` unless the block raises."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no directory {target.parent}")
    if target.exists() and not target.is_file():  # A pipe or a terminal holds nothing that could be lost.
        yield Path(path)
        return
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".attnproc") as directory:
        temporary_path = Path(directory, f"temporary{Path(path).suffix}")
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary_path)
        os.replace(temporary_path, target)


def encode_float(value: float | None) -> float | str | None:
    """Return `value`, or "inf", "-inf" or "nan" in its place, because JSON has no such numbers."""
    return value if value is None or math.isfinite(value) else str(value)
