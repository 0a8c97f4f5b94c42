"""The private names of accelerate that attnproc uses. Importing this module does not import accelerate."""

from typing import Any

from torch import nn

HOOKED_FORWARD_ATTRIBUTE = "_old_forward"
"""The attribute of a module that holds its `forward` while an accelerate hook wraps it."""


def get_accelerate_hook(module: nn.Module) -> Any:
    """Return the hook by which accelerate offloads or places `module`, or None."""
    return vars(module).get("_hf_hook")
