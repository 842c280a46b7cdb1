"""Reads the ranks' heartbeats: whether the run gets on, and if not, which rank stopped first."""

from __future__ import annotations

import contextlib
import re
import signal
import socket
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from ds_guard.events.heartbeats import STACK_SIGNAL, Heartbeat, Phase, stack_file, step_file
from ds_guard.ops.supervisor.processes import ProcessTree, send

_MISSED_PULSES = 4
_STACK_WAIT_SECONDS = 3.0
_MAX_STACK_CHARACTERS = 16_000
_IN_COLLECTIVE = re.compile(r"torch/distributed/|deepspeed/comm/")
_IN_LIBRARY = re.compile(r"/(?:torch|deepspeed|ds_guard)/")


class Culprit(NamedTuple):
    rank: int | None
    """None when the ranks cannot be told apart."""
    stack: str | None


class Heartbeats:
    def __init__(self, directory: Path, pulse_seconds: float) -> None:
        self.beats: dict[int, Heartbeat] = {}
        self.highest_step = 0
        self._directory = directory
        self._pulse_seconds = pulse_seconds
        self._heard_at: dict[int, float] = {}
        self._host = socket.gethostname()
        self._seen_running: set[int] = set()

    def refresh(self) -> bool:
        """Whether any rank has got on since the last call."""
        moved = False
        for path in self._directory.glob("rank-*.json"):
            with contextlib.suppress(OSError, ValueError):
                beat = Heartbeat.model_validate_json(path.read_bytes())
                before = self.beats.get(beat.rank)
                if before is None or (before.pid, before.pulse) != (beat.pid, beat.pulse):
                    self._heard_at[beat.rank] = time.monotonic()
                moved |= before is None or _position(before) != _position(beat)
                self.beats[beat.rank] = beat
                self.highest_step = max(self.highest_step, beat.step)
        return moved

    def read_last_steps(self) -> None:
        for rank in self.beats:
            with contextlib.suppress(OSError):
                step = int.from_bytes(step_file(self._directory, rank).read_bytes()[:8], "little")
                self.highest_step = max(self.highest_step, step)

    def phase(self) -> Phase:
        """One rank's slow phase keeps the others waiting, so it holds for all."""
        phases = [beat.phase for beat in self.beats.values() if not self._has_exited(beat)]
        # With no rank left, torchrun is starting new ones or the command has other work to do.
        return next((phase for phase in phases if phase != "training"), "training" if phases else "start-up")

    def culprit(self, tree: ProcessTree) -> Culprit:
        ranked = sorted(self.beats.values(), key=lambda beat: (self._suspicion(beat), beat.rank))
        first = ranked[0]
        is_tied = len(ranked) > 1 and self._suspicion(ranked[1]) == self._suspicion(first)
        stack = self._ask_for_stack(first, tree) if self._is_silent(first) else first.stack
        return Culprit(None if is_tied else first.rank, stack[-_MAX_STACK_CHARACTERS:] if stack else None)

    def _suspicion(self, beat: Heartbeat) -> tuple[int, ...]:
        """Lowest for the rank that the others are waiting for."""
        innermost = re.findall(r'File "([^"]*)"', beat.stack or "")[-1:] or [""]
        is_waiting = bool(_IN_COLLECTIVE.search(innermost[0]))
        in_library = bool(_IN_LIBRARY.search(innermost[0]))
        return not self._is_silent(beat), is_waiting, beat.step, beat.marks_in_step, in_library

    def _is_silent(self, beat: Heartbeat) -> bool:
        return time.monotonic() - self._heard_at[beat.rank] > _MISSED_PULSES * self._pulse_seconds + 0.5

    def _has_exited(self, beat: Heartbeat) -> bool:
        if beat.host != self._host:
            return False
        if psutil.pid_exists(beat.pid):
            self._seen_running.add(beat.pid)
            return False
        return beat.pid in self._seen_running  # a container's pids are never seen at all

    def _ask_for_stack(self, beat: Heartbeat, tree: ProcessTree) -> str | None:
        """A silent rank is stopped or holds the GIL, and only a signal handler can answer for it."""
        ours = [process for process in tree.members() if (process.pid, self._host) == (beat.pid, beat.host)]
        path = stack_file(self._directory, beat.rank)
        send(ours, STACK_SIGNAL, signal.SIGCONT)
        deadline = time.monotonic() + _STACK_WAIT_SECONDS
        with contextlib.suppress(OSError):
            while ours and time.monotonic() < deadline:
                has_begun = path.stat().st_size > 0
                tree.relay()
                if has_begun:
                    return stack_of(beat.training_thread, path.read_text(errors="replace")) or beat.stack
        return beat.stack


def _position(beat: Heartbeat) -> tuple[object, ...]:
    return beat.pid, beat.marks, beat.phase


def stack_of(thread: int, dump: str) -> str:
    """One thread's part of faulthandler's dump, oldest call first."""
    frames = re.search(rf"[Tt]hread 0x0*{thread:x} .*\n((?:  .*\n)*)", dump)
    return "".join(reversed(frames.group(1).splitlines(keepends=True))) if frames else ""
