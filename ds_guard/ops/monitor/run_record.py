"""The status of a run directory, from its events."""

from __future__ import annotations

import time
from pathlib import Path

from ds_guard.events.models import (
    CheckpointEvent,
    Event,
    IncidentEvent,
    NoticeEvent,
    ProgressEvent,
    RestartEvent,
    StartEvent,
    StopEvent,
)
from ds_guard.events.reader import EventFollower
from ds_guard.events.supervision import is_supervised
from ds_guard.ops.monitor.status import Pace, State, Status

_NONFINITE_KINDS = ("gradient", "loss", "input")
_DEFAULT_LIMIT = 10


class RunRecord:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._follower = EventFollower(run_dir)
        self._status = Status(restarts=0)
        self._pace = Pace()
        self._engine: int | None = None
        self._last_time: float | None = None
        self._last_counted: tuple[int, int, int] | None = None
        self._limit = _DEFAULT_LIMIT
        self._ending: State | None = None
        self._diverged_last = False
        self._supervisor_has_stopped = False

    @property
    def is_over(self) -> bool:
        """A supervisor may still restart a run that has stopped."""
        return self._ending is not None and (self._supervisor_has_stopped or not is_supervised(self._run_dir))

    def status(self, stall_timeout: float) -> Status:
        for event in self._follower.poll():
            self._add(event)
        status = self._status.model_copy(update={"steps_per_second": self._pace.steps_per_second})
        if self._last_time is not None:
            status.idle_seconds = round(max(0, time.time() - self._last_time), 1)
        # Progress is written only every few steps, which for a slow run is a long time.
        patience = max(stall_timeout, 3 * self._pace.seconds_between_samples)
        if self._ending:
            status.state = self._ending
        elif (status.consecutive_nonfinite or 0) >= self._limit:
            status.state = "diverged"
        elif stall_timeout and (status.idle_seconds or 0) > patience:
            status.state = "stalled"
        return status

    def close(self) -> None:
        self._follower.close()

    def _add(self, event: Event) -> None:
        status = self._status
        self._last_time = event.time
        if isinstance(event, StartEvent | RestartEvent | ProgressEvent):
            self._supervisor_has_stopped = False
        if isinstance(event, ProgressEvent):
            self._add_progress(event)
        elif isinstance(event, IncidentEvent):
            self._add_incident(event)
        elif isinstance(event, NoticeEvent) and event.topic == "metric":
            status.nonfinite_events += 1
            status.consecutive_nonfinite = event.consecutive
        elif isinstance(event, StartEvent):
            self._begin_attempt()
            status.total_steps = event.total_steps or status.total_steps
            limit = event.guard.get("max_consecutive")
            self._limit = limit if isinstance(limit, int) else _DEFAULT_LIMIT
        elif isinstance(event, RestartEvent):
            self._begin_attempt()
            status.restarts = (status.restarts or 0) + 1
        elif isinstance(event, CheckpointEvent) and event.action == "loaded":
            status.step = event.step
        elif isinstance(event, StopEvent):
            self._add_stop(event)

    def _begin_attempt(self) -> None:
        self._ending, self._engine, self._diverged_last = None, None, False
        self._status.consecutive_nonfinite = 0
        self._pace.reset()

    def _add_progress(self, event: ProgressEvent) -> None:
        if self._engine is not None and event.engine > self._engine:
            return
        self._engine = event.engine
        status = self._status
        if event.step != status.step:  # the script caught the error and went on
            self._ending, self._diverged_last = None, False
        status.step, status.total_steps = event.step, event.total_steps or status.total_steps
        status.loss = status.loss if event.loss is None else event.loss
        status.loss_scale = event.loss_scale
        status.skipped_steps, status.consecutive_nonfinite = event.skipped_steps, event.consecutive
        self._pace.add(event.time, event.step)

    def _add_incident(self, event: IncidentEvent) -> None:
        status, incident = self._status, event.incident
        identity = (event.attempt, event.engine, incident.step)
        if incident.kind in _NONFINITE_KINDS and identity != self._last_counted:
            self._last_counted = identity
            status.nonfinite_events += 1
        if self._engine is not None and event.engine > self._engine:
            return
        if incident.action == "skipped" and incident.step > (status.step or 0):
            status.skipped_steps = (status.skipped_steps or 0) + 1
        status.step, status.consecutive_nonfinite = incident.step, incident.consecutive

    def _add_stop(self, event: StopEvent) -> None:
        by_supervisor = event.source == "supervisor"
        self._supervisor_has_stopped = by_supervisor
        self._diverged_last |= event.reason == "nonfinite"
        if event.reason == "finished" and (by_supervisor or self._ending is None):
            self._ending = "finished"
        elif self._diverged_last or (self._status.consecutive_nonfinite or 0) >= self._limit:
            self._ending = "diverged"
        elif event.reason != "finished":
            self._ending = "stopped"
