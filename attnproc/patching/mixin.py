"""`MixinPatch`: changes how one module is called, by giving it a subclass of its class that has the same name.

A `MethodPatch` could do the same, but torch.compile builds a separate graph for each module that has a `forward`
attribute of its own.
"""

import functools
from typing import Any, ClassVar

from torch import nn

from attnproc import stored
from attnproc.patching.base import Patch, PatchStatus


class Mixin(nn.Module):
    """Base of the classes that `MixinPatch` adds to a module. `kind` is the key of the class in `attnproc.stored`."""

    kind: ClassVar[str]

    def __reduce_ex__(self, protocol: Any) -> tuple:
        original_class, mixins = _split_class(type(self))
        return stored.blank, ("mixed", original_class, *(mixin.kind for mixin in mixins)), self.__getstate__()


class MixinPatch(Patch):
    """Adds `mixin` to the bases of a module's class.

    If another library derives a class from the result, as FSDP does, the mixin cannot be taken out again. A mixin must
    therefore pass calls through when the module lacks the state that it acts on.
    """

    def __init__(self, mixin: type[Mixin]) -> None:
        self.mixin: Any = mixin

    @property
    def status(self) -> PatchStatus:
        """The status of the patch, which never has a fallback reason."""
        return PatchStatus("active" if self.is_applied else "pending")

    def _install(self, module: nn.Module) -> None:
        """Change the class of `module` to a subclass that has `mixin`, unless it already has it."""
        if not isinstance(module, self.mixin):
            original_class, mixins = _split_class(type(module))
            module.__class__ = _build_class(original_class, (*mixins, self.mixin))

    def _uninstall(self) -> None:
        """Change the module's class to one without `mixin`, keeping any other mixins."""
        original_class, mixins = _split_class(type(self.module))
        self.module.__class__ = _build_class(original_class, tuple(x for x in mixins if x is not self.mixin))


def set_mixin(module: nn.Module, mixin: type[Mixin], enabled: bool) -> None:
    """Add `mixin` to `module` or remove it. The module's class records it, so the caller keeps no patch object."""
    if enabled != isinstance(module, mixin):
        patch = MixinPatch(mixin)
        patch.apply(module)
        if not enabled:
            patch.remove()


def get_original_class(cls: type) -> Any:
    """Return `cls` without any mixins that were added to it."""
    return _split_class(cls)[0]


def create_blank_module(original_class: Any, *kinds: str) -> nn.Module:
    """Create an uninitialized module of `original_class` with the mixins named by `kinds`, for pickle to fill."""
    return object.__new__(_build_class(original_class, tuple(map(stored.resolve_kind, kinds))))


def _split_class(cls: type) -> tuple[Any, tuple[Any, ...]]:
    """Return the original class and the mixins from which `_build_class` made `cls`."""
    return vars(cls).get("_attnproc_parts", (cls, ()))


@functools.cache
def _build_class(original_class: Any, mixins: tuple[Any, ...]) -> type[nn.Module]:
    """Return the subclass of `original_class` that has `mixins`, or that class itself if there are none."""
    if not mixins:
        return original_class
    attributes = {
        "__qualname__": original_class.__qualname__,
        "__module__": original_class.__module__,
        "_attnproc_parts": (original_class, mixins),
    }
    return type(original_class)(original_class.__name__, (*mixins, original_class), attributes)
