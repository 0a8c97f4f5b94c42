"""Writes the files of `attnproc compare`, and protects those of earlier runs."""

import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnproc.saving import replace_atomically
from attnproc.tools.compare import STOCK, Comparison
from attnproc.tools.frames import convert_to_image, get_value_range, write_images

REPORT_NAME, SIDE_BY_SIDE_STEM = "report.json", "side-by-side"
_SUFFIXES = (".png", ".mp4", ".webp")


class OutputDirectory:
    """The directory `path`, which receives the results named `result_names`, their side-by-side and the report.

    Raises:
        ValueError: If two of those files would have the same name on a case-insensitive file system.
    """

    def __init__(self, path: Path, result_names: Sequence[str], fps: float) -> None:
        self.path, self.fps, self._stems = path, fps, [*result_names, SIDE_BY_SIDE_STEM]
        self._file_names: dict[str, str] = {}
        if len({stem.casefold() for stem in self._stems}) < len(self._stems):
            raise ValueError(f"--recipe: two of {', '.join(self._stems)} would be saved under one name")

    def check_writable(self, overwrite: bool, input_paths: Sequence[str] = ()) -> None:
        """Raise ValueError unless the files can be written. This creates nothing.

        Args:
            overwrite: Whether existing results may be replaced.
            input_paths: Files that must not be replaced even then.
        """
        ancestor = next(x for x in (self.path, *self.path.absolute().parents) if os.path.lexists(x))
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
            raise ValueError(f"--output: {ancestor} is not a writable directory")
        names = [REPORT_NAME, *(stem + suffix for stem in self._stems for suffix in _SUFFIXES)]
        for file in (self.path / name for name in names if (self.path / name).exists()):
            if any(os.path.exists(x) and file.samefile(x) for x in input_paths):
                raise ValueError(f"--output: {file} is an input of this run. Choose another directory.")
            if not overwrite:
                raise ValueError(f"--output: {file} exists. Choose another directory, or pass --overwrite.")

    def save_results(self, results: Comparison, report: dict[str, Any]) -> None:
        """Write `report` with the measurements of `results`, the results not yet written, and the side-by-side.

        Raises:
            ValueError: If a file cannot be written.
        """
        stock_frames, value_range = results[STOCK].frames, get_value_range(results[STOCK].frames)
        video_suffix = ".mp4" if importlib.util.find_spec("imageio_ffmpeg") else ".webp"
        suffix = ".png" if stock_frames.shape[1] == 1 else video_suffix
        new_names = [name for name in results if name not in self._file_names]
        self._file_names |= {name: name + suffix for name in new_names}
        entries = {name: {"file": self._file_names[name], **values} for name, values in results.to_dict().items()}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with replace_atomically(self.path / REPORT_NAME) as temporary_path:
                temporary_path.write_text(json.dumps(report | {"results": entries}, indent=1, default=repr) + "\n")
            for name in new_names:
                images = [convert_to_image(frame, value_range, frame.shape[-1]) for frame in results[name].frames[0]]
                write_images(images, self.path / self._file_names[name], self.fps)
            if new_names:
                results.save(self.path / (SIDE_BY_SIDE_STEM + suffix), self.fps)
        except OSError as error:
            raise ValueError(f"--output: {error}") from None
