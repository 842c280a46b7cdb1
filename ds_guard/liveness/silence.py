"""Finds out, from the same node, why a rank writes no heartbeat."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

from ds_guard.liveness.heartbeats import STACK_SIGNAL, Heartbeat, Silence, stack_file
from ds_guard.liveness.stacks import stack_of


class SilentRank:
    """It is stopped or holds the GIL, so only faulthandler's signal handler can answer for it."""

    def __init__(self, beat: Heartbeat, directory: Path) -> None:
        self._beat = beat
        self._path = stack_file(directory, beat.rank)
        self._earlier_bytes: int | None = None
        self._is_stopped = False
        self.process = self._find_process()

    def ask_for_stack(self, even_if_stopped: bool = False) -> None:
        """A stopped rank answers only once it is continued."""
        if self.process is None:
            return
        with contextlib.suppress(OSError, psutil.Error):
            self._is_stopped = self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            if even_if_stopped or not self._is_stopped:
                self._earlier_bytes = self._path.stat().st_size
                self.process.send_signal(STACK_SIGNAL)

    def answer(self) -> Silence | None:
        """What is known so far."""
        stack = ""
        if self._earlier_bytes is not None:
            with contextlib.suppress(OSError):
                dump = self._path.read_bytes()[self._earlier_bytes :].decode(errors="replace")
                stack = stack_of(self._beat.training_thread, dump)
        if not (stack or self._is_stopped):
            return None
        return Silence(rank=self._beat.rank, is_stopped=self._is_stopped, stack=stack or None)

    def _find_process(self) -> psutil.Process | None:
        """The signal would kill any other process. One that has the stack file open has the handler too."""
        if self._beat.is_local and not self._beat.is_closed:
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(self._beat.pid)
                if os.path.realpath(self._path) in [file.path for file in process.open_files()]:
                    return process
        return None
