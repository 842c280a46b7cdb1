"""Reads steps and metrics from what the command prints."""

from __future__ import annotations

import logging
import time

from ds_guard.events.models import NoticeEvent, ProgressEvent
from ds_guard.logs.parser import LineBuffer, LogParser
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.resume_point import save_directory

_PROGRESS_EVENT_SECONDS = 5.0
logger = logging.getLogger("ds_guard")


class CommandOutput:
    """One attempt's output, which is all that there is to judge a command without ds_guard by."""

    def __init__(self, options: Options, history: History) -> None:
        self.log = LogParser()
        self.bytes_heard = 0
        self._options = options
        self._history = history
        self._buffers = {1: LineBuffer(), 2: LineBuffer()}
        self._recorded_step: int | None = None
        self._recorded_at = 0.0
        self._recorded_events = 0
        self._has_reported_zero_loss = False

    def hear(self, stream: int, data: bytes) -> None:
        self.bytes_heard += len(data)
        self.log.feed(self._buffers[stream].add(data))
        self._report_zero_loss()

    def end(self) -> None:
        for stream in self._buffers:
            self.hear(stream, b"\n")

    def divergence(self, is_guarded: bool) -> Outcome | None:
        if is_guarded:
            count = self._history.unchecked_streak
            return Outcome("nonfinite", f"{count} non-finite steps in a row were applied") if count else None
        reason = self.log.divergence(self._options.max_nonfinite)
        return Outcome("nonfinite", reason) if reason else None

    def _report_zero_loss(self) -> None:
        """A healthy run can look like this too, so it is never ended for it."""
        message = self.log.stuck.zero_loss(self._options.max_nonfinite)
        if message and not self._has_reported_zero_loss:
            self._history.write(NoticeEvent(step=self.log.steps_taken, topic="zero-loss", message=message))
            logger.warning("ds_guard: %s\n  The run goes on.", message.replace("\n", "\n  "))
        self._has_reported_zero_loss = bool(message)

    def record(self, is_last: bool) -> None:
        """Give a command without ds_guard a record too, for the monitor and the report."""
        history, output = self._history, self.log
        history.save_directories.update(save_directory(path.absolute()) for path in output.saved)
        status = output.status(self._options.max_nonfinite)
        step, streak = status.step or 0, status.consecutive_nonfinite or 0
        for _ in range(status.nonfinite_events - self._recorded_events):
            message = "the command printed a non-finite metric"
            history.write(NoticeEvent(step=step, topic="metric", message=message, consecutive=streak))
        self._recorded_events = status.nonfinite_events
        # DeepSpeed's count goes on from the checkpoint's, which an earlier attempt has recorded.
        inherited = (output.inherited_skips or 0) if history.attempt > 0 else 0
        is_due = is_last or time.monotonic() - self._recorded_at > _PROGRESS_EVENT_SECONDS
        has_left_zero = history.summary.zero_loss and status.loss
        if (is_due and step and step != self._recorded_step) or has_left_zero:
            self._recorded_step, self._recorded_at = step, time.monotonic()
            history.write(
                ProgressEvent(
                    step=step,
                    total_steps=status.total_steps,
                    loss=status.loss,
                    loss_scale=status.loss_scale,
                    skipped_steps=max(0, (status.skipped_steps or 0) - inherited),
                    consecutive=streak,
                )
            )
