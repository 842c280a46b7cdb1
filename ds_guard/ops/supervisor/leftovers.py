"""Makes sure that no process of an earlier attempt trains beside the next one."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from ds_guard.errors import UsageError
from ds_guard.events.incident import Record
from ds_guard.events.variables import PLAN_VARIABLE, RUN_DIR_VARIABLE, unpack
from ds_guard.liveness.plan import Plan, ProcessId
from ds_guard.ops.supervisor.build_locks import BuildLocks
from ds_guard.ops.supervisor.distant import wait_until_silent
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.processes import (
    KILL_SECONDS,
    POLL_SECONDS,
    StopRequests,
    identify,
    is_running,
    send,
)
from ds_guard.ops.supervisor.runs import earlier_runs, read_run


class _Roll(Record):
    version: int = 1
    run_dir: Path
    supervisor: ProcessId
    processes: list[ProcessId]


class ProcessRoll:
    """Lists an attempt's processes on disk, for those that clear or overwrite their environment."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._written: set[psutil.Process] = set()

    def update(self, members: Iterable[psutil.Process]) -> None:
        if (current := set(members)) == self._written:
            return
        with contextlib.suppress(OSError, psutil.Error):
            processes = [identify(process) for process in current]
            roll = _Roll(run_dir=self._run_dir, supervisor=identify(psutil.Process()), processes=processes)
            # No fsync: it could wait behind a checkpoint, and no process outlives the machine.
            temporary = _roll_file(self._run_dir).with_suffix(".tmp")
            temporary.write_text(roll.model_dump_json(), encoding="utf-8")
            temporary.replace(_roll_file(self._run_dir))
            self._written = current


def end_leftovers(options: Options, stops: StopRequests, say: Callable[[str], None]) -> None:
    """End what a killed supervisor left, or what ssh started. Raises UsageError if any of it goes on."""
    run_dir, locks = options.run_dir, BuildLocks()
    if left := _leftovers(run_dir, set()):
        say(f"ending what an earlier attempt left running: {_pids(left)}")
        locks.look(left)
        send(list(left), signal.SIGTERM, signal.SIGCONT)
    kill_at = time.monotonic() + options.grace
    while left and time.monotonic() < kill_at + KILL_SECONDS:
        if time.monotonic() >= kill_at or len(stops.received) > 1:
            send(list(left), signal.SIGKILL)
        time.sleep(POLL_SECONDS)
        left = _leftovers(run_dir, left)
    locks.remove_abandoned(left)
    if left:
        raise UsageError(f"processes of an earlier attempt cannot be killed: {_pids(left)}")
    # A supervisor on another node may be alive, if the file system's locks do not reach that far.
    roll = _read_roll(run_dir)
    may_end = roll is not None and roll.supervisor.host == socket.gethostname()
    if beat := wait_until_silent(_attempt_dirs(run_dir), options.grace, stops, may_end):
        raise UsageError(
            f"rank {beat.rank} of an earlier attempt still runs, as process {beat.pid} on {beat.host}; "
            "end it there, and start the supervisor again"
        )
    for directory in [] if stops.received else _attempt_dirs(run_dir):
        shutil.rmtree(directory, ignore_errors=True)


def _leftovers(run_dir: Path, known: set[psutil.Process]) -> set[psutil.Process]:
    itself = psutil.Process()
    # A job that starts its own successor hands its variables on to the shell around this supervisor.
    ancestors, found = itself.parents(), set(known)
    for process, supervisor in (*_marked(run_dir), *_listed(run_dir)):
        if _find(supervisor) not in (None, itself):  # the lock is gone with its file, or there are no locks
            raise UsageError(f"another supervisor is using {run_dir}")
        with contextlib.suppress(OSError):
            if process not in ancestors and os.getpgid(process.pid) != os.getpgrp():
                found.add(process)
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return set(filter(is_running, found))


def _marked(run_dir: Path) -> Iterator[tuple[psutil.Process, ProcessId]]:
    """Yield the processes that were started with a plan for this run directory, and each plan's author."""
    # What a command has left running after its success is no leftover.
    finished = {run.id for run in (read_run(run_dir), *earlier_runs(run_dir)) if run and run.is_finished}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, KeyError, ValueError):
            environment = process.environ()
            sent = unpack(environment)
            plan = Plan.model_validate_json(sent[PLAN_VARIABLE])
            # A job that the command submitted, such as an evaluation, inherits the plan.
            is_same_job = environment.get("SLURM_JOB_ID", plan.slurm_job) == plan.slurm_job
            # In a container, the same path can be another directory.
            root = f"/proc/{process.pid}/root" if sys.platform == "linux" else ""
            if plan.run in finished:
                continue
            if plan.supervisor and is_same_job and run_dir.samefile(root + sent[RUN_DIR_VARIABLE]):
                yield process, plan.supervisor


def _listed(run_dir: Path) -> Iterator[tuple[psutil.Process, ProcessId]]:
    if roll := _read_roll(run_dir):
        yield from ((process, roll.supervisor) for process in map(_find, roll.processes) if process)


def _read_roll(run_dir: Path) -> _Roll | None:
    with contextlib.suppress(OSError, ValueError):
        roll = _Roll.model_validate_json(_roll_file(run_dir).read_bytes())
        if run_dir.samefile(roll.run_dir):  # a copy of a run directory lists the original's processes
            return roll
    return None


def _find(wanted: ProcessId) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(wanted.pid)
        if identify(process) == wanted and is_running(process):
            return process
    return None


def _attempt_dirs(run_dir: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return list(run_dir.glob("supervisor/attempt-*"))
    return []


def _roll_file(run_dir: Path) -> Path:
    return run_dir / "supervisor" / "processes.json"


def _pids(processes: Iterable[psutil.Process]) -> str:
    return ", ".join(map(str, sorted(process.pid for process in processes)))
