"""Captures the self-attention calls of the study models, and stores them so that each model runs only once."""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import attnproc
from attnproc.backends.dispatch import dispatch_attention
from attnproc.call import Call
from attnproc.layout import TokenLayout
from attnproc.runtime.dense_warnings import suppress_warnings
from attnproc.saving import replace_atomically
from benchmarks import vit
from benchmarks.miniwan_prompts import load_miniwan_prompts

DEFAULT_GRIDS = {"miniwan": (16, 24, 32), "vit": (1, *vit.VIT_GRID), "vjepa": (32, 16, 16), "gaussian": (8, 16, 32)}
GAUSSIAN_LOGIT_STDS, GAUSSIAN_VALUE_MEANS = (0.1, 0.3, 1.0, 3.0), (0.0, 0.3)
GAUSSIAN_HEADS, GAUSSIAN_HEAD_DIM = 4, 128


class CapturedCall(NamedTuple):
    """One self-attention call in fp32, with a `name` that identifies its forward and layer."""

    name: str
    call: Call
    layout: TokenLayout


def iterate_calls(options: argparse.Namespace, directory: Path, device: torch.device) -> Iterator[CapturedCall]:
    """Yield the calls of `options.model`, which are captured into a subdirectory of `directory` unless it has them.

    It reads `model`, `grid`, `seed`, `steps`, `prompts` and `miniwan` from `options`. The activations are rounded to
    bf16.
    """
    grid = options.grid
    directory /= "-".join(map(str, (options.model, *grid, options.seed, options.steps, options.prompts)))
    if not (marker := directory / "complete").exists():
        directory.mkdir(parents=True, exist_ok=True)
        paths = (directory / f"{index:05}.pt" for index in range(10**5))

        def store_call(name: str, call: Call, layout: TokenLayout) -> None:
            tensors = [x.to("cpu", torch.bfloat16).contiguous() for x in (call.q, call.k, call.v)]
            with replace_atomically(next(paths)) as path:
                torch.save((name, tensors, call.scale, (layout.grid, layout.prefix, layout.suffix)), path)

        capture = {"miniwan": _capture_miniwan, "gaussian": _capture_gaussian}.get(options.model, _capture_vision_model)
        capture(options, device, store_call)
        marker.touch()
    for path in sorted(directory.glob("*.pt")):
        name, tensors, scale, layout = torch.load(path, device)
        q, k, v = (x.float() for x in tensors)
        yield CapturedCall(name, Call(q=q, k=k, v=v, scale=scale), TokenLayout(*layout))


StoreCall = Callable[[str, Call, TokenLayout], None]


def _capture_miniwan(options: argparse.Namespace, device: torch.device, store_call: StoreCall) -> None:
    """Store every self-attention call of dense generations without guidance."""
    prompts = load_miniwan_prompts(options, device)

    class Recorder:
        """A mask generator that stores its inputs and leaves the call dense."""

        def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: attnproc.PlanContext) -> None:
            call = Call(q=q, k=k, v=v, scale=context.scale or q.shape[3] ** -0.5)
            store_call(f"seed {seed}, step {context.step}, {context.layer}", call, layout)

    processor = attnproc.SparseProcessor(Recorder(), dense_steps=0, dense_layers=0, min_tokens=0, precision="full")
    prompts.pipe.set_progress_bar_config(disable=True)
    with attnproc.apply(prompts.pipe, processor), suppress_warnings():
        for seed in prompts.seeds:
            prompts.pipe(**prompts.make_kwargs(seed) | {"guidance_scale": 1.0})


def _capture_vision_model(options: argparse.Namespace, device: torch.device, store_call: StoreCall) -> None:
    """Store the call of each layer of the ViT or of V-JEPA 2."""
    grid = tuple(options.grid)
    if options.model == "vit":
        if grid[0] != 1:
            raise ValueError(f"--grid: the ViT takes 1 frame, got {grid[0]}")
        fixture = vit.load_vit(vit.VIT_MODEL_ID, grid[1:], device)
    else:
        fixture = vit.load_vjepa(vit.VJEPA_MODEL_ID, device)
        if grid != fixture.layout.grid:
            raise ValueError(f"--grid: V-JEPA 2 takes {fixture.layout.grid}, got {grid}")
    names = (f"layer {index}" for index in range(fixture.model.config.num_hidden_layers))

    def store_and_attend(call: Call) -> Tensor:
        store_call(next(names), call, fixture.layout)
        return dispatch_attention(call, "native", "full")[0]

    fixture.run_forward(store_and_attend)


def _capture_gaussian(options: argparse.Namespace, device: torch.device, store_call: StoreCall) -> None:
    """Store Gaussian calls from diffuse to concentrated attention. A mean in the values lowers the relative error."""
    generator, grid = torch.Generator().manual_seed(options.seed), tuple(options.grid)
    for logit_std in GAUSSIAN_LOGIT_STDS:
        for value_mean in GAUSSIAN_VALUE_MEANS:
            q, k, v = torch.randn(3, 1, math.prod(grid), GAUSSIAN_HEADS, GAUSSIAN_HEAD_DIM, generator=generator)
            call = Call(q=q * logit_std, k=k, v=v + value_mean, scale=GAUSSIAN_HEAD_DIM**-0.5)
            store_call(f"logit std {logit_std}, value mean {value_mean}", call, TokenLayout(grid))
