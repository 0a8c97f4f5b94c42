"""Attention backends: one adapter and declaration per kernel family, their ranking, and the dispatcher."""

from attnproc.backends.base import Backend, CallRequirements, Feature
from attnproc.backends.registry import AttentionBackend, check_backend, get_registered_backends, register_backend

__all__ = [
    "AttentionBackend",
    "Backend",
    "CallRequirements",
    "Feature",
    "check_backend",
    "get_registered_backends",
    "register_backend",
]
