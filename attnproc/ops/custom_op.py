"""The custom ops that make the dispatcher and the kernels opaque to torch.compile."""

from dataclasses import replace

import torch
from torch import Tensor

from attnproc.backends import check_backend, dispatch, native
from attnproc.call import Call, Result
from attnproc.ops import tape
from attnproc.plan import Plan


def trace_attention(call: Call, backend: str, precision: str | None) -> Result:
    """Run `call` while torch.compile traces it, as a custom op that calls `dispatch_attention` at run time.

    A dense call with gradients or dropout is traced as SDPA if its options allow. Other dropout breaks the graph.
    """
    backend = check_backend(backend)
    dispatch.check_precision(precision)
    q, k, v = dispatch.cast_to_common_dtype(call.q, call.k, call.v)
    plan = call.plan
    is_sdpa_call = plan is None and not call.return_lse and precision in (None, "auto", "full")
    if (call.needs_grad or call.dropout_p > 0) and is_sdpa_call and backend in ("auto", "native", "any_sdpa"):
        return native.attend_with_sdpa(replace(call, q=q, k=k, v=v))
    if call.dropout_p > 0:  # The custom op is declared as a pure function, so it must not use the RNG.
        return torch.compiler.disable(dispatch.dispatch_attention)(call, backend, precision)[:2]
    plan_tensors = (plan.block_mask, plan.query_order, plan.key_order) if plan else (None, None, None)
    out, lse = (attention_op_with_grad if call.needs_grad else attention_op)(
        q, k, v, call.key_mask, call.mask, call.rotation, *plan_tensors, list(plan.block_size) if plan else [0, 0],
        plan.summary if plan else 0, call.scale, call.is_causal, call.return_lse, backend, precision,
    )  # fmt: skip
    return out, lse if call.return_lse else None


def _dispatch_flattened_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    mask: Tensor | None,
    rotation: Tensor | None,
    block_mask: Tensor | None,
    query_order: Tensor | None,
    key_order: Tensor | None,
    block_size: list[int],
    summary: int,
    scale: float,
    is_causal: bool,
    return_lse: bool,
    backend: str,
    precision: str | None,
) -> tuple[Tensor, Tensor]:
    """Rebuild a `Call` from the custom op's arguments and dispatch it.

    Returns the contiguous output and LSE. The LSE is an empty tensor unless `return_lse` is set.
    """
    plan = None
    if block_mask is not None:
        plan = Plan(
            block_mask=block_mask, block_size=(block_size[0], block_size[1]), query_order=query_order,
            key_order=key_order, summary=summary, trusted=True,
        )  # fmt: skip
    call = Call(
        q=q, k=k, v=v, scale=scale, key_mask=key_mask, mask=mask, is_causal=is_causal, plan=plan, rotation=rotation,
        return_lse=return_lse,
    )  # fmt: skip
    out, lse, _, _ = dispatch.dispatch_attention(call, backend, precision, is_compiled=True)
    return out.contiguous(), lse.contiguous() if return_lse and lse is not None else q.new_empty(0, dtype=torch.float32)


def _make_fake_outputs(q: Tensor, k: Tensor, v: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    """Return uninitialized tensors with the shapes of `_dispatch_flattened_call`'s results, for tracing."""
    *_, return_lse, _backend, _precision = arguments
    batch, query_len, num_heads, _head_dim = q.shape
    lse = q.new_empty((batch, num_heads, query_len) if return_lse else (0,), dtype=torch.float32)
    return q.new_empty(batch, query_len, num_heads, v.shape[3]), lse


attention_op = torch.library.custom_op("attnproc::attend", _dispatch_flattened_call, mutates_args=())
attention_op.register_fake(_make_fake_outputs)
attention_op_with_grad = tape.register_differentiable_op(
    "attnproc::attend_with_grad", _dispatch_flattened_call, _make_fake_outputs
)
