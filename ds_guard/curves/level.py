"""The level that a run's loss has reached, and how far above it a step must be to count as high."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple

_FEWEST_POINTS = 8
"""Fewer make no level."""
# An easy first batch makes a leap too, but to no more than guessing costs in the largest vocabularies.
_EARLY_LEAP, _WORSE_THAN_GUESSING = 4, 13
_HIGH_NORM = 5
_POINTS_BETWEEN_UPDATES = 10
_SMALL_LOSS, _LEAST_RISE = 0.1, 0.75
_ZERO = 1e-6


class Point(NamedTuple):
    step: int
    loss: float
    norm: float
    """0 where it is not known."""


class Band(NamedTuple):
    """What is ordinary, and what is high."""

    loss: float
    norm: float
    margin: float
    ordinary: float
    """A little more than nine in ten of the latest steps stay below."""

    def is_high(self, point: Point) -> bool:
        has_high_norm = point.norm > _HIGH_NORM * self.norm > 0
        return point.loss - self.loss > self.margin / (2 if has_high_norm else 1)


class Level:
    """Holds the latest steps that are known to be sound."""

    def __init__(self, rise: float, window: int) -> None:
        self.band = Band(0.0, 0.0, math.inf, math.inf)
        self._rise = rise
        self._points: deque[Point] = deque(maxlen=window)
        self._excesses: deque[float] = deque(maxlen=window)
        """How far each was above the level of its time, so that a falling curve shows no scatter."""
        self._count = self._since_shift = 0
        self._first = self._top = 0.0
        self._is_signed = False

    @property
    def is_established(self) -> bool:
        return self._count >= _FEWEST_POINTS

    def add(self, point: Point) -> None:
        self._excesses.append(point.loss - self.band.loss if self._points else 0.0)
        self._points.append(point)
        self._count += 1
        self._since_shift += 1
        self._is_signed |= point.loss < -_ZERO
        if self._since_shift <= 2 * _POINTS_BETWEEN_UPDATES or self._count % _POINTS_BETWEEN_UPDATES == 0:
            self._update()

    def shift_to(self, points: Iterable[Point]) -> None:
        """Take these steps as the beginning of a new level."""
        self._since_shift = 0
        for point in points:
            self.add(point)

    def _update(self) -> None:
        losses = [point.loss for point in self._points]
        count, level = len(losses), max(median(losses), median(losses[-self._since_shift :]))
        self._top = max(self._top, level)
        self._first = level if self._count <= _FEWEST_POINTS else self._first
        # A policy's loss has either sign, or is a small penalty that is not being minimised.
        is_a_policys = self._is_signed or self._first < min(_SMALL_LOSS, 2 * level + _ZERO)
        scatter = max(0.0, sorted(self._excesses)[int(0.9 * count)])
        # A loss near 0 doubles for no reason, so a rise must also undo a part of what was learnt.
        least = _LEAST_RISE if is_a_policys else min(_LEAST_RISE, (self._top - level) / 4)
        margin = max(self._rise * abs(level), 2 * scatter, least) * max(1, 3 * _FEWEST_POINTS / count)
        if count < _FEWEST_POINTS:
            margin = max(_EARLY_LEAP * max(losses), _WORSE_THAN_GUESSING) - level
        latest = sorted(losses[-2 * _POINTS_BETWEEN_UPDATES :])
        ordinary = min(latest[int(0.9 * len(latest))] + margin / 20, level + margin / 3)
        self.band = Band(level, median(point.norm for point in self._points), margin, ordinary)

    def state_dict(self) -> dict[str, Any]:
        return {
            "points": [list(point) for point in self._points],
            "excesses": list(self._excesses),
            "counts": [self._count, self._since_shift],
            "levels": [self._first, self._top],
            "is_signed": self._is_signed,
            "band": list(self.band) if self._points else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._points.extend(Point(*point) for point in state["points"])
        self._excesses.extend(state["excesses"])
        self._count, self._since_shift = state["counts"]
        (self._first, self._top), self._is_signed = state["levels"], state["is_signed"]
        self.band = Band(*state["band"] or self.band)
