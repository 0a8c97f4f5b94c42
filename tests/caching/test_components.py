"""The schedule, the forecaster and the input monitor, each by itself."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc import Recipe, StepCache
from attnproc.caching.forecast import Forecaster
from attnproc.caching.input_monitor import InputHistory, take_snapshot
from attnproc.caching.sampler import CorrectionWeights
from attnproc.caching.schedule import AdaptiveSchedule
from attnproc.caching.sketch import compute_sketches
from attnproc.recipes.presets import build_presets
from tests.reference import randn

FRACTIONS = st.integers(0, 100).map(lambda x: x / 100)
BALANCED = build_presets()["balanced"].cache


@given(FRACTIONS | st.integers(0, 9), FRACTIONS | st.integers(0, 12), FRACTIONS | st.integers(0, 3))
def test_longer_run_never_computes_fewer_steps(interval, first_steps, last_steps):
    cache = StepCache(interval=interval, first_steps=first_steps, last_steps=last_steps)
    schedules = [cache.get_computed_steps(num_steps) for num_steps in range(1, 80)]
    assert [len(x) for x in schedules] == sorted(map(len, schedules))
    assert all(x <= set(range(num_steps)) for num_steps, x in enumerate(schedules, 1))


def test_fields_select_the_documented_steps():
    computed_steps = StepCache(interval=3, first_steps=4, last_steps=2).get_computed_steps(16)
    assert sorted(computed_steps) == [0, 1, 2, 3, 5, 8, 11, 14, 15]
    assert len(StepCache(interval=0.08).get_computed_steps(50)) == 21
    assert sorted(BALANCED.get_computed_steps(50)) == [*range(8), 10, 15, 21, 27, 33, 38, 43, 47, 49]
    assert all(BALANCED.get_computed_steps(n) >= {*range(math.ceil(0.16 * n)), n - 1} for n in range(1, 100))
    assert [n for n in range(1, 19) if len(BALANCED.get_computed_steps(n)) < n] == list(range(12, 19))


def test_recipe_file_with_tiny_interval_is_rejected_on_loading(tmp_path):
    attnproc.save(Recipe(cache=StepCache()), path := tmp_path / "recipe.json")
    data = json.loads(path.read_text())
    data["cache"]["interval"] = 1e-320
    path.write_text(json.dumps(data))
    with pytest.raises(ValueError, match="interval must be 0 or at least"):
        attnproc.load(path)
    assert len(StepCache(interval=1e-9, first_steps=1e-320, last_steps=1e-320).get_computed_steps(50)) == 50


@pytest.mark.parametrize(
    ("errors", "added_steps"),
    [
        ([0.02, 0.05, 0.3], []),
        ([0.02, 0.05, 0.5], [24]),
        ([0.3, 0.6, 0.9], []),
        ([1.6, 0.3, 1.6], [12, 24]),
        ([0.02, math.nan, 0.5], [18, 24]),
    ],
)
def test_large_forecast_error_halves_the_next_gap_once_for_all_branches(errors, added_steps):
    planned_steps = BALANCED.get_computed_steps(50)
    schedule = AdaptiveSchedule(planned_steps, 50)
    for step, error in zip((10, 15, 21), errors, strict=True):
        for _ in range(2):
            schedule.record_forecast_error(step, error)
    assert [x for x in range(50) if schedule.is_computed(x) and x not in planned_steps] == added_steps


@given(st.lists(st.floats(-1, 1), min_size=3, max_size=3), st.lists(st.floats(0.2, 5), min_size=30, max_size=30))
def test_correction_integrates_a_parabola_exactly_for_any_step_sizes(coefficients, sizes):
    computed_steps, forecaster = StepCache(interval=0.15).get_computed_steps(30), Forecaster()
    exact = [torch.tensor(sum(x * (step / 30) ** i for i, x in enumerate(coefficients))) for step in range(30)]
    returned = []
    for step, prediction in enumerate(exact):
        if step not in computed_steps:
            returned += forecaster.forecast_prediction(step)
            continue
        weights = CorrectionWeights([sizes[x] / sizes[step] for x in forecaster.get_skipped_steps(step)], 0.0)
        returned += forecaster.add_prediction(step, [prediction], weights if weights.skipped else None) or [prediction]
    assert abs(sum(size * (x - y) for size, x, y in zip(sizes, returned, exact, strict=True))) < 1e-5 * sum(sizes)


def test_sketches_are_linear_preserve_norms_and_leave_the_input_unchanged():
    x, y = randn(2, 2, 3 * 1021 * 5, dtype=torch.float32)
    original = x.clone()
    torch.testing.assert_close(compute_sketches(x + y, 2), compute_sketches(x, 2) + compute_sketches(y, 2))
    torch.testing.assert_close(compute_sketches(x, 2)[1:], compute_sketches(x[1]))
    assert 0.9 < compute_sketches(x).norm() / x.norm() < 1.3 and torch.equal(x, original)


def find_discontinuities(input_sequence, corrected_step=None):
    """Return the history's message for each set of inputs from the second on. The input "x" is the latent."""
    first, *snapshots = (take_snapshot(inputs, [inputs["x"]], {}) for inputs in input_sequence)
    history, messages = InputHistory(first), []
    for step, snapshot in enumerate(snapshots, 1):
        messages.append(history.append_snapshot(snapshot, snapshot.metadata != history.latest.metadata))
        if step == corrected_step:
            history.mark_correction()
    return messages


class Container:
    def __init__(self, value):
        self.value = value


def change_one_element(x):
    x = x.clone()
    x.view(-1)[x.numel() // 3] += 1
    return x


TEXT = randn(512, 300, seed=1).bfloat16()


@pytest.mark.parametrize(
    ("initial", "changed"),
    [
        (TEXT, change_one_element(TEXT)),
        (TEXT, TEXT.flip(0)),
        (TEXT, TEXT[:-1]),
        ({"scale": 1.0}, {"scale": 0.999}),
        (Container([TEXT]), Container([-TEXT])),
        (torch.tensor([0, -torch.inf, -torch.inf]), torch.tensor([0, 0, -torch.inf])),
        ("cached", "extract"),
        (None, TEXT),
        (TEXT[:0], TEXT),
    ],
)
def test_any_change_of_any_input_is_detected(initial, changed):
    x, velocity = randn(2, 5000)
    messages = find_discontinuities(
        {"x": x + step / 50 * velocity, "any_name": changed if step == 3 else initial} for step in range(4)
    )
    assert messages[:2] == [None, None] and messages[2].startswith("any_name")


def test_control_input_may_jitter_but_not_alternate_or_stop():
    x, velocity, *noise = randn(8, 5000)

    def check_control(get_control):
        return find_discontinuities({"x": x + n / 50 * velocity, "control": get_control(n)} for n in range(4))[-1]

    assert check_control(lambda n: x + 0.05 * noise[n]) is None
    assert check_control(lambda n: x + 0.05 * noise[n % 2]).startswith("control ")
    assert check_control(lambda n: (x + n / 50 * velocity) * (n < 3)).startswith("control ")
    assert find_discontinuities({"x": x + 0.05 * noise[n]} for n in range(3))[-1].startswith("x ")


def test_correction_permits_a_change_in_its_own_direction_only():
    x, velocity, correction, noise = randn(4, 5000)

    def check_last_delta(offset):
        deltas = [0 * velocity, velocity, velocity + 2 * correction, velocity - 2 * correction, velocity + 2 * offset]
        return find_discontinuities([{"x": x + y / 50} for y in torch.stack(deltas).cumsum(0)], corrected_step=1)[-1]

    assert check_last_delta(correction) is None and check_last_delta(1.5 * noise).startswith("x ")


def test_deltas_as_small_as_bf16_rounding_count_as_smooth():
    x, velocity = randn(2, 5000)
    assert find_discontinuities({"x": (x + n / 1000 * velocity).bfloat16()} for n in range(8)) == [None] * 7
