"""What each rank tells of where it is."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Literal

from ds_guard.events.incident import Record

# Frameworks and schedulers use SIGUSR1 and SIGUSR2 to ask for a checkpoint.
STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGPROF

Phase = Literal["start-up", "training", "evaluation", "saving", "finishing"]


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
