"""Picks the processes that a signal is meant for. It would kill any process that has no handler."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Collection
from pathlib import Path

import psutil

from ds_guard.ops.supervisor.launchers import FORWARDERS, REMOTE_SHELLS, names_a_launcher

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")


def catches(process: psutil.Process, number: int) -> bool:
    with contextlib.suppress(OSError, psutil.Error):
        if process.name() == "srun":  # it blocks the signals that it forwards, and a thread waits for them
            return True
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        mask = re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE)
        return bool(mask and int(mask[1], 16) >> (number - 1) & 1)
    return False


def training_processes(
    catching: Collection[psutil.Process], ranks: set[psutil.Process]
) -> list[psutil.Process]:
    """Not the launchers above the ranks, nor the workers that have a copy of a rank's handler."""
    launchers = {parent for rank in ranks for parent in _parents(rank)} - ranks
    programs = [process for process in catching if _is_python(process) and process not in launchers]
    warned_ranks = ranks.intersection(programs)
    return [
        process
        for process in programs
        if process in ranks or not (warned_ranks.intersection(_parents(process)) or _is_a_worker(process))
    ]


def acting_for_the_job(catching: Collection[psutil.Process]) -> list[psutil.Process]:
    """The outermost of those that save or forward the signal, for when no training process handles it."""
    able = set(filter(_acts_for_the_job, catching))
    return [process for process in able if able.isdisjoint(_parents(process))]


def reaches_other_nodes(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() in (*FORWARDERS, *REMOTE_SHELLS)
    return False


def _is_a_worker(process: psutil.Process) -> bool:
    """torch names a data loader's workers, and any other fork has its parent's arguments and variables."""
    with contextlib.suppress(psutil.Error):
        parent = process.parent()
        if parent and (parent.cmdline(), parent.environ()) == (process.cmdline(), process.environ()):
            return True
        return process.name() == "pt_data_worker"
    return True


def _acts_for_the_job(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        if Path(process.exe()).name in _SHELLS:
            # With a trap on EXIT, bash catches every fatal signal, only to clean up and die.
            return not catches(process, signal.SIGVTALRM)
        if process.name() in FORWARDERS:
            words = [Path(word).name for word in process.cmdline()]
            has_script = any(word.endswith(".py") or word == "-m" for word in words)
            return has_script and not names_a_launcher(words) and set(words).isdisjoint(_SHELLS)
    return _is_python(process) and not _is_a_worker(process)


def _is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return Path(process.exe()).name.startswith("python") and process.name() not in FORWARDERS
    return False


def _parents(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.parents()
    return []
