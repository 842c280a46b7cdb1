"""What the run's record says so far, including what earlier supervisors of the same run wrote."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_guard.events.models import (
    BaseEvent,
    CheckpointEvent,
    Event,
    IncidentEvent,
    ProgressEvent,
    RestartEvent,
    ResumeEvent,
    StartEvent,
    StopEvent,
)
from ds_guard.events.reader import EventFollower
from ds_guard.events.summary import RunSummary
from ds_guard.events.writer import EventWriter


class History:
    """The run's summary, and beside it what only the supervisor needs of the present attempt."""

    def __init__(self, run_dir: Path, on_resume: Callable[[ResumeEvent], None] = lambda _event: None) -> None:
        self._follower = EventFollower(run_dir)
        self._writer = EventWriter(run_dir)
        self._on_resume = on_resume
        self.attempt = -1
        self._forget_run()
        self._forget_attempt()
        for event in self._follower.poll():
            # Older releases appended each new run to the record of the one that had finished.
            if (stop := self.summary.supervisor_stop) and stop.reason == "finished":
                self._forget_run()
            self.attempt = max(self.attempt, event.attempt)
            self._add(event)

    def _forget_run(self) -> None:
        self.summary = RunSummary()
        self.last_restart: RestartEvent | None = None
        self.saved_since_restart = False
        self.saves: dict[tuple[str, str | None], CheckpointEvent] = {}
        """The last save to each directory and tag."""
        self._foreign_step: dict[int, int] = {}
        """By engine, the step of another training's checkpoint that it began from."""

    @property
    def began_diverged(self) -> bool:
        found = self.summary.divergence
        return bool(found and (found.incident.healthy_until or 0) < self._foreign_step.get(found.engine, 0))

    @property
    def config(self) -> dict[str, Any] | None:
        start = self.summary.main.start
        return start.config if start else None

    @property
    def total_steps(self) -> int | None:
        return self.summary.main.total_steps

    @property
    def attempt_step(self) -> int:
        """Return the main engine's step in this attempt; until it has taken one, that of any other."""
        return self._steps.get(self.summary.main.index) or max(self._steps.values(), default=0)

    @property
    def attempt_stop(self) -> StopEvent | None:
        """Return the guard's own reason for ending this attempt."""
        stop = self.summary.guard_stop
        return stop if stop and stop.reason in ("config", "nonfinite", "diverged") else None

    def begin_attempt(self) -> None:
        self.attempt += 1
        self.summary.begin_attempt()
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.attempt_is_guarded = False
        self.trainings_begun = 0
        self._steps: dict[int, int] = {}
        self.unchecked_streak = 0
        """Bad steps in a row past the guard's limit, when the guard is set only to warn."""

    def catch_up(self) -> bool:
        """Read the new events. Returns whether the guard has recorded a further step."""
        steps = dict(self._steps)
        for event in self._follower.poll():
            self._add(event)
            if isinstance(event, ResumeEvent):
                self._on_resume(event)
        return self.attempt_is_guarded and self._steps != steps

    def write(self, event: BaseEvent) -> None:
        event.attempt = self.attempt
        self._writer.write(event)

    def close(self) -> None:
        self._follower.close()

    def _add(self, event: Event) -> None:
        self.summary.add(event)
        if isinstance(event, StartEvent):
            self.attempt_is_guarded = True
        elif isinstance(event, ProgressEvent | IncidentEvent):
            engine = self.summary.engines[event.engine]
            self._steps[event.engine] = max(self._steps.get(event.engine, 0), engine.step)
            if engine.only_warns and engine.consecutive >= engine.max_consecutive:
                self.unchecked_streak = engine.consecutive
        elif isinstance(event, CheckpointEvent) and event.action == "saved":
            self.saved_since_restart = True
            self.saves[event.directory, event.tag] = event
        elif isinstance(event, ResumeEvent):
            self.trainings_begun += 1
            if not event.is_own:
                self._foreign_step[event.engine] = event.step if event.checkpoint else 0
        elif isinstance(event, RestartEvent):
            self.last_restart, self.saved_since_restart = event, False
