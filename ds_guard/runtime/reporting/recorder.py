"""Sends what happens to the log and to the run's events, at a bounded rate."""

from __future__ import annotations

import atexit
import functools
import logging
import subprocess
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from ds_guard._version import __version__
from ds_guard.events.incident import Incident
from ds_guard.events.models import (
    LEARNING_TOPICS,
    BaseEvent,
    IncidentEvent,
    LearningTopic,
    NoticeEvent,
    StartEvent,
    StopEvent,
    Topic,
)
from ds_guard.events.redaction import redact_text
from ds_guard.events.writer import EventWriter, resolve_run_dir
from ds_guard.runtime.attempt.plan import current_plan
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting import metric_values
from ds_guard.runtime.reporting.rate_limit import RateLimit
from ds_guard.runtime.reporting.wording import brief_report, full_report

MAX_LISTED_RANKS = 64
logger = logging.getLogger("ds_guard")


class Recorder(Callback):
    """The leader speaks for all ranks, except in notices, which come from whichever rank is concerned."""

    def __init__(self, run_dir: Path | None, engine_index: int = 0, leader: int = 0, step: int = 0) -> None:
        self.run_dir = run_dir
        self.engine_index = engine_index
        self.step = step
        """The last finished optimizer step."""
        self.lineage: str | None = None
        self.checked: set[LearningTopic] = set()
        """The checks that have had enough to go on, whatever they found."""
        self.told: set[Topic] = set()
        """The learning topics that this rank has given a notice of."""
        self._writers = event_writers(run_dir)
        self._rank = own_rank()
        self._leads = self._rank == leader
        self._rate_limits: dict[str, RateLimit] = defaultdict(lambda: RateLimit(burst=10, refill_steps=50))
        self._open = False
        self.unwritten_progress: Callable[[], BaseEvent] | None = None
        self.before_finish: Callable[[], IncidentEvent | None] = lambda: None
        self._has_failed = self._has_stepped = False
        self.has_company = False
        """Whether another engine's steps alternate with its own, so that its reports must name it."""

    @property
    def writes_events(self) -> bool:
        return self._leads and bool(self._writers)

    def write(self, event: BaseEvent, from_any_rank: bool = False) -> None:
        event.engine = self.engine_index
        for writer in self._writers if self._leads or from_any_rank else ():
            writer.write(event)

    def warn(self, message: str) -> None:
        if self._leads:
            _log(message)

    def make_current(self) -> None:
        global _current
        _current = self
        metric_values.record_stop = functools.partial(self.stop, "nonfinite")
        atexit.unregister(_record_uncaught_error)
        atexit.register(_record_uncaught_error)

    def start(
        self,
        mode: str,
        world_size: int,
        config: Mapping[str, Any],
        guard: dict[str, Any],
        total_steps: int | None,
    ) -> None:
        self.make_current()
        if self._leads:
            self._open = True
            atexit.register(self.close)
        if not self.writes_events:
            return
        with never_failing("recording the start"):
            start = StartEvent(
                step=self.step,
                world_size=world_size,
                total_steps=total_steps,
                mode=mode,
                config=dict(config),
                guard=guard,
                versions=_versions(),
                git_commit=_git_commit(),
                is_supervised=current_plan() is not None,
            )
            self.write(start)

    def incident(self, incident: Incident, limit: int | None, stop: str | None) -> None:
        if not self._leads:
            return
        with never_failing("reporting an incident"):
            self.write(IncidentEvent(step=incident.step, incident=incident, lineage=self.lineage))
            rate_limit = self._rate_limits[incident.kind]
            unlogged = rate_limit.refused
            if rate_limit.take(incident.step) or stop or incident.healthy_until is not None:
                routine = incident.kind == "overflow"
                text = brief_report(incident) if routine else full_report(incident, limit, stop)
                text = f"engine {self.engine_index}: {text}" if self.has_company else text
                self.warn(text + (f"\n  ({unlogged} more like this were not logged)" if unlogged else ""))

    def notice(
        self,
        topic: Topic,
        message: str,
        ranks: Sequence[int] = (),
        consecutive: int = 0,
        clock: int | None = None,
        step: int | None = None,
        path: Path | None = None,
    ) -> None:
        """Record and log a notice. One of a learning topic is given only once, or once for each `path`.

        `clock` stands in for the step in rate limiting, where no guard counts steps. `step` is for a notice
        on a step that has not finished.
        """
        if topic in self.told:
            return
        if topic in LEARNING_TOPICS and path is None:
            self.told.add(topic)
        step = self.step if step is None else step
        with never_failing("reporting"):
            event = NoticeEvent(
                step=step,
                topic=topic,
                message=message,
                ranks=list(ranks[:MAX_LISTED_RANKS]),
                consecutive=consecutive,
                path=str(path) if path else None,
            )
            self.write(event, from_any_rank=True)
            if self._rate_limits[topic].take(step if clock is None else clock):
                _log((f"step {step}: " if step else "") + message)

    def leaders_notice(self, topic: Topic, message: str) -> None:
        """Give a notice that all ranks have come to, once."""
        if self._leads:
            self.notice(topic, message)

    def stop(
        self,
        reason: Literal["finished", "nonfinite", "diverged", "config", "error", "signal"],
        message: str = "",
    ) -> None:
        if self.unwritten_progress is not None:
            self.write(self.unwritten_progress())
            self.unwritten_progress = None
        with never_failing("judging the last steps"):
            if reason == "finished" and (event := self.before_finish()):
                self.write(event)
                self.warn(full_report(event.incident, None))
        self.write(StopEvent(step=self.step, reason=reason, message=message, checked=sorted(self.checked)))
        self._open, self._has_failed = False, reason != "finished"

    def before_update(self, step: Step) -> None:
        """If the user caught an error and trains on, the run will need another ending."""
        global _stepped_last
        self._open, self._has_failed = self._leads, False
        other = _stepped_last and _stepped_last()
        if other and other is not self and self._has_stepped:
            self.has_company = other.has_company = True
        _stepped_last, self._has_stepped = weakref.ref(self), True

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self._open:
            return
        # The interpreter leaves an uncaught exception in `last_value` before it runs exit handlers.
        exiting = not threading.main_thread().is_alive()
        error = getattr(sys, "last_value", None) if exiting else sys.exc_info()[1]
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.stop("finished")
        else:
            self.stop(*_describe(error))

    def record_error(self, error: BaseException) -> None:
        """Record the exception that ends this rank, even if it does not lead or its engine is gone."""
        if not self._has_failed:
            reason, message = _describe(error)
            message = message if self._leads else f"rank {self._rank}: {message}"
            self.write(StopEvent(step=self.step, reason=reason, message=message), from_any_rank=True)


_current: Recorder | None = None
_stepped_last: weakref.ref[Recorder] | None = None


def _log(text: str) -> None:
    """Log a line, and not into the middle of a progress bar."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    with bars.external_write_mode(sys.stderr, nolock=True) if bars else nullcontext():
        logger.warning("ds_guard: %s", text)


def current_recorder() -> Recorder:
    """That of the newest guard; without one, a recorder that follows `DS_GUARD_RUN_DIR`."""
    global _current
    if _current is None:
        _current = Recorder(resolve_run_dir())
    return _current


def event_writers(run_dir: Path | None) -> list[EventWriter]:
    """Return one for the script's run directory, and one for the supervisor's if that is another."""
    places = (run_dir, resolve_run_dir() if current_plan() else None)
    return [EventWriter(place) for place in {place.resolve(): place for place in places if place}.values()]


def _record_uncaught_error() -> None:
    if _current is not None and (error := getattr(sys, "last_value", None)):
        _current.record_error(error)


def _describe(error: BaseException) -> tuple[Literal["signal", "error"], str]:
    return "signal" if isinstance(error, KeyboardInterrupt) else "error", redact_text(
        f"{type(error).__name__}: {error}"
    )[:2000]


def _versions() -> dict[str, str]:
    versions = {"ds_guard": __version__, "python": sys.version.split()[0]}
    for package in ("deepspeed", "torch", "transformers", "accelerate"):
        if package in sys.modules:
            versions[package] = str(getattr(sys.modules[package], "__version__", "unknown"))
    return versions


def _git_commit() -> str | None:
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
