"""Which non-finite values in a checkpoint are no damage. The guard and the scanner go by the same record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

Allowed = Literal["inf", "nan"]
"""What a tensor may hold: inf only, or any value."""

GUARD_STATE_KEY = "ds_guard"
"""In a DeepSpeed checkpoint's client state."""
GUARD_STATE_FILE = "ds_guard_state.json"
"""Holds the record in a Trainer checkpoint, which need not have a client state."""
ALLOWANCES_KEY = "non_finite_at_start"
EMPTY_KEY = "empty_by_design"
"""Lists the model's tensors that have no values even when they are gathered."""
RUNNING_STATISTICS = ("running_mean", "running_var")


def optimizer_entry(key: str) -> str:
    """The name in the record of one kind of optimizer state."""
    return f"optimizer state {key}"


def read_allowances(guard_state: Any) -> dict[str, Allowed]:
    record = guard_state.get(ALLOWANCES_KEY) if isinstance(guard_state, Mapping) else None
    pairs = record.items() if isinstance(record, Mapping) else ()
    return {name: allowed for name, allowed in pairs if isinstance(name, str) and allowed in ("inf", "nan")}


def read_empty(guard_state: Any) -> list[str]:
    names = guard_state.get(EMPTY_KEY) if isinstance(guard_state, Mapping) else None
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def merged(*records: Mapping[str, Allowed]) -> dict[str, Allowed]:
    """The widest allowance for each name."""
    result: dict[str, Allowed] = {}
    for record in records:
        result.update({name: allowed for name, allowed in record.items() if result.get(name) != "nan"})
    return result
