"""Notices a run of reinforcement learning that has stopped learning. Its loss would not show that."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import Any, Literal, NamedTuple

_REPORTS = 5
"""A level is the median of this many."""
_FEWEST_STEPS, _FEWEST_REPORTS = 10, 3
_SHORT_COMPLETION = 16


class RewardNotice(NamedTuple):
    topic: Literal["reward-collapse", "short-completions", "zero-advantages"]
    message: str


def read_log(record: Mapping[str, Any]) -> tuple[float, float | None, bool | None] | None:
    """Return the arguments for `RewardWatch.add` from a record that TRL logs, or None if it has no reward."""

    def first(*names: str) -> float | None:
        values = (float(record[name]) for name in names if record.get(name) is not None)
        return next(filter(math.isfinite, values), None)

    reward = first("reward", "objective/scores")
    flat_share, spread = first("frac_reward_zero_std"), first("reward_std")
    has_advantages = flat_share < 1 if flat_share is not None else spread > 0 if spread is not None else None
    return (
        None
        if reward is None
        else (reward, first("completions/mean_length", "completion_length"), has_advantages)
    )


class RewardWatch:
    """Give it what a trainer logs. Each kind of notice comes once."""

    def __init__(self) -> None:
        self._rewards: deque[float] = deque(maxlen=20 * _REPORTS)
        self._lengths: deque[float] = deque(maxlen=_REPORTS)
        self._best_reward: float | None = None
        self._longest = 0.0
        self._last_step: int | None = None
        self._flat_steps = self._flat_reports = self._longest_flat = 0
        self._given: set[str] = set()

    def add(
        self, step: int, reward: float, length: float | None, has_advantages: bool | None
    ) -> list[RewardNotice]:
        """Take the means since the last report. `has_advantages`: whether any group's rewards differed."""
        found = [
            self._add_reward(reward),
            self._add_length(length),
            self._add_advantages(step, has_advantages),
        ]
        new = [notice for notice in found if notice and notice.topic not in self._given]
        self._given.update(notice.topic for notice in new)
        return new

    def _add_reward(self, reward: float) -> RewardNotice | None:
        """A collapse loses half of the best level, and far more than the reports scatter."""
        self._rewards.append(reward)
        rewards = list(self._rewards)
        if len(rewards) < _REPORTS:
            return None
        latest, best = rewards[-_REPORTS:], self._best_reward
        level = median(latest)
        self._best_reward = level if best is None else max(best, level)
        earlier = rewards[: max(_REPORTS, len(rewards) - _REPORTS)]
        scatter = median(abs(one - before) for before, one in itertools.pairwise(earlier))
        if best is None or best - max(latest) <= max(abs(best) / 2, 4 * scatter):
            return None
        return RewardNotice(
            "reward-collapse",
            f"the reward has collapsed from {best:.3g} to {level:.3g}; read some completions, and go back "
            "with a lower learning rate or a stronger KL penalty",
        )

    def _add_length(self, length: float | None) -> RewardNotice | None:
        if length is None:
            return None
        self._lengths.append(length)
        level = median(self._lengths)
        self._longest = max(self._longest, level)
        # An empty completion still has its last token.
        nothing = min(_SHORT_COMPLETION, max(2, self._longest / 10), self._longest / 2)
        if len(self._lengths) < _REPORTS or level > nothing or not self._longest:
            return None
        return RewardNotice(
            "short-completions",
            f"the completions have shrunk from {self._longest:.0f} to {level:.0f} tokens; "
            "check that no reward favours an empty answer, and lower the learning rate",
        )

    def _add_advantages(self, step: int, has_advantages: bool | None) -> RewardNotice | None:
        """A rare reward leaves gaps. One that has ended before must be outlasted by far."""
        steps, self._last_step = 1 if self._last_step is None else step - self._last_step, step
        if has_advantages is not False:
            self._longest_flat = max(self._longest_flat, self._flat_steps)
            self._flat_steps = self._flat_reports = 0
            return None
        self._flat_steps, self._flat_reports = self._flat_steps + steps, self._flat_reports + 1
        if self._flat_reports < _FEWEST_REPORTS or self._flat_steps < _FEWEST_STEPS + 3 * self._longest_flat:
            return None
        return RewardNotice(
            "zero-advantages",
            f"every advantage has been 0 for {self._flat_steps} steps, so nothing is learnt: all completions "
            f"of a prompt get the same reward, now {self._rewards[-1]:.3g}; check the reward functions, "
            "the temperature and how hard the prompts are",
        )
