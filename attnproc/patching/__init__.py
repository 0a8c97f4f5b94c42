"""The one interface through which attnproc changes a module, and its two mechanisms: methods and mixins."""

from attnproc.patching.base import Patch, PatchStatus, UnsupportedPatchError, find_patches, merge_statuses
from attnproc.patching.method import MethodPatch

__all__ = ["MethodPatch", "Patch", "PatchStatus", "UnsupportedPatchError", "find_patches", "merge_statuses"]
