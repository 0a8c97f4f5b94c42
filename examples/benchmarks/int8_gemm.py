"""Times attnproc's INT8 GEMM beside torch's and, if it is installed, comfy-kitchen's.

    python examples/benchmarks/int8_gemm.py
    DISABLE_MMA_V3=1 python examples/benchmarks/int8_gemm.py --capability 80

The second command makes a Hopper GPU run the kernel of other GPUs, on their mma.sync instruction.
"""

import argparse
from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench

from attnproc.kernels.triton.fused import gemm
from attnproc.quantization.weights import quantize_rows

SHAPES = [(75600, 13824, 5120), (32760, 8960, 1536), (4224, 10240, 3840)]
"""(M, N, K) of the first feed-forward layer of Wan 14B at 720p, Wan 1.3B at 480p and Z-Image at 1024 px."""


def build_calls(m: int, n: int, k: int, config: gemm.GemmConfig | None) -> dict[str, Callable[[], Tensor]]:
    """Return each library's call. Those named "with input" also rotate and quantize the input, in groups of 256."""
    x, weight, bias = (torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in ((m, k), (n, k), (n,)))
    rows, columns = quantize_rows(x, 256), quantize_rows(weight, 256)
    calls = {
        "bf16": lambda: F.linear(x, weight, bias),
        "torch._int_mm": lambda: torch._int_mm(rows.values[0], columns.values[0].T),
        "attnproc": lambda: gemm.multiply_int8(rows, columns, bias, x.dtype, config),
        "attnproc with input": lambda: gemm.multiply_int8(quantize_rows(x, 256), columns, bias, x.dtype, config),
    }
    if find_spec("comfy_kitchen") is not None:
        from comfy_kitchen import int8_linear

        operands = x, columns.values[0], columns.scales.T, bias, x.dtype
        calls["comfy-kitchen with input"] = lambda: int8_linear(*operands, convrot=True)
    return calls


def print_times(capability: int | None) -> None:
    config = None if capability is None else gemm.choose_config(capability, 1)
    for shape in SHAPES:
        times = {name: do_bench(call, return_mode="median") for name, call in build_calls(*shape, config).items()}
        print(f"{shape}: {', '.join(f'{name} {ms:.2f} ms' for name, ms in times.items())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capability", type=int, choices=[80], help="use the tiles of this compute capability")
    print_times(parser.parse_args().capability)
