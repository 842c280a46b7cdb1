"""What the supervisor and the ranks tell each other: a plan going down, heartbeats coming up."""

from __future__ import annotations

import copy
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from ds_guard.events.incident import Record

PLAN_VARIABLE = "DS_GUARD_PLAN"
# Frameworks and schedulers use SIGUSR1 and SIGUSR2 to ask for a checkpoint.
STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGPROF

Phase = Literal["start-up", "training", "evaluation", "saving", "finishing"]


class Plan(Record):
    """How one attempt is to run. It travels in the environment, which launchers pass on."""

    version: int = 1
    heartbeat_dir: Path
    pulse_seconds: float = 1.0
    is_restart: bool = False
    overlay: dict[str, Any] = {}
    learning_rate_factor: float = 1.0
    reset_optimizer: bool = False


class Heartbeat(Record):
    """Where one rank is."""

    version: int = 1
    rank: int
    host: str
    pid: int
    pulse: int = 0
    """Counts the writes. It stops when the whole process does, or when the GIL is never released."""
    phase: Phase = "start-up"
    step: int = 0
    marks: int = 0
    """Counts every entry to and return from the engine, so it changes while the rank works."""
    marks_in_step: int = 0
    stack: str | None = None
    """The training thread's stack, once it has stood still for a while."""


def heartbeat_file(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.json"


def stack_file(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.stack"


def verdict_dir(run_dir: Path) -> Path:
    return run_dir / "supervisor" / "scans"


def with_overlay(config: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` with the overlay's values; blocks are merged key by key."""
    merged = dict(config)
    for key, value in overlay.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = with_overlay(merged[key], value)
        else:
            merged[key] = copy.deepcopy(value)
    return merged


def replace_file(path: Path, text: str) -> None:
    """Write `path` so that a reader sees either the old text or the new."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
