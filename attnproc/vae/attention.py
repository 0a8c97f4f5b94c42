"""The single-head attention of a VAE's middle block, as two matmuls and a softmax kernel.

Its head dimension of 512 or more is beyond FlashAttention and cuDNN, and SDPA's remaining kernel is slow.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.kernels.triton_support import wrap_triton_errors

_MAX_CHUNK_QUERIES = 4096  # Fills a GPU in the second matmul. The logits take less memory than the later activations.
_KEY_ALIGNMENT = 16


def compute_video_attention(q: Tensor, k: Tensor, v: Tensor, output_scale: float = 1.0) -> Tensor:
    """Attend from each pixel to all pixels of its own and of earlier frames, and multiply by `output_scale`.

    `q`, `k`, `v` and the result are [batch, frames, height, width, channels].
    """
    batch_size, num_frames, height, width, head_dim = q.shape
    frame_len, out = height * width, q.new_empty(q.shape)
    seq_len = num_frames * frame_len
    q, k, v = (x.flatten(1, 3) for x in (q, k, v))
    if padding := -seq_len % _KEY_ALIGNMENT:
        k, v = (F.pad(x, (0, 0, 0, padding)) for x in (k, v))
    for sample in range(batch_size):
        for start in range(0, seq_len, _MAX_CHUNK_QUERIES):
            end = min(start + _MAX_CHUNK_QUERIES, seq_len)
            num_keys = _round_up(_round_up(end, frame_len), _KEY_ALIGNMENT)
            logits = _multiply_to_fp32(q[sample, start:end], k[sample, :num_keys].T)
            with wrap_triton_errors():
                from attnproc.kernels.triton.softmax import exponentiate_logits

                weights, sums = exponentiate_logits(logits, head_dim**-0.5, start, frame_len, q.dtype)
            del logits
            weighted_values = _multiply_to_fp32(weights, v[sample, :num_keys])
            torch.div(weighted_values, sums / output_scale, out=out.flatten(1, 3)[sample, start:end])
    return out


def _round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return value + -value % multiple


def _multiply_to_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Return the fp32 product of two 16-bit matrices. Only CUDA supports `out_dtype`."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()
