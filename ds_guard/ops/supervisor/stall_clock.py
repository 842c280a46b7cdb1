"""Counts how long an attempt has stood still, and says when that is too long."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

import psutil

from ds_guard.checkpoints.layout import find_checkpoints
from ds_guard.liveness.heartbeats import Phase
from ds_guard.liveness.plan import Plan
from ds_guard.liveness.transfers import WAIT_BEFORE_MEASURING, TransferMeter
from ds_guard.ops.supervisor.adoption import save_directory_of, watched_directories
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.output import CommandOutput
from ds_guard.ops.supervisor.processes import ProcessTree, write_all
from ds_guard.ops.supervisor.stalls import Heartbeats

_LONGEST_TICK_SECONDS = 2.0
_MAX_STACK_CHARACTERS = 16_000


class StallClock:
    """Takes signs of progress from the heartbeats, or else from the events or the output."""

    def __init__(self, options: Options, plan: Plan, history: History, output: CommandOutput) -> None:
        self.read_at = time.monotonic()
        self.stepped_after = 0.0
        """A guarded rank is known to have taken a step later than this."""
        self._options = options
        self._history = history
        self._output = output
        self._heartbeats = Heartbeats(plan.heartbeat_dir, plan.pulse_seconds)
        self._pulse_seconds = plan.pulse_seconds
        self._meter: TransferMeter | None = None
        self._heard_at = 0.0
        self._advances = 0
        self._idle = 0.0
        self._quiet = 0.0
        """The last part of the idle time, in which no work between steps has shown either."""
        self._has_warned = False

    @property
    def is_guarded(self) -> bool:
        return bool(self._heartbeats.beats) or self._history.attempt_is_guarded

    @property
    def step(self) -> int:
        if self.is_guarded:
            return max(self._heartbeats.highest_step, self._history.attempt_step)
        return self._output.log.progress.steps_taken

    @property
    def phase(self) -> Phase:
        if not self._heartbeats.beats:
            return self._output.log.progress.phase
        phase = self._heartbeats.phase()
        total = self._history.total_steps
        return "finishing" if phase == "training" and total and self.step == total else phase

    def tick(self, members: Iterable[psutil.Process], is_last: bool) -> None:
        output, advances = self._output, self._output.log.progress.advances
        has_moved = self._heartbeats.refresh()
        has_other_signs = advances != self._advances
        with contextlib.suppress(OSError):  # a network file system may be away for a while
            has_other_signs |= self._history.catch_up()
        has_moved |= has_other_signs and self._heartbeats.all_are_silent()
        # Steps cannot be counted outside training, or in a format that we do not know.
        has_moved |= output.heard_at != self._heard_at and self.phase in ("start-up", "finishing")
        self._advances, self._heard_at = advances, output.heard_at
        now = time.monotonic()
        elapsed, self.read_at = now - self.read_at, now
        if self._heartbeats.has_stepped:
            self.stepped_after = time.time() - elapsed - self._pulse_seconds
        if has_moved:
            self._reset()
        else:
            # Time in which the supervisor itself was suspended or blocked is not held against the run.
            elapsed = min(elapsed, _LONGEST_TICK_SECONDS)
            self._idle += elapsed
            self._quiet = 0.0 if self._shows_work(members) else self._quiet + elapsed
        if is_last:
            self._heartbeats.read_last_steps()

    def stall(self, tree: ProcessTree) -> Outcome | None:
        """Return the outcome once the attempt has stood still for too long."""
        phase, options = self.phase, self._options
        limit, seconds, activity = options.slow_phase_timeout, self._idle, str(phase)
        if phase == "training":
            is_overdue_at_work = self._quiet < options.stall_timeout <= self._idle and 0 < limit <= self._idle
            if is_overdue_at_work:
                limit, activity = max(limit, options.stall_timeout), "work between steps"
            else:
                limit, seconds = options.stall_timeout, self._quiet
        # From half the limit on, so that ranks have time to be heard again once the disk has room.
        if not limit or seconds < limit / 2:
            return None
        if self._is_blind() or (seconds >= limit and not self._heartbeats.beats and self._is_saving(limit)):
            self._reset()
            return None
        if seconds < limit:
            return None
        message = f"no progress for {limit:g} s in {activity}" + (
            f" after step {self.step}" if self.step else ""
        )
        if not self._heartbeats.beats:
            return Outcome("stall", message)
        diagnosis = self._heartbeats.explain(tree)
        message = "\n".join([f"{diagnosis.cause}; {message}", *diagnosis.details])
        stack = diagnosis.stacks.get(diagnosis.shown_ranks[0], "")[-_MAX_STACK_CHARACTERS:]
        return Outcome("stall", message, stalled_rank=diagnosis.rank, stack=stack or None)

    def _reset(self) -> None:
        self._idle = self._quiet = 0.0
        self._meter = None
        self._output.novelty.reset()

    def _shows_work(self, members: Iterable[psutil.Process]) -> bool:
        """Whether the job prints progress or moves data. Guarded ranks measure themselves, on any node."""
        timeout = self._options.stall_timeout
        has_moved_data = self._heartbeats.has_moved_data
        if not self._heartbeats.beats and timeout and self._idle >= WAIT_BEFORE_MEASURING * timeout:
            self._meter = self._meter or TransferMeter(timeout)
            has_moved_data = self._meter.has_moved_enough(process.pid for process in members)
        return self._output.novelty.shows_work() or has_moved_data

    def _is_blind(self) -> bool:
        """Whether a full or unwritable run directory hides the progress. Printed steps do not need it."""
        is_heard_in_output = not self.is_guarded and self._output.log.progress.advances > 0
        if is_heard_in_output or not self._heartbeats.may_be_unwritten():
            return False
        if not self._has_warned:
            self._has_warned = True
            write_all(
                2, b"ds_guard: the run directory is full or unwritable; stalls go unnoticed meanwhile\n"
            )
        return True

    def _is_saving(self, seconds: float) -> bool:
        """Whether a checkpoint has changed lately. Trainer and DeepSpeed can save without printing a word."""
        with contextlib.suppress(OSError):
            directories = {*watched_directories(self._options), *map(save_directory_of, self._output.saved)}
            newest = [one.modified for folder in directories for one in find_checkpoints(folder)]
            return any(abs(time.time() - modified) < seconds for modified in newest)
        return False
