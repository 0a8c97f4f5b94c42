"""A feed-forward activation, its concatenation with the attention output, and the quantization, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.fused import UNQUANTIZED, ActivationName, LinearInput, OutputFormat
from attnproc.kernels.replay import Tensors
from attnproc.kernels.triton.fused.rows import (
    allocate_output,
    choose_block,
    describe_rows,
    launch_kernel,
    load_row,
    locate_token,
    run_op,
    store_output,
    wrap_output,
)

_UNQUANTIZED_BLOCK = 2048  # Without a scale to find, several programs share a row.


@triton.jit(do_not_specialize=["stores_out", "seq_len"])
def activation_kernel(
    X: tl.tuple, Multiplier: tl.tuple, Prefix: tl.tuple,
    Out: tl.tensor, Values: tl.tensor, Scales: tl.tensor, Hadamard: tl.tensor, stores_out: tl.tensor,
    seq_len: tl.tensor, ACTIVATION: tl.constexpr, PREFIX_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """For one token, compute ACTIVATION(X) * Multiplier after the Prefix channels, and store it plain or in INT8."""
    row, sample, token = locate_token(seq_len)
    columns = tl.arange(0, BLOCK)
    if BLOCK < WIDTH:
        columns += tl.program_id(1) * BLOCK
    mask = (columns >= PREFIX_WIDTH) & (columns < WIDTH)
    x = load_row(X, sample, token, columns - PREFIX_WIDTH, mask)
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2 * u); the constants include the factor -log2(e).
        x /= 1 + tl.exp2(x * (-2.302208198 - 0.1029432396 * x * x))
    elif ACTIVATION == "swiglu":
        x = x / (1 + tl.exp2(-1.442695041 * x)) * load_row(Multiplier, sample, token, columns - PREFIX_WIDTH, mask)
    if Prefix is not None:
        x += load_row(Prefix, sample, token, columns, columns < PREFIX_WIDTH)
    store_output(Out, Values, Scales, Hadamard, stores_out, x, row, columns, WIDTH, GROUP_SIZE)


def activate(
    x: Tensor,
    activation: ActivationName,
    *,
    multiplier: Tensor | None = None,
    prefix: Tensor | None = None,
    output_format: OutputFormat = UNQUANTIZED,
) -> LinearInput:
    """Run `kernels.torch.fused.activate` as one kernel."""
    return wrap_output(run_op(_launch_activation, x, activation, multiplier, prefix, output_format), output_format)


def _launch_activation(
    x: Tensor, activation: ActivationName, multiplier: Tensor | None, prefix: Tensor | None, output_format: OutputFormat
) -> Tensors:
    """Allocate the outputs that `output_format` asks for, launch `activation_kernel`, and return them."""
    batch_size, seq_len, input_width = x.shape
    prefix_width = 0 if prefix is None else prefix.shape[2]
    width, group_size = prefix_width + input_width, output_format.group_size
    outputs, output_arguments = allocate_output(x, width, output_format)
    block, num_warps = choose_block(width if group_size else min(width, _UNQUANTIZED_BLOCK))
    launch_kernel(
        activation_kernel, (batch_size * seq_len, -(-width // block)),
        describe_rows(x, batch_size, seq_len, input_width),
        None if multiplier is None else describe_rows(multiplier, batch_size, seq_len, input_width),
        None if prefix is None else describe_rows(prefix, batch_size, seq_len, prefix_width),
        *output_arguments, seq_len, activation, prefix_width, width, block, group_size, num_warps=num_warps,
    )  # fmt: skip
    return outputs
