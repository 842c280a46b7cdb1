"""Notices a finite run that has gone wrong and stays wrong. Numbers in, verdict out.

A loss may rise for many good reasons, so three things must hold: it stays well above the level that the run
had reached, it has at least doubled, and the loss or the gradient norm is as bad as it ever was.
"""

from __future__ import annotations

import itertools
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

WINDOW, _MOST_OF_WINDOW = 30, 27
# A loss this many times the worst earlier level needs fewer steps to be sure of.
_EXTREME, _EXTREME_STEPS = 10, 12
_FIRST_BLOCK, _BLOCK, _BLOCKS = 8, 20, 50
_SMOOTHING = 5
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


class _Limits(NamedTuple):
    usual: float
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
        if self.verdict is not None:
            if sum(not one.is_high for one in recent) >= _MOST_OF_WINDOW:
                self.verdict = None
        elif not step.is_high:
            self._take_in(step)
        elif self._has_lasted() and self._looks_wrecked(_SMOOTHING):
            self.verdict = self._describe()

    @property
    def healthy_until(self) -> int | None:
        """None unless the run has diverged, or may be about to be found so."""
        if self.verdict is not None:
            return self.verdict.healthy_until
        is_suspect = any(step.is_high for step in list(self._recent)[-3:]) and self._looks_wrecked(1)
        return self._describe().healthy_until if is_suspect else None

    def go_back_to(self, step: int) -> None:
        self.verdict, self._open = None, []
        self._recent.clear()
        self._blocks = [block for block in self._blocks if block.last_step <= step] or self._blocks[:1]
        self._limits = self._find_limits()

    def _take_in(self, step: _Step) -> None:
        self._open.append(step)
        if len(self._open) < (_BLOCK if self._blocks else _FIRST_BLOCK):
            return
        steps, self._open = self._open, []
        loss = statistics.median(one.loss for one in steps)
        deviation = statistics.median(abs(one.loss - loss) for one in steps)
        norm = statistics.median(one.norm for one in steps)
        self._blocks.append(_Block(max(one.number for one in steps), loss, deviation, norm))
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
        return _Limits(best.loss, high, doubled, worst_loss, worst_norm)

    def _has_lasted(self) -> bool:
        assert self._limits is not None
        limits, steps = self._limits, list(self._recent)
        extreme = _EXTREME * max(abs(limits.worst_loss), limits.doubled)
        last = steps[-_EXTREME_STEPS:]
        if len(last) == _EXTREME_STEPS and all(step.loss > extreme for step in last):
            return True
        # A wrecked model gets half of its preference pairs right, so DPO's loss jumps between 0 and far more.
        far = [
            at
            for at, step in enumerate(steps)
            if step.loss > max(3 * limits.worst_loss, 2 * limits.doubled, limits.doubled)
        ]
        jumps = (
            len(far) >= _EXTREME_STEPS and far[-1] == len(steps) - 1 and far[-1] - far[0] >= _MOST_OF_WINDOW
        )
        return jumps or sum(step.is_high for step in steps) >= _MOST_OF_WINDOW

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
        halfway = (limits.usual + limits.high) / 2
        before = [block for block in self._blocks if block.last_step < since]
        if before and before[-1].loss > halfway and any(block.loss <= halfway for block in before):
            healthy_until = max(block.last_step for block in before if block.loss <= halfway) - 1
        loss = statistics.median(step.loss for step in steps[-_SMOOTHING:])
        return Divergence(since, healthy_until, limits.usual, loss)

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": [list(step) for step in self._recent],
            "open": [list(step) for step in self._open],
            "blocks": [list(block) for block in self._blocks],
            "worst_before": list(self._worst_before),
            "is_around_zero": self._is_around_zero,
            "verdict": self.verdict and list(self.verdict),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent = deque((_Step(*step) for step in state.get("recent", ())), maxlen=WINDOW)
        self._open = [_Step(*step) for step in state.get("open", ())]
        self._blocks = [_Block(*block) for block in state.get("blocks", ())]
        self._worst_before = tuple(state.get("worst_before", (-1e300, 0.0)))
        self._is_around_zero = bool(state.get("is_around_zero"))
        self.verdict = Divergence(*state["verdict"]) if state.get("verdict") else None
        self._limits = self._find_limits()


def _highest_median(values: Sequence[float], width: int) -> float:
    return max(statistics.median(values[at : at + width]) for at in range(max(1, len(values) - width + 1)))
