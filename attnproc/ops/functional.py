"""The public dense and sparse attention functions, on tensors of shape [batch, seq_len, num_heads, head_dim]."""

import math
from numbers import Real

import torch
from torch import Tensor

from attnproc.backends import dispatch
from attnproc.backends.padding import split_mask
from attnproc.call import Call
from attnproc.internals.torch import is_tracing
from attnproc.ops import custom_op, sdpa_fast_path
from attnproc.plan import Plan
from attnproc.tensor_checks import check_tensor_condition


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    backend: str = "auto",
    precision: str | None = None,
    return_lse: bool = False,
    rotation: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute dense attention, softmax(q k^T * scale + attn_mask) v. The inputs are never overwritten.

    Args:
        q: Queries, [batch, query_len, num_heads, head_dim].
        k: Keys, [batch, key_len, num_kv_heads, head_dim], where num_kv_heads divides num_heads.
        v: Values, [batch, key_len, num_kv_heads, value_dim].
        attn_mask: [batch, key_len], or a shape that broadcasts to [batch, num_heads, query_len, key_len]. A bool or
            integer mask masks the keys where it is zero. A floating-point mask is added to the scores.
        dropout_p: The dropout probability of the attention weights.
        is_causal: Whether to apply a causal mask, aligned top-left. It may be combined with `attn_mask`.
        scale: The factor for the scores. The default is 1 / sqrt(head_dim).
        backend: "auto", or the name of a backend or of a backend family.
        precision: "full", "int8", "int8_qk", "fp8", "fp4", or "auto" for 8 bits where that is faster. None means
            "full", or the named backend's default precision.
        return_lse: Whether to also return the natural log-sum-exp (LSE) of the scaled scores.
        rotation: An orthogonal [head_dim, head_dim] matrix that replaces the default rotation of q and k at "fp8".

    Returns:
        The output [batch, query_len, num_heads, value_dim], in the autocast dtype or else the dtype of v. With
        `return_lse`, a tuple of the output and the LSE, fp32 [batch, num_heads, query_len]. A query whose keys are
        all masked gives zeros and an LSE of -inf.

    Raises:
        ValueError: If an argument is invalid.
        BackendError: If `backend` cannot run the call.
    """
    is_simple_call = backend == "auto" and dropout_p == 0 and not (is_causal or return_lse) and rotation is None
    if is_simple_call and not is_tracing():
        out = sdpa_fast_path.try_sdpa_fast_path(q, k, v, attn_mask, scale, precision)
        if out is not None:
            return out
    scale = check_inputs(q, k, v, scale)
    dropout_p = check_dropout(dropout_p)
    key_mask, mask = split_mask(attn_mask, q, k)
    call = Call(
        q=q, k=k, v=v, scale=scale, key_mask=key_mask, mask=mask, dropout_p=dropout_p, is_causal=bool(is_causal),
        rotation=rotation, return_lse=bool(return_lse),
    )  # fmt: skip
    return _run_call(call, backend, precision)


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    block_size: tuple[int, int] = (128, 128),
    key_mask: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
    precision: str | None = None,
    return_lse: bool = False,
    rotation: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute attention over only those blocks of the attention matrix where `block_mask` is non-zero.

    Args:
        q, k, v: As in `attention`, [batch, seq_len, num_heads, head_dim].
        block_mask: Bool or integer [batch or 1, num_heads or 1, query blocks, key blocks].
        block_size: The numbers of queries and of keys in a block, each 64, 128 or 256. The last block may be shorter.
        key_mask: A key-padding mask, bool [batch, key_len] in the caller's token order. False masks a key.
        scale, backend, precision, return_lse, rotation: As in `attention`.

    Returns:
        The output in the caller's token order, and the LSE with `return_lse`, as in `attention`.

    Raises:
        ValueError: If an argument is invalid.
        BackendError: If `backend` cannot run the call.
    """
    return sparse_attention(
        q, k, v, Plan(block_mask=block_mask, block_size=block_size), key_mask=key_mask, scale=scale, backend=backend,
        precision=precision, return_lse=return_lse, rotation=rotation,
    )  # fmt: skip


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    *,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
    precision: str | None = None,
    return_lse: bool = False,
    rotation: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute sparse attention with the block mask, token orders and summaries of a `Plan`.

    Args:
        q, k, v: As in `attention`, [batch, seq_len, num_heads, head_dim], in the caller's token order.
        plan: The result of a mask generator's `plan` method for these shapes.
        key_mask: A key-padding mask, bool [batch, key_len] in the caller's token order. False masks a key.
        scale, backend, precision, return_lse, rotation: As in `attention`.

    Returns:
        The output in the caller's token order, and the LSE with `return_lse`, as in `attention`.

    Raises:
        ValueError: If an argument is invalid.
        BackendError: If `backend` cannot run the call.
    """
    scale = check_inputs(q, k, v, scale)
    if not isinstance(plan, Plan):
        raise ValueError(f"plan must be an attnproc.Plan, got {type(plan).__name__}")
    plan.check_shapes(q, k)
    key_mask, mask = split_mask(key_mask, q, k)
    call = Call(
        q=q, k=k, v=v, scale=scale, key_mask=key_mask, mask=mask, plan=plan, rotation=rotation,
        return_lse=bool(return_lse),
    )  # fmt: skip
    return _run_call(call, backend, precision)


def check_inputs(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> float:
    """Raise ValueError unless q, k and v are compatible and `scale` is valid. Return `scale` or its default."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise ValueError("q, k and v must be tensors")
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and k_shape[2] == v_shape[2] > 0
        and q_shape[2] % k_shape[2] == 0
        and q_shape[3] == k_shape[3] > 0
    ):
        raise ValueError(
            "q, k and v must be [batch, seq_len, num_heads, head_dim] with the same batch; q and k must have the same "
            "head_dim; k and v must have the same seq_len and num_heads, which must divide that of q; "
            f"got {list(q_shape)}, {list(k_shape)} and {list(v_shape)}"
        )
    if not (q.is_floating_point() and k.is_floating_point() and v.is_floating_point()):
        raise ValueError(f"q, k and v must have floating-point dtypes, got {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, got {q.device}, {k.device} and {v.device}")
    if scale is None:
        return 1 / math.sqrt(q_shape[3])
    if not isinstance(scale, (int, float, torch.SymFloat, Real)) or not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number, got {scale!r}")
    return float(scale)


def check_dropout(dropout_p: float) -> float:
    """Return `dropout_p` as a float. Raises ValueError unless it is a number from 0 to 1."""
    if not isinstance(dropout_p, (int, float, Real)) or not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p!r}")
    return float(dropout_p)


def _run_call(call: Call, backend: str, precision: str | None) -> Tensor | tuple[Tensor, Tensor]:
    """Dispatch or trace `call`, and return the output, or (output, LSE) if `call.return_lse` is set."""
    if call.rotation is not None:
        _check_rotation(call.rotation, call.q, precision)
    if is_tracing():
        out, lse = custom_op.trace_attention(call, backend, precision)
    else:
        out, lse, _, _ = dispatch.dispatch_attention(call, backend, precision)
    return (out, lse) if call.return_lse and lse is not None else out


def _check_rotation(rotation: Tensor, q: Tensor, precision: str | None) -> None:
    """Raise ValueError unless `precision` is "fp8" and `rotation` is orthogonal and matches q's head dim and device."""
    head_dim = q.shape[3]
    if precision != "fp8":
        raise ValueError(f'rotation applies only at precision="fp8", got {precision!r}')
    if not isinstance(rotation, Tensor) or rotation.shape != (head_dim, head_dim) or rotation.device != q.device:
        raise ValueError(f"rotation must be a [{head_dim}, {head_dim}] tensor on {q.device}")
    # The tolerance admits a matrix that was rounded to bf16.
    is_orthogonal = (rotation.float() @ rotation.float().T - torch.eye(head_dim, device=q.device)).abs().max() < 0.02
    check_tensor_condition(is_orthogonal, "rotation must be orthogonal")


def unsqueeze_mask_to_4d(mask: Tensor | None) -> Tensor | None:
    """Add leading dimensions to an SDPA mask, because `attention` would read a 2-D one as [batch, key_len]."""
    return None if mask is None else mask[(None,) * (4 - mask.ndim)]
