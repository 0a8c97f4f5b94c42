"""Times one block of each fused family at its released width: stock, compiled, fused, and fused with INT8.

    python examples/benchmarks/fused_blocks.py --block z-image flux-double --tokens 1024 4096

The weights are random and attention is dense. Times include the host's, and INT8 weights are quantized in each call.
"""

import argparse
import copy
import functools
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import attnproc
from attnproc import Recipe

NUM_TEXT_TOKENS, HEAD_DIM = 512, 128
RECIPES = {
    "stock": Recipe(processors=None),
    "compiled": Recipe(compile=True),
    "fused": Recipe(fuse=True),
    "fused int8": Recipe(fuse=True, quantize="auto"),
}
BLOCKS = {
    "wan-1.3b": ("wan.WanTransformerBlock", 1536, (1536, 8960, 12, "rms_norm_across_heads", True)),
    "wan-14b": ("wan.WanTransformerBlock", 5120, (5120, 13824, 40, "rms_norm_across_heads", True)),
    "z-image": ("z_image.ZImageTransformerBlock", 3840, (0, 3840, 30, 30, 1e-5, True)),
    "flux-double": ("flux.FluxTransformerBlock", 3072, (3072, 24, HEAD_DIM)),
    "flux-single": ("flux.FluxSingleTransformerBlock", 3072, (3072, 24, HEAD_DIM)),
    "qwen-image": ("qwenimage.QwenImageTransformerBlock", 3072, (3072, 24, HEAD_DIM)),
    "qwen-image-2.1": ("qwenimage21.QwenImage21TransformerBlock", 4096, (4096, 32, HEAD_DIM)),
    "flux2-double": ("flux2.Flux2TransformerBlock", 6144, (6144, 48, HEAD_DIM)),
    "flux2-single": ("flux2.Flux2SingleTransformerBlock", 6144, (6144, 48, HEAD_DIM)),
    "hunyuan-1.5": ("hunyuan_video15.HunyuanVideo15TransformerBlock", 2048, (16, HEAD_DIM, 4.0)),
    "minimax-h3": ("minimax_h3.MiniMaxH3TransformerBlock", 5376, (5376, 56, HEAD_DIM, 14336, 2688, 1e-5, 1e-5)),
}
"""By name: the class, the width of the hidden states, and the constructor's arguments."""


class SingleBlockModel(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([block])

    def forward(self, *arguments: Any) -> Any:
        return self.blocks[0](*arguments)


def build_arguments(name: str, seq_len: int, device: torch.device) -> tuple:
    """Return random positional arguments of the block `name`, for one sample of `seq_len` image tokens."""

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def build_factors(length: int) -> Tensor:
        return torch.exp(1j * randn(length, HEAD_DIM // 2).float())

    def build_tables(length: int, rotary_dim: int = HEAD_DIM) -> tuple[Tensor, ...]:
        return tuple(
            x.repeat_interleave(2, 1)[:, :rotary_dim] for x in torch.view_as_real(build_factors(length)).unbind(2)
        )

    width = BLOCKS[name][1]
    x, text, joint_len = randn(1, seq_len, width), randn(1, NUM_TEXT_TOKENS, width), seq_len + NUM_TEXT_TOKENS
    text_mask = torch.ones(1, NUM_TEXT_TOKENS, dtype=torch.bool, device=device)
    wan = x, text, randn(1, 6, width), tuple(table[None, :, None] for table in build_tables(seq_len))
    flux = x, text, randn(1, width), build_tables(joint_len)
    return {
        "wan-1.3b": wan,
        "wan-14b": wan,
        "z-image": (x, None, build_factors(seq_len)[None], randn(1, 256)),
        "flux-double": flux,
        "flux-single": flux,
        "qwen-image": (x, text, None, randn(1, width), (build_factors(seq_len), build_factors(NUM_TEXT_TOKENS))),
        "qwen-image-2.1": (x, randn(1, 4 * width), build_factors(seq_len)),
        "flux2-double": (x, text, randn(1, 6 * width), randn(1, 6 * width), build_tables(joint_len)),
        "flux2-single": (x, None, randn(1, 3 * width), build_tables(seq_len)),
        "hunyuan-1.5": (x, text, randn(1, width), text_mask, build_tables(seq_len)),
        "minimax-h3": (x, randn(1, 2688), torch.arange(seq_len, device=device) % 3, build_tables(seq_len, 96)),
    }[name]


@torch.no_grad()
def prepare_calls(name: str, seq_len: int, device: torch.device) -> dict[str, Callable[[], Any]]:
    """Return a call of the block under each recipe, after two untimed calls."""
    path, _, arguments = BLOCKS[name]
    module, class_name = path.split(".")
    with device:
        block = getattr(importlib.import_module(f"diffusers.models.transformers.transformer_{module}"), class_name)(
            *arguments
        )
    block, inputs = block.to(torch.bfloat16).eval(), build_arguments(name, seq_len, device)
    calls: dict[str, Callable[[], Any]] = {}
    for label, recipe in RECIPES.items():
        model = SingleBlockModel(copy.deepcopy(block, {id(x): x for x in block.parameters()})).eval()
        setup = attnproc.optimize(model, recipe)
        calls[label] = call = torch.no_grad()(functools.partial(model, *inputs))
        call(), call()
        if (recipe.fuse, recipe.compile) != (setup.acted("fuse"), setup.acted("compile")):
            raise RuntimeError(f"{name} did not run as {label}: {setup}")
    return calls


def measure_milliseconds(
    calls: dict[str, Callable[[], Any]], num_rounds: int = 3, repeats: int = 8
) -> dict[str, float]:
    """Return each call's median time. The calls take turns, so that the GPU's clock affects them alike."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for label, call in list(calls.items()) * num_rounds:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        times[label].append(1e3 * (time.perf_counter() - start) / repeats)
    return {label: statistics.median(values) for label, values in times.items()}


def format_row(name: str, seq_len: int, calls: dict[str, Callable[[], Any]]) -> str:
    """Time the calls, and give each with its relative error against the stock output."""
    outputs = {label: call() for label, call in calls.items()}
    outputs = {label: (max(x, key=torch.numel) if isinstance(x, tuple) else x).float() for label, x in outputs.items()}
    errors = {label: ((x - outputs["stock"]).norm() / outputs["stock"].norm()).item() for label, x in outputs.items()}
    cells = (f"{label} {ms:.2f} ms ({errors[label]:.3f})" for label, ms in measure_milliseconds(calls).items())
    return f"{name}, {seq_len} tokens: {', '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--block", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024, 4096])
    options = parser.parse_args()
    for name in options.block:
        for seq_len in options.tokens:
            torch.compiler.reset()  # A second size would make the compiled block's shapes dynamic.
            print(format_row(name, seq_len, prepare_calls(name, seq_len, torch.device("cuda", 0))))


if __name__ == "__main__":
    main()
