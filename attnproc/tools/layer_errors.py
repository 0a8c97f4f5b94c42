"""Estimates, during one dense generation, how much each mask in each layer would change the denoiser's prediction.

The estimate is the product of two cheap measurements. At a few steps, every mask runs on a sample of a layer's query
blocks, which gives its error in the layer's attention output. At one step, the denoiser runs again with only that layer
sparse, which gives the layer's gain: the fraction of such an error that passes its gate and the layers after it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc import stored
from attnproc.layout import TokenLayout
from attnproc.models.layers import get_layer_infos
from attnproc.models.selection import LayerRef
from attnproc.ops.functional import attention, sparse_attention
from attnproc.plan import Plan, PlanContext
from attnproc.processors import SparseProcessor
from attnproc.processors.tracker import Tracker
from attnproc.recipes.cache import has_other_cache
from attnproc.runtime.settings import Settings
from attnproc.tools.pipelines import Generation
from attnproc.tools.prediction_error import (
    apply_for_measurement,
    compute_relative_error,
    get_bound_processors,
    get_prediction,
    set_processors_enabled,
)
from attnproc.tools.report import report

NUM_MEASURED_STEPS = 2
MIN_STEP_INTERVAL = 6  # In a short run, a second measured step would cost too large a fraction of the time.
RERUN_FRACTION = 0.4  # Of the generation's forwards. If that is fewer than the layers, adjacent layers share a gain.
NUM_SAMPLED_BLOCKS = 256  # Over all heads.


class LayerCandidate(NamedTuple):
    """One way to run a layer.

    Attributes:
        generator: The mask generator, or None for dense attention.
        density: The fraction of blocks that it computes.
        cost: The density plus the work on summaries.
        error: The estimated relative L2 change in the denoiser's prediction.
    """

    generator: Any
    density: float
    cost: float
    error: float


class LayerErrors(NamedTuple):
    """A layer's `candidates` by generator index, and the fraction of the run's sparse forwards that its model makes."""

    candidates: dict[int, LayerCandidate]
    forward_fraction: float


def compute_sampled_error(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    dense_output: Tensor,
    context: PlanContext,
    num_blocks: int,
    precision: str | None = None,
) -> Tensor:
    """Return the mean squared difference between the output of `plan` and `dense_output`, as a scalar tensor.

    Only `num_blocks` evenly spaced query blocks are computed. q, k, v and `dense_output` are [B, S, H, D].
    """
    total_blocks, block_size = plan.block_mask.shape[2], plan.block_size[0]
    blocks = torch.arange(total_blocks, 2 * total_blocks * num_blocks, 2 * total_blocks, device=q.device)
    blocks //= 2 * num_blocks
    rows = (blocks[:, None] * block_size + torch.arange(block_size, device=q.device)).flatten()
    rows = rows.clamp(max=q.shape[1] - 1)
    token_indices = rows[None, None] if plan.query_order is None else plan.query_order[..., rows].long()
    token_indices = token_indices.mT[..., None]
    sampled_plan = replace(plan, block_mask=plan.block_mask[:, :, blocks], query_order=None, trusted=True)
    q = q.take_along_dim(token_indices, 1)
    out = sparse_attention(q, k, v, sampled_plan, key_mask=context.key_mask, scale=context.scale, precision=precision)
    assert isinstance(out, Tensor)
    return (out.float() - dense_output.take_along_dim(token_indices, 1)).square().mean()


class _LayerProbe:
    """A mask generator that measures `generators` on its layer's calls, and leaves those calls dense.

    While `active_generator` is set, the layer runs that generator's plan instead.
    """

    def __init__(self, generators: Sequence[Any], precision: str | None) -> None:
        self.generators, self.precision = generators, precision
        self.measured_indices = list(range(len(generators)))
        self.samples: defaultdict[int, list[Tensor]] = defaultdict(list)
        self.summary_costs: dict[int, float] = {}
        self.is_measuring, self.gain = True, 1.0
        self.active_generator: Any = None

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext) -> Plan | None:
        """Return the plan of `active_generator` if it is set. Otherwise return None, after sampling if measuring."""
        if self.active_generator is not None:
            return self.active_generator.plan(q, k, v, layout, context)
        if self.is_measuring:
            self._record_samples(q, k, v, layout, context)
        return None

    def _record_samples(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext) -> None:
        """Append the density and the sampled squared error of each generator on this call to `samples`."""
        dense_output = attention(q, k, v, context.key_mask, scale=context.scale)
        assert isinstance(dense_output, Tensor)
        for index in self.measured_indices:
            generator = self.generators[index]
            plan = generator.plan(q, k, v, layout, context) if _can_sparsify(generator, layout) else None
            if plan is not None:
                plan.check_shapes(q, k)
                num_blocks = min(max(NUM_SAMPLED_BLOCKS // q.shape[2], 8), -(-plan.block_mask.shape[2] // 4))
                error = compute_sampled_error(q, k, v, plan, dense_output, context, num_blocks, self.precision)
                density = plan.block_mask.count_nonzero() / plan.block_mask.numel()
                self.samples[index].append(torch.stack([density, error]))
                self.summary_costs[index] = 1 / plan.summary if plan.summary else 0

    def get_candidates(self) -> dict[int, LayerCandidate]:
        """Return the candidates by generator index. Until the gain is set, errors are those of the attention output."""
        candidates = {}
        for index, samples in self.samples.items():
            density, squared_error = torch.stack(samples).mean(0).tolist()
            cost, error = density + self.summary_costs[index], self.gain * math.sqrt(squared_error)
            candidates[index] = LayerCandidate(self.generators[index], density, cost, error)
        return candidates

    def prune_generators(self) -> LayerCandidate:
        """Stop measuring each generator that costs at least as much as another and has over twice its error.

        Returns the first candidate with a nonzero error. Generators come sparsest first, so it is well above rounding.
        """
        candidates = self.get_candidates()
        self.measured_indices = [
            index
            for index, candidate in candidates.items()
            if not any(x.cost <= candidate.cost and 2 * x.error < candidate.error for x in candidates.values())
        ]
        return min(candidates.values(), key=lambda candidate: candidate.error == 0)


def _can_sparsify(generator: Any, layout: TokenLayout) -> bool:
    """Whether `generator` supports `layout` and can skip any of its blocks."""
    if layout.grid is None:
        return not getattr(generator, "needs_grid", False)
    return layout.grid[0] > 1 or not getattr(generator, "protects_first_frame", False)


class _ModelProbe:
    """Enables the probes of one denoiser for the forwards that are measured, and measures the layers' gains once."""

    def __init__(self, layer_refs: dict[str, LayerRef], settings: Settings, rerun_fraction: float) -> None:
        self.settings, self.rerun_fraction = settings, rerun_fraction
        self.processors = get_bound_processors(layer_refs.values())
        self.probes: dict[str, Any] = {
            name: self.processors[ref.layer].site.settings.generator
            for name, ref in layer_refs.items()
            if ref.layer in self.processors
        }
        self.num_sparse_forwards = self.next_step = self.step_interval = 0
        self.num_branches, self.is_enabled = 1, True

    def set_enabled(self, enabled: bool) -> None:
        """Switch between the probes and the stock processors, which on a small model take much less host time."""
        if enabled != self.is_enabled:
            self.is_enabled = enabled
            set_processors_enabled(self.processors, enabled)

    def before_forward(self, model: nn.Module, args: tuple) -> None:
        """Forward pre-hook: enable the probes if this forward is to be measured."""
        step_info = Tracker.get_or_create(model).latest_forward.step_info
        is_sparse = not self.settings.is_warming_up(step_info)
        self.num_sparse_forwards += is_sparse
        self.num_branches = max(self.num_branches, step_info.branch + 1)
        self.set_enabled(is_sparse and (step_info.step or 0) >= self.next_step)

    def after_forward(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        """Forward hook: measure the gains after the first measured forward, and schedule the next one."""
        if not (self.is_enabled and any(probe.samples for probe in self.probes.values())):
            return
        tracker = Tracker.get_or_create(model)
        step_info = tracker.latest_forward.step_info
        step, num_steps = step_info.step or 0, step_info.num_steps or 1
        if not self.step_interval:
            self.step_interval = max(-(-(num_steps - step) // NUM_MEASURED_STEPS), MIN_STEP_INTERVAL)
            num_reruns = len(self.probes)
            if step_info.num_steps:
                num_reruns = max(int(self.rerun_fraction * num_steps * self.num_branches), 1)
            # `forward` bypasses the hooks, so the step and the guidance branch remain those of the latest forward.
            with tracker.use_forward(tracker.latest_forward):
                self._measure_gains(lambda: model.forward(*args, **kwargs), get_prediction(output), num_reruns)
        self.next_step = step + self.step_interval

    def _measure_gains(self, rerun: Callable[[], Any], dense_prediction: Tensor, num_reruns: int) -> None:
        """Set each layer's gain, the factor from its attention error to the error of the denoiser's prediction.

        It calls `rerun` up to `num_reruns` times, each with one group of layers sparse.
        """
        pairs = [(probe, probe.prune_generators()) for probe in self.probes.values() if probe.samples]
        num_reruns = min(num_reruns, len(pairs))
        for probe in self.probes.values():
            probe.is_measuring = False
        for index in range(num_reruns):
            group = pairs[index * len(pairs) // num_reruns : (index + 1) * len(pairs) // num_reruns]
            for probe, candidate in group:
                probe.active_generator = candidate.generator
            prediction_error = compute_relative_error(get_prediction(rerun()), dense_prediction)
            attention_error = math.hypot(*(candidate.error for _, candidate in group))
            for probe, _ in group:
                probe.active_generator = None
                probe.gain = prediction_error / attention_error if attention_error else 0.0
        for probe, _ in pairs:  # A layer without a gain must not collect samples later.
            probe.is_measuring = True


def measure_layer_errors(
    generation: Generation, layer_refs: dict[str, LayerRef], generators: Sequence[Any], settings: dict[str, Any]
) -> dict[str, LayerErrors]:
    """Run `generation` once, and return by layer name the estimated error that each mask generator would cause.

    `generators` are the mask generators. Only the layers that a `SparseProcessor` would make sparse are measured.

    `settings` are the keyword arguments of that processor. Raises ValueError if the model has a step cache of its own,
    if no layer could be sparse, or if an error is not finite.
    """
    models = dict.fromkeys(ref.model for ref in layer_refs.values())
    if any(map(has_other_cache, models)):
        raise ValueError("a step cache would skip the layers being measured: call disable_cache() on the model first")
    layer_infos = {model: get_layer_infos(model) for model in models}
    target_refs = {name: ref for name, ref in layer_refs.items() if layer_infos[ref.model][ref.name].is_target}
    precision = None if settings["precision"] == "auto" else settings["precision"]
    processors = {
        name: SparseProcessor(_LayerProbe(generators, precision), **{**settings, "precision": "full"})
        for name in target_refs
    }

    with apply_for_measurement(generation.models, processors), ExitStack() as hooks:
        model_probes = []
        for model in models:
            refs = {name: ref for name, ref in target_refs.items() if ref.model is model}
            if (model_probe := _ModelProbe(refs, Settings(**settings), RERUN_FRACTION / len(models))).probes:
                model_probes.append(model_probe)
                hooks.enter_context(model.register_forward_pre_hook(model_probe.before_forward))
                hooks.enter_context(model.register_forward_hook(model_probe.after_forward, with_kwargs=True))
        with generation.prepare_run("measuring") as run:
            run()
        for model_probe in model_probes:
            model_probe.set_enabled(True)  # The report then says why a layer was never measured.
        dense_reasons = sorted({row.reason for row in report(generation.models).values() if row.reason})

    num_forwards = sum(model_probe.num_sparse_forwards for model_probe in model_probes)
    errors = {
        name: LayerErrors(probe.get_candidates(), model_probe.num_sparse_forwards / num_forwards)
        for model_probe in model_probes
        for name, probe in model_probe.probes.items()
        if probe.samples
    }
    if not errors:
        reason = "; ".join(dense_reasons) or f"dense_steps={settings['dense_steps']} covers every step"
        raise ValueError(f"no layer can be sparse in this generation with these methods: {reason}")
    for name, layer_errors in errors.items():
        if not all(math.isfinite(candidate.error) for candidate in layer_errors.candidates.values()):
            raise ValueError(f"the error of {name} is not finite: does the dense generation overflow?")
    return errors


__getattr__ = stored.make_pickle_getattr(__name__)
