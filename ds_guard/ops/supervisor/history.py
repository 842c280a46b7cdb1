"""What the run's record says so far, including what earlier supervisors of the same run wrote."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from ds_guard.events.models import (
    BaseEvent,
    CheckpointEvent,
    Event,
    IncidentEvent,
    ProgressEvent,
    RestartEvent,
    StartEvent,
    StopEvent,
)
from ds_guard.events.reader import EventFollower
from ds_guard.events.writer import EventWriter
from ds_guard.ops.supervisor.resume_point import save_directory


class History:
    began: float
    save_directories: set[Path]

    def __init__(self, run_dir: Path) -> None:
        self._follower = EventFollower(run_dir)
        self._writer = EventWriter(run_dir)
        self._saved_to_earlier: set[Path] = set()
        self.attempt = -1
        self._forget_run()
        self._forget_attempt()
        for event in self._follower.poll():
            self.attempt = max(self.attempt, event.attempt)
            self.began = min(self.began, event.time)
            self.is_restart = True
            self._add(event)
            if isinstance(event, StopEvent) and (event.reason, event.source) == ("finished", "supervisor"):
                self._forget_run()
        # The directory may have been reused for another command, so these wait until it loads from them.
        self._saved_to_earlier, self.save_directories = self.save_directories, set()

    def _forget_run(self) -> None:
        self.began = time.time() - 0.05  # file times lag the clock by a tick
        self.is_restart = False
        self.config: dict[str, Any] | None = None
        self.total_steps: int | None = None
        self.last_restart: RestartEvent | None = None
        self.saved_since_restart = False
        self.save_directories = set()
        self.checkpoints: set[tuple[Path, int | None]] = set()

    def begin_attempt(self) -> None:
        self.attempt += 1
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.attempt_is_guarded = False
        self.attempt_step = 0
        self.attempt_stop: StopEvent | None = None
        self.unchecked_streak = 0
        """Bad steps in a row past the guard's limit, when the guard is set only to warn."""
        self._warn_limit: int | None = None

    def catch_up(self) -> bool:
        """Whether the guard has recorded a further step."""
        step = self.attempt_step
        for event in self._follower.poll():
            self._add(event)
        return self.attempt_is_guarded and self.attempt_step != step

    def write(self, event: BaseEvent) -> None:
        event.attempt = self.attempt
        self._writer.write(event)

    def close(self) -> None:
        self._follower.close()

    def _add(self, event: Event) -> None:
        if isinstance(event, StartEvent):
            self.attempt_is_guarded, self.attempt_stop = True, None
            if event.engine == 0:
                self.config, self.total_steps = event.config, event.total_steps
            if event.guard.get("on_nonfinite") == "warn":
                self._warn_limit = event.guard.get("max_consecutive")
        elif isinstance(event, ProgressEvent):
            self.total_steps = event.total_steps or self.total_steps
            if self.attempt_stop and event.step > self.attempt_stop.step:  # the script caught it and went on
                self.attempt_stop = None
        elif isinstance(event, IncidentEvent):
            if self._warn_limit and event.incident.consecutive >= self._warn_limit:
                self.unchecked_streak = event.incident.consecutive
        elif isinstance(event, CheckpointEvent) and event.action == "saved":
            self.saved_since_restart = True
            self.save_directories.add(save_directory(Path(event.directory)))
            self.checkpoints.add((Path(event.directory, event.tag or ""), event.step))
        elif isinstance(event, CheckpointEvent):
            self.save_directories |= {save_directory(Path(event.directory))} & self._saved_to_earlier
        elif isinstance(event, RestartEvent):
            self.last_restart, self.saved_since_restart = event, False
        elif isinstance(event, StopEvent) and event.source == "guard":
            self.attempt_stop = self.attempt_stop or (
                event if event.reason in ("config", "nonfinite") else None
            )
        if isinstance(event, ProgressEvent | IncidentEvent):
            self.attempt_step = max(self.attempt_step, event.step)
