"""Drop-in replacements for SageAttention's and FlashAttention 2's functions, which run on attnproc's backends.

Inside a layer that has an attnproc processor, the processor decides how these functions run.
"""

from typing import Any

import torch
from torch import Tensor

from attnproc.errors import BackendError
from attnproc.internals.torch import torch_sdpa
from attnproc.ops.functional import attention, check_inputs, unsqueeze_mask_to_4d
from attnproc.ops.varlen import read_sequence_lengths, varlen_attention
from attnproc.runtime.intercept import is_override_active

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "sageattn"]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute attention with SageAttention's signature, at `precision="auto"`: in 8 bits where that is faster.

    Args:
        q, k, v: Queries, keys and values in `tensor_layout`. Unlike in SageAttention, k is never overwritten.
        tensor_layout: "HND" for [batch, num_heads, seq_len, head_dim], "NHD" for [batch, seq_len, num_heads, head_dim].
        is_causal: Whether to apply a causal mask. The query and key lengths must then be equal.
        sm_scale: The factor for the scores. The default is 1 / sqrt(head_dim).
        return_lse: Whether to also return the log-sum-exp (LSE), fp32 [batch, num_heads, query_len].
        **kwargs: `attn_mask` has its meaning in SDPA. `smooth_k` and `enable_gqa` do not change the exact result, and
            are ignored.

    Returns:
        The contiguous output in `tensor_layout`, or (output, LSE) with `return_lse`.

    Raises:
        ValueError: If an argument is invalid.
        BackendError: For dropout, any other keyword, or `is_causal` with unequal lengths.
    """
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f'tensor_layout must be "HND" or "NHD", got {tensor_layout!r}')
    mask = kwargs.pop("attn_mask", None)
    ignored = ["smooth_k", "enable_gqa", *(["dropout_p"] if kwargs.get("dropout_p") == 0 else [])]
    _reject_options("sageattn", **{name: name not in ignored and value is not None for name, value in kwargs.items()})
    if tensor_layout == "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    check_inputs(q, k, v, sm_scale)
    _reject_options(
        "sageattn",
        **{"is_causal with different numbers of queries and keys": is_causal and _have_unequal_lengths(q, k)},
    )
    out, lse = _compute_attention(q, k, v, unsqueeze_mask_to_4d(mask), 0.0, is_causal, sm_scale, return_lse, "auto")
    out = (out.transpose(1, 2) if tensor_layout == "HND" else out).contiguous()
    return out if lse is None else (out, lse)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """Compute full-precision attention with FlashAttention 2's signature.

    Args:
        q, k, v: Queries, keys and values, [batch, seq_len, num_heads, head_dim]. k and v may have fewer heads.
        dropout_p: The dropout probability of the attention weights.
        softmax_scale: The factor for the scores. The default is 1 / sqrt(head_dim).
        causal: Whether to apply a causal mask, aligned bottom-right.
        window_size, softcap, alibi_slopes: Only the defaults are supported.
        deterministic: Supported only for a call without gradients.
        return_attn_probs: Whether to also return the log-sum-exp (LSE). It is not supported with dropout.

    Returns:
        The contiguous output, or (output, LSE, None) with `return_attn_probs`. The LSE is fp32
        [batch, num_heads, query_len], and +inf for a query whose keys are all masked.

    Raises:
        ValueError: If an argument is invalid.
        BackendError: If an unsupported option is set.
    """
    check_inputs(q, k, v, softmax_scale)
    _check_flash_options(
        (q, k, v), window_size, softcap, alibi_slopes, deterministic, return_attn_probs and dropout_p > 0
    )
    mask = None
    if causal and _have_unequal_lengths(q, k):
        query_len, key_len = q.shape[1], k.shape[1]
        mask, causal = (
            torch.ones(1, 1, query_len, key_len, dtype=torch.bool, device=q.device).tril(key_len - query_len),
            False,
        )
    out, lse = _compute_attention(q, k, v, mask, dropout_p, causal, softmax_scale, return_attn_probs, None)
    return _to_flash_result(out, lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """Compute `flash_attn_func` separately within each of several packed sequences.

    Args:
        q, k, v: Packed queries, keys and values, [total_tokens, num_heads, head_dim].
        cu_seqlens_q, cu_seqlens_k: Cumulative query and key lengths, [num_sequences + 1]. They are read on the host,
            which synchronizes with the device.
        max_seqlen_q, max_seqlen_k: Ignored.
        causal: Whether to apply a causal mask. Each sequence's query and key lengths must then be equal.
        block_table: Not supported. The remaining arguments are those of `flash_attn_func`.

    Returns:
        The output [total_tokens, num_heads, head_dim], or (output, LSE, None) with `return_attn_probs`, where the LSE
        is fp32 [num_heads, total_tokens].

    Raises:
        ValueError: If an argument is invalid.
        BackendError: If an unsupported option is set.
    """
    _check_flash_options(
        (q, k, v), window_size, softcap, alibi_slopes, deterministic, return_attn_probs and dropout_p > 0
    )
    _reject_options("flash_attn_varlen_func", block_table=block_table is not None)
    is_causal_unequal = causal and not torch.equal(cu_seqlens_q, cu_seqlens_k)
    _reject_options(
        "flash_attn_varlen_func", **{"causal with different numbers of queries and keys": is_causal_unequal}
    )
    if return_attn_probs or not is_override_active():
        result = varlen_attention(
            q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p=dropout_p, is_causal=causal, scale=softmax_scale,
            return_lse=return_attn_probs,
        )  # fmt: skip
        return _to_flash_result(*result) if isinstance(result, tuple) else result
    query_lengths = read_sequence_lengths("cu_seqlens_q", cu_seqlens_q, len(q))
    key_lengths = read_sequence_lengths("cu_seqlens_k", cu_seqlens_k, len(k))
    splits = (
        x[None, : sum(lengths)].split(lengths, 1)
        for x, lengths in ((q, query_lengths), (k, key_lengths), (v, key_lengths))
    )
    outputs = [
        _compute_attention(q_i, k_i, v_i, None, dropout_p, causal, softmax_scale, False, None)[0][0]
        for q_i, k_i, v_i in zip(*splits, strict=True)
    ]
    if padding_len := len(q) - sum(query_lengths):
        outputs.append(outputs[0].new_zeros(padding_len, *outputs[0].shape[1:]))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


def _compute_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    return_lse: bool,
    precision: str | None,
) -> tuple[Tensor, Tensor | None]:
    """Return (output, LSE or None) for [batch, seq_len, num_heads, head_dim] inputs.

    Inside a layer with a processor this calls SDPA, which the processor intercepts. Otherwise it calls `attention`.
    """
    if is_override_active() and not return_lse:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        is_grouped = bool(q.shape[1] != k.shape[1])
        out = torch_sdpa(q, k, v, mask, dropout_p, bool(is_causal), scale=scale, enable_gqa=is_grouped)
        return out.transpose(1, 2), None
    result = attention(q, k, v, mask, dropout_p, is_causal, scale, precision=precision, return_lse=return_lse)
    return result if isinstance(result, tuple) else (result, None)


def _have_unequal_lengths(q: Tensor, k: Tensor) -> bool:
    """Return whether q and k, [batch, seq_len, num_heads, head_dim], differ in `seq_len`."""
    return bool(q.shape[1] != k.shape[1])


def _to_flash_result(out: Tensor, lse: Tensor | None) -> Tensor | tuple[Tensor, Tensor, None]:
    """Convert to FlashAttention 2's result: a contiguous output and, if there is an LSE, +inf for its empty rows."""
    out = out.contiguous()
    return out if lse is None else (out, lse.masked_fill(lse == -torch.inf, torch.inf), None)


def _check_flash_options(
    tensors: tuple[Tensor, ...],
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    returns_dropout_mask: bool,
) -> None:
    """Raise BackendError if any FlashAttention option that attnproc does not support is set."""
    needs_deterministic_backward = deterministic and torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    options = {
        "window_size": any(size >= 0 for size in window_size),
        "softcap": softcap > 0,
        "alibi_slopes": alibi_slopes is not None,
        "deterministic gradients": needs_deterministic_backward,
        "return_attn_probs with dropout": returns_dropout_mask,
    }
    _reject_options("flash_attn_func", **options)


def _reject_options(function_name: str, /, **options: bool) -> None:
    """Raise a BackendError that names the keywords in `options` whose value is true, if there are any."""
    if names := [name for name, is_set in options.items() if is_set]:
        raise BackendError(f"attnproc.compat.{function_name} does not support {', '.join(names)}")
