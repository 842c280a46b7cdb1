"""What the supervisor and the ranks tell each other: a plan going down, heartbeats coming up."""

from __future__ import annotations

import copy
import fcntl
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
    run_began: float | None = None
    """Set on a restart. Checkpoints saved since then are this run's own."""
    overlay: dict[str, Any] = {}
    learning_rate_factor: float = 1.0
    reset_optimizer: bool = False


class Heartbeat(Record):
    """Where one rank is."""

    version: int = 1
    rank: int
    host: str
    pid: int
    training_thread: int = 0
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


def step_file(directory: Path, rank: int) -> Path:
    """Eight little-endian bytes, written at every step: a killed rank's last heartbeat is older."""
    return directory / f"rank-{rank}.step"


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


def lock_file(run_dir: Path) -> Path:
    """A supervisor holds an exclusive lock on it for as long as it runs."""
    return run_dir / "supervisor" / "lock"


def is_supervised(run_dir: Path) -> bool:
    try:
        with open(lock_file(run_dir), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
