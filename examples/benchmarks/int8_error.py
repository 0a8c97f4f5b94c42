"""The `int8` study: the error that 8-bit linear layers cause in the output of a pretrained ViT."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.cli.bench.machine import add_device_argument, resolve_device
from attnproc.kernels.torch.fused import multiply_int8
from attnproc.quantization.weights import quantize_rows
from benchmarks import vit

Linear = Callable[[Tensor, Tensor, Tensor], Tensor]


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `int8` subcommand."""
    parser = commands.add_parser("int8", help="the error of 8-bit linear layers in a pretrained ViT")
    parser.add_argument("--vit", default=vit.VIT_MODEL_ID, help="a name on the Hugging Face Hub, or a directory")
    parser.add_argument("--grid", type=int, nargs=2, default=(24, 32), metavar=("ROWS", "COLUMNS"), help="in patches")
    add_device_argument(parser)
    parser.set_defaults(run=run_study)


def compute_rounded_linear(round_rows: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Emulate a format with one scale for each row. `round_rows` rounds values from -1 to 1."""
    scales = [y.abs().amax(-1, keepdim=True).clamp_min(1e-12) for y in (x, weight)]
    return F.linear(round_rows(x / scales[0]) * scales[0], round_rows(weight / scales[1]) * scales[1], bias)


def compute_rotated_linear(group_size: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return multiply_int8(quantize_rows(x, group_size), quantize_rows(weight, group_size), bias, x.dtype)


FORMATS: dict[str, Linear] = {
    "fp8": partial(compute_rounded_linear, lambda x: (448 * x).to(torch.float8_e4m3fn).float() / 448),
    "int8 without rotation": partial(compute_rounded_linear, lambda x: (127 * x).round() / 127),
    "int8 rotated in groups of 64": partial(compute_rotated_linear, 64),
    "int8 rotated in groups of 256": partial(compute_rotated_linear, 256),
}


@torch.no_grad()
def measure_errors(fixture: vit.VisionModelFixture, linear: Linear) -> tuple[float, list[float]]:
    """Return the relative L2 error of the last hidden state, and of each linear layer, when all compute `linear`."""
    model, layer_errors = fixture.model.base_model, []
    expected = model(fixture.pixels, **fixture.forward_kwargs)[0]

    def replace_output(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        quantized = linear(inputs[0], layer.weight, layer.bias).view(output.shape)
        layer_errors.append(((quantized - output).norm() / output.norm()).item())
        return quantized

    hooks = [x.register_forward_hook(replace_output) for x in model.modules() if isinstance(x, nn.Linear)]
    actual = model(fixture.pixels, **fixture.forward_kwargs)[0]
    for hook in hooks:
        hook.remove()
    return ((actual - expected).norm() / expected.norm()).item(), layer_errors


def run_study(options: argparse.Namespace) -> None:
    """Print each format's errors against float32. The self-check is left out, so every layer is quantized."""
    fixture = vit.load_vit(options.vit, tuple(options.grid), resolve_device(options.device))
    print(fixture.title)
    for name, linear in FORMATS.items():
        error, layer_errors = measure_errors(fixture, linear)
        median, worst = torch.tensor(layer_errors).quantile(torch.tensor([0.5, 1.0])).tolist()
        print(f"{name}: output {error:.3f}, median layer {median:.3f}, worst layer {worst:.3f}")
