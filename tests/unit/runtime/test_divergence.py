"""The detector, on curves that benchmarks/divergence_curves.py recorded and on shapes made here."""

import json
import math
import random
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.runtime.recovery.divergence import DivergenceDetector

CURVES = [json.loads(line) for line in Path(__file__).with_name("curves.jsonl").read_text().splitlines()]


def verdicts(losses, norms=None):
    """The steps at which the run counts as diverged. The detector goes through a checkpoint on the way."""
    detector, steps = DivergenceDetector(), []
    for step, (loss, norm) in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True), start=1):
        detector.add(step, loss, norm)
        steps += [step] * bool(detector.verdict)
        if step % 53 == 0:
            state, detector = json.dumps(detector.state_dict()), DivergenceDetector()
            detector.load_state_dict(json.loads(state))
    return steps


@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve["name"])
def test_recorded_runs(curve):
    steps = verdicts(curve["losses"], curve["norms"])
    if (wrecked_at := curve["wrecked_at"]) is None:
        assert steps == []
        return
    before, after = (
        statistics.mean(curve["losses"][at : at + 40]) for at in (wrecked_at - 45, wrecked_at + 5)
    )
    if after > 2 * before + 1:  # the others leave the loss low, which is a stated limit
        assert wrecked_at <= steps[0] <= wrecked_at + 50
    assert not steps or steps[0] >= wrecked_at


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
    "a long stretch of easy data": lambda step: 0.3 if 100 < step <= 450 else 2.5,
    "an easy first batch": lambda step: 2.6 if step > 1 else 0.29,
    "a first batch without labels": lambda step: 2.5 * (step > 1),
    "a growing KL term": lambda step: 1e-3 * (step - 1) ** 2 / 1000,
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
    [(falling, 54), (falling, 9), (HEALTHY["below zero"], 20), (HEALTHY["around zero"], 5)],
)
def test_a_wreck_is_noticed_and_a_lasting_recovery_clears_it(before, after):
    steps = verdicts([after if 200 < step <= 300 else before(step) for step in range(1, 400)])
    assert 200 < steps[0] <= 230 and 300 < steps[-1] <= 330


def described(losses):
    detector = DivergenceDetector()
    for step, loss in enumerate(losses, start=1):
        detector.add(step, loss, 1.0)
    return detector.verdict, detector.verdict_at_end()


@pytest.mark.parametrize("healthy", range(1, 9))
def test_a_wreck_in_the_first_steps_is_noticed(healthy):
    verdict, _ = described([2.6] * healthy + [35 + 38 * 0.9**step for step in range(35)])
    assert (verdict.healthy_until, verdict.usual) == (healthy - 1, 2.6)


@pytest.mark.parametrize(("batch_size", "most_alarms"), [(1, 2), (2, 1), (4, 0)])
def test_a_noisy_start_is_hardly_ever_a_wreck(batch_size, most_alarms):
    """The loss of a regression is chi-squared, so with tiny batches its first values may all be very low."""
    draws = (random.Random(seed).gammavariate for seed in range(200))
    alarms = sum(bool(verdicts([50 * draw(batch_size / 2, 1) for _ in range(80)])) for draw in draws)
    assert alarms <= most_alarms


def test_a_wreck_after_easy_data_costs_none_of_the_training_in_between():
    verdict, _ = described([2.5] * 100 + [0.3] * 40 + [2.5] * 200 + [30] * 30)
    assert (verdict.healthy_until, verdict.usual) == (339, 2.5)


def test_a_wreck_counts_at_the_end_after_five_steps():
    healthy = [falling(step) for step in range(200)]
    assert described(healthy + [54] * 4) == (None, None)
    verdict, at_end = described(healthy + [54] * 5)
    assert verdict is None and at_end.healthy_until == 199


@pytest.mark.parametrize(("hard", "period"), [(5, 20), (20, 100)])
def test_a_run_may_end_on_the_harder_of_its_sources(hard, period):
    losses = [2.6 if step % period >= period - hard else 0.25 for step in range(8 * period)]
    assert described(losses) == (None, None)


def test_a_healthy_run_may_end_at_any_step():
    for curve in (curve for curve in CURVES if curve["wrecked_at"] is None):
        detector = DivergenceDetector()
        for step, values in enumerate(zip(curve["losses"], curve["norms"], strict=True), start=1):
            detector.add(step, *values)
            assert detector.verdict_at_end() is None, (curve["name"], step)


@given(st.lists(st.tuples(st.floats(-1e30, 1e30), st.floats(0, 1e30), st.integers(1, 40)), max_size=12))
def test_any_curve_gives_a_step_in_the_past_and_bounded_state(stretches):
    detector, step = DivergenceDetector(), 0
    for loss, norm, length in stretches:
        for _ in range(length):
            detector.add(step := step + 1, loss, norm)
            assert (detector.healthy_until or 0) < step
            assert (found := detector.verdict_at_end()) is None or found.healthy_until < step
    assert len(json.dumps(detector.state_dict())) < 10_000
