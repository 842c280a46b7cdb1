"""Stores measured peaks as JSON lines, and holds the estimates against them."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.measured_memory import Measured
from ds_guard.errors import UsageError
from ds_guard.fit.estimator import Estimator
from ds_guard.fit.workload import Workload
from ds_guard.memory.sizes import GIB

Record = dict[str, Any]
"""A set-up, with what was `measured` or with the `error`."""


def outcome(result: Measured | str) -> Record:
    return {"error": result} if isinstance(result, str) else {"measured": result._asdict()}


def read(file: Path) -> list[Record]:
    return list(map(json.loads, file.read_text().splitlines()))


def append(file: Path, name: str, record: Record) -> None:
    with file.open("a") as lines:
        print(json.dumps(record), file=lines)
    print(name, _last_line(record.get("error", "measured")), flush=True)


def compare(jobs: Iterable[tuple[str, Workload, Record]], with_start_up: bool = True) -> None:
    """Prints the errors of each named job, and then of all. A job without an estimate counts as -100%."""
    errors: dict[str, list[float]] = {}
    with Estimator() as estimator:
        for name, workload, record in jobs:
            if "error" in record:
                print(f"{name:28}not measured: {_last_line(record['error'])}")
                continue
            real, (ours,) = Measured(**record["measured"]), estimator.try_each([workload])
            if isinstance(ours, UsageError):
                print(f"{name:28}no estimate: {ours}")
                errors.setdefault("allocated", []).append(-1)
                continue
            pairs = {"allocated": (ours.peak.size, real.peak)}
            pairs["between steps"] = (ours.between_steps, real.between_steps)
            if with_start_up:
                pairs["start-up"] = (ours.phases["start-up"].size, real.sections["start-up"]["allocated"])
            if workload.device == "cuda":
                pairs["reserved"] = (ours.reserved, real.sections["training"]["reserved"])
            for what, (estimated, size) in pairs.items():
                errors.setdefault(what, []).append(estimated / size - 1)
            columns = (
                f"{what} {size / GIB:6.3f} GiB {errors[what][-1]:+6.1%}" for what, (_, size) in pairs.items()
            )
            print(f"{name:28}{', '.join(columns)}", *(one.what for one in ours.model.omissions), flush=True)
    print_errors(errors)


def print_errors(errors: dict[str, list[float]]) -> None:
    for name, values in errors.items():
        sizes = list(map(abs, values))
        close = sum(size <= 0.05 for size in sizes)
        print(
            f"{name:28}{close} of {len(sizes)} within 5%, median {statistics.median(sizes):.1%}, "
            f"from {min(values):+.1%} to {max(values):+.1%}"
        )


def _last_line(text: str) -> str:
    return text.strip().splitlines()[-1]
