"""Counts how long an attempt has stood still, and says when that is too long."""

from __future__ import annotations

import contextlib
import time

from ds_guard.checkpoints.layout import find_checkpoints
from ds_guard.liveness.plan import Plan
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.output import CommandOutput
from ds_guard.ops.supervisor.processes import ProcessTree, write_all
from ds_guard.ops.supervisor.resume_point import save_directories
from ds_guard.ops.supervisor.stalls import Heartbeats

_LONGEST_TICK_SECONDS = 2.0
_MAX_STACK_CHARACTERS = 16_000


class StallClock:
    """Takes signs of progress from the heartbeats, or else from the events or the output."""

    def __init__(self, options: Options, plan: Plan, history: History, output: CommandOutput) -> None:
        self.read_at = time.monotonic()
        self._options = options
        self._history = history
        self._output = output
        self._heartbeats = Heartbeats(plan.heartbeat_dir, plan.pulse_seconds)
        self._bytes_heard = 0
        self._advances = 0
        self._idle = 0.0
        self._has_warned = False

    @property
    def is_guarded(self) -> bool:
        return bool(self._heartbeats.beats) or self._history.attempt_is_guarded

    @property
    def step(self) -> int:
        if self.is_guarded:
            return max(self._heartbeats.highest_step, self._history.attempt_step)
        return self._output.log.steps_taken

    def tick(self, is_last: bool) -> None:
        output = self._output
        has_moved = self._heartbeats.refresh()
        has_other_signs = output.log.advances != self._advances
        with contextlib.suppress(OSError):  # a network file system may be away for a while
            has_other_signs |= self._history.catch_up()
        has_moved |= has_other_signs and self._heartbeats.all_are_silent()
        self._advances = output.log.advances
        # Steps cannot be counted outside training, or in a format that we do not know.
        has_moved |= output.bytes_heard != self._bytes_heard and self._phase() in ("start-up", "finishing")
        self._bytes_heard = output.bytes_heard
        # Time in which the supervisor itself was suspended or blocked is not held against the run.
        now = time.monotonic()
        self._idle = 0.0 if has_moved else self._idle + min(now - self.read_at, _LONGEST_TICK_SECONDS)
        self.read_at = now
        if is_last:
            self._heartbeats.read_last_steps()

    def stall(self, tree: ProcessTree) -> Outcome | None:
        phase = self._phase()
        limit = self._options.stall_timeout if phase == "training" else self._options.slow_phase_timeout
        # From half the limit on, so that ranks have time to be heard again once the disk has room.
        if limit and self._idle >= limit / 2 and self._is_blind():
            self._idle = 0.0
        if not limit or self._idle < limit:
            return None
        if not self._heartbeats.beats and self._is_saving(limit):
            self._idle = 0.0
            return None
        message = f"no progress for {limit:g} s in {phase}" + (
            f" after step {self.step}" if self.step else ""
        )
        if not self._heartbeats.beats:
            return Outcome("stall", message)
        diagnosis = self._heartbeats.explain(tree)
        message = "\n".join([f"{diagnosis.cause}; {message}", *diagnosis.details])
        stack = diagnosis.stacks.get(diagnosis.shown_ranks[0], "")[-_MAX_STACK_CHARACTERS:]
        return Outcome("stall", message, stalled_rank=diagnosis.rank, stack=stack or None)

    def _is_blind(self) -> bool:
        """A command that prints its steps and does not use ds_guard needs no run directory to be heard."""
        is_heard_in_output = not self.is_guarded and self._output.log.advances > 0
        if is_heard_in_output or not self._heartbeats.may_be_unwritten():
            return False
        if not self._has_warned:
            self._has_warned = True
            write_all(
                2, b"ds_guard: the run directory is full or unwritable; stalls go unnoticed meanwhile\n"
            )
        return True

    def _phase(self) -> str:
        if not self._heartbeats.beats:
            return self._output.log.phase
        phase = self._heartbeats.phase()
        total = self._history.total_steps
        return "finishing" if phase == "training" and total and self.step == total else phase

    def _is_saving(self, seconds: float) -> bool:
        """Trainer and DeepSpeed can save without printing a word."""
        with contextlib.suppress(OSError):
            directories = save_directories(self._options, self._history.save_directories, self._history.began)
            newest = [one.modified for folder in directories for one in find_checkpoints(folder)]
            return any(abs(time.time() - modified) < seconds for modified in newest)
        return False
