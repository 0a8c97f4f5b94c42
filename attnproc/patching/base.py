"""`Patch`: a reversible change to one module, which reports whether it took effect."""

import weakref
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from torch import nn

# A patch references its module, so both sides are weak. The patched module keeps its patches alive.
_patches_by_module: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Patch]]" = weakref.WeakKeyDictionary()


class UnsupportedPatchError(Exception):
    """A patch cannot be applied. The message gives the reason, in words for the user."""


class PatchStatus(NamedTuple):
    """The outcome of the latest call through one patch, or through each of a group of patches.

    Attributes:
        state: "pending" before the first call, "active" if a patch took effect, and "fallback" if none did.
        fallback_reason: Why a call ran the original code. An active group has one if some of its patches fell back.
    """

    state: Literal["pending", "active", "fallback"]
    fallback_reason: str | None = None


def merge_statuses(statuses: Iterable[PatchStatus]) -> PatchStatus:
    """Return the status of a group of patches: active if any of them is, with the first fallback reason."""
    statuses = list(statuses)
    reason = next((status.fallback_reason for status in statuses if status.fallback_reason), None)
    if any(status.state == "active" for status in statuses):
        return PatchStatus("active", reason)
    return PatchStatus("fallback", reason) if reason else PatchStatus("pending")


class Patch:
    """A reversible change to one module. Subclasses implement `_install` and `_uninstall`.

    Another library may wrap a patch so that it cannot be taken out again. A patch therefore runs the module's original
    code whenever `is_applied` is false.

    Attributes:
        module: The module that the patch was last applied to.
    """

    module: Any
    is_applied = False
    _was_called = False
    _fallback_reason: str | None = None

    def apply(self, module: nn.Module) -> None:
        """Apply the patch to `module`, or raise `UnsupportedPatchError` and leave the module unchanged."""
        self._install(module)
        self._register(module)

    def remove(self) -> None:
        """Restore the module's original behavior. The patch can be applied again afterwards."""
        if self.is_applied:
            self.is_applied = False
            self._uninstall()

    @property
    def status(self) -> PatchStatus:
        """The outcome of the latest call."""
        if not self._was_called:
            return PatchStatus("pending")
        return PatchStatus("fallback" if self._fallback_reason else "active", self._fallback_reason)

    def record_call(self, fallback_reason: str | None = None) -> None:
        """Record that a call took effect, or ran the original code for `fallback_reason`. Dynamo can trace this."""
        self._was_called, self._fallback_reason = True, fallback_reason

    def _register(self, module: nn.Module, is_applied: bool = True) -> None:
        """Make the patch known to `find_patches`. Unpickling calls this alone, since the module is already changed."""
        self.module, self.is_applied = module, is_applied
        _patches_by_module.setdefault(module, weakref.WeakSet()).add(self)

    def _install(self, module: nn.Module) -> None:
        """Change `module`, or raise `UnsupportedPatchError` and leave it unchanged."""
        raise NotImplementedError

    def _uninstall(self) -> None:
        """Undo the change that `_install` made to `self.module`."""
        raise NotImplementedError


PatchT = TypeVar("PatchT", bound=Patch)


def get_registered_patches(module: nn.Module) -> list[Patch]:
    """Return the live patches that have been applied to `module` itself, including those that were removed since."""
    return [patch for patch in _patches_by_module.get(module, ()) if patch.module is module]


def find_patches(models: Iterable[nn.Module], patch_class: type[PatchT]) -> list[PatchT]:
    """Return the instances of `patch_class` that are applied to `models` or to any of their submodules."""
    modules = dict.fromkeys(module for model in models for module in model.modules())
    patches = (patch for module in modules for patch in get_registered_patches(module))
    return [patch for patch in patches if isinstance(patch, patch_class) and patch.is_applied]
