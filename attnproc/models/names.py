"""Matches the names and globs that a user gives against the names of layers."""

from collections.abc import Collection
from fnmatch import fnmatchcase


def strip_processor_suffix(key: str) -> str:
    """Convert a key of diffusers' `attn_processors`, which ends in `.processor`, to a layer name."""
    return key.removesuffix(".processor")


def is_glob(key: str) -> bool:
    """Return whether `key` contains one of the wildcard characters `*`, `?` and `[`."""
    return any(character in key for character in "*?[")


def match_names(key: str, names: Collection[str]) -> list[str]:
    """Return the `names` that match a name or glob. An exact name costs one membership test."""
    key = strip_processor_suffix(key)
    if is_glob(key):
        return [name for name in names if fnmatchcase(name, key)]
    return [key] if key in names else []
