"""`tune` on a tiny Wan pipeline. A fake clock counts forwards, so that no test depends on the machine's speed."""

import math
from types import SimpleNamespace

import pytest
import torch

import attnproc
from attnproc.recipes.presets import build_presets
from attnproc.tools import candidates, timing, tuner
from attnproc.tools.frames import compute_psnr, convert_to_frames
from attnproc.tools.pipelines import Generation
from tests.models import tiny, zoo

pytestmark = pytest.mark.filterwarnings("ignore:attnproc.*(8-bit|no sparse call)")


@pytest.fixture
def clock(pipe, monkeypatch):
    clock = SimpleNamespace(now=0.0, events={})

    def advance_clock(*_):
        clock.now += 1
        if clock.now in clock.events:
            raise clock.events[clock.now]

    clock.perf_counter = lambda: clock.now
    pipe.transformer.blocks[0].register_forward_pre_hook(advance_clock)
    for module in (timing, tuner):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def tune_arguments(arguments):
    return arguments | dict(num_inference_steps=40, num_frames=1, height=64, width=64)


def generate_frames(pipe, tune_arguments):
    return convert_to_frames(timing.time_generation(Generation(pipe, tune_arguments), "").output)


def test_fastest_trial_within_bound_and_budget_is_chosen(pipe, tune_arguments, clock, tmp_path):
    stock = generate_frames(pipe, tune_arguments)
    with attnproc.optimize(pipe, "balanced", compile=False):
        bound = compute_psnr(generate_frames(pipe, tune_arguments), stock) - 0.01
    attnproc.apply(pipe, attnproc.SDPAProcessor())
    recipe = attnproc.tune(pipe, bound, compile=False, **tune_arguments)
    assert attnproc.report(pipe)["blocks.1.attn1"].processor == attnproc.SDPAProcessor()
    trials = {trial.name: trial for trial in recipe.trials}
    assert trials["balanced"].passed and not trials["fast"].passed
    assert 3 * 40 < sum(trial.seconds for trial in recipe.trials) <= 5 * 40 and recipe.min_psnr == bound

    attnproc.save(recipe, tmp_path / "wan.json")
    attnproc.optimize(pipe, attnproc.load(tmp_path / "wan.json"))
    start_time = clock.now
    assert compute_psnr(generate_frames(pipe, tune_arguments), stock) >= bound
    assert clock.now - start_time == min(trial.seconds for trial in recipe.trials if trial.passed) < 40
    assert recipe.trials[-1].name == f"stock at {clock.now - start_time:.0f} steps" and "for comparison" in repr(recipe)
    assert repr(recipe).count("chosen") == recipe._repr_html_().count("chosen") == 1
    assert len(recipe.plot().axes[0].collections) == sum(math.isfinite(x.psnr) for x in recipe.trials)


def test_default_bound_is_capped_at_30_db(pipe, tune_arguments, clock):
    recipe = attnproc.tune(pipe, compile=False, budget=120, **tune_arguments)
    assert 100 < recipe.rounding_psnr < math.inf and recipe.min_psnr == 30 and recipe.cache is not None
    for text in (repr(recipe), recipe._repr_html_()):
        assert text.count(f"{recipe.rounding_psnr:.1f} dB") == len(recipe.trials) - 1


def test_default_bound_follows_rounding_psnr(pipe, tune_arguments, clock):
    rounding = attnproc.compare(pipe, {"same": None}, rehearse=False, **tune_arguments).rounding_psnr
    stock = pipe(**tune_arguments | dict(generator=torch.Generator().manual_seed(0))).frames

    def tune_with_noise_floor(decibels, *bound, budget=0):
        gain = 10 ** ((rounding - decibels) / 20)
        return attnproc.tune(pipe, *bound, budget=budget, decode=lambda x: stock + gain * (x - stock), **tune_arguments)

    with pytest.warns(UserWarning, match="faster than stock at 20 dB"):
        recipe = tune_with_noise_floor(25)
    assert (recipe.rounding_psnr, recipe.min_psnr) == pytest.approx((25, 20), abs=0.01)
    with pytest.warns(UserWarning, match="is stock"), pytest.warns(UserWarning, match="only 10.0 dB from itself"):
        assert tune_with_noise_floor(10).min_psnr == 18
    with pytest.warns(UserWarning, match="faster than stock at 40 dB"):
        assert tune_with_noise_floor(25, 40).rounding_psnr is None


def test_search_finds_recipes_faster_and_more_accurate_than_the_presets(pipe, tune_arguments, clock):
    loose = attnproc.tune(pipe, 10, compile=False, budget=120, **tune_arguments)
    times = {trial.name: trial.seconds for trial in loose.trials}
    assert min(times.values()) < times["fast"]
    bound = loose.trials[1].psnr + 5
    tight = attnproc.tune(pipe, bound, compile=False, cases=[{}, {"guidance_scale": 0.5}], **tune_arguments)
    chosen = next(trial for trial in tight.trials if trial.recipe == tight)
    assert chosen.psnr >= bound + 1 and times["balanced"] < chosen.seconds < 40


def test_an_interrupt_gives_the_best_so_far(pipe, tune_arguments, clock):
    clock.events = {118: KeyboardInterrupt()}  # Two untimed runs, stock twice and "balanced" come before.
    with pytest.warns(UserWarning, match="interrupted"):
        recipe = attnproc.tune(pipe, 10, compile=False, **tune_arguments)
    assert [trial.name for trial in recipe.trials] == ["stock", "balanced"] and recipe == recipe.trials[1].recipe
    assert not attnproc.report(pipe) and "forward" not in vars(pipe.transformer)


def test_out_of_memory_recipe_is_skipped(pipe, tune_arguments, clock):
    clock.events = {55: torch.OutOfMemoryError()}
    recipe = attnproc.tune(pipe, 10, compile=False, budget=80, **tune_arguments)
    assert recipe.trials[1].seconds is None and "out of memory" in repr(recipe) and recipe.cache is not None


def test_exhausted_budget_returns_stock_with_a_warning(pipe, tune_arguments, clock):
    with pytest.warns(UserWarning, match="within the budget of 41 s.*is stock"):
        recipe = attnproc.tune(pipe, compile=False, budget=41, **tune_arguments)
    assert (recipe.processors, recipe.cache, recipe.compile) == (None, None, False)


@pytest.mark.parametrize(
    "invalid",
    [dict(min_psnr=math.nan), dict(budget=-1), dict(cases=["a cat"]), dict(decode=1), dict(compile=1)],
    ids=str,
)
def test_invalid_arguments_raise_before_any_generation(pipe, tune_arguments, clock, invalid):
    with pytest.raises(ValueError, match=next(iter(invalid))):
        attnproc.tune(pipe, **invalid, **tune_arguments)
    assert clock.now == 0


def test_ineffective_settings_are_neither_tried_nor_chosen(pipe, tune_arguments, clock):
    with pytest.warns(UserWarning, match="is stock"):
        recipe = attnproc.tune(pipe, 10, compile=False, **tune_arguments | {"num_inference_steps": 4})
    assert [trial.name for trial in recipe.trials] == ["stock"]
    assert (recipe.processors, recipe.cache, recipe.quantize, recipe.vae) == (None, None, None, False)


def test_saved_recipe_warns_on_a_different_workload(pipe, tune_arguments, clock, tmp_path, recwarn):
    attnproc.save(attnproc.tune(pipe, 10, compile=False, budget=80, **tune_arguments), tmp_path / "wan.json")
    assert '"tuned_for": [{"steps": 40, "latent": [4, 1, 8, 8]}]' in (tmp_path / "wan.json").read_text()
    attnproc.optimize(pipe, attnproc.load(tmp_path / "wan.json"))
    generate_frames(pipe, tune_arguments)
    assert not [x for x in recwarn if "was tuned for" in str(x.message)]
    for change, description in [
        (dict(num_inference_steps=20), "20 steps on latents of 4x1x8x8"),
        (dict(width=32), "4x1x8x4"),
    ]:
        with pytest.warns(
            UserWarning, match=f"tuned for 40 steps on latents of 4x1x8x8, and this run has .*{description}"
        ):
            generate_frames(pipe, tune_arguments | change)


def test_warns_when_fewer_steps_give_a_higher_psnr(pipe, tune_arguments, clock):
    def degrade_if_cached(latents):
        return -latents if any(step.kind == "skipped" for step in attnproc.report(pipe).steps) else latents

    with pytest.warns(UserWarning, match=r"stock at \d+ steps is closer to stock.*num_inference_steps="):
        recipe = attnproc.tune(pipe, 0, compile=False, budget=80, decode=degrade_if_cached, **tune_arguments)
    assert recipe.cache is not None and "better at this cost" in repr(recipe)


@pytest.mark.parametrize("make", [tiny.build_flux, tiny.build_flux_kontext, zoo.build_glm_image_cached])
def test_sparse_references_are_tried_where_there_are_any(make, monkeypatch):
    monkeypatch.setattr("attnproc.backends.ranking.LONG_SEQ_LEN_ON_SLOWER_GPUS", 0)
    case = make()

    def sample():
        return [case() for _ in attnproc.steps(case.model, range(2))][-1]

    def search(passes, best):
        for references in ("exact", "sparse"):
            passes(attnproc.Recipe(processors=attnproc.SparseClusterProcessor(references=references)))

    monkeypatch.setattr(candidates, "search_recipes", search)
    trials = attnproc.tune(sample, 0, compile=False, budget=1000, models=case.model).trials[1:]
    assert ["sparse references" in x.name for x in trials] == ([False] if make is tiny.build_flux else [False, True])


def test_search_tries_sparse_references_when_fast_misses_the_bound():
    tried, balanced = [], build_presets()["balanced"]
    candidates.search_recipes(lambda recipe: tried.append(recipe) or recipe == balanced, lambda: balanced)
    assert tried[1].processors.settings.references == "sparse" and tried[2] == balanced.with_changes(
        references="sparse"
    )
