"""The notices for reinforcement learning, on made-up logs."""

import random

import pytest

from ds_guard.curves.rewards import RewardWatch, read_log


def topics(reward=lambda step: 0.5, length=lambda step: 300, flat=lambda step: 0.2, every=1, noise=0.05):
    watch, jitter, found = RewardWatch(), random.Random(0).gauss, []
    for step in range(every, 300, every):
        record = {"reward": reward(step) + jitter(0, noise), "completions/mean_length": length(step)}
        found += watch.add(step, *read_log(record | {"frac_reward_zero_std": flat(step)}))
    return [notice.topic for notice in found]


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(
    ("course", "topic"),
    [
        ({"reward": lambda step: 0.8 * (step < 150)}, "reward-collapse"),
        ({"reward": lambda step: -0.5 - 0.6 * (step > 150)}, "reward-collapse"),
        ({"length": lambda step: 300 if step < 150 else 4}, "short-completions"),
        ({"length": lambda step: 8 if step < 150 else 1}, "short-completions"),
        ({"flat": lambda step: 1.0}, "zero-advantages"),
    ],
)
def test_each_failure_gets_one_notice(course, topic, every):
    assert topics(**course, every=every) == [topic]


@pytest.mark.parametrize(
    "course",
    [
        {"reward": lambda step: step / 300},
        {"reward": lambda step: 0.8 * (not 150 <= step < 153)},
        {"noise": 0.5},
        {"reward": lambda step: 0.0},
        {"length": lambda step: 2},
        {"length": lambda step: 1000 - 3 * step},
        {"flat": lambda step: float(step % 9 > 0)},
    ],
)
def test_sound_runs_that_look_alike_get_none(course):
    assert topics(**course) == []


def test_what_is_read_of_a_log():
    assert read_log({"loss": 0.7, "rewards/chosen": 0.1}) is None
    assert read_log({"reward": "0.5", "completion_length": 7, "reward_std": 0.0}) == (0.5, 7, False)
