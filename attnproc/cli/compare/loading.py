"""Loads the pipeline of `attnproc compare` with its LoRAs, and moves or offloads it to the device."""

import argparse
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from attnproc.cli.system import DTYPES, get_default_dtype_name
from attnproc.errors import summarize_error

_INDEX_NAME, _MODULAR_INDEX_NAME = "model_index.json", "modular_model_index.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `load_pipeline` reads."""
    add = parser.add_argument_group("loading").add_argument
    lora_options: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "LORA[:SCALE]"}
    add("--lora", help="LoRA files, directories or Hub names, each with an optional strength", **lora_options)
    add("--lora-2", help="LoRAs for the second transformer of Wan 2.2", **lora_options)
    add("--pipeline", metavar="CLASS", help="another diffusers class to load MODEL with, as WanImageToVideoPipeline")
    add("--dtype", choices=DTYPES, help="default: bf16; fp32 on a CPU and fp16 before Ampere")
    offload_help = "keep idle models in host memory, or with `sequential` idle layers"
    add("--offload", nargs="?", const="model", choices=("model", "sequential"), help=offload_help)


@contextmanager
def convert_errors(subject: str) -> Iterator[None]:
    """Convert any exception to a one-line ValueError about `subject`. Libraries raise many types for invalid files."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{subject}: {summarize_error(error).removeprefix('ValueError: ')}") from None


def load_pipeline(options: argparse.Namespace, device: torch.device) -> Any:
    """Return the pipeline or modular pipeline `options.model` with its LoRAs, ready to run on `device`.

    No code from the checkpoint is executed.

    Raises:
        ValueError: If the model or a LoRA cannot be loaded, or does not support a flag.
    """
    loras = [_parse_lora(text) for text in (*options.lora, *options.lora_2)]
    with convert_errors(f"cannot load {options.model}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")  # Older versions of diffusers ignore `dtype`.
        index, is_modular = _read_index(options.model)
        dtypes = {"default": DTYPES[options.dtype or get_default_dtype_name(device)]}
        if str(index.get("_class_name")).startswith("Wan"):  # diffusers advises fp32 for this VAE.
            dtypes["vae"] = torch.float32
        pipe = (_load_modular_pipeline if is_modular else _load_standard_pipeline)(options, index, dtypes, device)
    _load_loras(pipe, loras, len(options.lora))
    with convert_errors(f"cannot move {options.model} to {device}"):
        if options.offload is None:
            pipe.to(device)
        elif not is_modular:
            getattr(pipe, f"enable_{options.offload}_cpu_offload")(device=device)
    return pipe


def _read_index(model: str) -> tuple[dict[str, Any], bool]:
    """Return the checkpoint's index of components, and whether it has only that of a modular pipeline."""
    path = Path(model)
    if path.is_file():
        raise ValueError(f"it is a file. MODEL must be a directory with a {_INDEX_NAME}, or a name on the Hub.")
    if path.is_dir() and not any((path / name).is_file() for name in (_INDEX_NAME, _MODULAR_INDEX_NAME)):
        raise ValueError(f"the directory has neither a {_INDEX_NAME} nor a {_MODULAR_INDEX_NAME}")
    if not path.is_dir() and not _is_hub_name(model):
        raise ValueError("there is no such directory, and a name on the Hub has the form OWNER/NAME")
    from diffusers import DiffusionPipeline, ModularPipeline

    try:
        return DiffusionPipeline.load_config(model), False
    except OSError as error:
        try:
            return ModularPipeline.load_config(model), True
        except OSError:
            raise error from None


def _is_hub_name(text: str) -> bool:
    """Whether `text` has the form OWNER/NAME, which excludes absolute paths and those that start with a dot."""
    parts = text.split("/")
    return len(parts) == 2 and all(part[:1].isalnum() for part in parts)


def _load_standard_pipeline(
    options: argparse.Namespace, index: dict[str, Any], dtypes: dict[str, torch.dtype], device: torch.device
) -> Any:
    """Load `options.model` as a `DiffusionPipeline`, or as the class that `--pipeline` names."""
    import diffusers

    pipeline_class: Any = getattr(diffusers, options.pipeline or "DiffusionPipeline", None)
    if diffusers.DiffusionPipeline not in getattr(pipeline_class, "__mro__", ()):
        raise ValueError(f"--pipeline: diffusers {diffusers.__version__} has no pipeline class {options.pipeline!r}")
    # diffusers saves a pipeline without some required components, but loads it only if they are passed as None.
    absent_components = {name: None for name, entry in index.items() if entry == [None, None]}
    return pipeline_class.from_pretrained(options.model, torch_dtype=dtypes, **absent_components)


def _load_modular_pipeline(
    options: argparse.Namespace, index: dict[str, Any], dtypes: dict[str, torch.dtype], device: torch.device
) -> Any:
    """Load `options.model` as a `ModularPipeline`. Raises ValueError if one of its components fails to load."""
    from diffusers import ComponentsManager, ModularPipeline

    if options.pipeline or options.offload == "sequential":
        raise ValueError("a modular pipeline supports neither --pipeline nor --offload sequential")
    manager = ComponentsManager() if options.offload else None
    pipe = ModularPipeline.from_pretrained(options.model, components_manager=manager)
    pipe.load_components(torch_dtype=dtypes)
    names = [x for x in pipe.pretrained_component_names if pipe.get_component_spec(x).pretrained_model_name_or_path]
    if missing := [name for name in names if getattr(pipe, name) is None]:  # diffusers only logs these failures.
        raise ValueError(f"its {', '.join(missing)} could not be loaded from the path in {_MODULAR_INDEX_NAME}")
    if manager is not None:
        manager.enable_auto_cpu_offload(device=device)
    return pipe


def _parse_lora(text: str) -> tuple[str, float]:
    """Split "SOURCE[:SCALE]" into a LoRA's source and strength. Raises ValueError if the source cannot exist."""
    source, _, suffix = text.rpartition(":")
    try:
        source, scale = (source, float(suffix)) if source else (text, 1.0)
    except ValueError:  # The colon belongs to the path, as after a drive letter.
        source, scale = text, 1.0
    if not math.isfinite(scale):
        raise ValueError(f"--lora {text}: the strength must be finite")
    if not Path(source).exists() and (source.endswith((".safetensors", ".bin")) or not _is_hub_name(source)):
        raise ValueError(f"--lora {text}: there is no such file or directory")
    return source, scale


def _load_loras(pipe: Any, loras: list[tuple[str, float]], first_transformer_count: int) -> None:
    """Load and activate the (source, strength) pairs. Those after `first_transformer_count` go to `transformer_2`."""
    if not loras:
        return
    if not hasattr(pipe, "load_lora_weights"):
        raise ValueError(f"--lora: {type(pipe).__name__} does not support LoRAs")
    if len(loras) > first_transformer_count and getattr(pipe, "transformer_2", None) is None:
        raise ValueError("--lora-2: this pipeline has no transformer_2")
    scales = {}
    for index, (source, scale) in enumerate(loras):
        name, path = f"lora_{index}", Path(source)
        kwargs: dict[str, Any] = {"load_into_transformer_2": True} if index >= first_transformer_count else {}
        with convert_errors(f"--lora {source}"):
            if path.is_file():
                pipe.load_lora_weights(str(path.parent), weight_name=path.name, adapter_name=name, **kwargs)
            else:
                pipe.load_lora_weights(source, adapter_name=name, **kwargs)
            if not any(name in names for names in pipe.get_list_adapters().values()):  # diffusers only logs this.
                raise ValueError(f"none of its weights matches a layer of this {type(pipe).__name__}")
        scales[name] = scale
    pipe.set_adapters(list(scales), list(scales.values()))
