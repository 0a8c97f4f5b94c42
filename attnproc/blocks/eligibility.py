"""Decides whether one call of a block may run its fused forward."""

from typing import Any

import torch
from torch import Tensor, nn

from attnproc import stored
from attnproc.blocks.spec import BlockSpec
from attnproc.blocks.verification import verify_block
from attnproc.internals.torch import get_submodule_table, has_dispatch_mode, has_global_call_hooks
from attnproc.kernels import fused_dispatch as ops
from attnproc.tensor_checks import has_other_autocast_dtype, is_capturing
from attnproc.warn import warn_once

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class VerificationCache:
    """The results of first-call comparisons, which the blocks of one model share.

    A success holds for all sizes. A failure holds only for its own, since the call's inputs may have been invalid.
    """

    def __init__(self) -> None:
        self._passed: set[tuple] = set()
        self._failures: dict[tuple, str] = {}

    def __reduce__(self) -> tuple:
        return stored.blank, ("verification cache",), {"results": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        VerificationCache.__init__(self)

    def verify(self, block: nn.Module, spec: BlockSpec, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> str | None:
        """Return the cached result of `verify_block` for this kind of block and arguments, or compute it."""
        values = (*args, *kwargs.values())
        signature = [(value.ndim, value.dtype) if isinstance(value, Tensor) else value is None for value in values]
        structure = type(block).forward, *map(type, get_submodule_table(block).values())
        key = structure, x.device, x.shape[2], torch.is_autocast_enabled(x.device.type), *signature, *kwargs
        if key in self._passed:
            return None
        failure_key = key, *(value.shape for value in values if isinstance(value, Tensor))
        if failure_key in self._failures:
            return self._failures[failure_key]
        if is_capturing(x.device):
            return "their first call cannot be checked during CUDA graph capture"
        reason = verify_block(block, spec, x, args, kwargs) or ops.get_unsupported_reason(x.device, ops.BLOCK_OPS)
        if reason is None:
            self._passed.add(key)
        else:
            self._failures[failure_key] = reason
            warn_once(f"{type(block).__name__} is not fused: {reason}", type(block).__name__, scope=self)
        return reason


def find_fallback_reason(
    block: nn.Module, spec: BlockSpec, cache: VerificationCache, args: tuple, kwargs: dict[str, Any]
) -> str | None:
    """Return why this call must run the block's original forward, or None if it may run `spec.forward`."""
    x = args[0] if args else kwargs.get("hidden_states", kwargs.get("x"))
    if type(x) is not Tensor or x.ndim != 3 or x.dtype not in _DTYPES or x.numel() == 0:
        return "they need hidden states that are a plain 16-bit or 32-bit tensor with three axes"
    if (reason := ops.get_unsupported_reason(x.device, ops.BLOCK_OPS)) is not None:
        return reason
    if torch.is_grad_enabled():
        return "they have no gradients, and need torch.no_grad()"
    if has_other_autocast_dtype(x):
        return "autocast has another dtype than the hidden states"
    if has_global_call_hooks():
        return "a global module hook is registered"
    if has_dispatch_mode() or torch.jit.is_tracing():
        return "a tracer or a dispatch mode would not see their kernels"
    return cache.verify(block, spec, x, args, kwargs)
