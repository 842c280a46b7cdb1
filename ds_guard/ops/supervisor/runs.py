"""Tells whether a supervisor continues the run in its directory, or begins a new one."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from ds_guard.checkpoints.layout import read_json
from ds_guard.checkpoints.lineage import LINEAGES_FOLDER, new_id
from ds_guard.errors import UsageError
from ds_guard.events.incident import Record
from ds_guard.events.models import EVENTS_FILE, MANIFEST_FILE, REPORT_FILE
from ds_guard.files import replace_file
from ds_guard.liveness.commands import digest_command, without_times

_RUN_FILE = "supervisor/run.json"
_EARLIER_FOLDER = "earlier"
# The run's own file goes last, so that a move which is cut off is finished by the next supervisor.
_RECORD = (EVENTS_FILE, MANIFEST_FILE, REPORT_FILE, LINEAGES_FOLDER, _RUN_FILE)


class Run(Record):
    """One command, from its first attempt until it succeeds."""

    version: int = 1
    id: str
    command: str
    """A digest."""
    command_without_times: str
    slurm_job: str | None = None
    is_finished: bool = False
    found: list[str] = []
    """The fingerprints of the checkpoints that were there before it began."""
    latest: dict[Path, str] = {}
    """What each `latest` named then."""

    @classmethod
    def of(cls, command: Sequence[str], name: str | None = None) -> Run:
        name = name or f"{time.strftime('%Y%m%d-%H%M%S')}-{new_id()[:6]}"
        return cls(
            id=name,
            command=digest_command(command, name),
            command_without_times=digest_command([without_times(word) for word in command], name),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
        )

    def is_continued_by(self, command: Sequence[str]) -> bool:
        if self.is_finished:
            return False
        new = Run.of(command, self.id)
        # A requeued job runs the same script again, which may put the time into its command.
        is_requeued = "SLURM_RESTART_COUNT" in os.environ and new.slurm_job == self.slurm_job
        return new.command == self.command or (
            is_requeued and new.command_without_times == self.command_without_times
        )

    def store(self, run_dir: Path) -> None:
        with contextlib.suppress(OSError):  # a full run directory costs only the record
            (run_dir / _RUN_FILE).parent.mkdir(parents=True, exist_ok=True)
            replace_file(run_dir / _RUN_FILE, self.model_dump_json())


def read_run(run_dir: Path) -> Run | None:
    """Return None for a record that names no command, as a bare run's or an older release's."""
    with contextlib.suppress(ValueError):
        return Run.model_validate(read_json(run_dir / _RUN_FILE))
    return None


def earlier_runs(run_dir: Path) -> list[Run]:
    """Return those that have given way to another command, the newest first."""
    with contextlib.suppress(OSError):
        folders = sorted((run_dir / _EARLIER_FOLDER).glob("*"), reverse=True)
        return [run for run in map(read_run, folders) if run]
    return []


def archive(run_dir: Path, name: str) -> Path:
    """Move the directory's record to a folder of its own, and return that."""
    _move_record(run_dir, folder := run_dir / _EARLIER_FOLDER / name)
    return folder


def bring_back(run_dir: Path, run: Run) -> None:
    _move_record(folder := run_dir / _EARLIER_FOLDER / run.id, run_dir)
    with contextlib.suppress(OSError):
        os.removedirs((folder / _RUN_FILE).parent)


def _move_record(source: Path, target: Path) -> None:
    try:
        for name in (name for name in _RECORD if (source / name).exists()):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).rename(target / name)
    except OSError as error:
        raise UsageError(
            f"cannot move another run's record from {source} to {target}: {error.strerror}; "
            "give this run a directory of its own with --run-dir"
        ) from None
