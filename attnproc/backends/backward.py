"""Makes any of attnproc's forward kernels differentiable by pairing it with the shared Triton backward."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnproc.backends.base import AttendFunction
from attnproc.call import Call, Gradients, Result
from attnproc.errors import KernelError
from attnproc.kernels import torch as reference_kernel
from attnproc.kernels.autograd import isolated_autograd
from attnproc.kernels.self_test import check_gradients
from attnproc.kernels.triton_support import get_triton_unsupported_reason, wrap_triton_errors
from attnproc.plan import Plan


def attend_with_shared_backward(attend: AttendFunction, attend_full_precision: AttendFunction, call: Call) -> Result:
    """Run `attend(call)` as an autograd node whose backward is the shared Triton kernel.

    At 8-bit precision, the backward first recomputes the output with `attend_full_precision`, so the gradients are
    those of the same call at full precision.
    """
    plan = call.plan
    plan_tensors = () if plan is None else (plan.block_mask, plan.query_order, plan.key_order)
    out, lse = _SharedBackwardAttention.apply(
        attend, attend_full_precision, call, call.q, call.k, call.v, call.key_mask, *plan_tensors
    )
    return out, lse if call.return_lse else None


def probe_triton(device: torch.device) -> None:
    """Raise RuntimeError with the reason if Triton cannot compile kernels for `device`."""
    if reason := get_triton_unsupported_reason(device):
        raise RuntimeError(reason)


def probe_backward(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Compile and self-test the shared backward for this configuration, and raise if either fails."""
    probe_triton(device)
    check_gradients(_compute_triton_gradients, device, dtype, head_dim)


class _SharedBackwardAttention(torch.autograd.Function):
    """The autograd node of `attend_with_shared_backward`."""

    @staticmethod
    def forward(
        ctx: Any, attend: AttendFunction, attend_full_precision: AttendFunction, call: Call, *tensors: Tensor | None
    ) -> Result:
        """Run `attend(call)` and save `tensors`: q, k, v, the key mask, and the plan's block mask and orders."""
        out, lse = attend(replace(call, return_lse=True))
        # Keep tensors only through `save_for_backward`, so that checkpointing frees them and writes are detected.
        ctx.attend_full_precision = attend_full_precision
        ctx.call_options = {"scale": call.scale, "return_lse": True}
        ctx.plan_options = call.plan and {"block_size": call.plan.block_size, "summary": call.plan.summary}
        ctx.save_for_backward(*((out, lse) if call.precision == "full" else (None, None)), *tensors)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients of q, k and v with Triton, or with PyTorch code if the kernel fails to compile."""
        out, lse, q, k, v, key_mask, *plan_tensors = ctx.saved_tensors
        plan = None
        if plan_tensors:
            block_mask, query_order, key_order = plan_tensors
            plan = Plan(
                block_mask=block_mask, query_order=query_order, key_order=key_order, **ctx.plan_options, trusted=True
            )
        call = Call(q=q, k=k, v=v, key_mask=key_mask, plan=plan, **ctx.call_options)
        with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
            try:
                if out is None:
                    out, lse = ctx.attend_full_precision(call)
                grads = _compute_triton_gradients(call, out, lse, d_out, d_lse)
            except KernelError as error:  # The self-test compiled another variant. It is too late to change backend.
                warnings.warn(f"attnproc: this backward falls back to slow PyTorch code, because {error}", stacklevel=2)
                grads = _compute_reference_gradients(call, d_out, d_lse)
        return None, None, None, *grads, None, *[None] * len(plan_tensors)


def _compute_triton_gradients(call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor) -> Gradients:
    """Import and run the Triton backward. Raises KernelError if it cannot be compiled or loaded."""
    with wrap_triton_errors():
        from attnproc.kernels.triton.backward import compute_gradients

        return compute_gradients(call, out, lse, d_out, d_lse)


def _compute_reference_gradients(call: Call, d_out: Tensor, d_lse: Tensor) -> Gradients:
    """Recompute the forward with the PyTorch reference kernel, and differentiate it with autograd."""
    with isolated_autograd():
        q, k, v = (x.detach().requires_grad_() for x in (call.q, call.k, call.v))
        outputs: Any = reference_kernel.compute_attention(replace(call, q=q, k=k, v=v))
        d_q, d_k, d_v = torch.autograd.grad(outputs, (q, k, v), (d_out, d_lse))
    return d_q, d_k, d_v
