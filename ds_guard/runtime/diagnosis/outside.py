"""Values that reach the loss without a gradient, such as a reference model's. No replay would show them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ds_guard.events.incident import Phase
from ds_guard.runtime.callbacks import BackwardPass, Callback
from ds_guard.runtime.diagnosis.rows import BatchLayout
from ds_guard.runtime.diagnosis.tracer import Culprit

_MOST_WAITING = 16


class _Value(NamedTuple):
    phase: Phase
    detail: str
    values: Tensor
    first_token: int


class OutsideValues(Callback):
    """An integration notes them as its trainer computes the loss. They stay on the device until a fault."""

    def __init__(self) -> None:
        self._waiting: list[_Value] = []

    def note(self, phase: Phase, detail: str, values: Tensor, first_token: int = 0) -> None:
        """`values` has a row for each row of the micro-batch, and then its tokens from `first_token` on."""
        values = values.detach()
        by_token = values.flatten(2).amax(2) if values.ndim > 2 else values
        self._waiting = [*self._waiting[-_MOST_WAITING:], _Value(phase, detail, by_token, first_token)]

    def before_backward(self, backward: BackwardPass) -> None:
        for value in self._waiting:
            backward.note(value)
        self._waiting = []


def outside_culprit(backward: BackwardPass | None) -> Culprit | None:
    for phase, detail, values, first_token in backward.notes(_Value) if backward else ():
        if values.ndim and not values.isfinite().all():
            has_tokens = values.ndim > 1
            rows = BatchLayout(len(values), values.shape[1] if has_tokens else 0, has_tokens).bad_rows(values)
            if rows:
                rows.positions = {row: position + first_token for row, position in rows.positions.items()}
            return Culprit(0, phase, None, detail, samples=rows)
    return None
