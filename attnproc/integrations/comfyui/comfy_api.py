"""The node's only calls into the ComfyUI installation that has loaded it."""

import re
import sys
from contextlib import AbstractContextManager, nullcontext

MIN_VERSION = "0.19.3"


def check_version() -> None:
    """Raise RuntimeError if ComfyUI is older than `MIN_VERSION`, because older versions order tokens differently."""
    try:
        from comfyui_version import __version__ as version
    except ImportError:
        version = "of an unknown version"
    if _parse_version(version) < _parse_version(MIN_VERSION):
        raise RuntimeError(
            f"attnproc needs ComfyUI {MIN_VERSION} or newer, and this one is {version}. Older ones order some models' "
            "tokens differently, so text would be attended sparsely. Update ComfyUI."
        )


def _parse_version(version: str) -> list[int]:
    """Return the first three integers in `version`."""
    return [int(x) for x in re.findall(r"\d+", version)[:3]]


def allow_persistent_allocations() -> AbstractContextManager:
    """Return a context for tensors that outlive their block, which ComfyUI's block allocator does not expect."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)()
