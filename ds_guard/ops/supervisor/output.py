"""Reads steps and metrics from what the command prints."""

from __future__ import annotations

import logging
import time
from pathlib import Path

from ds_guard.events.models import NoticeEvent, ProgressEvent, Topic
from ds_guard.logs.novelty import Novelty
from ds_guard.logs.reader import LogReader
from ds_guard.logs.state import status_of
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome

_PROGRESS_EVENT_SECONDS = 5.0
logger = logging.getLogger("ds_guard")


class CommandOutput:
    """One attempt's output, which is all that there is to judge a command without ds_guard by."""

    def __init__(self, options: Options, history: History) -> None:
        self.saved: dict[Path, None] = {}
        """Every checkpoint that the command has said it is saving, in order."""
        self.log = LogReader(on_save=self._add_save)
        self.novelty = Novelty()
        self.heard_at = 0.0
        self._options = options
        self._history = history
        self._recorded_step: int | None = None
        self._recorded_at = 0.0
        self._recorded_events = 0
        self._has_reported_zero_loss = self._has_reported_high_loss = False

    def hear(self, stream: int, data: bytes) -> None:
        self.heard_at = time.time()
        self.novelty.add(self.log.feed(data, stream, self.heard_at))
        self._report_zero_loss()

    def pause(self, is_last: bool) -> None:
        """Read what has come without a line break: a whole bar, or anything once the output has ended."""
        if is_last:
            self.log.finish(self.heard_at)
        else:
            self.novelty.add(self.log.pause(self.heard_at))
        self._report_zero_loss()

    def divergence(self, is_guarded: bool) -> Outcome | None:
        if is_guarded:
            count = self._history.unchecked_streak
            return Outcome("nonfinite", f"{count} non-finite steps in a row were applied") if count else None
        reason = self.log.divergence(self._options.max_nonfinite)
        return Outcome("nonfinite", reason) if reason else None

    def _add_save(self, path: Path) -> None:
        self.saved[path.absolute()] = None

    def _report_zero_loss(self) -> None:
        """Warn of a loss that stays at 0. A healthy run can look like this too, so the run goes on."""
        message = self.log.stuck.zero_loss(self._options.max_nonfinite)
        if message and not self._has_reported_zero_loss:
            self._warn("zero-loss", message)
        self._has_reported_zero_loss = bool(message)

    def _report_high_loss(self) -> None:
        """Warn of what may be divergence. Without the guard it cannot be tested, so the run goes on."""
        message = self.log.curve.describe_divergence()
        if message and not self._has_reported_high_loss:
            self._warn("high-loss", message)
        self._has_reported_high_loss = bool(message)

    def _warn(self, topic: Topic, message: str) -> None:
        self._history.write(NoticeEvent(step=self.log.progress.steps_taken, topic=topic, message=message))
        logger.warning("ds_guard: %s\n  The run goes on.", message.replace("\n", "\n  "))

    def record(self, is_last: bool) -> None:
        """Give a command without ds_guard a record too, for the monitor and the report."""
        history = self._history
        status = status_of(self.log, self._options.max_nonfinite)
        step, streak = status.step or 0, status.consecutive_nonfinite or 0
        for _ in range(status.nonfinite_events - self._recorded_events):
            message = "the command printed a non-finite metric"
            history.write(NoticeEvent(step=step, topic="metric", message=message, consecutive=streak))
        self._recorded_events = status.nonfinite_events
        self._report_high_loss()
        # DeepSpeed's count goes on from the checkpoint's, which an earlier attempt has recorded.
        inherited = (self.log.skips.inherited or 0) if history.attempt > 0 else 0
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
