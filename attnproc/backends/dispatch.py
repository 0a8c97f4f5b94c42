"""The dispatch stage: selects a backend for a call, runs it, and falls back to the next backend if it fails."""

import functools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from attnproc.backends import base, native, probe_cache, ranking
from attnproc.backends.adapter_utils import MAX_BATCH_SIZE, attend_in_batch_chunks
from attnproc.backends.backward import attend_with_shared_backward
from attnproc.backends.base import AttendFunction, Backend, CallRequirements
from attnproc.backends.padding import find_padding
from attnproc.backends.registry import FAMILIES, check_backend, get_registered_backends
from attnproc.call import Call, Precision, Result
from attnproc.errors import BackendError, KernelError
from attnproc.warn import warn_once

PRECISIONS = (None, "auto", *get_args(Precision))
BACKEND_ENV_VAR = "ATTNPROC_BACKEND"

Rejections = tuple[tuple[str, str], ...]
"""Pairs of a backend's name and the reason why it cannot run a call."""


class BackendSelection(NamedTuple):
    """The result of `select_backend`.

    Attributes:
        backend: The selected backend, or None if no candidate supports the call.
        precision: The precision at which it runs the call.
        rejections: The candidates that rank higher but cannot run the call.
    """

    backend: Backend | None
    precision: Precision
    rejections: Rejections

    @property
    def reason(self) -> str:
        """The rejections as one line of text."""
        return "; ".join(f"{name} {reason}" for name, reason in self.rejections)


def dispatch_attention(
    call: Call, backend: str = "auto", precision: str | None = None, *, is_compiled: bool = False, scope: object = None
) -> tuple[Tensor, Tensor | None, str, Precision]:
    """Select a backend for `call` and run it. If it rejects the call or fails to compile, try the next candidate.

    Args:
        call: The validated call. Its `precision` field is ignored.
        backend: "auto", or the name of a backend or of a backend family.
        precision: One of `PRECISIONS`.
        is_compiled: Whether this runs inside a custom op of a compiled graph; see `find_padding`.
        scope: The object for whose lifetime the analysis of `call.mask` may be cached; see `find_padding`.

    Returns:
        The output, the LSE or None, the name of the backend that ran, and the precision that it used.

    Raises:
        BackendError: If no candidate can run the call.
        ValueError: If `backend` or `precision` is invalid.
    """
    device_type = call.q.device.type
    is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if is_autocast or not call.q.dtype == call.k.dtype == call.v.dtype:
        q, k, v = cast_to_common_dtype(call.q, call.k, call.v)
        call = replace(call, q=q, k=k, v=v)
        with torch.autocast(device_type, enabled=False):
            return dispatch_attention(call, backend, precision, is_compiled=is_compiled, scope=scope)

    if call.scale <= 0:  # Kernels take each row's maximum score before scaling, so they need a positive scale.
        call = replace(call, q=call.q * (-1 if call.scale else 0), scale=-call.scale or 1 / math.sqrt(call.q.shape[3]))

    requirements, query_mask = CallRequirements.from_call(call), None
    if (
        call.mask is not None
        and (key_mask_requirements := _get_key_mask_requirements(requirements, backend, precision))
        and (padding := find_padding(call.mask, len(call.q), is_compiled=is_compiled, scope=scope))
    ):
        key_mask = padding.key_mask if call.key_mask is None else padding.key_mask & call.key_mask
        call, query_mask = replace(call, mask=None, key_mask=key_mask), padding.query_mask
        requirements = key_mask_requirements

    excluded: Rejections = ()
    while True:
        selected, used_precision, _ = selection = select_backend(requirements, backend, precision, excluded=excluded)
        if selected is None:
            raise BackendError(f"backend {check_backend(backend)!r} cannot run this call: {selection.reason}")
        if used_precision != "full" and backend == "auto" and selected.name in ranking.EMULATING_BACKENDS:
            _warn_of_emulation(selected, selection, requirements.device)
        if call.precision != used_precision:
            call = replace(call, precision=used_precision)
        try:
            out, lse = _get_attend_function(selected, call)(call)
            break
        except KernelError as error:
            variant = requirements.device, requirements.dtype, requirements.head_dim, used_precision
            probe_cache.record_failure(error, selected, *variant)
        except BackendError as error:
            excluded += ((selected.name, f"rejected it ({error})"),)

    if query_mask is not None:
        out = out.masked_fill(~query_mask[:, :, None, None], 0)
        lse = None if lse is None else lse.masked_fill(~query_mask[:, None], -torch.inf)
    return out, lse, selected.name, used_precision


def select_backend(
    requirements: CallRequirements, backend: str = "auto", precision: str | None = None, *, excluded: Rejections = ()
) -> BackendSelection:
    """Return the backend and precision that `dispatch_attention` would use for a call with these requirements.

    The first selection of a kernel runs its probes, which may compile and self-test it. Later selections are cached.
    The backends in `excluded` are skipped. Raises ValueError if `backend` or `precision` is invalid.
    """
    check_precision(precision)
    name = backend if backend == "auto" else check_backend(backend)
    return _select_backend_cached(requirements, name, precision, excluded, get_selection_version())


def get_selection_version() -> tuple[int, str | None]:
    """Return the global state on which selections depend: the probe cache's version and `ATTNPROC_BACKEND`.

    Any cache of selections must read this before it selects, and include it in its key.
    """
    return probe_cache.version, os.environ.get(BACKEND_ENV_VAR)


def check_precision(precision: object) -> None:
    """Raise ValueError unless `precision` is one of `PRECISIONS`."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, got {precision!r}")


def cast_to_common_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast q, k and v to the autocast dtype if autocast is enabled, as SDPA does, and otherwise to the dtype of v."""
    dtype, device_type = v.dtype, v.device.type
    if device_type != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _get_key_mask_requirements(
    requirements: CallRequirements, backend: str, precision: str | None
) -> CallRequirements | None:
    """Return the requirements of the call with a key mask in place of its general mask, or None if that gains nothing.

    Checking a mask for key padding synchronizes with the device. That is wasted if no backend supports the call with
    a key mask, or if SDPA runs it in both forms.
    """
    key_mask_requirements = requirements._replace(features=requirements.features - {"mask", "bias"} | {"key_mask"})
    with_mask = select_backend(requirements, backend, precision).backend
    with_key_mask = select_backend(key_mask_requirements, backend, precision).backend
    if with_key_mask is None or (with_key_mask is with_mask and with_mask in native.BACKENDS):
        return None
    return key_mask_requirements


def _get_attend_function(backend: Backend, call: Call) -> AttendFunction:
    """Return `backend.attend`, with any wrappers that `call` needs.

    The wrappers handle an empty call, gradients, a GPU other than the current one and a batch that must be split.
    """
    q = call.q
    if q.numel() == 0 or call.k.numel() == 0:
        return _attend_empty
    attend = backend.attend
    if backend.shared_backward and call.needs_grad:
        attend = functools.partial(attend_with_shared_backward, attend, _attend_full_precision)
    if q.is_cuda:
        if q.device.index != torch.cuda.current_device():
            attend = functools.partial(_attend_on_query_device, attend)
        if len(q) > MAX_BATCH_SIZE and call.plan is None:
            attend = functools.partial(attend_in_batch_chunks, attend)
    return attend


def _attend_empty(call: Call) -> Result:
    """Return zeros and an LSE of -inf for a call without queries or without keys."""
    q, k, v = call.q, call.k, call.v
    # Adding the zero terms connects the output to the autograd graph.
    out = q.new_zeros(*q.shape[:3], v.shape[3]) + q.sum() * 0 + k.sum() * 0 + v.sum() * 0
    lse = q.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf, dtype=torch.float32)
    return out, lse if call.return_lse else None


def _attend_full_precision(call: Call) -> Result:
    """Run `call` on the best full-precision backend."""
    return dispatch_attention(call, "auto", "full")[:2]


def _attend_on_query_device(attend: AttendFunction, call: Call) -> Result:
    """Run `attend(call)` with the GPU of `call.q` as the current CUDA device."""
    with torch.cuda.device(call.q.device):
        return attend(call)


@functools.lru_cache(maxsize=4096)
def _select_backend_cached(
    requirements: CallRequirements,
    requested_name: str,
    precision: str | None,
    excluded: Rejections,
    selection_version: tuple[int, str | None],
) -> BackendSelection:
    """Return the first candidate that supports the call and passes its probes, and warn of unexpected failures."""
    try:
        preferred_name = check_backend(selection_version[1] or "auto") if requested_name == "auto" else "auto"
    except ValueError as error:
        raise ValueError(f"{BACKEND_ENV_VAR}: {error}") from None
    device, excluded_reasons = requirements.device, dict(excluded)
    candidates = list(_iterate_candidates(requirements, requested_name, precision))
    if preferred_name != "auto":
        preferred = get_registered_backends().get(preferred_name)  # None for a family name.
        if preferred is not None and (reason := preferred.get_unsupported_device_reason(device)):
            _warn_of_fallback(preferred_name, reason)
        candidates = [*_iterate_candidates(requirements, preferred_name, precision), *candidates]
    rejections: dict[str, str] = {}
    for backend, candidate_precision in dict.fromkeys(candidates):
        name = backend.name
        reason = excluded_reasons.get(name) or backend.get_unsupported_reason(requirements, candidate_precision)
        should_be_installed = requested_name == "auto" and name in (*ranking.BUNDLED_BACKENDS, preferred_name)
        if reason is None and (reason := backend.get_unavailable_reason(device)) and should_be_installed:
            _warn_of_fallback(name, reason)
        if reason is None and backend.installed_limits:
            reason = backend.installed_limits(requirements, candidate_precision)
        if reason is None:
            reason = backend.get_kernel_unavailable_reason(requirements, candidate_precision)
            if reason and requested_name != name:
                _warn_of_fallback(name, reason)
        if reason is None:
            rejections.pop(name, None)
            return BackendSelection(backend, candidate_precision, tuple(rejections.items()))
        rejections.setdefault(name, reason)
    return BackendSelection(None, "full", tuple(rejections.items()))


def _iterate_candidates(
    requirements: CallRequirements, requested_name: str, precision: str | None
) -> Iterator[tuple[Backend, Precision]]:
    """Yield the (backend, precision) pairs to try, best first, for "auto", a family name or a backend name."""
    backends = get_registered_backends()
    names = () if requested_name == "auto" else FAMILIES.get(requested_name, (requested_name,))
    explicit_precision = next((known for known in get_args(Precision) if known == precision), None)
    device, requires_grad = requirements.device, "grad" in requirements.features
    capability, is_sparse = base.get_compute_capability(device), "sparse" in requirements.features
    accepts_any_precision = precision == "auto" and not requires_grad
    for entry in ranking.get_ranked_entries(device.type, capability, is_sparse, requires_grad):
        is_allowed = (
            entry.backend in backends if requested_name == "auto" else entry.backend in names and entry.precision
        )
        matches_precision = accepts_any_precision or entry.precision in (None, explicit_precision or "full")
        if is_allowed and matches_precision and min(requirements.query_len, requirements.key_len) >= entry.min_seq_len:
            yield backends[entry.backend], entry.precision or explicit_precision or "full"
    for name in names:
        default = backends[name].default_precision
        # Naming a backend or its family accepts its reduced precision, except that a family name never implies FP4.
        yield backends[name], explicit_precision or ("full" if default == "fp4" and name != requested_name else default)


def _warn_of_fallback(name: str, reason: str) -> None:
    """Warn, once per backend, that the backend `name` is skipped."""
    warn_once(f"{name} {reason}. Using the next best backend.", ("fallback", name))


def _warn_of_emulation(backend: Backend, selection: BackendSelection, device: torch.device) -> None:
    """Warn, once per precision and device, that `backend` emulates 8 bits, unless `ATTNPROC_BACKEND` names it."""
    if backend.name == os.environ.get(BACKEND_ENV_VAR):
        return
    message = (
        f"no kernel supports this {selection.precision} call on {device}, so plain PyTorch emulates it, which is "
        f'slower than precision="full". {selection.reason}'
    )
    warn_once(message.strip(), ("emulation", selection.precision, device))
