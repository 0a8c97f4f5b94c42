"""Reads from the Python call stack what diffusers does not pass to a processor: the model, the layer and the step.

The tests in tests/processors check each function here against the installed version of diffusers.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from torch import nn

from attnproc.internals.torch import is_initialized_module

T = TypeVar("T")
_SETTER_NAMES = ("__setattr__", "set_processor", "fn_recursive_attn_processor", "set_attn_processor")
_FRAME_STATE_KEY = "<attnproc>"


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _get_module_name(frame: FrameType) -> str:
    """Return the name of the Python module whose code `frame` runs, or ""."""
    return frame.f_globals.get("__name__", "")


def get_frame_state(frame: FrameType, factory: Callable[[], T]) -> T:
    """Return the object stored on `frame`, creating it with `factory` if needed. It is released with the frame."""
    variables = frame.f_locals
    if _FRAME_STATE_KEY not in variables:
        variables[_FRAME_STATE_KEY] = factory()
    return variables[_FRAME_STATE_KEY]


def read_local_values(frame: FrameType) -> list[object]:
    """Return the values of the local variables of `frame`, without making the frame keep them alive."""
    variables, code = frame.f_locals, frame.f_code
    values = list(variables.values())
    # Before Python 3.13, a function's `f_locals` is a snapshot that stays on the frame, so a later `del model` would
    # free nothing. It is emptied unless it has a reference besides the frame's, `variables` and the argument below,
    # which means that the function holds the result of `locals()`.
    if code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict and sys.getrefcount(variables) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return values


def find_set_attn_processor_frame() -> FrameType | None:
    """Return the frame of the innermost model `set_attn_processor` call on the stack, or None."""
    frames = (frame for frame in _walk_stack(sys._getframe(1)) if frame.f_code.co_name == "set_attn_processor")
    return next((frame for frame in frames if isinstance(frame.f_locals.get("self"), nn.Module)), None)


def is_assigned_by_diffusers() -> bool:
    """Return whether diffusers, not the user, started the current processor assignment, as when fusing projections."""
    is_in_setter = False
    for frame in _walk_stack(sys._getframe(1)):
        if frame.f_code.co_name in _SETTER_NAMES:
            is_in_setter = True
        elif is_in_setter and (frame.f_back is None or frame.f_back.f_code.co_name not in _SETTER_NAMES):
            is_diffusers = _get_module_name(frame).startswith("diffusers.")
            return is_diffusers and frame.f_code.co_name != "set_default_attn_processor"
    return False


def find_pipeline_frames() -> tuple[Any, list[FrameType]]:
    """Return the pipeline that this thread is calling (or None), and the frames that may contain its denoising loop.

    The frames are ordered innermost first, and the last one is the pipeline's outermost `__call__`.
    """
    from diffusers import DiffusionPipeline

    pipe, frames, frame_count = None, [], 0
    for frame in _walk_stack(sys._getframe(1)):
        code = frame.f_code
        is_call = code.co_name == "__call__" and not _get_module_name(frame).startswith("torch.")
        if is_call or "t" in code.co_varnames:
            frames.append(frame)
        if is_call:
            variables = frame.f_locals
            # The blocks of a modular pipeline receive the pipeline as `components`.
            candidate = variables.get("components", variables.get("self"))
            is_pipeline = isinstance(candidate, DiffusionPipeline) or hasattr(type(candidate), "update_components")
            if candidate is pipe if pipe is not None else is_pipeline:
                pipe, frame_count = candidate, len(frames)
    return pipe, frames[:frame_count]


def find_live_models() -> list[nn.Module]:
    """Return every diffusers model in the process, because a layer has no reference to its model. It takes 0.1 s."""
    from diffusers import ModelMixin

    return [obj for obj in gc.get_objects() if issubclass(type(obj), ModelMixin) and is_initialized_module(obj)]
