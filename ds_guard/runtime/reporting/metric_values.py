"""Checks losses and metrics that are already on the host. Never imports torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from ds_guard.errors import NonFiniteError
from ds_guard.escaping import printable
from ds_guard.events.incident import Incident

record_stop: Callable[[str], None] | None = None
"""Set by the newest guard, so that a script which catches the error and leaves is no success."""


def read_metrics(metrics: Mapping[str, Any] | None, prefix: str = "") -> dict[str, float]:
    """Return the numeric entries. A list or an array is represented by a non-finite element, if any."""
    numbers = {}
    for name, value in (metrics or {}).items():
        if isinstance(value, Mapping):
            numbers.update(read_metrics(value, f"{prefix}{name}."))
        elif (number := _as_number(value)) is not None:
            numbers[f"{prefix}{name}"] = number
    return numbers


def _as_number(value: Any) -> float | None:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        numbers = [number for item in value if (number := _as_number(item)) is not None]
        return max(numbers, key=lambda number: not math.isfinite(number), default=None)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def non_finite_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    return {name: value for name, value in read_metrics(metrics).items() if not math.isfinite(value)}


def describe_metrics(bad: Mapping[str, float]) -> str:
    return ", ".join(f"{printable(name)} is {value}" for name, value in bad.items())


def check_metrics(metrics: Mapping[str, Any] | None, step: int | None = None) -> None:
    """Raise `NonFiniteError` if any value is NaN or inf. None and non-numeric entries are no error."""
    if bad := non_finite_metrics(metrics):
        summary = describe_metrics(bad)
        incident = Incident(
            step=step or 0, kind="loss", action="raised", loss=next(iter(bad.values())), summary=summary
        )
        message = summary if step is None else f"step {step}: {summary}"
        if record_stop:
            record_stop(message)
        raise NonFiniteError(message, step, incident)
