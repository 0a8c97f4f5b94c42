"""`attnproc.tune`: the fastest recipe that meets a PSNR bound, on the user's own model and GPU."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from attnproc.checks import check_number
from attnproc.internals.diffusers import get_progress_bar_config
from attnproc.recipes import Recipe, optimize
from attnproc.recipes.model_signature import get_model_sizes
from attnproc.recipes.presets import PRESET_NAMES
from attnproc.tools import candidates
from attnproc.tools.pipelines import Generation, get_first_output
from attnproc.tools.plotting import create_figure
from attnproc.tools.table import Table, format_number
from attnproc.tools.timing import GenerationStopped
from attnproc.tools.tuner import LOWEST_DEFAULT_PSNR, STOCK_RECIPE, Trial, Tuner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TIME_RATIO = 1.1


@dataclass(frozen=True, kw_only=True, eq=False)
class Tuned(Recipe):
    """The recipe that `tune` chose, with all its trials. It prints as a table.

    Attributes:
        trials: Every recipe that was tried, starting with stock.
        min_psnr: The bound that was used.
        rounding_psnr: The PSNR of stock with perturbed rounding; None if the budget did not allow measuring it.
    """

    trials: tuple[Trial, ...] = field(default=(), repr=False)
    min_psnr: float = field(default=0.0, repr=False)
    rounding_psnr: float | None = field(default=None, repr=False)

    @property
    def better_with_fewer_steps(self) -> Trial | None:
        """The trial of stock with fewer steps if it has a higher PSNR than this recipe in about the same time."""
        chosen, baseline = (
            next((x for x in self.trials if test(x)), None) for test in (self._is_chosen, lambda x: x.steps)
        )
        if chosen is None or baseline is None or (baseline.seconds or 0) > _MAX_TIME_RATIO * (chosen.seconds or 0):
            return None
        return baseline if (baseline.psnr or 0) > (chosen.psnr or 0) else None

    def _is_chosen(self, trial: Trial) -> bool:
        """Return whether `trial` ran this recipe with the full number of steps."""
        return trial.steps is None and trial.recipe == self

    def plot(self) -> "Figure":
        """Return a figure of speed-up against PSNR. Each point has the index of its row in the table."""
        figure, ((axes,),) = create_figure(figsize=(7, 4.5))
        axes.axhline(self.min_psnr, color="grey", linestyle=":", label=f"min_psnr={self.min_psnr:.3g}")
        if self.rounding_psnr is not None and math.isfinite(self.rounding_psnr):
            axes.axhline(self.rounding_psnr, color="grey", linestyle="--", label="rounding alone")
        axes.axvline(1, color="grey", label="stock")
        for index, trial in enumerate(self.trials):
            if trial.psnr is not None and math.isfinite(trial.psnr):
                point, chosen = (self._compute_speedup(trial), trial.psnr), self._is_chosen(trial)
                style = {"marker": "*", "s": 200, "label": "chosen"} if chosen else {}
                axes.scatter(*point, color="tab:green" if trial.passed else "tab:red", **style)
                label = f"{index} {trial.name}" if trial.name in PRESET_NAMES else str(index)
                axes.annotate(label, point, (6, 6), textcoords="offset points", fontsize=8)
        axes.set(xlabel="speed-up of a whole generation", ylabel="PSNR against stock (dB)")
        axes.legend()
        return figure

    def _compute_speedup(self, trial: Trial) -> float | None:
        """Return stock's time divided by that of `trial`, or None if either is missing."""
        stock = self.trials[0].seconds
        return stock / trial.seconds if stock and trial.seconds else None

    def _build_table(self) -> Table:
        """Return a table with the time, speed-up, PSNR and outcome of each trial."""
        failure_text = f"too far from stock for min_psnr={self.min_psnr:.3g}"

        def describe_outcome(trial: Trial) -> str:
            """Return the text of the table's last column for `trial`, such as "chosen" or "out of memory"."""
            if self._is_chosen(trial):
                return "chosen"
            if trial.steps is not None:
                return "better at this cost" if self.better_with_fewer_steps else "for comparison"
            return "out of memory" if trial.seconds is None else "" if trial.passed else failure_text

        rows = [
            [
                str(index),
                trial.name,
                format_number(trial.seconds, "{:.2f} s"),
                format_number(self._compute_speedup(trial), "{:.2f}x"),
                format_number(trial.psnr if index else None, "{:.1f} dB"),
                format_number(self.rounding_psnr if index else None, "{:.1f} dB"),
                describe_outcome(trial),
            ]
            for index, trial in enumerate(self.trials)
        ]
        return Table(["", "recipe", "time", "speed-up", "PSNR", "rounding alone", ""], rows)

    def __repr__(self) -> str:
        return f"{Recipe.__repr__(self)}\n{self._build_table().to_text()}"

    def _repr_html_(self) -> str:
        """Return the table of trials, for Jupyter."""
        return self._build_table().to_html()


def tune(
    pipe: Any,
    min_psnr: float | None = None,
    *,
    budget: float | None = None,
    cases: Sequence[Mapping[str, Any]] | None = None,
    margin: float = 1.0,
    compile: bool = True,
    decode: Callable[[Any], Any] | None = None,
    models: Any = None,
    **pipeline_arguments: Any,
) -> Tuned:
    """Generate with stock and then with one recipe after another, and return the fastest that meets a PSNR bound.

    Settings that have no effect at this size and number of steps are left out. Finally, stock runs with as many steps
    as fit into the chosen recipe's time, and a warning says so if that gives a higher PSNR. An interrupt returns the
    best recipe so far, and a recipe that runs out of memory is skipped. The pipeline is left unchanged.

    Args:
        pipe: A pipeline, a model or a callable, as for `compare`. A custom loop gets a step cache only if it uses
            `attnproc.steps`.
        min_psnr: The bound in dB on the mean PSNR against stock's frames from the same noise. The default is 5 dB
            under the PSNR of stock with perturbed rounding, clamped to between 18 and 30.
        budget: The seconds for all generations, stock's two included and compilation excluded. The default is six
            times stock's time.
        cases: Changes to the pipeline's arguments, one dict for each generation that every recipe runs.
        margin: The dB by which any recipe but a preset must exceed the bound, to allow for other prompts.
        compile: Whether the recipes compile the blocks.
        decode: Converts the pipeline's output to images, for `output_type="latent"`. It is not timed.
        models: As for `compare`.
        **pipeline_arguments: The arguments of `pipe`.

    Returns:
        A `Recipe` for `optimize` or `save`, which also holds the trials.

    Raises:
        ValueError: If an argument is invalid, or if stock's output is not finite.
    """
    min_psnr = None if min_psnr is None else check_number("min_psnr", min_psnr)
    margin = check_number("margin", margin)
    budget = None if budget is None else check_number("budget (in seconds)", budget)
    cases = [{}] if cases is None else cases
    if not (isinstance(cases, list | tuple) and cases and all(isinstance(case, Mapping) for case in cases)):
        raise ValueError(f'cases must be a list of dicts, such as [{{"prompt": "A cat"}}], got {cases!r}')
    if decode is not None and not callable(decode):
        raise ValueError(f"decode must be a function of the pipeline's output, got {decode!r}")
    replace(STOCK_RECIPE, compile=compile)  # Validates `compile`.

    models, stop_reason = Generation(pipe, {**pipeline_arguments, **cases[0]}, models).models, "of all that were tried"
    generations = [Generation(pipe, {**pipeline_arguments, **case}, models) for case in cases]
    is_bar_disabled = get_progress_bar_config(pipe).get("disable", False)
    bar_format = "{desc} |{bar}| {n:.0f} of {total:.0f} s{postfix}"
    with optimize(models, STOCK_RECIPE), tqdm(total=budget or 1, bar_format=bar_format, disable=is_bar_disabled) as bar:
        tuner = Tuner(models, generations, decode or get_first_output, min_psnr, margin, compile, bar)
        try:
            tuner.measure_stock(budget)
            if tuner.rounding_psnr is not None and tuner.rounding_psnr < LOWEST_DEFAULT_PSNR:
                warnings.warn(
                    f"attnproc: stock is only {tuner.rounding_psnr:.1f} dB from itself with perturbed rounding, so "
                    "PSNR says little about the recipes. If a callable draws noise, seed its generator inside it.",
                    stacklevel=2,
                )
            try:
                candidates.search_recipes(tuner.meets_bound, tuner.get_best_recipe)
            except GenerationStopped:
                stop_reason = f"within the budget of {tuner.budget:.3g} s"
            tuner.try_fewer_steps()
        except KeyboardInterrupt:
            stop_reason = "before the interrupt"
            warnings.warn("attnproc: tune was interrupted, and returns the best recipe so far.", stacklevel=2)
    recipe = tuner.get_best_trial().recipe if tuner.trials else replace(STOCK_RECIPE, models=get_model_sizes(models))
    if not tuner.trials or tuner.get_best_trial() is tuner.trials[0]:
        message = f"no recipe {stop_reason} was faster than stock at {tuner.psnr_bound:.3g} dB, so this one is stock."
        warnings.warn(f"attnproc: {message}", stacklevel=2)
    tuned = Tuned(
        **vars(recipe), trials=tuple(tuner.trials), min_psnr=tuner.psnr_bound, rounding_psnr=tuner.rounding_psnr
    )
    if baseline := tuned.better_with_fewer_steps:
        warnings.warn(
            f"attnproc: {baseline.name} is closer to stock than the chosen recipe, in about the same time. "
            f"Pass num_inference_steps={baseline.steps} instead of using the recipe.",
            stacklevel=2,
        )
    return tuned
