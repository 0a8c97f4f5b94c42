"""Loads a released pipeline and the user's prompts for the studies."""

import argparse
from typing import Any

import torch

from attnproc.cli.bench.prompts import PromptSet, add_size_arguments
from attnproc.cli.bench.shapes import get_compute_dtype


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags `--checkpoint`, `--prompt`, `--size` and `--offload`."""
    add_size_arguments(parser)
    add = parser.add_argument_group("a text-to-video or text-to-image pipeline").add_argument
    add("--checkpoint", help="its name on the Hugging Face Hub, or its directory")
    add("--prompt", nargs="+", help="one generation is run for each prompt")


def load_checkpoint_prompts(options: argparse.Namespace, device: torch.device) -> PromptSet:
    """Load the pipeline `options.checkpoint` for `device`, with one generation for each of `options.prompt`.

    Raises:
        ValueError: If `--prompt` is missing, `--size` has the wrong length, or the checkpoint cannot be loaded.
    """
    from diffusers import DiffusionPipeline

    if not options.prompt:
        raise ValueError("--checkpoint needs at least one --prompt")
    if options.size and len(options.size) not in (2, 3):
        raise ValueError(f"--size takes [FRAMES] HEIGHT WIDTH, got {options.size}")
    try:
        pipe = DiffusionPipeline.from_pretrained(options.checkpoint, torch_dtype=get_compute_dtype(device))
    except OSError as error:
        raise ValueError(f"--checkpoint: {error}") from None
    if options.offload:
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)
    shared_kwargs = dict(zip(("width", "height", "num_frames"), reversed(options.size or ()), strict=False))
    shared_kwargs |= {"num_inference_steps": options.steps} if options.steps else {}

    def make_kwargs(seed: int) -> dict[str, Any]:
        prompt, generator = options.prompt[seed - options.seed], torch.Generator().manual_seed(seed)
        return {"prompt": prompt, "generator": generator, "output_type": "np", **shared_kwargs}

    return PromptSet(options.checkpoint, pipe, range(options.seed, options.seed + len(options.prompt)), make_kwargs)
