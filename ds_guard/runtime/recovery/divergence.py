"""Notices a finite run that has gone wrong and stays wrong. Numbers in, verdict out.

A loss may rise for many good reasons, so three things must hold: it stays well above the level that the run
had reached, it has at least doubled, and the loss or the gradient norm is as bad as it ever was.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

WINDOW, _MOST_OF_WINDOW = 30, 27
# A loss this many times the worst earlier level needs fewer steps to be sure of.
_EXTREME, _EXTREME_STEPS = 10, 12
_FIRST_BLOCK, _BLOCK, _BLOCKS = 8, 20, 50
_SMOOTHING, _RECENT_BLOCKS = 5, 10
_EARLY_LEAP = 4
# An easy first batch makes a leap too, but to no more than guessing costs in the largest vocabularies.
_WORSE_THAN_GUESSING = 13
# A loss that begins at zero or is ever negative has no scale of its own, so it must rise by this much.
_LEAST_RISE_AROUND_ZERO = 1.0
_ZERO = 1e-6


class Divergence(NamedTuple):
    since: int
    """The first step whose loss was high."""
    healthy_until: int
    """The last step whose weights gave an ordinary loss."""
    usual: float
    loss: float

    def __str__(self) -> str:
        return f"the loss went from {self.usual:.3g} to {self.loss:.3g}, high since step {self.since}"


class _Step(NamedTuple):
    number: int
    loss: float
    norm: float
    is_high: bool


class _Block(NamedTuple):
    """Medians of some steps in a row."""

    last_step: int
    loss: float
    deviation: float
    norm: float
    peak: float
    """The highest loss, which is no median."""

    @classmethod
    def of(cls, steps: Sequence[_Step]) -> _Block:
        losses = [step.loss for step in steps]
        loss, norm = statistics.median(losses), statistics.median(step.norm for step in steps)
        deviation = statistics.median(abs(one - loss) for one in losses)
        return cls(max(step.number for step in steps), loss, deviation, norm, max(losses))


class _Limits(NamedTuple):
    ordinary: float
    """A stretch above this may be the slow beginning of a wreck."""
    high: float
    doubled: float
    worst_loss: float
    worst_norm: float


class DivergenceDetector:
    """Give it each step's finite loss, and read `verdict`."""

    verdict: Divergence | None
    _recent: deque[_Step]
    _open: list[_Step]
    _blocks: list[_Block]
    _worst_before: tuple[float, ...]
    """The highest loss and norm of the blocks that have been dropped."""
    _is_around_zero: bool
    _steps_seen: int
    _limits: _Limits | None

    def __init__(self) -> None:
        self.load_state_dict({})

    def add(self, number: int, loss: float, norm: float) -> None:
        limits, recent = self._limits, self._recent
        if not self._is_around_zero and (loss < -_ZERO or (loss <= _ZERO and limits is None)):
            self._is_around_zero = True
            limits = self._limits = self._find_limits()
        # High steps become part of the usual level only once they have passed without a verdict.
        if len(recent) == WINDOW and recent[0].is_high and self.verdict is None:
            self._take_in(recent[0])
        step = _Step(number, loss, norm, limits is not None and loss > limits.high)
        recent.append(step)
        self._steps_seen += 1
        if self._steps_seen == WINDOW and (found := self._early_wreck()):
            self._start_from_before(found)
        elif self.verdict is not None:
            if sum(not one.is_high for one in recent) >= _MOST_OF_WINDOW:
                self.verdict = None
        elif not step.is_high:
            self._take_in(step)
        elif self._has_lasted() and self._looks_wrecked(_SMOOTHING):
            self.verdict = self._early_wreck() or self._describe()

    @property
    def healthy_until(self) -> int | None:
        """None unless the run has diverged, or may be about to be found so."""
        if self.verdict is not None:
            return self.verdict.healthy_until
        if found := self._early_wreck():
            return found.healthy_until
        is_suspect = any(step.is_high for step in list(self._recent)[-3:]) and self._looks_wrecked(1)
        return self._describe().healthy_until if is_suspect else None

    def verdict_at_end(self) -> Divergence | None:
        """The last weights are what a run leaves, so there a few steps are enough."""
        last, limits = list(self._recent)[-_SMOOTHING:], self._limits
        found = self.verdict or self._early_wreck()
        if found or limits is None or len(last) < _SMOOTHING or not all(step.is_high for step in last):
            return found
        # A run may end on the harder of its sources, at a level that it has often come back from.
        visited = max(self._usual_peak(), *(block.loss for block in self._blocks[-_RECENT_BLOCKS:]))
        beyond = max(limits.doubled, 0.8 * limits.worst_loss, 1.5 * visited)
        return self._describe() if min(step.loss for step in last) > beyond else None

    def go_back_to(self, step: int) -> None:
        self.verdict, self._open, self._steps_seen = None, [], max(self._steps_seen, WINDOW)
        self._recent.clear()
        self._blocks = [block for block in self._blocks if block.last_step <= step] or self._blocks[:1]
        self._limits = self._find_limits()

    def _early_wreck(self) -> Divergence | None:
        """One that came before there was a level to hold it against."""
        steps = list(self._recent) if self._steps_seen <= WINDOW else []
        if not (before := _before_early_wreck(steps)):
            return None
        since, loss = steps[len(before)].number, statistics.median(step.loss for step in steps[-_SMOOTHING:])
        return Divergence(since, since - 2, _Block.of(before).loss, loss)

    def _start_from_before(self, wreck: Divergence) -> None:
        block = _Block.of([step for step in self._recent if step.number < wreck.since])
        # So few steps show no scatter, so a wide one is assumed.
        self._blocks, self._open = [block._replace(deviation=block.loss / 4)], []
        self._recent = deque(
            (step._replace(is_high=step.number >= wreck.since) for step in self._recent), WINDOW
        )
        self._limits, self.verdict = self._find_limits(), wreck

    def _take_in(self, step: _Step) -> None:
        self._open.append(step)
        if len(self._open) < (_BLOCK if self._blocks else _FIRST_BLOCK):
            return
        steps, self._open = self._open, []
        self._blocks.append(_Block.of(steps))
        if len(self._blocks) > _BLOCKS:
            old = self._blocks.pop(0)
            self._worst_before = (max(self._worst_before[0], old.loss), max(self._worst_before[1], old.norm))
        self._limits = self._find_limits()

    def _find_limits(self) -> _Limits | None:
        if not self._blocks:
            return None
        best = min(self._blocks, key=lambda block: block.loss)
        earlier = self._blocks[: self._blocks.index(best) + 1]
        worst_loss = max(self._worst_before[0], *(block.loss for block in earlier))
        worst_norm = max(self._worst_before[1], *(block.norm for block in earlier))
        least = max(_LEAST_RISE_AROUND_ZERO * self._is_around_zero, (worst_loss - best.loss) / 4)
        high = best.loss + max(0.6 * abs(best.loss), 4 * best.deviation, least)
        doubled = best.loss + max(abs(best.loss), 8 * best.deviation, least)
        familiar = _familiar_level([block.loss for block in self._blocks])
        ordinary = max((best.loss + high) / 2, familiar + 0.15 * abs(familiar))
        high, doubled = (
            max(high, familiar + 0.3 * abs(familiar)),
            max(doubled, familiar + 0.5 * abs(familiar)),
        )
        return _Limits(ordinary, high, doubled, worst_loss, worst_norm)

    def _has_lasted(self) -> bool:
        assert self._limits is not None
        limits, steps = self._limits, list(self._recent)
        extreme = _EXTREME * max(abs(limits.worst_loss), limits.doubled)
        last = steps[-_EXTREME_STEPS:]
        if len(last) == _EXTREME_STEPS and all(step.loss > extreme for step in last):
            return True
        # A wrecked model gets half of its preference pairs right, so DPO's loss jumps between 0 and far more.
        beyond = max(3 * limits.worst_loss, 2 * limits.doubled, limits.doubled, self._usual_peak())
        far = [at for at, step in enumerate(steps) if step.loss > beyond]
        jumps = (
            len(far) >= _EXTREME_STEPS and far[-1] == len(steps) - 1 and far[-1] - far[0] >= _MOST_OF_WINDOW
        )
        return jumps or sum(step.is_high for step in steps) >= _MOST_OF_WINDOW

    def _usual_peak(self) -> float:
        """High steps join a block late, so it takes some blocks to know how far the loss usually jumps."""
        peaks = [block.peak for block in self._blocks]
        return statistics.median_high(peaks) if len(peaks) > 3 else 2 * max(peaks)

    def _looks_wrecked(self, smoothing: int) -> bool:
        assert self._limits is not None
        limits = self._limits
        loss = _highest_median([step.loss for step in self._recent], smoothing)
        norm = _highest_median([step.norm for step in self._recent], smoothing)
        return loss > limits.doubled and (loss > 0.8 * limits.worst_loss or norm > 3 * limits.worst_norm > 0)

    def _describe(self) -> Divergence:
        assert self._limits is not None
        limits, steps = self._limits, list(self._recent)
        # One high step among ordinary ones was a bad batch, and not the beginning.
        high = [step.number for step in steps if step.is_high]
        since = next((one for one, later in itertools.pairwise(high) if later - one <= _SMOOTHING), high[-1])
        # A step's loss comes from the weights of the step before it.
        healthy_until = since - 2
        before = [block for block in self._blocks if block.last_step < since] or self._blocks[:1]
        usual = next((block for block in reversed(before) if block.loss <= limits.ordinary), before[-1])
        if usual is not before[-1]:
            healthy_until = usual.last_step - 1
        loss = statistics.median(step.loss for step in steps[-_SMOOTHING:])
        return Divergence(since, healthy_until, usual.loss, loss)

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": [list(step) for step in self._recent],
            "open": [list(step) for step in self._open],
            "blocks": [list(block) for block in self._blocks],
            "worst_before": list(self._worst_before),
            "is_around_zero": self._is_around_zero,
            "steps_seen": self._steps_seen,
            "verdict": self.verdict and list(self.verdict),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent = deque((_Step(*step) for step in state.get("recent", ())), maxlen=WINDOW)
        self._open = [_Step(*step) for step in state.get("open", ())]
        self._blocks = [_Block(*block) for block in state.get("blocks", ())]
        self._worst_before = tuple(state.get("worst_before", (-1e300, 0.0)))
        self._is_around_zero = bool(state.get("is_around_zero"))
        self._steps_seen = int(state.get("steps_seen", 0))
        self.verdict = Divergence(*state["verdict"]) if state.get("verdict") else None
        self._limits = self._find_limits()


def _familiar_level(losses: Sequence[float]) -> float:
    """A return to it is the end of some easy data: the run's median, or a plateau before a sudden drop."""
    levels = [statistics.median_high(losses) if len(losses) > 2 else min(losses)]
    for at in range(3, len(losses)):
        plateau = losses[at - 3 : at]
        if max(plateau) < 1.5 * min(plateau) and min(losses[at : at + 2]) < 0.5 * min(plateau):
            levels.append(statistics.median(plateau))
    return max(levels)


def _before_early_wreck(steps: Sequence[_Step]) -> list[_Step]:
    """A run's very first steps, if the loss then leapt, and by much more than it scatters."""
    early, later = steps[:_FIRST_BLOCK], [step.loss for step in steps[_FIRST_BLOCK:]]
    if len(later) < _SMOOTHING or early[0].loss <= _ZERO:
        return []
    before = list(itertools.takewhile(lambda step: step.loss <= 2 * early[0].loss, early))
    level, wrecked = max(step.loss for step in before), statistics.median(later)
    if min(later) <= 2 * level or not _WORSE_THAN_GUESSING < wrecked <= 2 * max(step.loss for step in early):
        return []
    scatter = statistics.median(abs(math.log(one / next_one)) for one, next_one in itertools.pairwise(later))
    return before if math.log(wrecked / level) > max(math.log(_EARLY_LEAP), 8 * scatter) else []


def _highest_median(values: Sequence[float], width: int) -> float:
    return max(statistics.median(values[at : at + width]) for at in range(max(1, len(values) - width + 1)))
