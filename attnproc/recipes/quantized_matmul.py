"""torchao's FP8 matmul, with one scale for each token and one for each output channel."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8.inference import Float8MMConfig
from torchao.quantization import Float8Tensor, PerRow
from torchao.quantization.quantize_.common import KernelPreference
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

_FP8_OPTIONS = {
    "granularity": PerRow(),
    "hp_value_lb": 1e-12,  # A row of zeros, such as padding, would get a scale of 0 and turn into NaN.
    "kernel_preference": KernelPreference.TORCH,
}


# Dynamo cannot build torchao's tensors, but AOTAutograd traces through them.
@torch.compiler.allow_in_graph
def linear_fp8(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with `input` [..., K] and `weight` [N, K] quantized to FP8."""
    input_options, config = QuantizeTensorToFloat8Kwargs(**_FP8_OPTIONS), Float8MMConfig(use_fast_accum=True)
    quantized_weight = Float8Tensor.from_hp(
        weight.contiguous(), mm_config=config, act_quant_kwargs=input_options, **_FP8_OPTIONS
    )
    return F.linear(input.contiguous(), quantized_weight, bias)
