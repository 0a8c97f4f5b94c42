"""The `Backend` declaration, and the check of a call's requirements against it."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from attnproc.backends import probe_cache
from attnproc.call import Call, Precision, Result

AttendFunction = Callable[[Call], Result]
Feature = Literal[
    "dense", "sparse", "summary", "key_mask", "mask", "bias", "causal", "dropout", "gqa", "value_dim", "lse", "grad"
]
FEATURES: dict[Feature, str] = {
    "dense": "dense calls",
    "sparse": "a block mask",
    "summary": "summaries of skipped blocks",
    "key_mask": "a key-padding mask",
    "mask": "an attention mask other than key padding",
    "bias": "an additive mask other than key padding",
    "causal": "a causal mask",
    "dropout": "dropout",
    "gqa": "grouped key heads",
    "value_dim": "different head dims for keys and values",
    "lse": "returning the LSE",
    "grad": "gradients",
}
"""Each feature's description in error messages."""
HALF_DTYPES = (torch.bfloat16, torch.float16)


class CallRequirements(NamedTuple):
    """The properties of a call that determine its backend. It holds no tensor, so it can be a cache key."""

    device: torch.device
    dtype: torch.dtype
    query_len: int
    key_len: int
    head_dim: int
    features: frozenset[Feature] = frozenset({"dense"})
    block_size: tuple[int, int] | None = None

    @classmethod
    def from_call(cls, call: Call) -> "CallRequirements":
        """Derive the requirements from the call's shapes and options, without reading tensor values."""
        _, query_len, num_heads, head_dim = call.q.shape
        _, key_len, num_kv_heads, value_dim = call.v.shape
        plan = call.plan
        features = _build_feature_set(
            plan is None,
            plan is not None,
            plan is not None and plan.summary > 0,
            call.key_mask is not None,
            call.mask is not None,
            call.mask is not None and call.mask.dtype != torch.bool,
            call.is_causal,
            call.dropout_p > 0,
            num_heads != num_kv_heads,
            head_dim != value_dim,
            call.return_lse,
            call.needs_grad,
        )
        block_size = plan.block_size if plan else None
        return cls(call.q.device, call.q.dtype, query_len, key_len, head_dim, features, block_size)


class PackedSequences(NamedTuple):
    """The boundaries of sequences that are concatenated along the token dimension.

    Attributes:
        query_offsets: Cumulative query lengths, int32 [num_sequences + 1] on the device of the queries.
        key_offsets: Cumulative key lengths, in the same format.
        max_query_len: An upper bound on the query length of any sequence.
        max_key_len: An upper bound on the key length of any sequence.
    """

    query_offsets: Tensor
    key_offsets: Tensor
    max_query_len: int
    max_key_len: int


@functools.cache
def _build_feature_set(*flags: bool) -> frozenset[Feature]:
    """Return the features whose flag is true, given one flag per key of `FEATURES` in order."""
    return frozenset(feature for feature, flag in zip(FEATURES, flags, strict=True) if flag)


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """An attention kernel and a declaration of the calls that it supports. Pass it to `register_backend`.

    Attributes:
        name: The name that selects the backend in `backend=`.
        attend: Computes `(output, LSE or None)` for a `Call`. It receives only calls that match this declaration,
            and may raise BackendError to reject one.
        features: The supported keys of `FEATURES`.
        devices: The supported device types, or None for any.
        capabilities: The supported NVIDIA compute capabilities as 10 * major + minor, or None for any. It is not
            checked on ROCm.
        dtypes: The supported dtypes, or None for any.
        head_dims: The supported head dims, or None for any.
        precisions: The supported precisions. Without "full", the first one is the default.
        limits: Checks further restrictions. Returns the reason why a call is unsupported, or None.
        probe: Imports, compiles or loads what `attend` needs on a device, and raises if it cannot. It runs once per
            device, and only for a call that passes the checks above.
        probe_kernel: Like `probe`, for a kernel that is built or tested per (device, dtype, head_dim, precision).
        shared_backward: Whether `attend` builds no autograd graph and uses attnproc's Triton backward instead.
        probe_backward: Like `probe_kernel`, per (device, dtype, head_dim) of the calls that need gradients.
        installed_limits: Like `limits`, for restrictions that depend on the installed version. It is called after
            `probe` and before `probe_kernel`.
        install: Installation advice, which is appended to the message of a failed `probe`.
        attend_packed: Computes packed sequences, given as a call with a batch size of 1, in one kernel launch.

    Raises:
        ValueError: If `attend` is not callable, or `features` or `precisions` holds an unknown value.
    """

    name: str
    attend: AttendFunction
    features: tuple[Feature, ...] = ("dense",)
    devices: Collection[str] | None = None
    capabilities: Collection[int] | None = None
    dtypes: Collection[torch.dtype] | None = None
    head_dims: Collection[int] | None = None
    precisions: tuple[Precision, ...] = ("full",)
    limits: Callable[[CallRequirements, Precision], str | None] | None = None
    probe: Callable[[torch.device], object] | None = None
    probe_kernel: Callable[[torch.device, torch.dtype, int, Precision], object] | None = None
    shared_backward: bool = False
    probe_backward: Callable[[torch.device, torch.dtype, int], object] | None = None
    installed_limits: Callable[[CallRequirements, Precision], str | None] | None = None
    install: str = ""
    attend_packed: Callable[[Call, PackedSequences], Result] | None = None

    def __post_init__(self) -> None:
        if not callable(self.attend):
            raise ValueError(f"attend must be a function of one Call, got {self.attend!r}")
        if not set(self.features) <= set(FEATURES):
            raise ValueError(f"features must be among {list(FEATURES)}, got {self.features!r}")
        if not self.precisions or not set(self.precisions) <= set(get_args(Precision)):
            raise ValueError(f"precisions must be among {get_args(Precision)}, got {self.precisions!r}")

    @property
    def default_precision(self) -> Precision:
        """The precision of a call that names this backend but no precision."""
        return "full" if "full" in self.precisions else self.precisions[0]

    def get_unsupported_device_reason(self, device: torch.device) -> str | None:
        """Return why the device's type or compute capability is unsupported, or None if both are supported."""
        if self.devices is not None and device.type not in self.devices:
            return f"runs on {_format_values(self.devices)}, not {device.type}"
        if self.capabilities is not None:
            capability = get_compute_capability(device)
            if capability is not None and capability not in self.capabilities:
                return f"needs compute capability {_format_values(self.capabilities)}, not {capability}"
        return None

    def get_unsupported_reason(self, requirements: CallRequirements, precision: Precision) -> str | None:
        """Return why a call does not match the declaration, or None if it does. This imports no kernel."""
        if reason := self.get_unsupported_device_reason(requirements.device):
            return reason
        if missing := requirements.features.difference(self.features):
            return f"does not support {' or '.join(text for name, text in FEATURES.items() if name in missing)}"
        if precision not in self.precisions:
            return f"has precision {_format_values(self.precisions)}, not {precision}"
        if self.dtypes is not None and requirements.dtype not in self.dtypes:
            return f"takes dtype {_format_values(self.dtypes)}, not {requirements.dtype}"
        if self.head_dims is not None and requirements.head_dim not in self.head_dims:
            return f"takes head dim {_format_values(self.head_dims)}, not {requirements.head_dim}"
        return self.limits(requirements, precision) if self.limits else None

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        """Return why `probe` fails on `device`, with the installation advice, or None if it passes."""
        reason = probe_cache.get_probe_failure(self, self.probe, device)
        advice = f"; {self.install}" if reason and self.install and self.install not in reason else ""
        return reason and f"is not usable here ({reason}){advice}"

    def get_kernel_unavailable_reason(self, requirements: CallRequirements, precision: Precision) -> str | None:
        """Return why the forward or backward kernel for a call failed its probe or an earlier call, or None."""
        variant = requirements.device, requirements.dtype, requirements.head_dim
        # The probe function is the cache key, so backends that share a backward probe it only once.
        if "grad" in requirements.features and (
            reason := probe_cache.get_probe_failure(self.probe_backward, self.probe_backward, *variant)
        ):
            return f"has no usable backward here ({reason})"
        reason = probe_cache.get_probe_failure(self, self.probe_kernel, *variant, precision)
        return reason and f"is not usable here ({reason})"


def get_compute_capability(device: torch.device) -> int | None:
    """Return 10 * major + minor for an NVIDIA GPU, and None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _format_values(values: Collection[object]) -> str:
    """Format the allowed values for an error message, as "64 or 128" or "8 to 256 in steps of 8"."""
    if isinstance(values, range):
        return f"{values[0]} to {values[-1]}" + (f" in steps of {values.step}" if values.step > 1 else "")
    return " or ".join(map(str, values))
