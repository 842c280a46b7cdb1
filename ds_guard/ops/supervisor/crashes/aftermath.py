"""Tells which of the failures in a command's output the job has gone on from."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

import psutil

from ds_guard.logs.errors import Error
from ds_guard.logs.exits import Exit
from ds_guard.logs.lines import Heard
from ds_guard.logs.progress import SIGNS_OF_ONE_STEP
from ds_guard.logs.reader import LogReader
from ds_guard.ops.supervisor.processes import is_python, is_running

# A step that passes through a pipe can arrive after an error that was printed later on the other stream.
_PIPE_SECONDS = 1.0


class Aftermath:
    """Records when the job took steps. Across streams only time shows that a step followed an error."""

    def __init__(self, log: LogReader) -> None:
        self.stepped_at = 0.0
        """The latest time at which the job is known to have been taking steps, or 0."""
        self.trainers: set[str] = set()
        """The last parts of the arguments of every Python process that was running at a step."""
        self._seen: set[psutil.Process] = set()
        self._log = log
        self._signs = 0
        self._printed_at = 0.0

    def note_step(self, not_before: float, members: Collection[psutil.Process]) -> None:
        if not_before > self.stepped_at:
            self.stepped_at = not_before
            for process in filter(is_python, set(members) - self._seen):
                with contextlib.suppress(psutil.Error):
                    self.trainers.update(map(os.path.basename, process.cmdline()))
            self._seen = set(members)

    def note_output(self, heard_at: float, members: Collection[psutil.Process]) -> None:
        """Note the steps that have been printed since the last call.

        A filter such as grep holds steps back until the job has died, and then prints them all at once.
        So they count only while Python still runs, or once more of them have come.
        """
        new_signs = self._log.progress.signs_of_steps - self._signs
        self._signs += new_signs
        if new_signs >= SIGNS_OF_ONE_STEP and any(is_python(one) and is_running(one) for one in members):
            self.note_step(heard_at, members)
        elif new_signs and heard_at - self._printed_at > _PIPE_SECONDS:
            self.note_step(self._printed_at, [])
            self._printed_at = heard_at

    def last_errors(self) -> list[Error]:
        """Return the errors that no step is known to have followed."""
        return [one for one in self._log.last_errors() if self._is_last(one.heard)]

    def last_exits(self) -> list[Exit]:
        """Return the launchers' reports that no step is known to have followed."""
        return [one for one in self._log.last_exits() if self._is_last(one.heard)]

    def ends_in_a_dump(self) -> bool:
        """Whether faulthandler saw a process die, and no step is known to have followed."""
        heard = self._log.tracebacks.last_dump
        return heard is not None and not self._log.has_step_after(heard) and self._is_last(heard)

    def _is_last(self, heard: Heard) -> bool:
        return heard.time + _PIPE_SECONDS > self.stepped_at
