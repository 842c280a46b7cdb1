"""What a run's events add up to, in bounded memory. The manifest and the report both tell this."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ds_guard.events.models import (
    BaseEvent,
    CheckpointEvent,
    Event,
    IncidentEvent,
    NoticeEvent,
    ProgressEvent,
    RestartEvent,
    StartEvent,
    StopEvent,
)

Item = TypeVar("Item")


class Ends(Generic[Item]):
    """The first and the last `size` items: how trouble began, and how it ended."""

    def __init__(self, size: int) -> None:
        self.count = 0
        self._size = size
        self._first: list[Item] = []
        self._last: deque[Item] = deque(maxlen=size)

    def add(self, item: Item) -> None:
        (self._first if self.count < self._size else self._last).append(item)
        self.count += 1

    def __iter__(self) -> Iterator[Item]:
        return iter([*self._first, *self._last])

    @property
    def omitted(self) -> int:
        return max(0, self.count - 2 * self._size)

    @property
    def last(self) -> Item | None:
        items = self._last or self._first
        return items[-1] if items else None


@dataclass
class EngineHistory:
    start: StartEvent | None = None
    """The latest one."""
    step: int = 0
    total_steps: int | None = None
    progress: ProgressEvent | None = None
    stop: StopEvent | None = None


@dataclass(frozen=True)
class Relaunch:
    """A start that the supervisor did not announce: torchrun's restart, or the user's."""

    attempt: int
    step: int


@dataclass
class History:
    engines: dict[int, EngineHistory] = field(default_factory=dict)
    starts: Ends[StartEvent] = field(default_factory=lambda: Ends(50))
    restarts: Ends[RestartEvent | Relaunch] = field(default_factory=lambda: Ends(50))
    faults: Ends[IncidentEvent] = field(default_factory=lambda: Ends(100))
    """Every incident but routine overflows, which would crowd the others out."""
    overflows: Ends[IncidentEvent] = field(default_factory=lambda: Ends(20))
    notices: Ends[NoticeEvent] = field(default_factory=lambda: Ends(25))
    checkpoint_events: Ends[CheckpointEvent] = field(default_factory=lambda: Ends(25))
    last_saved: CheckpointEvent | None = None
    kinds: Counter[str] = field(default_factory=Counter)
    actions: Counter[str] = field(default_factory=Counter)
    applied_nonfinite: int = 0
    """Steps whose NaN or inf gradients reached the optimizer, because the guard only observed."""
    topics: Counter[str] = field(default_factory=Counter)
    profiles: list[str] = field(default_factory=list)
    """Every recovery profile that was used, in order of first use."""
    supervisor_stop: StopEvent | None = None
    first_time: float | None = None
    last_time: float | None = None
    _started: set[int] = field(default_factory=set)
    _attempt: int = 0

    def add(self, event: Event) -> None:
        if self.first_time is None:
            self.first_time = event.time
        self.last_time = event.time
        if isinstance(event, ProgressEvent):
            engine = self._advance(event)
            engine.progress = event
            engine.total_steps = event.total_steps or engine.total_steps
        elif isinstance(event, IncidentEvent):
            self._advance(event)
            self._add_incident(event)
        elif isinstance(event, StartEvent):
            self._add_start(event)
        elif isinstance(event, NoticeEvent):
            self.notices.add(event)
            self.topics[event.topic] += 1
        elif isinstance(event, CheckpointEvent):
            self.checkpoint_events.add(event)
            self.last_saved = event if event.action == "saved" else self.last_saved
        elif isinstance(event, RestartEvent):
            self._add_restart(event)
            self.profiles += [name for name in event.profiles if name not in self.profiles]
        elif event.source == "supervisor":
            self.supervisor_stop = event
        else:
            engine = self.engines.setdefault(event.engine, EngineHistory())
            engine.stop, engine.step = event, event.step or engine.step

    @property
    def main(self) -> EngineHistory:
        """The engine that trained furthest; another may be a frozen reference model."""
        return max(self.engines.values(), key=lambda engine: engine.step, default=EngineHistory())

    @property
    def guard_stop(self) -> StopEvent | None:
        """One engine's failure outranks the other's orderly exit."""
        stops = [engine.stop for engine in self.engines.values() if engine.stop]
        return min(stops, key=lambda stop: stop.reason == "finished", default=None)

    @property
    def stop(self) -> StopEvent | None:
        return self.supervisor_stop or self.guard_stop

    def _advance(self, event: BaseEvent) -> EngineHistory:
        engine = self.engines.get(event.engine) or self.engines.setdefault(event.engine, EngineHistory())
        if engine.stop and event.step > engine.stop.step:
            engine.stop = None
        self.supervisor_stop = None
        engine.step, self._attempt = event.step, event.attempt
        return engine

    def _add_start(self, event: StartEvent) -> None:
        if event.engine in self._started:
            self._add_restart(Relaunch(self._attempt, self.main.step))
        self._started.add(event.engine)
        self.starts.add(event)
        engine = self._advance(event)
        engine.start, engine.stop = event, None
        engine.total_steps = event.total_steps or engine.total_steps

    def _add_restart(self, restart: RestartEvent | Relaunch) -> None:
        self.restarts.add(restart)
        self._started.clear()
        self.supervisor_stop = None
        for engine in self.engines.values():
            engine.stop = None

    def _add_incident(self, event: IncidentEvent) -> None:
        self.kinds[event.incident.kind] += 1
        self.actions[event.incident.action] += 1
        if event.incident.action == "applied" and event.incident.kind in ("gradient", "overflow"):
            self.applied_nonfinite += 1
        (self.overflows if is_routine(event) else self.faults).add(event)


def is_routine(event: IncidentEvent) -> bool:
    """Whether an incident is only fp16's search for a loss scale."""
    return event.incident.kind == "overflow" and event.incident.action == "skipped"


def checkpoint_path(event: CheckpointEvent) -> Path:
    return Path(event.directory, event.tag or "")


def shown_path(path: Path | str, run_dir: Path) -> str:
    """Relative where it is inside the run directory."""
    for root in (run_dir.absolute(), run_dir.resolve()):
        if Path(path).is_relative_to(root):
            return Path(path).relative_to(root).as_posix()
    return str(path)
