"""Attention on sequences of different lengths that are packed along the token dimension."""

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.backends import CallRequirements, check_backend, dispatch, ranking
from attnproc.backends.base import Backend, PackedSequences
from attnproc.call import Call
from attnproc.internals.torch import is_tracing
from attnproc.ops.functional import check_dropout, check_inputs
from attnproc.ops.tape import CUDAGRAPH_UNSAFE_TAGS


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    backend: str = "auto",
    precision: str | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute dense attention separately within each of several packed sequences.

    Args:
        q: Queries, [total_queries, num_heads, head_dim].
        k: Keys, [total_keys, num_kv_heads, head_dim].
        v: Values, [total_keys, num_kv_heads, value_dim].
        cu_seqlens_q: Cumulative query lengths, int32 or int64 [num_sequences + 1], starting at 0. They are read on
            the host, which synchronizes with the device unless they are on the CPU. Queries after the last sequence
            are padding and give zeros.
        cu_seqlens_k: Cumulative key lengths, in the same format. Keys after the last sequence are ignored.
        is_causal: Whether to apply a causal mask, aligned top-left in each sequence.
        dropout_p, scale, backend, precision, return_lse: As in `attention`.

    Returns:
        The output [total_queries, num_heads, value_dim]. With `return_lse`, a tuple of the output and the
        log-sum-exp, fp32 [num_heads, total_queries].

    Raises:
        ValueError: If an argument is invalid.
        BackendError: If `backend` cannot run the call.
    """
    if not all(isinstance(x, Tensor) and x.ndim == 3 for x in (q, k, v)):
        raise ValueError("q, k and v must be tensors of shape [total_tokens, num_heads, head_dim]")
    scale = check_inputs(q[None], k[None], v[None], scale)
    dropout_p = check_dropout(dropout_p)
    dispatch.check_precision(precision)
    for offsets in (cu_seqlens_q, cu_seqlens_k):
        if not isinstance(offsets, Tensor) or offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
            raise ValueError("cu_seqlens_q and cu_seqlens_k must be 1-D int32 or int64 tensors")
    if len(cu_seqlens_q) != len(cu_seqlens_k) or len(cu_seqlens_q) < 2:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must both have num_sequences + 1 >= 2 entries")
    q, k, v = dispatch.cast_to_common_dtype(q, k, v)
    needs_grad = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    attend = _varlen_op if is_tracing() and not needs_grad and not dropout_p else _attend_packed
    out, lse = attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p, bool(is_causal), scale, bool(return_lse),
        check_backend(backend), precision,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    return_lse: bool,
    backend: str,
    precision: str | None,
) -> tuple[Tensor, Tensor]:
    """Compute `varlen_attention` on validated arguments. The LSE is an empty tensor unless `return_lse` is set."""
    query_lengths = read_sequence_lengths("cu_seqlens_q", query_offsets, len(q))
    key_lengths = read_sequence_lengths("cu_seqlens_k", key_offsets, len(k))
    padding_len = len(q) - sum(query_lengths)
    q, k, v = q[: sum(query_lengths)], k[: sum(key_lengths)], v[: sum(key_lengths)]
    call = Call(
        q=q[None], k=k[None], v=v[None], scale=scale, dropout_p=dropout_p, is_causal=is_causal, return_lse=return_lse
    )
    can_pack = query_lengths == key_lengths or not is_causal  # Packed kernels align a causal mask bottom-right.
    packed_backend = _select_packed_backend(call, backend, precision) if can_pack else None
    if packed_backend is None or packed_backend.attend_packed is None:
        outputs, lses = _attend_each_sequence(call, query_lengths, key_lengths, backend, precision)
        out, lse = torch.cat(outputs), torch.cat(lses, 1) if return_lse else None
    else:
        query_offsets, key_offsets = (x.to(q.device, torch.int32).contiguous() for x in (query_offsets, key_offsets))
        sequences = PackedSequences(query_offsets, key_offsets, max(query_lengths), max(key_lengths))
        with torch.cuda.device(q.device if q.is_cuda else -1):
            out, lse = packed_backend.attend_packed(call, sequences)
        out, lse = out[0], None if lse is None else lse[0]
    if padding_len:
        out = F.pad(out, (0, 0, 0, 0, 0, padding_len))
        lse = None if lse is None else F.pad(lse, (0, padding_len), value=-torch.inf)
    return out.contiguous(), q.new_empty(0, dtype=torch.float32) if lse is None else lse.contiguous()


def read_sequence_lengths(name: str, cumulative_lengths: Tensor, total_tokens: int) -> list[int]:
    """Copy cumulative lengths to the host and return each sequence's length.

    Raises a ValueError that names the argument `name` unless they start at 0, never decrease and fit `total_tokens`.
    """
    offsets = cumulative_lengths.tolist()
    lengths = [stop - start for start, stop in itertools.pairwise(offsets)]
    if offsets[0] != 0 or offsets[-1] > total_tokens or min(lengths) < 0:
        raise ValueError(f"{name} must start at 0, never decrease, and not exceed the number of tokens, {total_tokens}")
    return lengths


def _select_packed_backend(call: Call, backend: str, precision: str | None) -> Backend | None:
    """Return a backend that can compute all packed sequences in one launch, or None if there is none."""
    if call.q.numel() == 0 or call.k.numel() == 0 or call.scale <= 0:
        return None
    for name in ranking.PACKED_BACKENDS if backend in ("auto", "any_flash") else (backend,):
        selection = dispatch.select_backend(CallRequirements.from_call(call), name, precision)
        if selection.backend is not None and selection.backend.attend_packed and selection.precision == "full":
            return selection.backend
    return None


def _attend_each_sequence(
    call: Call, query_lengths: list[int], key_lengths: list[int], backend: str, precision: str | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Dispatch each group of consecutive sequences of equal lengths as one batch. Returns their outputs and LSEs."""
    length_pairs = zip(query_lengths, key_lengths, strict=True)
    groups = [(len(list(group)), *lengths) for lengths, group in itertools.groupby(length_pairs)]
    q_groups = call.q[0].split([count * query_len for count, query_len, _ in groups])
    k_groups, v_groups = (x[0].split([count * key_len for count, _, key_len in groups]) for x in (call.k, call.v))
    outputs, lses = [], []
    for (count, query_len, key_len), q, k, v in zip(groups, q_groups, k_groups, v_groups, strict=True):
        q, k, v = q.unflatten(0, (count, query_len)), k.unflatten(0, (count, key_len)), v.unflatten(0, (count, key_len))
        out, lse, _, _ = dispatch.dispatch_attention(replace(call, q=q, k=k, v=v), backend, precision)
        outputs.append(out.flatten(0, 1))
        if lse is not None:
            lses.append(lse.transpose(0, 1).flatten(1))
    return outputs, lses


_varlen_op = torch.library.custom_op(
    "attnproc::attend_packed", _attend_packed, mutates_args=(), tags=CUDAGRAPH_UNSAFE_TAGS
)


@_varlen_op.register_fake
def _make_fake_outputs(q: Tensor, k: Tensor, v: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    """Return uninitialized tensors with the shapes of `_attend_packed`'s results, for tracing."""
    *_, return_lse, _backend, _precision = arguments
    total_tokens, num_heads, _head_dim = q.shape
    lse = q.new_empty((num_heads, total_tokens) if return_lse else (0,), dtype=torch.float32)
    return q.new_empty(total_tokens, num_heads, v.shape[2]), lse
