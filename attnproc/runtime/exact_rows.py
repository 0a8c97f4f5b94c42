"""Computes exact attention for a sample of a call's query rows, and from it estimates the error of the call's output.

Nothing here synchronizes with the device, copies from the host or uses a random generator.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnproc.call import Call
from attnproc.kernels.self_test import disable_grad_and_dispatch_modes
from attnproc.kernels.torch.softmax import compute_chunk_attention

NUM_ROWS = 128
"""The number of queries for which a call's error is measured. docs/notebook.md gives the estimate's accuracy."""
_MAX_CHUNK_NUMEL = 2**25
"""The limit for the scores, keys and values of one chunk together. They take 128 MiB in fp32."""
_FIXED_POINT_ONE, _FIXED_POINT_GOLDEN_RATIO = 2**16, 40503


class ExactRows(NamedTuple):
    """Exact attention for some queries of a call, in fp32, or in fp64 for fp64 inputs.

    Attributes:
        indices: The positions of the queries, int64 [num_rows].
        output: [batch, num_rows, num_heads, value_dim]. It is zero for a query whose keys are all masked.
        lse: The log-sum-exp of the scaled scores, [batch, num_heads, num_rows]. It is -inf for such a query.
    """

    indices: Tensor
    output: Tensor
    lse: Tensor


def select_row_indices(query_len: int, device: torch.device, num_rows: int = NUM_ROWS) -> Tensor:
    """Return one index from each of `num_rows` equal intervals of `range(query_len)`, or all if there are fewer.

    The offsets within the intervals follow the golden ratio sequence. A constant offset would select a single column
    of the token grid whenever the interval's length is a multiple of the grid's width.
    """
    num_rows = min(num_rows, query_len)
    counter = torch.arange(num_rows + 1, device=device)
    bounds = counter * query_len // num_rows
    fractions = counter[1:] * _FIXED_POINT_GOLDEN_RATIO % _FIXED_POINT_ONE
    return bounds[:-1] + bounds.diff() * fractions // _FIXED_POINT_ONE


@disable_grad_and_dispatch_modes()
def compute_exact_rows(call: Call, indices: Tensor) -> ExactRows:
    """Return attention over all keys for the queries of `call` at `indices`.

    The call's masks and scale apply, and its plan, precision and dropout do not. It must not be empty. The keys are
    processed in chunks, so the temporary memory does not grow with the sequence.
    """
    batch_size, _, num_heads, head_dim = call.q.shape
    key_len, num_kv_heads, value_dim = call.v.shape[1:]
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    chunk_len = max(_MAX_CHUNK_NUMEL // (batch_size * num_heads * (len(indices) + head_dim + value_dim)), 1)
    q = call.q.index_select(1, indices).transpose(1, 2).to(dtype)
    exact_call = Call(q=call.q, k=call.k, v=call.v, scale=call.scale, return_lse=True)

    def load_chunk(x: Tensor, keys: slice) -> Tensor:
        """Return [batch, num_heads, chunk_len, dim] of k or v. Padding is zeroed, because it may hold NaN."""
        x = x[:, keys] if call.key_mask is None else x[:, keys].where(call.key_mask[:, keys, None, None], 0)
        x = x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)
        return x if num_kv_heads == num_heads else x.repeat_interleave(num_heads // num_kv_heads, 1)

    output = q.new_zeros(*q.shape[:3], value_dim)
    lse = q.new_full((*q.shape[:3], 1), -torch.inf)
    with torch.autocast(q.device.type, enabled=False):
        for start in range(0, key_len, chunk_len):
            keys = slice(start, min(start + chunk_len, key_len))
            k, v, bias = load_chunk(call.k, keys), load_chunk(call.v, keys), _build_bias(call, indices, keys, dtype)
            chunk_output, chunk_lse = compute_chunk_attention(exact_call, q, k, v, bias)
            # The sigmoid is NaN while a row has had no unmasked key, and its output then stays zero.
            output = output.lerp(chunk_output, (chunk_lse - lse).sigmoid().nan_to_num(0))
            lse = lse.logaddexp(chunk_lse)
    return ExactRows(indices, output.transpose(1, 2), lse[..., 0])


def _build_bias(call: Call, indices: Tensor, keys: slice, dtype: torch.dtype) -> Tensor | None:
    """Return the masks of `call` as one additive bias for the queries at `indices` and the range `keys`, or None."""
    masks = []
    if call.mask is not None:
        mask = call.mask[..., keys]
        masks.append(mask if mask.shape[2] == 1 else mask.index_select(2, indices))
    if call.key_mask is not None:
        masks.append(call.key_mask[:, None, None, keys])
    if call.is_causal:
        masks.append(torch.arange(keys.start, keys.stop, device=indices.device) <= indices[:, None])
    biases = [mask.to(dtype) if mask.is_floating_point() else mask.to(dtype).log() for mask in masks]
    return sum(biases[1:], biases[0]) if biases else None


@disable_grad_and_dispatch_modes()
def estimate_error(call: Call, output: Tensor) -> Tensor:
    """Estimate the relative L2 error of `output` against exact attention, from `NUM_ROWS` queries of every head.

    Args:
        call: The inputs, which must not be empty.
        output: The call's result, [batch, query_len, num_heads, value_dim].

    Returns:
        The error of each sample over all its heads, [batch]. It is NaN if one of those rows of `output` has a NaN.
    """
    exact = compute_exact_rows(call, select_row_indices(call.q.shape[1], call.q.device))
    difference = output.index_select(1, exact.indices) - exact.output
    difference_norm, exact_norm = (torch.linalg.vector_norm(x, dim=(1, 2, 3)) for x in (difference, exact.output))
    return (difference_norm / exact_norm).where(difference_norm != 0, 0)
