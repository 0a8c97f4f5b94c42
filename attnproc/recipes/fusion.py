"""Runs a block on its fused forward, and compiled or unchanged in the calls that cannot be fused."""

from typing import Any

from torch import nn

from attnproc.blocks.eligibility import VerificationCache, find_fallback_reason
from attnproc.blocks.registry import describe_missing_spec, find_spec
from attnproc.internals.torch import is_tracing
from attnproc.patching import MethodPatch
from attnproc.recipes.compiling import CompiledBlock
from attnproc.runtime.forward_context import find_active_forward

_FALLBACK_ATTRIBUTE = "_attnproc_compiled_fallback"


class CompiledFallback(CompiledBlock):
    """The `CompiledBlock` of a fused block. It leaves `forward` to the `FusedBlock`, which calls it when needed."""

    kind = "compiled fallback"

    def _install(self, module: nn.Module) -> None:
        """Store this patch in an attribute of `module`, where `FusedBlock` finds it. `forward` is not replaced."""
        self._set_original(module, None)
        vars(module)[_FALLBACK_ATTRIBUTE] = self

    def _uninstall(self) -> None:
        """Delete the attribute that `_install` has set."""
        del vars(self.module)[_FALLBACK_ATTRIBUTE]


class FusedBlock(MethodPatch):
    """Replaces a block's `forward` by the fused one of its family."""

    kind, pickled_attributes = "fused block", ("verification_cache",)

    def __init__(self, verification_cache: VerificationCache) -> None:
        self.verification_cache = verification_cache

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the block's fused forward. If this call cannot be fused, run the compiled or the original forward."""
        block, function = self.module, self.original_function
        if is_tracing():  # The user compiles the block or the whole model.
            return function(block, *args, **kwargs)
        if function is not type(block).forward:
            self.record_call("other code has replaced the block's forward method")
            return function(block, *args, **kwargs)
        spec, fallback = find_spec(block), vars(block).get(_FALLBACK_ATTRIBUTE)
        if spec is None:
            reason: str | None = describe_missing_spec(block)
        else:
            reason = find_fallback_reason(block, spec, self.verification_cache, args, kwargs)
        self.record_call(reason)
        if spec is None or reason is not None:
            return function(block, *args, **kwargs) if fallback is None else fallback(*args, **kwargs)
        if fallback is not None:
            fallback.record_call("the blocks are fused instead")
        if (forward := find_active_forward()) is not None:
            forward.step_log.is_fused = True
        return spec.forward(block, *args, **kwargs)
