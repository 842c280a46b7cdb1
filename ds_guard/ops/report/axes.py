"""Maps steps and values to places in a chart, and picks round numbers to label."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ds_guard.ops.report.markup import Markup, join, tag

WIDTH = 1000
LEFT = 150
"""Wide enough for the heat map's layer names, so that all charts line up by step."""
RIGHT = 985


def round_ticks(low: float, high: float, most: int, smallest: float = 0.0) -> list[float]:
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    gap = max(smallest, next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough))
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


@dataclass(frozen=True)
class StepAxis:
    first: float
    last: float

    def x(self, step: float) -> float:
        share = (step - self.first) / (self.last - self.first)
        return round(LEFT + min(1, max(0, share)) * (RIGHT - LEFT), 1)

    def labels(self, y: float) -> Markup:
        ticks = round_ticks(self.first, self.last, 8, smallest=1)
        numbers = (
            tag("text", f"{tick:,.0f}", x=self.x(tick), y=y, text_anchor=self._anchor(tick)) for tick in ticks
        )
        return join([tag("text", "step", x=LEFT - 28, y=y, text_anchor="end"), *numbers])

    def _anchor(self, step: float) -> str:
        return "end" if self.x(step) > WIDTH - 30 and step >= 10_000 else "middle"


class ValueAxis:
    """Logarithmic in `base` when one is given; zero and below then sit on the floor."""

    def __init__(self, low: float, high: float, top: float, bottom: float, base: int | None) -> None:
        self._top, self._bottom, self._base = top, bottom, base
        low, high = self._scaled(low), self._scaled(high)
        is_flat = high - low <= max(abs(high) * 1e-6, 1e-300)
        padding = (1 if base else max(abs(high) * 0.1, 1e-3)) if is_flat else (high - low) * 0.06
        self._low, self._high = low - padding, high + padding

    def y(self, value: float) -> float:
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return round(self._bottom - min(1, max(0, share)) * (self._bottom - self._top), 1)

    def ticks(self) -> list[float]:
        if self._base is None:
            return round_ticks(self._low, self._high, 6)
        powers = round_ticks(self._low, self._high, 5, smallest=1)
        return [float(self._base) ** power for power in powers if power * math.log10(self._base) < 308]

    def _scaled(self, value: float) -> float:
        if self._base:
            return math.log(value, self._base) if value > 0 else -math.inf
        return min(1e300, max(-1e300, value))  # differences must stay finite
