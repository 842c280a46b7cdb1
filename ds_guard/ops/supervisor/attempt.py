"""One run of the command, watched until it ends or must be ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from typing import Literal

from ds_guard.checkpoints.layout import find_checkpoints
from ds_guard.events.models import ATTEMPT_VARIABLE, RUN_DIR_VARIABLE, NoticeEvent, ProgressEvent
from ds_guard.events.supervision import PLAN_VARIABLE, Plan
from ds_guard.ops.monitor.text_log import LineBuffer, LogParser
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.processes import ProcessTree, StopRequests
from ds_guard.ops.supervisor.resume_point import save_directories, save_directory
from ds_guard.ops.supervisor.stalls import Heartbeats

Ending = Literal["finished", "nonfinite", "crash", "stall", "config", "signal"]

_LONGEST_TICK_SECONDS = 2.0
_PROGRESS_EVENT_SECONDS = 5.0
# A hung launcher would spend the whole grace period waiting for its hung ranks.
_GRACE_AFTER_FAILURE_SECONDS = 10.0


@dataclass
class Outcome:
    ending: Ending
    message: str = ""
    exit_code: int | None = None
    stalled_rank: int | None = None
    stack: str | None = None


class Attempt:
    def __init__(self, options: Options, plan: Plan, history: History, stops: StopRequests) -> None:
        self.survivors: list[int] = []
        self._options = options
        self._plan = plan
        self._history = history
        self._stops = stops
        self._output = LogParser()
        self._buffers = {1: LineBuffer(), 2: LineBuffer()}
        self._heartbeats = Heartbeats(plan.heartbeat_dir, plan.pulse_seconds)
        self._has_printed = False
        self._advances = 0
        self._idle = 0.0
        self._clock_read_at = time.monotonic()
        self._recorded_step: int | None = None
        self._recorded_at = 0.0
        self._recorded_events = 0

    @property
    def is_guarded(self) -> bool:
        return bool(self._heartbeats.beats) or self._history.attempt_is_guarded

    @property
    def step(self) -> int:
        if self.is_guarded:
            return max(self._heartbeats.highest_step, self._history.attempt_step)
        return self._output.steps_taken

    def run(self) -> Outcome:
        environment = {
            "PYTHONUNBUFFERED": "1",  # or a pipe would hold steps back until they looked like a stall
            **os.environ,
            RUN_DIR_VARIABLE: str(self._options.run_dir),
            ATTEMPT_VARIABLE: str(self._history.attempt),
            PLAN_VARIABLE: self._plan.model_dump_json(),
        }
        tree = ProcessTree(self._options.command, environment, self._hear)
        try:
            outcome = self._watch(tree)
        finally:
            grace = min(self._options.grace, _GRACE_AFTER_FAILURE_SECONDS)
            self.survivors = tree.end(grace, self._is_urgent)
        for stream in self._buffers:
            self._hear(stream, b"\n")
        self._catch_up(is_last=True)
        self._heartbeats.read_last_steps()
        outcome = self._explain(outcome, tree.exit_code)
        outcome.exit_code = tree.exit_code
        return outcome

    def _watch(self, tree: ProcessTree) -> Outcome | None:
        """Returns why the command must be ended, or None once it has exited."""
        while tree.exit_code is None:
            tree.relay()
            if self._stops.received:
                tree.pass_on(self._stops.received[0], self._options.grace, self._is_urgent)
                return Outcome("signal")
            if time.monotonic() - self._clock_read_at >= self._plan.pulse_seconds / 2:
                self._catch_up()
                if outcome := self._divergence() or self._stall(tree):
                    return outcome if tree.exit_code is None else None
        return None

    def _is_urgent(self) -> bool:
        return len(self._stops.received) > 1

    def _hear(self, stream: int, data: bytes) -> None:
        self._has_printed = True
        self._output.feed(self._buffers[stream].add(data))

    def _catch_up(self, is_last: bool = False) -> None:
        has_moved = self._heartbeats.refresh()
        has_moved |= self._history.catch_up() and not self._heartbeats.beats
        if not self._heartbeats.beats:
            has_moved |= self._output.advances != self._advances
            self._advances = self._output.advances
        # Steps cannot be counted outside training, or in a format that we do not know.
        has_moved |= self._has_printed and self._phase() in ("start-up", "finishing")
        self._has_printed = False
        # Time in which the supervisor itself was suspended or blocked is not held against the run.
        now = time.monotonic()
        self._idle = 0.0 if has_moved else self._idle + min(now - self._clock_read_at, _LONGEST_TICK_SECONDS)
        self._clock_read_at = now
        if not self.is_guarded:
            self._record_output(is_last)

    def _phase(self) -> str:
        if not self._heartbeats.beats:
            return self._output.phase
        phase = self._heartbeats.phase()
        total = self._history.total_steps
        return "finishing" if phase == "training" and total and self.step == total else phase

    def _stall(self, tree: ProcessTree) -> Outcome | None:
        phase = self._phase()
        limit = self._options.stall_timeout if phase == "training" else self._options.slow_phase_timeout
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
        rank, stack = self._heartbeats.culprit(tree)
        message += "; the ranks stopped at the same place" if rank is None else f"; rank {rank} stopped first"
        return Outcome("stall", message, stalled_rank=rank, stack=stack)

    def _is_saving(self, seconds: float) -> bool:
        """Trainer and DeepSpeed can save without printing a word."""
        with contextlib.suppress(OSError):
            directories = save_directories(self._options, self._history.save_directories, self._history.began)
            newest = [one.modified for folder in directories for one in find_checkpoints(folder)]
            return any(abs(time.time() - modified) < seconds for modified in newest)
        return False

    def _divergence(self) -> Outcome | None:
        if self.is_guarded:
            count = self._history.unchecked_streak
            return Outcome("nonfinite", f"{count} non-finite steps in a row were applied") if count else None
        if self._output.tally.is_diverged(self._options.max_nonfinite):
            return Outcome("nonfinite", f"{self._output.tally.consecutive} non-finite metric lines in a row")
        return None

    def _explain(self, outcome: Outcome | None, exit_code: int | None) -> Outcome:
        if self._stops.received:
            return Outcome("signal")
        if outcome is None and exit_code == 0:
            # A diverged run that ran out of steps before we could end it has not succeeded.
            return self._divergence() or Outcome("finished")
        stop = self._history.attempt_stop
        if stop and stop.reason in ("config", "nonfinite"):
            return Outcome(
                stop.reason, stop.message.partition("\n")[0] if stop.reason != "config" else stop.message
            )
        if outcome:
            return outcome
        if self._output.failure in ("config", "nonfinite"):
            return Outcome(self._output.failure, self._output.failure_message)
        detail = self._output.killed_rank or (self._output.failure_message if self._output.failure else "")
        return self._divergence() or Outcome("crash", _describe_exit(exit_code) + (detail and f" ({detail})"))

    def _record_output(self, is_last: bool) -> None:
        """Give a command without ds_guard a record too, for the monitor and the report."""
        history, output = self._history, self._output
        history.save_directories.update(save_directory(path.absolute()) for path in output.saved)
        status = output.status(self._options.max_nonfinite)
        step, streak = status.step or 0, status.consecutive_nonfinite or 0
        for _ in range(status.nonfinite_events - self._recorded_events):
            message = "the command printed a non-finite metric"
            history.write(NoticeEvent(step=step, topic="metric", message=message, consecutive=streak))
        self._recorded_events = status.nonfinite_events
        is_due = is_last or time.monotonic() - self._recorded_at > _PROGRESS_EVENT_SECONDS
        if is_due and step and step != self._recorded_step:
            self._recorded_step, self._recorded_at = step, time.monotonic()
            history.write(
                ProgressEvent(
                    step=step,
                    total_steps=status.total_steps,
                    loss=status.loss,
                    loss_scale=status.loss_scale,
                    skipped_steps=status.skipped_steps or 0,
                    consecutive=streak,
                )
            )


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"the command was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"the command exited with status {code}"
