"""`MethodPatch`: replaces a method of one module, beneath the hooks of diffusers and accelerate.

In that position, offloading can be enabled and disabled around the patch in any order, and torch.compile never traces
those hooks.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from attnproc import stored
from attnproc.internals.accelerate import HOOKED_FORWARD_ATTRIBUTE
from attnproc.internals.diffusers import get_hook_forward_slots
from attnproc.internals.torch import is_tracing
from attnproc.patching.base import Patch, UnsupportedPatchError, get_registered_patches


def get_forward_slots(module: nn.Module) -> list[tuple[Any, str]]:
    """Return each (object, attribute name) that may hold the module's `forward`, including those of hooks."""
    return [(module, "forward"), (module, HOOKED_FORWARD_ATTRIBUTE), *get_hook_forward_slots(module)]


class MethodPatch(Patch):
    """A callable that takes the place of a bound method. Subclasses implement `run`.

    A copy or pickle of the module gets patches of its own.

    Attributes:
        kind: The key of the class in `attnproc.stored`.
        pickled_attributes: The attributes that are pickled. They are the arguments of `__init__`, in order.
        method_name: The name of the method that is replaced.
    """

    kind: ClassVar[str]
    pickled_attributes: ClassVar[tuple[str, ...]]
    method_name = "forward"
    _instance_function: Callable[..., Any] | None = None
    # Set on a removed patch that another library's closure still calls, so that a later patch can take over its place.
    _successor: "MethodPatch | None" = None
    _is_retained = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Handle one call of the method. The original is `self.original_function(self.module, *args, **kwargs)`."""
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_applied:
            return self.run(*args, **kwargs)
        if self._successor is not None:
            return self._successor(*args, **kwargs)
        return self.original_function(self.module, *args, **kwargs)

    @property
    def original_function(self) -> Callable[..., Any]:
        """The unbound function that the patch replaces. The class's is looked up in each call, as scripts change it."""
        if is_tracing():
            return self._traced_function
        return self._instance_function or getattr(type(self.module), self.method_name)

    @property
    def __wrapped__(self) -> MethodType:
        """The original bound method, whose signature pipelines read."""
        return MethodType(self.original_function, self.module)

    def _set_original(self, module: nn.Module, function: Callable[..., Any] | None) -> None:
        """Remember `function` as the method to replace. None stands for that of the module's class."""
        class_function = getattr(type(module), self.method_name)
        self._instance_function = None if function is class_function else function
        self._traced_function = function or class_function

    def _get_slots(self, module: nn.Module) -> list[tuple[Any, str]]:
        """Return each (object, attribute name) that may hold the method, including those of offloading hooks."""
        if self.method_name != "forward":
            return [(module, self.method_name)]
        return get_forward_slots(module)

    def _install(self, module: nn.Module) -> None:
        """Replace the bound method in each attribute that holds it, or else attach to a patch that is still wrapped.

        Raises `UnsupportedPatchError` if other code has replaced the method.
        """
        is_installed = False
        for holder, name in self._get_slots(module):
            method = getattr(holder, name, None)
            if isinstance(method, MethodPatch) and not method.is_applied:  # The other library has put it back.
                method = method.__wrapped__
            if isinstance(method, MethodType) and method.__self__ is module:
                self._set_original(module, method.__func__)
                vars(holder)[name], is_installed = self, True
        if is_installed:
            self._is_retained = False
            return
        for patch in get_registered_patches(module):
            if isinstance(patch, MethodPatch) and patch._is_retained and patch.method_name == self.method_name:
                if patch is not self:
                    self._set_original(module, patch._instance_function)
                    patch._successor = self
                return
        raise UnsupportedPatchError(f"other code has replaced the module's {self.method_name} method")

    def _uninstall(self) -> None:
        """Restore the original method. If another library's wrapper holds this patch, it stays as a pass-through."""
        module, is_removed = self.module, False
        for holder, name in self._get_slots(module):
            if vars(holder).get(name) is self:
                is_removed = True
                if holder is module and name == self.method_name and self._instance_function is None:
                    del vars(module)[name]
                else:
                    vars(holder)[name] = self.__wrapped__
        for patch in get_registered_patches(module):
            if isinstance(patch, MethodPatch) and patch._successor is self:
                patch._successor, is_removed = None, True
        self._is_retained = not is_removed

    def __reduce__(self) -> tuple:
        state = {name: getattr(self, name) for name in self.pickled_attributes}
        state |= {"module": self.module, "function": self._instance_function}
        if not self.is_applied:
            state["successor"] = self._successor
        return stored.blank, (self.kind,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(*(state[name] for name in self.pickled_attributes))  # type: ignore[misc]
        self._set_original(state["module"], state["function"])
        self._is_retained, self._successor = "successor" in state, state.get("successor")
        self._register(state["module"], is_applied=not self._is_retained)
