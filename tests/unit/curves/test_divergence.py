"""The detector, on curves that benchmarks/divergence_curves.py recorded and on shapes made here."""

import json
import math
import random
import statistics
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_guard.curves.divergence import DivergenceDetector

CURVES = [json.loads(line) for line in Path(__file__).with_name("curves.jsonl").read_text().splitlines()]


def follow(losses, norms=None, **thresholds):
    """Return the detector, and the steps with a verdict. It goes through a checkpoint on the way."""
    detector, steps = DivergenceDetector(**thresholds), []
    for step, (loss, norm) in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True), start=1):
        detector.add(step, loss, norm)
        steps += [step] * bool(detector.verdict)
        if step % 53 == 0:
            state, detector = json.dumps(detector.state_dict()), DivergenceDetector(**thresholds)
            detector.load_state_dict(json.loads(state))
    return detector, steps


def verdicts(losses, norms=None, **thresholds):
    return follow(losses, norms, **thresholds)[1]


@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve["name"])
def test_recorded_runs(curve):
    steps = verdicts(curve["losses"], curve["norms"])
    if (damaged_at := curve["damaged_at"]) is None:
        assert steps == []
        return
    before, after = (
        statistics.mean(curve["losses"][at : at + 40]) for at in (damaged_at - 45, damaged_at + 5)
    )
    if after > 2 * before + 1:  # the others leave the loss low, which is a stated limit
        assert damaged_at <= steps[0] <= damaged_at + 50
    assert not steps or steps[0] >= damaged_at


def falling(step):
    return 2 + 8 * math.exp(-step / 60)


HEALTHY = {
    "a rise in warm-up": lambda step: 2 + min(step, 40) / 40 - min(step, 400) / 400,
    "one spike": lambda step: falling(step) + 1000 * (step == 300),
    "a spike that fades": lambda step: falling(step) + (step >= 300) * 20 * 0.7 ** max(step - 300, 0),
    "epochs": lambda step: 2 / 3 ** (step // 100) * (1 + step % 100 / 200),
    "other data": lambda step: falling(step) * (1.5 if step > 300 else 1),
    "other data in fine-tuning": lambda step: 1.5 if step > 300 else 1.0,
    "rows sorted by length": lambda step: 1 + 1.5 * (step % 50) / 50,
    "a short stretch of easy data": lambda step: 0.3 if 100 < step <= 125 else 2.5,
    "two sources in turn": lambda step: 2.6 if step % 20 >= 15 else 0.25,
    "an easy first batch": lambda step: 2.6 if step > 1 else 0.29,
    "a first batch without labels": lambda step: 2.5 * (step > 1),
    "a growing KL term": lambda step: 1e-3 * (step - 1) ** 2 / 1000,
    "a KL term that doubles": lambda step: 0.014 * (1 + (step > 100)),
    "a memorised dataset": lambda step: max(falling(step) - 2, 1e-4) + 0.01 * (step > 550),
    "below zero": lambda step: -3 + 2 * math.exp(-step / 50) + 0.5 * (step > 300),
    "around zero": lambda step: 0.2 * math.sin(step * step),
    "exactly zero for long": lambda step: 0.3 * (step > 200),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("noise", [0, 0.1, 0.5])
def test_healthy_shapes(name, noise):
    for seed in range(5):
        jitter = random.Random(seed).lognormvariate
        assert verdicts([HEALTHY[name](step) * jitter(0, noise) for step in range(1, 600)]) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [(falling, 54), (falling, 5), (HEALTHY["below zero"], 20), (HEALTHY["around zero"], 5)],
)
def test_a_collapse_is_noticed_and_a_lasting_recovery_clears_it(before, after):
    steps = verdicts([after if 200 < step <= 300 else before(step) for step in range(1, 400)])
    assert (steps[0], steps[-1]) == (220, 319)


def test_a_collapse_need_not_go_back_to_the_untrained_loss():
    detector, _ = follow([max(3.3, 11 - step / 50) for step in range(5000)] + [8.2] * 20)
    assert (detector.verdict.since, detector.verdict.healthy_until) == (5001, 4999)


def test_a_high_gradient_norm_halves_the_rise_that_is_needed():
    losses = [3.0] * 100 + [4.2] * 30
    assert not verdicts(losses)
    assert verdicts(losses, [1.0] * 100 + [10.0] * 30)


def test_the_settings():
    losses = [3.0] * 100 + [4.2] * 30
    assert verdicts(losses, rise=0.3)[0] == 120
    assert verdicts(losses, rise=0.3, patience=5)[0] == 105


@pytest.mark.parametrize(("rate", "is_healing"), [(0.94, True), (0.99, False)])
def test_a_spike_that_is_healing_is_left_to_heal(rate, is_healing):
    losses = [2.0] * 100 + [2 + 20 * rate**step for step in range(100)]
    assert bool(verdicts(losses)) != is_healing


@pytest.mark.parametrize("length", [1, 5, 20, 60, 100])
@pytest.mark.parametrize("noise", [0, 0.02, 0.1])
def test_healthy_until_is_never_later_than_the_onset_of_a_slow_rise(length, noise):
    for seed in range(20):
        jitter = random.Random(seed).gauss
        detector, _ = follow(
            [2 + 6 * min(max(step - 300, 0) / length, 1) + jitter(0, noise) for step in range(1, 500)]
        )
        assert 300 - 2 * length - 5 <= detector.verdict.healthy_until < 300


@pytest.mark.parametrize("healthy", range(1, 9))
def test_damage_in_the_first_steps_is_noticed(healthy):
    detector, _ = follow([2.6] * healthy + [35 + 38 * 0.9**step for step in range(35)])
    assert (detector.verdict.healthy_until, detector.verdict.band.loss) == (healthy - 1, 2.6)


@pytest.mark.parametrize(("batch_size", "most_alarms"), [(1, 6), (2, 6), (4, 2)])
def test_a_noisy_start_is_seldom_suspected(batch_size, most_alarms):
    """The loss of a regression is chi-squared, so with tiny batches its first values may all be very low."""
    draws = (random.Random(seed).gammavariate for seed in range(200))
    alarms = sum(bool(verdicts([50 * draw(batch_size / 2, 1) for _ in range(80)])) for draw in draws)
    assert alarms <= most_alarms


def test_a_rise_that_is_the_datas_is_the_new_level():
    detector, _ = follow([0.3] * 100 + [2.5] * 3)
    detector.blame_data()
    for step, loss in enumerate([2.5] * 30 + [30] * 20, start=104):
        assert detector.verdict is None
        detector.add(step, loss)
    assert (detector.verdict.healthy_until, detector.verdict.band.loss) == (132, 2.5)


@pytest.mark.parametrize(
    ("steps", "is_tested", "counts"), [(4, True, False), (5, True, True), (9, False, False)]
)
def test_at_the_end_five_steps_are_enough_if_the_weights_are_to_blame(steps, is_tested, counts):
    detector, _ = follow([falling(step) for step in range(200)] + [54] * steps)
    if is_tested:
        detector.blame_weights(199)
    assert bool(detector.verdict_at_end) == counts


@pytest.mark.parametrize("verdict", [None, [61, 59, 2.0, 30.0]])
def test_the_released_state_keeps_its_level_and_its_verdict(verdict):
    loss, detector = 30.0 if verdict else 2.0, DivergenceDetector()
    state = {
        "recent": [[step, loss, 1.0, bool(verdict)] for step in range(61, 91)],
        "open": [],
        "blocks": [[step, 2.0, 0.1, 1.0, 2.3] for step in (8, 28, 48)],
        "worst_before": [-1e300, 0.0],
        "is_around_zero": False,
        "steps_seen": 90,
        "verdict": verdict,
    }
    detector.load_state_dict(state)
    assert bool(detector.verdict) == bool(verdict)
    for step in range(91, 111):
        detector.add(step, 30.0)
    assert (detector.verdict.band.loss, detector.verdict.healthy_until) == (2.0, 59 if verdict else 89)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-1e30, 1e30), st.floats(0, 1e30), st.integers(1, 40)), max_size=12))
def test_any_curve_gives_a_step_in_the_past_and_bounded_state(stretches):
    detector, step = DivergenceDetector(), 0
    for loss, norm, length in stretches:
        for _ in range(length):
            detector.add(step := step + 1, loss, norm)
            assert detector.rise is None or detector.rise.healthy_until < detector.rise.since <= step
    assert len(json.dumps(detector.state_dict(), allow_nan=False)) < 15_000
