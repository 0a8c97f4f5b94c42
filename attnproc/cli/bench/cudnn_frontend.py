"""Candidates for cuDNN Frontend's block-sparse Hopper kernels. Converting their inputs and masks is not timed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.call import Call
from attnproc.cli.bench import candidates
from attnproc.cli.bench.timing import BenchmarkCandidate, TimedCall
from attnproc.masks.blocks import count_blocks

# The block size for each row name. cuDNN Frontend has one kernel for each block size, and both get the same mask.
BLOCK_SIZES = {"cudnn-fe": 128, "cudnn-fe 64": 64}
# The only head dimension that its FP8 and backward kernels support.
HEAD_DIM = 128


def is_available(device: torch.device) -> bool:
    """Return whether cuDNN Frontend is installed and `device` is a Hopper GPU."""
    return candidates.is_gpu_package_available("cudnn", device) and torch.cuda.get_device_capability(device) == (9, 0)


def make_forward_candidate(name: str, call: Call, block_size: int, compare_with: str) -> BenchmarkCandidate:
    """Return a candidate for the 16-bit forward kernel, with the mask of `call` converted to `block_size`."""

    def build() -> TimedCall:
        """Convert the inputs and the block mask for cuDNN Frontend, and return the call to time."""
        from cudnn import block_sparse_attention_forward as forward

        qkv, mask_kwargs = _convert_qkv(call, block_size), _build_mask_kwargs(call, block_size)
        return lambda: _from_cudnn_layout(forward(*qkv, **mask_kwargs, softmax_scale=call.scale)["o_tensor"], call.q)

    return BenchmarkCandidate(name, build, candidates.make_output_check(call), compare_with)


def make_fp8_candidate(name: str, call: Call, compare_with: str) -> BenchmarkCandidate:
    """Return a candidate for the FP8 forward kernel.

    That kernel takes only whole blocks and has no key mask, so the zeros that pad the last block add to its error.
    """

    def build() -> TimedCall:
        """Pad the inputs to whole blocks of 128, convert the block mask, and return the call to time."""
        from cudnn import block_sparse_attention_fp8_forward as forward

        qkv, mask_kwargs = [_to_cudnn_layout(x, 128) for x in (call.q, call.k, call.v)], _build_mask_kwargs(call, 128)
        return lambda: _from_cudnn_layout(forward(*qkv, **mask_kwargs, softmax_scale=call.scale)["o_tensor"], call.q)

    note = "zero-padded" if call.k.shape[1] % 128 else ""
    return BenchmarkCandidate(name, build, candidates.make_output_check(call, note), compare_with)


def build_forward_backward(call: Call, block_size: int, grad_out: Tensor) -> TimedCall:
    """Return a call that runs the forward and backward kernels and returns the gradients of q, k and v."""
    import cudnn

    qkv, mask_kwargs = _convert_qkv(call, block_size), _build_mask_kwargs(call, block_size)
    grad_out = _to_cudnn_layout(grad_out, _get_query_alignment(block_size))
    backward_kwargs = dict(mask_kwargs)
    if block_size == 64:  # Only this kernel accepts precomputed transposed index lists.
        lengths = {"seqlen_q": qkv[0].shape[2], "seqlen_k": qkv[1].shape[2]}
        backward_kwargs["metadata"] = cudnn.block_sparse_attention_backward_metadata(**mask_kwargs, **lengths)

    def compute_gradients() -> tuple[Tensor, ...]:
        """Run the forward and backward kernels, and return the gradients of q, k and v in the caller's layout."""
        saved = cudnn.block_sparse_attention_forward(*qkv, **mask_kwargs, softmax_scale=call.scale)
        grads = cudnn.block_sparse_attention_backward(
            grad_out, *qkv, saved["o_tensor"], saved["lse_tensor"], **backward_kwargs, softmax_scale=call.scale
        )
        grad_k, grad_v = (_from_cudnn_layout(grads[key], call.k) for key in ("dk_tensor", "dv_tensor"))
        return _from_cudnn_layout(grads["dq_tensor"], call.q), grad_k, grad_v

    return compute_gradients


def _get_query_alignment(block_size: int) -> int:
    """Return the multiple to which the query length is padded. The kernel for block size 64 needs whole blocks."""
    return 64 if block_size == 64 else 1


def _convert_qkv(call: Call, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v in the layout, and with the padding, that the kernel for `block_size` requires."""
    q = _to_cudnn_layout(call.q, _get_query_alignment(block_size))
    return q, _to_cudnn_layout(call.k), _to_cudnn_layout(call.v)


def _to_cudnn_layout(x: Tensor, alignment: int = 1) -> Tensor:
    """Return `x` as contiguous [batch, num_heads, seq_len, head_dim], with seq_len zero-padded to `alignment`."""
    return F.pad(x.detach().transpose(1, 2), (0, 0, 0, -x.shape[1] % alignment)).contiguous()


def _from_cudnn_layout(x: Tensor, original: Tensor) -> Tensor:
    """Return `x` as [batch, seq_len, num_heads, head_dim], cropped to the sequence length of `original`."""
    return x.transpose(1, 2)[:, : original.shape[1]]


def _build_mask_kwargs(call: Call, block_size: int) -> dict[str, Any]:
    """Return the keyword arguments that pass the block mask of `call` to cuDNN Frontend.

    If all rows keep equally many blocks, the counts are omitted. That saves the kernels a sort, and FP8 requires it.
    """
    assert call.plan is not None
    num_rows, num_columns = (count_blocks(x.shape[1], block_size) for x in (call.q, call.k))
    mask = call.plan.with_block_size((block_size, block_size)).block_mask[:, :, :num_rows, :num_columns]
    counts, indices = candidates.build_block_indices(mask)
    max_count = int(counts.max())
    return {
        "q2k_block_index": indices[..., :max_count].contiguous(),
        "q2k_block_nums": None if counts.min() == max_count else counts,
        "sparse_block_size": block_size,
    }
