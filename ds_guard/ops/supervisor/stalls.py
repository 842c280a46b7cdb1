"""Reads the ranks' heartbeats: whether the run gets on, and if not, who waits for whom."""

from __future__ import annotations

import contextlib
import operator
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil

from ds_guard.liveness.hangs import Diagnosis, diagnose
from ds_guard.liveness.heartbeats import Heartbeat, HeartbeatReader, Phase, Silence, step_file
from ds_guard.liveness.silence import SilentRank
from ds_guard.ops.supervisor.processes import ProcessTree, send

_STACK_WAIT_SECONDS = 3.0
_PROBE_BYTES = 2**16


class Heartbeats:
    """Reads the heartbeats of one attempt."""

    def __init__(self, directory: Path, pulse_seconds: float) -> None:
        self._reader = HeartbeatReader(directory, pulse_seconds)
        self.beats = self._reader.beats
        self.highest_step = 0
        self.has_stepped = self.has_moved_data = False
        """Whether any rank has done so between the last two readings."""
        self._directory = directory
        self._seen_running: set[int] = set()

    def refresh(self) -> bool:
        """Read the heartbeats. Returns whether any rank has got on since the last call."""
        before = dict(self.beats)
        self._reader.read_all()
        self.highest_step = max([self.highest_step, *(beat.step for beat in self.beats.values())])

        def has_changed(*fields: str) -> bool:
            read = operator.attrgetter("pid", *fields)
            return list(map(read, before.values())) != list(map(read, self.beats.values()))

        self.has_stepped = has_changed("step") and any(beat.step for beat in self.beats.values())
        self.has_moved_data = has_changed("transfers")
        return has_changed("marks", "phase")

    def all_are_silent(self) -> bool:
        """Whether no rank writes a heartbeat, or none has ever written one."""
        return len(self._reader.silent_ranks()) == len(self.beats)

    def may_be_unwritten(self) -> bool:
        """Whether the directory is full or unwritable, and that explains the silence."""
        if not self.all_are_silent():
            return False
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._directory) as file:
                file.write(os.urandom(_PROBE_BYTES))
        except OSError:
            return True
        return False

    def read_last_steps(self) -> None:
        for rank in self.beats:
            with contextlib.suppress(OSError):
                step = int.from_bytes(step_file(self._directory, rank).read_bytes()[:8], "little")
                self.highest_step = max(self.highest_step, step)

    def phase(self) -> Phase:
        """Return the run's phase. One rank's slow phase keeps the others waiting, so it holds for all."""
        phases = [beat.phase for beat in self.beats.values() if not self._has_exited(beat)]
        # With no rank left, torchrun is starting new ones or the command has other work to do.
        return next((phase for phase in phases if phase != "training"), "training" if phases else "start-up")

    def explain(self, tree: ProcessTree) -> Diagnosis:
        """Say why the run stands still. The attempt is about to end, so a stopped rank may be continued."""
        silent = self._reader.silent_ranks()
        diagnosis = diagnose(self.beats, silent)
        if (first := diagnosis.shown_ranks[0]) in silent and first not in diagnosis.stacks:
            answer = self._ask_for_stack(self.beats[first], tree)
            diagnosis = diagnose(self.beats, silent, [answer] if answer else [])
        return diagnosis

    def _has_exited(self, beat: Heartbeat) -> bool:
        if not beat.is_local:
            return False
        if psutil.pid_exists(beat.pid):
            self._seen_running.add(beat.pid)
            return False
        return beat.pid in self._seen_running  # a container's pids are never seen at all

    def _ask_for_stack(self, beat: Heartbeat, tree: ProcessTree) -> Silence | None:
        rank = SilentRank(beat, self._directory)
        if rank.process is None:
            return None
        rank.ask_for_stack(even_if_stopped=True)
        send([rank.process], signal.SIGCONT)
        deadline, has_begun = time.monotonic() + _STACK_WAIT_SECONDS, False
        while not has_begun and time.monotonic() < deadline:
            has_begun = bool((answer := rank.answer()) and answer.stack)
            tree.relay()
        return rank.answer()
