"""Reads steps and metrics from what the command prints."""

from __future__ import annotations

import time

from ds_guard.events.models import NoticeEvent, ProgressEvent
from ds_guard.ops.monitor.text_log import LineBuffer, LogParser
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.resume_point import save_directory

_PROGRESS_EVENT_SECONDS = 5.0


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

    def hear(self, stream: int, data: bytes) -> None:
        self.bytes_heard += len(data)
        self.log.feed(self._buffers[stream].add(data))

    def end(self) -> None:
        for stream in self._buffers:
            self.hear(stream, b"\n")

    def divergence(self, is_guarded: bool) -> Outcome | None:
        if is_guarded:
            count = self._history.unchecked_streak
            return Outcome("nonfinite", f"{count} non-finite steps in a row were applied") if count else None
        if self.log.tally.is_diverged(self._options.max_nonfinite):
            return Outcome("nonfinite", f"{self.log.tally.consecutive} non-finite metric lines in a row")
        return None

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
