"""The gated residual, the norm, the modulation and the quantization between two GEMMs, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.fused import UNQUANTIZED, LinearInput, Modulation, Norm, OutputFormat
from attnproc.kernels.replay import Tensors, allocate_scratch
from attnproc.kernels.triton.fused.rows import (
    allocate_output,
    apply_norm,
    choose_block,
    describe_norm,
    describe_rows,
    describe_vector,
    launch_kernel,
    load_row,
    locate_token,
    run_op,
    store_output,
    wrap_output,
)


@triton.jit
def _load_modulation(
    Rows: tl.tuple, Offset: tl.tensor, sample: tl.tensor, index: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Load row `index` of a sample's modulation, and add the learned Offset if there is one."""
    values = load_row(Rows, sample, index, columns, mask)
    if Offset is not None:
        values += tl.load(Offset + columns, mask, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["stores_out", "RowIndex", "index_stride", "num_rows", "seq_len"])
def residual_kernel(
    X: tl.tuple, Branch: tl.tuple, Residual: tl.tensor,
    BranchWeight: tl.tensor, BranchBias: tl.tensor, branch_eps: tl.tensor, BRANCH_NORM: tl.constexpr,
    Weight: tl.tensor, Bias: tl.tensor, eps: tl.tensor, NORM: tl.constexpr,
    Gate: tl.tuple, GateOffset: tl.tensor, Scale: tl.tuple, ScaleOffset: tl.tensor,
    Shift: tl.tuple, ShiftOffset: tl.tensor,
    Out: tl.tensor, Values: tl.tensor, Scales: tl.tensor, Hadamard: tl.tensor, stores_out: tl.tensor,
    RowIndex: tl.tensor, index_stride: tl.tensor, num_rows: tl.tensor, seq_len: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """For one token, add the gated Branch to X, then normalize and modulate the sum, and store it plain or in INT8."""
    row, sample, token = locate_token(seq_len)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    x, index = load_row(X, sample, token, columns, mask), token
    if RowIndex is not None:
        index = tl.load(RowIndex + sample * index_stride + token).to(tl.int64)
        is_valid = (index >= 0) & (index < num_rows)  # An index out of range gives NaN, and reads nothing out of range.
        x, index = tl.where(is_valid, x, float("nan")), tl.where(is_valid, index, 0)
    if Branch is not None:
        update = load_row(Branch, sample, token, columns, mask)
        update = apply_norm(update, columns, BranchWeight, BranchBias, branch_eps, BRANCH_NORM, WIDTH)
        if Gate is not None:
            update *= _load_modulation(Gate, GateOffset, sample, index, columns, mask)
        residual = (x + update).to(Residual.dtype.element_ty)
        tl.store(Residual + row * WIDTH + columns, residual, mask)
        x = residual.to(tl.float32)
    x = apply_norm(x, columns, Weight, Bias, eps, NORM, WIDTH)
    if Scale is not None:
        x *= 1 + _load_modulation(Scale, ScaleOffset, sample, index, columns, mask)
    if Shift is not None:
        x += _load_modulation(Shift, ShiftOffset, sample, index, columns, mask)
    store_output(Out, Values, Scales, Hadamard, stores_out, x, row, columns, WIDTH, GROUP_SIZE)


def add_and_normalize(
    x: Tensor,
    *,
    branch: Tensor | None = None,
    branch_norm: Norm | None = None,
    gate: Modulation | None = None,
    norm: Norm | None = None,
    scale: Modulation | None = None,
    shift: Modulation | None = None,
    row_index: Tensor | None = None,
    output_format: OutputFormat = UNQUANTIZED,
) -> tuple[Tensor, LinearInput]:
    """Run `kernels.torch.fused.add_and_normalize` as one kernel."""
    outputs = run_op(_launch_residual, x, branch, branch_norm, gate, norm, scale, shift, row_index, output_format)
    if branch is None:
        return x, wrap_output(outputs, output_format)
    return outputs[0], wrap_output(outputs[1:], output_format)


def _launch_residual(
    x: Tensor, branch: Tensor | None, branch_norm: Norm | None, gate: Modulation | None, norm: Norm | None,
    scale: Modulation | None, shift: Modulation | None, row_index: Tensor | None, output_format: OutputFormat,
) -> Tensors:  # fmt: skip
    """Return the residual if there is a `branch`, and then the tensors from `allocate_output`."""
    batch_size, seq_len, width = x.shape
    num_rows, index_stride = seq_len, 0
    if row_index is not None:
        num_rows = max(term.rows.shape[1] for term in (gate, scale, shift) if term is not None)
        row_index = row_index.expand(len(row_index), seq_len).contiguous()
        index_stride = row_index.expand(batch_size, seq_len).stride(0)
    modulations: list[object] = []
    for term in (gate, scale, shift):
        if term is None:
            modulations += None, None
        else:
            modulations += describe_rows(term.rows, batch_size, num_rows, width), describe_vector(term.offset, width)
    residual = x if branch is None else allocate_scratch(x, *x.shape, dtype=x.dtype)
    outputs, output_arguments = allocate_output(x, width, output_format)
    block, num_warps = choose_block(width)
    launch_kernel(
        residual_kernel, (batch_size * seq_len,),
        describe_rows(x, batch_size, seq_len, width),
        *((None, None) if branch is None else (describe_rows(branch, batch_size, seq_len, width), residual)),
        *describe_norm(branch_norm, width), *describe_norm(norm, width), *modulations, *output_arguments,
        row_index, index_stride, num_rows, seq_len, width, block, output_format.group_size, num_warps=num_warps,
    )  # fmt: skip
    return outputs if branch is None else (residual, *outputs)
