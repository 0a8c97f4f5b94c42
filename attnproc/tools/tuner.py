"""Runs the trials of `tune` within a time budget, and detects the settings that have no effect."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from attnproc.processors import DenseProcessor, SparseProcessor
from attnproc.processors.tracker import Tracker
from attnproc.recipes import Recipe, optimize
from attnproc.recipes.model_signature import get_model_sizes
from attnproc.recipes.presets import build_presets
from attnproc.recipes.setup import Setup
from attnproc.runtime import dense_warnings, routing
from attnproc.runtime.workload import Workload
from attnproc.tools import candidates
from attnproc.tools.frames import compute_psnr, convert_to_frames
from attnproc.tools.pipelines import Generation
from attnproc.tools.report import report
from attnproc.tools.rounding import perturb_rounding
from attnproc.tools.timing import (
    GenerationStopped,
    adapt_for_untimed_run,
    measure_workload,
    run_untimed,
    stop_generation_when,
    time_generation,
)

STOCK_RECIPE = Recipe(processors=None)
BUDGET_IN_GENERATIONS = 6
# Good sparse settings on released video models are published at 21 to 26 dB, where rounding alone gives about 25.
_MARGIN_BELOW_ROUNDING = 5.0
# Below 18 dB the output may show different content. Above 30 dB differences are hardly visible, whatever the rounding.
LOWEST_DEFAULT_PSNR, HIGHEST_DEFAULT_PSNR = 18.0, 30.0
_DISABLED_VALUES = {"cache": None, "fuse": False, "compile": False, "quantize": None, "vae": False}


def compute_default_min_psnr(rounding_psnr: float) -> float:
    """Return the default `min_psnr` for a model whose perturbed rounding alone gives `rounding_psnr`."""
    return max(LOWEST_DEFAULT_PSNR, min(HIGHEST_DEFAULT_PSNR, rounding_psnr - _MARGIN_BELOW_ROUNDING))


@dataclass(frozen=True)
class Trial:
    """The result of one recipe.

    Attributes:
        seconds: The time of one generation; None if it ran out of memory.
        psnr: The mean over the samples; None if it ran out of memory.
        passed: Whether it met the bound.
        steps: Set for stock with fewer steps, which is displayed but never chosen.
    """

    name: str
    recipe: Recipe
    seconds: float | None = None
    psnr: float | None = None
    passed: bool = False
    steps: int | None = None


@dataclass
class Tuner:
    """The state of one call of `tune`.

    Attributes:
        min_psnr: The explicit bound, or None to derive it from `rounding_psnr`.
        ineffective: The settings that changed nothing in these generations: fields of `Recipe`, "sparse", "references"
            and dense processors.
        warm_configs: The combinations of kernels that an untimed run has already compiled.
    """

    models: Any
    generations: list[Generation]
    decode: Callable[[Any], Any]
    min_psnr: float | None
    margin: float
    compile: bool
    progress_bar: Any
    rounding_psnr: float | None = None
    budget: float = math.inf
    spent_seconds: float = 0.0
    denoising_seconds: float = 0.0
    workloads: list[Workload] = field(default_factory=list)
    ineffective: set[object] = field(default_factory=set)
    trials: list[Trial] = field(default_factory=list)
    stock_frames: list[Tensor] = field(default_factory=list)
    warm_configs: set[tuple] = field(default_factory=set)

    @property
    def psnr_bound(self) -> float:
        """The PSNR in dB that a preset must reach."""
        if self.min_psnr is not None:
            return self.min_psnr
        return HIGHEST_DEFAULT_PSNR if self.rounding_psnr is None else compute_default_min_psnr(self.rounding_psnr)

    def measure_stock(self, budget: float | None) -> None:
        """Run stock to get the reference frames, its time and `rounding_psnr`, and set the time budget."""
        self.workloads = list(map(measure_workload, self.generations))
        self._warm_up_recipe(STOCK_RECIPE)
        seconds, self.stock_frames, self.denoising_seconds = self._run_generations(STOCK_RECIPE, "stock")
        if not all(frames.isfinite().all() for frames in self.stock_frames):
            raise ValueError("the stock pipeline's output is not finite, so there is nothing to compare with")
        budget = self.progress_bar.total = BUDGET_IN_GENERATIONS * self.spent_seconds if budget is None else budget
        self._add_trial(Trial("stock", self._specialize_recipe(STOCK_RECIPE), seconds, math.inf, passed=True))
        # With an explicit bound this is only displayed, so a short budget is not spent on it.
        if self.min_psnr is None or budget >= 4 * self.spent_seconds:
            with perturb_rounding(self.models):
                self.rounding_psnr = self._compute_mean_psnr(
                    self._run_generations(STOCK_RECIPE, "stock, perturbed rounding")[1]
                )
        self.budget = budget
        with optimize(self.models, "fast", compile=self.compile):  # Warns once of what cannot be applied.
            pass

    def meets_bound(self, recipe: Recipe) -> bool:
        """Whether `recipe` meets the bound. It runs unless an equivalent trial exists, or raises if time is up."""
        name = next((name for name, preset in build_presets().items() if preset == recipe), None)
        recipe = replace(recipe, compile=self.compile)
        if self._find_trial(recipe) is None:
            if (
                self.spent_seconds + min(x.seconds for x in self.trials if x.seconds) * len(self.generations) / 2
                > self._get_time_limit()
            ):
                raise GenerationStopped
            try:
                self._warm_up_recipe(self._specialize_recipe(recipe))
                self._run_trial(recipe, name)
            except torch.OutOfMemoryError:
                self._add_trial(Trial(name or candidates.describe_recipe(recipe), self._specialize_recipe(recipe)))
            if self.trials[-1].seconds is None:  # The exception has released its tensors only now.
                gc.collect()
                torch.cuda.empty_cache()
        return bool((trial := self._find_trial(recipe)) and trial.passed)

    def _run_trial(self, recipe: Recipe, name: str | None) -> None:
        """Run and score `recipe`, unless it turns out to be equivalent to an earlier trial. `name` marks a preset."""
        if self._find_trial(recipe) is not None:
            return
        seconds, videos, _ = self._run_generations(
            self._specialize_recipe(recipe), name or candidates.describe_recipe(self._specialize_recipe(recipe))
        )
        if self._find_trial(recipe) is None:
            # A recipe selected on these prompts scores lower on others. Presets have no such selection bias.
            score, bound = self._compute_mean_psnr(videos), self.psnr_bound + (0 if name else self.margin)
            specialized = self._specialize_recipe(recipe)
            self._add_trial(
                Trial(name or candidates.describe_recipe(specialized), specialized, seconds, score, score >= bound)
            )

    def try_fewer_steps(self) -> None:
        """Add a trial of stock with as many steps as fit into the best recipe's time."""
        best, stock = self.get_best_trial(), self.trials[0]
        if not self._can_change_num_steps() or not self.denoising_seconds or not (best.seconds and stock.seconds):
            return
        step_fraction = 1 - (stock.seconds - best.seconds) / self.denoising_seconds
        requested = [generation.get_num_steps() or 0 for generation in self.generations]
        reduced_steps = [math.floor(round(steps * step_fraction, 6)) for steps in requested]
        if min(reduced_steps) >= 1 and step_fraction < 1:
            name, self.budget = f"stock at {reduced_steps[0]} steps", math.inf  # Its time is reserved.
            seconds, videos, _ = self._run_generations(STOCK_RECIPE, name, reduced_steps)
            self.trials.append(
                Trial(name, STOCK_RECIPE, seconds, self._compute_mean_psnr(videos), steps=reduced_steps[0])
            )

    def get_best_trial(self) -> Trial:
        """Return the fastest trial that met the bound, which may be stock."""
        return min((trial for trial in self.trials if trial.passed), key=lambda trial: trial.seconds or math.inf)

    def get_best_recipe(self) -> Recipe | None:
        """Return the fastest recipe other than stock that met the bound, or None."""
        passed = [trial for trial in self.trials[1:] if trial.passed]
        return min(passed, key=lambda trial: trial.seconds or math.inf).recipe if passed else None

    def _can_change_num_steps(self) -> bool:
        """Whether the number of steps can be changed in all generations."""
        return all(generation.get_num_steps() for generation in self.generations)

    def _get_time_limit(self) -> float:
        """Return the budget in seconds, less the time reserved for `try_fewer_steps`."""
        needs_baseline = self.trials and self._can_change_num_steps() and self.get_best_trial() is not self.trials[0]
        return self.budget - ((self.get_best_trial().seconds or 0) * len(self.generations) if needs_baseline else 0)

    def _find_trial(self, recipe: Recipe) -> Trial | None:
        """Return the earlier trial whose recipe equals `recipe` apart from ineffective settings, or None."""
        specialized = self._specialize_recipe(recipe)
        return next((trial for trial in self.trials if self._specialize_recipe(trial.recipe) == specialized), None)

    def _specialize_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` tied to these models and workloads, without the settings that have no effect on them."""
        changes: dict[str, Any] = {name: value for name, value in _DISABLED_VALUES.items() if name in self.ineffective}
        cache, processor = recipe.cache, recipe.processors
        if changes.get("quantize", recipe.quantize) is None:
            changes["quantize_warmup"] = True
        if cache and all(x.steps is None or len(cache.get_computed_steps(x.steps)) >= x.steps for x in self.workloads):
            changes["cache"] = None
        if isinstance(processor, SparseProcessor) and "references" in self.ineffective:
            changes["processors"] = processor.replace_arguments(references="exact")
        if ("sparse" if isinstance(processor, SparseProcessor) else processor) in self.ineffective:
            changes["processors"] = DenseProcessor() if changes.get("cache", cache) else None  # A cache needs one.
        tuned_for = tuple(dict.fromkeys(self.workloads))
        return replace(recipe, **changes, models=get_model_sizes(self.models), tuned_for=tuned_for)

    def _record_ineffective(self, outcomes: list[tuple[set[object], set[object]]]) -> None:
        """Add to `ineffective` the settings that every generation requested and none was affected by."""
        self.ineffective |= set.intersection(*(requested - effective for requested, effective in outcomes))

    def _get_requested_and_effective(self, setup: Setup, is_complete: bool) -> tuple[set[object], set[object]]:
        """Return the settings that `setup` requested and those that took effect. An incomplete run omits the VAE."""
        recipe, layers = setup.recipe, report(self.models)
        requested: set[object] = {
            name for name in _DISABLED_VALUES if getattr(recipe, name) and (is_complete or name != "vae")
        }
        effective: set[object] = {name for name in _DISABLED_VALUES if setup.acted(name)}
        if isinstance(recipe.processors, SparseProcessor):
            requested.add("sparse")
            effective |= {"sparse"} if layers.sparse_calls else set()
            if recipe.processors.settings.references == "exact":
                requested.add("references")
                effective |= {"references"} if any(map(_has_exact_references, setup.models)) else set()
        if all((row.backend or "native", row.precision or "full") == ("native", "full") for row in layers.values()):
            dense = {DenseProcessor(precision="auto"), DenseProcessor()}
            requested |= dense & {recipe.processors}
        return requested, effective

    def _warm_up_recipe(self, recipe: Recipe) -> None:
        """Compile the kernels of `recipe` in short untimed runs, unless an earlier recipe had the same ones."""
        settings = getattr(recipe.processors, "settings", None)
        kernels = settings and (type(settings.generator), settings.precision, settings.warmup_precision)
        if (key := (recipe.fuse, recipe.compile, recipe.quantize, recipe.vae, kernels)) not in self.warm_configs:
            self.progress_bar.set_description_str("tune: compiling" if recipe.compile else "tune: warming up")
            outcomes = []
            for generation in self.generations:  # They may differ in size.
                with Setup(self.models, adapt_for_untimed_run(recipe)) as setup:
                    is_complete = run_untimed(generation, "tune") is not None
                    outcomes.append(self._get_requested_and_effective(setup, is_complete))
            self._record_ineffective(outcomes)
            self.warm_configs.add(key)

    def _run_generations(
        self, recipe: Recipe, name: str, steps: list[int] | None = None
    ) -> tuple[float, list[Tensor], float]:
        """Run all generations with `recipe`. Return their mean seconds, frames, and mean seconds of denoising."""
        start_time, seconds, videos, loop_seconds, outcomes = time.perf_counter(), [], [], [], []
        limit, forward_times = self._get_time_limit(), list[float]()
        self.progress_bar.set_description_str(f"tune: {name}")

        def is_over_budget() -> bool:
            """Record the time of this forward, and return whether the time limit has been exceeded."""
            forward_times.append(time.perf_counter())
            return self.spent_seconds + forward_times[-1] - start_time > limit

        try:
            with (
                Setup(self.models, recipe) as setup,
                stop_generation_when(self.models, is_over_budget),
                dense_warnings.suppress_warnings(),
            ):
                for index, generation in enumerate(self.generations):
                    forward_times.clear()
                    result = time_generation(
                        generation, name, **({} if steps is None else {"num_inference_steps": steps[index]})
                    )
                    seconds.append(result.seconds)
                    loop_seconds.append(
                        (forward_times[-1] - forward_times[0]) * len(forward_times) / (len(forward_times) - 1)
                        if forward_times[1:]
                        else 0.0
                    )
                    outcomes.append(self._get_requested_and_effective(setup, is_complete=True))
                    with torch.no_grad():
                        videos.append(convert_to_frames(self.decode(result.output)))
        finally:
            self.spent_seconds += time.perf_counter() - start_time
        self._record_ineffective(outcomes)
        return statistics.fmean(seconds), videos, statistics.fmean(loop_seconds)

    def _compute_mean_psnr(self, videos: list[Tensor]) -> float:
        """Return the mean PSNR of all samples in `videos` against stock's frames."""
        pairs = zip(videos, self.stock_frames, strict=True)
        return statistics.fmean(
            compute_psnr(x, y) for frames, stock in pairs for x, y in zip(frames, stock, strict=True)
        )

    def _add_trial(self, trial: Trial) -> None:
        """Append `trial`, and update the progress bar."""
        self.trials.append(trial)
        best, stock = self.get_best_trial(), self.trials[0]
        self.progress_bar.n = min(self.spent_seconds, self.progress_bar.total)
        self.progress_bar.set_postfix_str(
            f"{len(self.trials) - 1} tried, best {(stock.seconds or 0) / (best.seconds or 1):.2f}x"
        )


def _has_exact_references(model: Any) -> bool:
    """Whether the latest sparse calls of `model` kept reference tokens exact that could have been sparse."""
    if (tracker := Tracker.find_existing(model)) is None:
        return False
    routes = (routing.Route(row.layout, row.key_layout) for row in report(model).values() if row.layout)
    return any(routing.include_references(route, tracker.latest_forward.layout_provider) != route for route in routes)
