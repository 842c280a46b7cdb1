"""What the run's record says so far, including what earlier supervisors of the same run wrote."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from ds_guard.events.incident import blames_the_data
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
from ds_guard.events.summary import RunSummary
from ds_guard.events.writer import EventWriter
from ds_guard.ops.paths import checkpoint_path
from ds_guard.ops.supervisor.resume_point import save_directory


class History:
    """The run's summary, and beside it what only the supervisor needs: this attempt, and where it saves."""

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
        self.summary = RunSummary()
        self.last_restart: RestartEvent | None = None
        self.saved_since_restart = False
        self.save_directories = set()
        self.checkpoints: set[tuple[Path, int | None]] = set()
        self._saved_at: dict[Path, tuple[int, int]] = {}
        self._rolled_back: set[Path] = set()
        self._foreign_step: dict[int, int] = {}
        """By engine, the step of the last checkpoint that it loaded from another run."""

    @property
    def began_diverged(self) -> bool:
        found = self.summary.divergence
        return bool(found and (found.incident.healthy_until or 0) < self._foreign_step.get(found.engine, 0))

    @property
    def diverged_checkpoints(self) -> list[Path]:
        """Those with weights that went wrong, whether or not the run has since been rolled back."""
        divergence = self.summary.divergence
        return sorted(self._rolled_back | (self._saved_after(divergence) if divergence else set()))

    def _saved_after(self, event: IncidentEvent) -> set[Path]:
        healthy_until = event.incident.healthy_until or 0
        return {
            path
            for path, (engine, step) in self._saved_at.items()
            if engine == event.engine and step > healthy_until
        }

    @property
    def config(self) -> dict[str, Any] | None:
        start = self.summary.main.start
        return start.config if start else None

    @property
    def total_steps(self) -> int | None:
        return self.summary.main.total_steps

    @property
    def attempt_step(self) -> int:
        """The main engine's step in this attempt; until it has taken one, that of any other."""
        return self._steps.get(self.summary.main.index) or max(self._steps.values(), default=0)

    @property
    def attempt_stop(self) -> StopEvent | None:
        """The guard's own reason for ending this attempt."""
        stop = self.summary.guard_stop
        return stop if stop and stop.reason in ("config", "nonfinite", "diverged") else None

    def begin_attempt(self) -> None:
        self.attempt += 1
        self.summary.begin_attempt()
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.attempt_is_guarded = False
        self._steps: dict[int, int] = {}
        self.unchecked_streak = 0
        """Bad steps in a row past the guard's limit, when the guard is set only to warn."""

    def catch_up(self) -> bool:
        """Whether the guard has recorded a further step."""
        steps = dict(self._steps)
        for event in self._follower.poll():
            self._add(event)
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
            if isinstance(event, IncidentEvent) and event.incident.action == "rolled-back":
                self._rolled_back |= set() if blames_the_data(event.incident) else self._saved_after(event)
            if engine.only_warns and engine.consecutive >= engine.max_consecutive:
                self.unchecked_streak = engine.consecutive
        elif isinstance(event, CheckpointEvent) and event.action == "saved":
            self.saved_since_restart = True
            self.save_directories.add(save_directory(Path(event.directory)))
            self.checkpoints.add((checkpoint_path(event), event.step))
            directory = Path(event.directory)
            folder = checkpoint_path(event) if save_directory(directory) == directory else directory
            self._saved_at[folder] = (event.engine, event.step)
            self._rolled_back.discard(folder)
        elif isinstance(event, CheckpointEvent):
            if event.action == "loaded" and (checkpoint_path(event), event.step) not in self.checkpoints:
                self._foreign_step[event.engine] = event.step
            self.save_directories |= {save_directory(Path(event.directory))} & self._saved_to_earlier
        elif isinstance(event, RestartEvent):
            self.last_restart, self.saved_since_restart = event, False
