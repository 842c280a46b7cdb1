"""What the supervisor tells the ranks, and where it keeps its own files."""

from __future__ import annotations

import copy
import fcntl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds_guard.events.incident import Record
from ds_guard.events.variables import PLAN_VARIABLE as PLAN_VARIABLE


class ProcessId(Record):
    """A pid alone may have been given to another process since."""

    host: str
    pid: int
    created: float


class Plan(Record):
    """How one attempt is to run. It travels in the environment, which launchers pass on."""

    version: int = 1
    heartbeat_dir: Path
    pulse_seconds: float = 1.0
    stall_timeout: float = 0.0
    run: str | None = None
    """The name of the run that the attempt belongs to."""
    overlay: dict[str, Any] = {}
    learning_rate_factor: float = 1.0
    reset_optimizer: bool = False
    quarantine: bool = False
    bad_steps_to_pass: int = 0
    """How many steps may be skipped past the limits, while the data are at fault."""
    supervisor: ProcessId | None = None
    slurm_job: str | None = None


class RankError(Record):
    """The uncaught exception that ended a rank."""

    version: int = 1
    rank: int | None
    time: float
    traceback: str
    lineages: list[str] = []
    """The trainings that it interrupted."""
    arguments: str = ""
    """A digest of the process's arguments."""


def error_file(directory: Path, host: str, pid: int) -> Path:
    return directory / f"{host}-{pid}.error"


def signal_file(directory: Path, host: str, pid: int) -> Path:
    """The names of the signals that a rank on another node is to send itself, one a line."""
    return directory / f"{host}-{pid}.signals"


def attempt_dir(run_dir: Path, attempt: int) -> Path:
    return run_dir / "supervisor" / f"attempt-{attempt}"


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
