"""Warnings that are issued once for each topic."""

import warnings
from collections.abc import Hashable

from torch.utils.weak import WeakIdKeyDictionary

_warned_topics = WeakIdKeyDictionary()


def should_warn(topic: Hashable, scope: object = None) -> bool:
    """Return True only in the first call for this `topic` and `scope` object. The default scope is the process."""
    topics = _warned_topics.setdefault(should_warn if scope is None else scope, set())
    is_new = topic not in topics
    topics.add(topic)
    return is_new


def warn_once(message: str, topic: Hashable = None, scope: object = None) -> None:
    """Issue `message` as a warning once for each `topic` and `scope`. The default topic is the message itself."""
    if should_warn(message if topic is None else topic, scope):
        warnings.warn(f"attnproc: {message}", stacklevel=3)
