"""Gives the divergence detector one loss for each step of a log."""

from __future__ import annotations

import math

from ds_guard.curves.divergence import DivergenceDetector
from ds_guard.logs.metrics import Metrics


class LossCurve:
    """Follows the first rank that reports. Another training in the same log begins another curve."""

    def __init__(self) -> None:
        self.detector = DivergenceDetector()
        self._last: Metrics | None = None
        self._place = (0.0, 0)
        self._count = 0

    def end_stage(self) -> None:
        """The verdict stands until a further loss comes."""
        self._last = None

    def add(self, metrics: Metrics, bar_step: int | None) -> None:
        loss, norm, last = metrics.loss, metrics.grad_norm or 0.0, self._last
        if loss is None or not math.isfinite(loss) or (last and metrics.rank != last.rank):
            return
        step = bar_step if metrics.step is None else metrics.step
        place = (_number(metrics.epoch), step or 0)
        if last and place == self._place and (step is not None or metrics.text == last.text):
            return
        if last is None or place < self._place:
            self.detector, self._count = DivergenceDetector(), 0
        self._last, self._place, self._count = metrics, place, self._count + 1
        self.detector.add(step or self._count, loss, norm if math.isfinite(norm) else 0.0)

    def describe_divergence(self) -> str | None:
        if (found := self.detector.verdict) is None:
            return None
        return f"{found}\nThis is untested: in a log, harder data look the same as damaged weights."


def _number(epoch: str | None) -> float:
    try:
        return float(epoch or 0)
    except ValueError:
        return 0.0
