"""A processor's validated settings, and the dense/sparse schedule that they define."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from attnproc.backends import ranking
from attnproc.backends.base import get_compute_capability
from attnproc.backends.dispatch import check_precision
from attnproc.backends.registry import FAMILIES, check_backend, get_registered_backends
from attnproc.checks import check_integer, check_number
from attnproc.masks import Cluster
from attnproc.runtime.run_state import StepInfo
from attnproc.runtime.schedule import MAX_COUNT, check_steps, interpolate_schedule, resolve_step_count

_MIN_TOKENS_FLOOR = 7168
"""Below this length, attention is too small a part of a block's time for sparsity to justify its error."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one processor. `SparseProcessor` documents the fields that are not listed here.

    Attributes:
        generator: The mask generator; None for a dense processor.
        sparsities: The sparsity schedule; empty if the generator's own sparsity applies at every step.
    """

    generator: Any = None
    sparsities: tuple[float, ...] = ()
    dense_steps: float = 0.2
    dense_layers: int = 1
    min_tokens: int | None = None
    refresh_steps: int = 1
    backend: str = "auto"
    precision: str | None = "auto"
    min_dense_steps: int = 0
    dense_last_steps: float = 0
    warmup_precision: str | None = None
    references: str = "exact"
    warmup_max_error: float | None = None

    def __post_init__(self) -> None:
        """Validate and normalize the fields. Raises ValueError for an invalid value."""
        object.__setattr__(self, "backend", check_backend(self.backend))
        check_precision(self.precision)
        try:
            check_precision(self.warmup_precision)
        except ValueError as error:
            raise ValueError(f"warmup_precision: {error}") from None
        if self.warmup_max_error is not None:
            object.__setattr__(self, "warmup_max_error", check_number("warmup_max_error", self.warmup_max_error))
            if not isinstance(self.generator, Cluster):
                raise ValueError(f"warmup_max_error needs Cluster, which bounds its error, got {self.generator!r}")
        self._check_backend_support()
        if self.references not in ("exact", "sparse"):
            raise ValueError(f'references must be "exact" or "sparse", got {self.references!r}')
        if self.references == "sparse" and getattr(self.generator, "needs_grid", False):
            raise ValueError('references="sparse" needs a method that works without a grid, such as Cluster or SLA')
        normalized = {name: check_steps(name, getattr(self, name)) for name in ("dense_steps", "dense_last_steps")}
        minimums = {"dense_layers": 0, "refresh_steps": 1, "min_dense_steps": 0}
        if self.min_tokens is not None:
            minimums["min_tokens"] = 0
        for name, minimum in minimums.items():
            normalized[name] = check_integer(name, getattr(self, name), minimum, MAX_COUNT)
        vars(self).update(normalized)

    def _check_backend_support(self) -> None:
        """Raise ValueError if `backend` supports these settings on no device, rather than fail in mid-generation."""
        feature, registered = "dense" if self.generator is None else "sparse", get_registered_backends()
        names = registered if self.backend == "auto" else FAMILIES.get(self.backend, (self.backend,))
        backends = [backend for name, backend in registered.items() if name in names and feature in backend.features]
        if not backends:
            raise ValueError(f"backend {self.backend!r} has no {feature} attention")
        if self.precision not in (None, "auto") and not any(self.precision in x.precisions for x in backends):
            raise ValueError(f"backend {self.backend!r} has no {feature} attention at precision {self.precision!r}")
        precision = self.warmup_precision
        dense_backends = [backend for backend in backends if "dense" in backend.features]
        if precision not in (None, "auto") and not any(precision in x.precisions for x in dense_backends):
            raise ValueError(f"backend {self.backend!r} has no dense attention at warmup_precision {precision!r}")

    def count_warmup_steps(self, num_steps: int | None) -> int:
        """Return the number of initial dense steps among `num_steps`, or its lower bound if `num_steps` is None."""
        return max(resolve_step_count(self.dense_steps, num_steps), int(self.dense_steps > 0), self.min_dense_steps)

    def get_dense_reason(self, block_index: int | None, step_info: StepInfo) -> str | None:
        """Return why the schedule keeps this transformer block dense at this step, or None if it may be sparse."""
        if self.warmup_max_error is None and (reason := self._get_warmup_reason(block_index, step_info)):
            return reason
        step, num_steps = step_info.step, step_info.num_steps
        last_step_count = resolve_step_count(self.dense_last_steps, num_steps)
        if last_step_count and step is not None and num_steps is not None and step >= num_steps - last_step_count:
            return f"last steps (dense_last_steps={self.dense_last_steps})"
        return None

    def _get_warmup_reason(self, block_index: int | None, step_info: StepInfo) -> str | None:
        """Return the setting that makes this a warm-up layer or a warm-up step, or None if it is neither."""
        if (block_index or 0) < self.dense_layers:
            return f"warm-up layer (dense_layers={self.dense_layers})"
        if self.is_warming_up(step_info):
            dense_step_count = max(resolve_step_count(self.dense_steps, step_info.num_steps), int(self.dense_steps > 0))
            name = "dense_steps" if dense_step_count >= self.min_dense_steps else "min_dense_steps"
            return f"warm-up steps ({name}={getattr(self, name)})"
        return None

    def is_bounded_warmup(self, block_index: int | None, step_info: StepInfo) -> bool:
        """Return whether `warmup_max_error` is set and this is a warm-up layer or a warm-up step."""
        return self.warmup_max_error is not None and self._get_warmup_reason(block_index, step_info) is not None

    def is_warming_up(self, step_info: StepInfo) -> bool:
        """Return whether this step is one of the initial dense steps.

        If the number of steps is unknown, a float `dense_steps` is compared with `step_info.progress` instead.
        """
        if step_info.step is None:
            return False
        progress = step_info.progress
        is_early = isinstance(self.dense_steps, float) and progress is not None and progress < self.dense_steps
        return is_early or step_info.step < self.count_warmup_steps(step_info.num_steps)

    def get_generator(self, step_info: StepInfo, block_index: int | None = None) -> Any:
        """Return the generator with the sparsity and the error bound of this step and transformer block."""
        generator = self._get_scheduled_generator(step_info)
        if not self.is_bounded_warmup(block_index, step_info):
            return generator
        bounds = self.warmup_max_error, generator.max_error
        return replace(generator, max_error=min(bound for bound in bounds if bound is not None))

    def _get_scheduled_generator(self, step_info: StepInfo) -> Any:
        """Return the generator with this step's sparsity, or the lowest one if the step or step count is unknown."""
        if not self.sparsities:
            return self.generator
        step, num_steps = step_info.step, step_info.num_steps
        if step is None or num_steps is None:
            return replace(self.generator, sparsity=min(self.sparsities))
        warmup_steps = self.count_warmup_steps(num_steps)
        sparse_steps = num_steps - warmup_steps - resolve_step_count(self.dense_last_steps, num_steps)
        sparsity = interpolate_schedule(self.sparsities, step - warmup_steps, sparse_steps)
        return replace(self.generator, sparsity=sparsity)

    def describe_unapplied_schedule(self, step_info: StepInfo) -> str | None:
        """Return a warning text that lists the settings which need an unknown step or step count, or None."""
        if step_info.step is not None and step_info.num_steps is not None:
            return None
        effects = []
        if self.dense_steps and step_info.step is None:
            effects.append(f"dense_steps={self.dense_steps} gives no warm-up")
        elif self.dense_steps and isinstance(self.dense_steps, float) and step_info.progress is None:
            effects.append(f"dense_steps={self.dense_steps} keeps only the first step dense")
        elif self.min_dense_steps and step_info.step is None:
            effects.append(f"min_dense_steps={self.min_dense_steps} gives no warm-up")
        if self.dense_last_steps:
            effects.append(f"dense_last_steps={self.dense_last_steps} has no effect")
        if self.sparsities:
            effects.append(f"sparsity={self.sparsities} stays at its lowest value")
        unknown = "the step" if step_info.step is None else "the number of steps"
        return f"{' and '.join(effects)} here, since {unknown} is not known" if effects else None

    def resolve_min_tokens(self, device: torch.device, inner_dim: int) -> int:
        """Return `min_tokens`, or its default for `device` and `inner_dim` (num_heads * head_dim) if it is None.

        The default is higher on GPUs that outpace the host. An H100's time for a stock block grows with
        `inner_dim * seq_len`, and must exceed the 4 ms that a slow host needs to launch a sparse block. The host needs
        longer for a generator whose kernel launches are not replayed from a launch list.
        """
        if self.min_tokens is not None:
            return self.min_tokens
        if not 90 <= (get_compute_capability(device) or 0) < 120:
            return ranking.LONG_SEQ_LEN_ON_SLOWER_GPUS
        min_tokens_at_dim_1536 = 9216 if getattr(self.generator, "is_replayed", False) else 12288
        return max(min_tokens_at_dim_1536 * 1536 // inner_dim, _MIN_TOKENS_FLOOR)

    def describe_min_tokens(self, min_tokens: int) -> str:
        """Return the dense reason for a sequence that is shorter than the resolved `min_tokens`."""
        is_gpu_default = self.min_tokens is None and min_tokens != ranking.LONG_SEQ_LEN_ON_SLOWER_GPUS
        return f"shorter than min_tokens={min_tokens}" + ", the default for this GPU and model size" * is_gpu_default

    @property
    def caches_plans(self) -> bool:
        """Whether a layer keeps its plan for a later step, to reuse it or to pass it to the generator."""
        return self.refresh_steps > 1 or getattr(self.generator, "wants_previous", False)
