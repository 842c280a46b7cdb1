"""Values that reach the loss without a gradient, such as a reference model's. No replay would show them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ds_guard.events.incident import Phase
from ds_guard.runtime.callbacks import BackwardPass, Callback
from ds_guard.runtime.data.rows import BatchLayout
from ds_guard.runtime.diagnosis.tracer import Culprit, damage_of

_MOST_WAITING = 16


class _Value(NamedTuple):
    phase: Phase
    detail: str
    values: Tensor


class OutsideValues(Callback):
    """Holds the values that an integration notes as the loss is computed, on the device until a fault."""

    def __init__(self) -> None:
        self._waiting: list[_Value] = []

    def note(self, phase: Phase, detail: str, values: Tensor) -> None:
        """`values` has a row for each row of the micro-batch."""
        values = values.detach()
        # Attention carries a NaN to earlier tokens too, so its position says nothing.
        by_row = values.flatten(1).amax(1) if values.ndim > 2 else values
        self._waiting = [*self._waiting[-_MOST_WAITING:], _Value(phase, detail, by_row)]

    def before_backward(self, backward: BackwardPass) -> None:
        for value in self._waiting:
            backward.note(value)
        self._waiting = []


def outside_culprit(backward: BackwardPass | None) -> Culprit | None:
    for phase, detail, values in backward.notes(_Value) if backward else ():
        if values.ndim and not values.isfinite().all():
            rows = BatchLayout(len(values)).bad_rows(values)
            return Culprit(0, phase, None, damage_of(values).non_finite, detail, samples=rows)
    return None
