"""Checks a kernel against a float64 reference once, before it runs on a user's tensors.

The kernels are compiled by whichever compiler came with PyTorch, and ptxas has silently miscompiled such kernels.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc import tensor_checks
from attnproc.call import Call, Gradients, Precision, Result
from attnproc.internals.torch import disable_dispatch_modes
from attnproc.kernels.autograd import isolated_autograd
from attnproc.plan import Plan

QUERY_LEN, KEY_LEN = 200, 1500  # partial last tiles, and more than one accumulation group at 8 bits
NUM_HEADS, SUMMARY_SIZE = 2, 32
MAX_RELATIVE_ERROR = {"full": 0.01, "int8_qk": 0.04, "int8": 0.085, "fp8": 0.13}
"""The tolerance of the output's relative L2 error, by precision. That of the LSE's RMS error is twice as large.

It is at least twice a correct kernel's error, while one dropped tile of keys gives 0.3.
"""
ALL_FEATURES = ("dense", "sparse", "summary", "key_mask", "gqa", "lse")


@contextlib.contextmanager
def disable_grad_and_dispatch_modes() -> Iterator[None]:
    """Hide the ops of a one-time check from autograd and from every `TorchDispatchMode`.

    Selective checkpointing expects a recomputation to repeat every op that its dispatch mode has seen.
    """
    with torch.no_grad(), disable_dispatch_modes():
        yield


@disable_grad_and_dispatch_modes()
def check_kernel(
    compute_attention: Callable[[Call], Result],
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    precision: Precision,
    features: Collection[str] = ALL_FEATURES,
    block_size: tuple[int, int] = (128, 128),
) -> None:
    """Check that one variant of an attention kernel compiles, loads and agrees with float64.

    The check synchronizes with the device, so it does nothing during CUDA graph capture. The backend is then probed
    again on a later call.

    Args:
        compute_attention: The kernel's entry point.
        device: The device to run it on.
        dtype: The dtype of q, k and v.
        head_dim: The head dimension.
        precision: The precision to test, which also selects the tolerance.
        features: "dense" tests a dense call. "sparse" tests a reordered plan with all the other listed features.
        block_size: The block size of that plan.

    Raises:
        RuntimeError: The output or the LSE is outside `MAX_RELATIVE_ERROR`. Errors of the kernel itself propagate.
    """
    if tensor_checks.is_capturing(device):
        return
    with torch.device("cpu"):
        calls = _make_test_calls(dtype, head_dim, precision, features, block_size)
        references = {kind: _compute_reference(call) for kind, call in calls.items()}
    max_error = MAX_RELATIVE_ERROR[precision]
    for kind, call in calls.items():
        with torch.cuda.device(device if device.type == "cuda" else -1), torch.autocast(device.type, enabled=False):
            out, lse = compute_attention(_copy_to_device(call, device))
        expected, expected_lse = references[kind]
        errors = {"output": (_compute_relative_error(out, expected), max_error)}
        if call.return_lse and lse is not None:
            errors["LSE"] = (lse.cpu().double() - expected_lse).square().mean().sqrt(), 2 * max_error
        for name, (error, tolerance) in errors.items():
            if not error <= tolerance:
                raise RuntimeError(
                    f"the {precision} kernel, as compiled here, failed its self-test: "
                    f"the {kind} {name} has an error of {error:.2g}, and the tolerance is {tolerance:.2g}"
                )


@disable_grad_and_dispatch_modes()
def check_gradients(
    compute_gradients: Callable[..., Gradients], device: torch.device, dtype: torch.dtype, head_dim: int
) -> None:
    """Check a backward kernel against float64 on a sparse call with all features, as `check_kernel` checks a forward.

    Args:
        compute_gradients: Takes `(call, out, lse, d_out, d_lse)` and returns the gradients of q, k and v.
        device: The device to run it on.
        dtype: The dtype of q, k and v.
        head_dim: The head dimension.

    Raises:
        RuntimeError: A gradient is outside the tolerance of full precision.
    """
    if tensor_checks.is_capturing(device):
        return
    with torch.device("cpu"), isolated_autograd():
        call = _make_test_calls(dtype, head_dim, "full", ALL_FEATURES, (128, 128))["sparse"]
        generator = torch.Generator()
        q, k, v = (x.double().requires_grad_() for x in (call.q, call.k, call.v))
        out, lse = _compute_reference(replace(call, q=q, k=k, v=v))
        d_out, d_lse = (torch.randn(x.shape, generator=generator, dtype=dtype).double() for x in (out, lse))
        references = torch.autograd.grad((out, lse), (q, k, v), (d_out, d_lse))
    args = (
        out.to(device, dtype),
        lse.to(device, torch.float32),
        d_out.to(device, dtype),
        d_lse.to(device, torch.float32),
    )
    with torch.cuda.device(device if device.type == "cuda" else -1), torch.autocast(device.type, enabled=False):
        gradients = compute_gradients(_copy_to_device(call, device), *args)
    tolerance = MAX_RELATIVE_ERROR["full"]
    for name, actual, expected in zip("qkv", gradients, references, strict=True):
        if not (error := _compute_relative_error(actual, expected)) <= tolerance:
            raise RuntimeError(
                "the backward, as compiled here, failed its self-test: "
                f"the gradient of {name} has an error of {error:.2g}, and the tolerance is {tolerance:.2g}"
            )


def _compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the L2 norm of `actual - expected` divided by that of `expected`, in float64 on the CPU."""
    return (actual.cpu().double() - expected).norm() / expected.norm()


def _make_test_calls(
    dtype: torch.dtype, head_dim: int, precision: Precision, features: Collection[str], block_size: tuple[int, int]
) -> dict[str, Call]:
    """Return seeded calls under the keys "dense" and "sparse", for those of the two that are in `features`.

    The plan has the dtypes and sizes that `masks.Cluster` produces, because Triton compiles once for each signature.
    """
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, seq_len, NUM_HEADS, head_dim, generator=generator, dtype=torch.float32).to(dtype)
        for seq_len in (QUERY_LEN, KEY_LEN, KEY_LEN)
    )
    dense = Call(q=q, k=k, v=v, scale=head_dim**-0.5, precision=precision)
    rows, columns = torch.arange(-(-QUERY_LEN // block_size[0])), torch.arange(-(-KEY_LEN // block_size[1]))
    query_order, key_order = (
        torch.stack([torch.randperm(seq_len, generator=generator) for _ in range(NUM_HEADS)])[None].int()
        for seq_len in (QUERY_LEN, KEY_LEN)
    )
    plan = Plan(
        block_mask=((torch.arange(NUM_HEADS)[:, None, None] + rows[:, None] + columns) % 3 == 0)[None],
        block_size=block_size,
        query_order=query_order,
        key_order=key_order,
        summary=SUMMARY_SIZE if "summary" in features else 0,
        trusted=True,
    )
    sparse = replace(dense, plan=plan, return_lse="lse" in features)
    if "key_mask" in features:
        sparse = replace(sparse, key_mask=(torch.arange(KEY_LEN) % 5 > 0)[None])
    if "gqa" in features:
        sparse = replace(sparse, k=k[:, :, :1].clone(), v=v[:, :, :1].clone())
    return {kind: call for kind, call in (("dense", dense), ("sparse", sparse)) if kind in features}


def _copy_to_device(call: Call, device: torch.device) -> Call:
    """Return `call` with copies of its tensors, and of its plan's tensors, on `device`."""

    def copy_tensor_fields(instance: object) -> dict:
        """Return a copy on `device` of each tensor attribute of `instance`, by name."""
        return {name: x.to(device, copy=True) for name, x in vars(instance).items() if isinstance(x, Tensor)}

    plan = call.plan and replace(call.plan, **copy_tensor_fields(call.plan), trusted=True)
    return replace(call, **copy_tensor_fields(call), plan=plan)


def _compute_reference(call: Call) -> tuple[Tensor, Tensor]:
    """Return the float64 output and LSE of a call from `_make_test_calls`."""
    outs, lses = zip(*(_compute_reference_head(call, head) for head in range(NUM_HEADS)), strict=True)
    return torch.stack(outs, 1)[None], torch.stack(lses)[None]


def _compute_reference_head(call: Call, head: int) -> tuple[Tensor, Tensor]:
    """Return one head's float64 output and LSE. It permutes the mask and not the tokens, unlike every kernel."""
    q, k, v = (x[0, :, head % x.shape[2]].double() for x in (call.q, call.k, call.v))
    plan, weight = call.plan, torch.ones_like(k[:, 0]) if call.key_mask is None else call.key_mask[0].double()
    scores = q @ k.T * call.scale + weight.log()
    if plan is not None and plan.query_order is not None and plan.key_order is not None:
        block_row = plan.query_order[0, head].argsort() // plan.block_size[0]
        key_position = plan.key_order[0, head].argsort()
        is_kept = plan.block_mask[0, head, block_row].bool()
        scores = scores.masked_fill(~is_kept[:, key_position // plan.block_size[1]], -torch.inf)
        if plan.summary:
            membership = F.one_hot(key_position // SUMMARY_SIZE).T * weight
            count = membership.sum(1, keepdim=True)
            summary_scores = q @ (membership @ k / count).T * call.scale + count.log().T
            is_group_kept = is_kept[:, torch.arange(len(count)) * SUMMARY_SIZE // plan.block_size[1]]
            scores = torch.cat([scores, summary_scores.masked_fill(is_group_kept, -torch.inf)], 1)
            v = torch.cat([v, membership @ v / count])
    return scores.softmax(1) @ v, scores.logsumexp(1)
