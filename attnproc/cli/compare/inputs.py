"""Converts the flags of `attnproc compare` to the keyword arguments of a pipeline call."""

import argparse
import ast
import inspect
from contextlib import suppress
from typing import Any

import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor

from attnproc.checks import check_integer, check_number, suggest_name
from attnproc.cli.compare.loading import convert_errors
from attnproc.models.selection import find_denoisers

_CONSTANTS = {"true": True, "false": False, "null": None}
_HINTS = {
    "image": ". Name a pipeline class that takes an image with --pipeline.",
    "num_frames": ". For an image, --size takes HEIGHT WIDTH.",
}


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split "NAME=VALUE". The value is a Python literal, true, false or null, and otherwise a string."""
    name, separator, value = text.partition("=")
    if not (separator and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    with suppress(ValueError, SyntaxError, TypeError):
        return name, ast.literal_eval(value)
    return name, _CONSTANTS.get(value, value)


ASSIGNMENT_FLAG_OPTIONS: dict[str, Any] = {
    "type": parse_assignment, "nargs": "+", "action": "extend", "default": [], "metavar": "NAME=VALUE"
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `read_arguments` reads, and `--seed`."""
    add = parser.add_argument_group("generation", "Each defaults to the pipeline's own value.").add_argument
    add("--prompt", help="the text to generate from")
    add("--negative-prompt", metavar="PROMPT")
    add("--image", nargs="+", action="extend", default=[], metavar="FILE", help="input or reference images")
    add("--size", type=int, nargs="+", metavar="N", help="[FRAMES] HEIGHT WIDTH")
    add("--steps", type=int, help="the number of denoising steps")
    add("--guidance", type=float, help="the guidance scale")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--tensors", metavar="FILE", help="a .safetensors file of tensor arguments, such as prompt_embeds")
    add("--argument", help="other arguments of the pipeline, as in strength=0.6", **ASSIGNMENT_FLAG_OPTIONS)


def read_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Validate the flags and read their files, which needs no model. Return the arguments under diffusers' names.

    Raises:
        ValueError: If a value is invalid, a file cannot be read, or two flags set the same argument.
    """
    if options.size and len(options.size) not in (2, 3):
        raise ValueError(f"--size takes [FRAMES] HEIGHT WIDTH, got {' '.join(map(str, options.size))}")
    size = [check_integer("--size", value, 1, 100_000) for value in options.size or ()]
    images = [_read_image(path) for path in options.image]
    flag_arguments = {
        "prompt": options.prompt,
        "negative_prompt": options.negative_prompt,
        "image": images[0] if len(images) == 1 else images or None,
        "num_inference_steps": None if options.steps is None else check_integer("--steps", options.steps, 1, 10_000),
        "guidance_scale": None if options.guidance is None else check_number("--guidance", options.guidance),
        **dict(zip(("width", "height", "num_frames"), reversed(size), strict=False)),
    }
    arguments = {name: value for name, value in flag_arguments.items() if value is not None}
    with convert_errors(f"--tensors {options.tensors}"):
        tensors = {} if options.tensors is None else load_file(options.tensors)
    for name, value in (*tensors.items(), *options.argument):
        if name in arguments or name == "generator":
            raise ValueError(f"the pipeline's argument {name!r} is set by more than one flag")
        arguments[name] = value
    return arguments


def _read_image(path: str) -> Image.Image:
    """Return the image file as RGB, rotated as its EXIF tag says."""
    with convert_errors(f"--image {path}"), Image.open(path) as image:
        if image.mode.startswith(
            "I;16"
        ):  # The conversion to RGB would clip 16-bit gray values instead of scaling them.
            return ImageOps.exif_transpose(image).point(lambda value: value / 257).convert("RGB")
        return ImageOps.exif_transpose(image).convert("RGB")


def adapt_arguments(pipe: Any, arguments: dict[str, Any], seed: int, device: torch.device) -> dict[str, Any]:
    """Return the result of `read_arguments` as `pipe` takes it, with a seeded generator and an output type.

    Raises:
        ValueError: If `pipe` has no parameter for one of `arguments`, or needs an argument that is missing.
    """
    defaults, pipeline_name = _get_parameter_defaults(pipe), type(pipe).__name__
    arguments = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in arguments.items()}
    # Qwen-Image ignores `guidance_scale`, which defaults to None there.
    if "guidance_scale" in arguments and defaults.get("guidance_scale") is None and "true_cfg_scale" in defaults:
        arguments.setdefault("true_cfg_scale", arguments.pop("guidance_scale"))
    for name in arguments:
        if name not in defaults:
            hint = _HINTS.get(name) or suggest_name(name, defaults)
            raise ValueError(f"{pipeline_name} has no argument {name!r}{hint}")
    if "prompt" in defaults and not arguments.keys() & {"prompt", "prompt_embeds", "image"}:
        raise ValueError(f"{pipeline_name} needs a --prompt")
    text_encoders = [x for name, x in pipe.components.items() if name.startswith("text_encoder")]
    if "prompt" in arguments and text_encoders and all(x is None for x in text_encoders):
        raise ValueError("--prompt: this pipeline was saved without a text encoder. Pass prompt_embeds with --tensors.")
    if defaults.get("image") is inspect.Parameter.empty and "image" not in arguments:
        raise ValueError(f"{pipeline_name} needs an --image")
    has_no_vae = pipe.components.get("vae", True) is None
    implicit = {"generator": torch.Generator().manual_seed(seed), "output_type": "latent" if has_no_vae else "np"}
    return {name: value for name, value in implicit.items() if name in defaults} | arguments


def _get_parameter_defaults(pipe: Any) -> dict[str, Any]:
    """Return the default of each named parameter of a standard or modular pipeline's call."""
    if hasattr(pipe, "default_call_parameters"):
        return {name: default for name, default in pipe.default_call_parameters.items() if name is not None}
    return {name: parameter.default for name, parameter in inspect.signature(pipe.__call__).parameters.items()}


def move_latent_channels(pipe: Any, output: Any) -> Any:
    """Transpose video latents [batch, channels, frames, height, width] to frames first. Other outputs are unchanged."""
    channel_counts = [getattr(x, "config", {}).get("out_channels") for x in find_denoisers(pipe).values()]
    is_channels_first = isinstance(output, Tensor) and output.ndim == 5 and output.shape[1] in channel_counts
    return output.transpose(1, 2) if is_channels_first else output
