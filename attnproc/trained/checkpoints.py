"""Locates a checkpoint and lists its tensors, which are read from disk only on demand."""

import functools
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.errors import summarize_error

LazyTensors = dict[str, Callable[[], Tensor]]
"""For each key of a checkpoint, a function that reads its tensor."""

_FILE_STEM = "diffusion_pytorch_model"
FASTVIDEO_CONFIG_NAME = "fastvideo_inference.json"
_WEIGHT_GLOBS = ("*.safetensors", "*.pt", "*.pth", "*.bin", "*.ckpt")
# In a directory, the first group of globs that has a match selects the checkpoint.
_CHECKPOINT_GLOBS = (
    (f"{_FILE_STEM}.safetensors.index.json",),
    (f"{_FILE_STEM}.safetensors",),
    ("*.index.json",),
    _WEIGHT_GLOBS,
)


class Checkpoint(NamedTuple):
    """A checkpoint's tensors, and the contents of FastVideo's inference config beside it, or {} without one."""

    tensors: LazyTensors
    inference_config: dict[str, Any]


def open_checkpoints(components: list[str], source: Any) -> dict[str, Checkpoint]:
    """Open one checkpoint for each of a pipeline's denoisers. `components` is [""] for a model without a pipeline.

    Raises:
        FileNotFoundError: `source` is neither a local path nor a Hub repository with a checkpoint.
        ValueError: `source` is unreadable, or does not give exactly one checkpoint for each component.
    """
    if not isinstance(source, Mapping | str | PathLike):
        raise ValueError(f"source must be a state dict, a file, a directory or a Hub name, got {type(source).__name__}")
    path = None if isinstance(source, Mapping) else _resolve_source(source, components)
    if path is not None and components == [""] and (path / "transformer").is_dir():
        if (path / "transformer_2").is_dir():
            raise ValueError(f"{source} has two transformers: pass the pipeline, or name the one for this model")
        path = path / "transformer"
    if path is not None and all((path / name).is_dir() for name in components):
        return {name: _open_checkpoint(path / name) for name in components}
    if len(components) > 1:
        raise ValueError(
            f"the pipeline has {' and '.join(components)}, which need a checkpoint each. Pass a directory or Hub name "
            f"with a subdirectory for each, or load them separately, as in load_trained(pipe.{components[-1]}, ...)."
        )
    return {
        components[0]: Checkpoint(dict(_flatten_state_dict(source)), {}) if path is None else _open_checkpoint(path)
    }


def _resolve_source(source: str | PathLike[str], components: list[str]) -> Path:
    """Return the local path of `source`. If it is a Hub name, "owner/name[/subpath]", download it first."""
    if (path := Path(source).expanduser()).exists() and source != "":
        return path
    if not isinstance(source, str) or path.is_absolute() or source.startswith((".", "~")) or "/" not in source:
        raise FileNotFoundError(f"source={source!r} is not an existing file or directory")
    from huggingface_hub import snapshot_download

    owner, name, *subpath = source.split("/")
    directories = {"", *(components if components != [""] else ["transformer", "transformer_2"])}
    files = (f"{_FILE_STEM}.safetensors*", f"{_FILE_STEM}-*.safetensors")
    patterns = ["/".join(filter(None, [*subpath, directory, file])) for directory in directories for file in files]
    patterns += ["/".join([*subpath[:depth], FASTVIDEO_CONFIG_NAME]) for depth in range(len(subpath) + 1)]
    try:
        path = Path(snapshot_download(f"{owner}/{name}", allow_patterns=["/".join(subpath), *patterns]), *subpath)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source!r} is not a local path, and the Hub download failed: {summarize_error(error)}"
        ) from error
    if not (path.is_file() or any(path.rglob(f"{_FILE_STEM}*"))):
        raise FileNotFoundError(
            f'the Hub has no {_FILE_STEM} at {source!r}; name a file, as in "{owner}/{name}/model.pth"'
        )
    return path


def _open_checkpoint(path: Path) -> Checkpoint:
    """Open the checkpoint at `path`, and read FastVideo's config if it is next to a `transformer*` directory."""
    file = _find_checkpoint_file(path)
    directory = file.absolute().parent
    if (
        not directory.name.startswith("transformer")
        or not (config_path := directory.parent / FASTVIDEO_CONFIG_NAME).is_file()
    ):
        return Checkpoint(_open_file_or_index(file), {})
    try:
        inference_config = {**json.loads(config_path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{config_path} is not a JSON object ({summarize_error(error)})") from None
    return Checkpoint(_open_file_or_index(file), inference_config)


def _find_checkpoint_file(path: Path) -> Path:
    """Return `path` if it is not a directory, or else the only checkpoint file or shard index in it."""
    if not path.is_dir():
        return path
    for globs in _CHECKPOINT_GLOBS:
        matches = sorted(x for glob in globs for x in path.glob(glob) if not x.name.startswith("."))
        if len(matches) > 1:
            raise ValueError(f"{path} has several checkpoints; name one of {', '.join(x.name for x in matches)}")
        if matches:
            return matches[0]
    raise FileNotFoundError(f"{path} has no checkpoint")


def _open_file_or_index(file: Path) -> LazyTensors:
    """Open a weights file, or a JSON shard index whose shards are opened on first use."""
    if file.suffix.lower() != ".json":
        return _open_weights(file)
    try:
        shards = {key: file.parent / name for key, name in json.loads(file.read_bytes())["weight_map"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f'{file} is not a shard index with a "weight_map" from keys to files ({summarize_error(error)})'
        ) from None
    open_shard = functools.cache(_open_weights)

    def read_tensor(key: str) -> Tensor:
        """Read the tensor `key` from the shard that the index names, or raise ValueError if it is not there."""
        if key not in open_shard(shards[key]):
            raise ValueError(f"{key} is not in {shards[key]}, although the index lists it there")
        return open_shard(shards[key])[key]()

    return {key: functools.partial(read_tensor, key) for key in shards}


def _open_weights(file: Path) -> LazyTensors:
    """Open a safetensors file, or a `torch.save` file with `weights_only=True`."""
    from safetensors import SafetensorError, safe_open

    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist")
    try:
        if file.suffix.lower() in (".safetensors", ".sft"):
            handle = safe_open(file, "pt")
            return {key: functools.partial(handle.get_tensor, key) for key in handle.keys()}  # noqa: SIM118
        return dict(_flatten_state_dict(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))))
    except PermissionError:
        raise
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise ValueError(f"{file} is corrupt, or contains objects other than weights, which are not loaded") from error


def _flatten_state_dict(state: object, prefix: str = "") -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Yield each tensor's dotted key and reader. Trainers nest weights under keys such as "state_dict"."""
    if isinstance(state, Tensor):
        yield prefix, state.detach
    elif isinstance(state, Mapping):
        for key, value in state.items():
            yield from _flatten_state_dict(value, f"{prefix}.{key}".lstrip("."))
