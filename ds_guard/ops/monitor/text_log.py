"""The status of a run, from the file that it prints to."""

from __future__ import annotations

import time
from pathlib import Path

from ds_guard.events.tail import Tail
from ds_guard.logs.blocks import WHOLE_BELOW
from ds_guard.logs.parser import LineBuffer, LogParser
from ds_guard.logs.status import Pace, Status

DEFAULT_MAX_NONFINITE = 3
_EXACT_BYTES = 2**16


class TextLog:
    def __init__(self, path: Path, max_nonfinite: int = DEFAULT_MAX_NONFINITE) -> None:
        self._tail = Tail(path)
        self._buffer = LineBuffer()
        self._parser = LogParser()
        self._max_nonfinite = max_nonfinite
        self._pace = Pace()
        self._advances = 0
        self._advanced_at: float | None = None
        self.is_over = False

    def status(self, stall_timeout: float) -> Status:
        self._catch_up()
        status = self._parser.status(self._max_nonfinite)
        # Once training has begun, a hung job that keeps printing warnings is not getting on.
        if (
            self._parser.advances != self._advances
            or self._parser.phase == "start-up"
            or not self._advanced_at
        ):
            self._advances, self._advanced_at = self._parser.advances, self._tail.modified
        if self._advanced_at is not None:
            status.idle_seconds = round(max(0, time.time() - self._advanced_at), 1)
            if status.step is not None:
                self._pace.add(self._advanced_at, status.step)
        status.steps_per_second = status.steps_per_second or self._pace.steps_per_second
        if status.state == "running" and stall_timeout and (status.idle_seconds or 0) > stall_timeout:
            status.state = "finished" if self._parser.may_be_complete else "stalled"
        # A full bar may be one epoch's, or some other job's before training: wait for quiet to be sure.
        has_gone_quiet = bool(stall_timeout) and (status.idle_seconds or 0) > stall_timeout
        self.is_over = self._parser.has_ended or (
            has_gone_quiet and (status.state == "finished" or bool(self._parser.launcher_exit))
        )
        return status

    def close(self) -> None:
        self._tail.close()

    def _catch_up(self) -> None:
        """The end of the log decides the state, so it is held back from skimming."""
        held = b""
        for chunk in self._tail.chunks():
            if not chunk:
                self._parse_whole(held)
                held, self._buffer = b"", LineBuffer()
                continue
            held += self._buffer.add(chunk)
            end = held.rfind(b"\n", 0, max(0, len(held) - _EXACT_BYTES)) + 1
            self._parser.feed(held[:end])
            held = held[end:]
        self._parse_whole(held)

    def _parse_whole(self, block: bytes) -> None:
        while block:
            end = block.rfind(b"\n", 0, WHOLE_BELOW - 1) + 1 or block.find(b"\n") + 1
            self._parser.feed(block[:end])
            block = block[end:]
