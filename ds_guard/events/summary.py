"""What a run's events add up to, in bounded memory.

The monitor, the supervisor, the report and the manifest all take their facts from here.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ds_guard.events.ends import Ends
from ds_guard.events.engine_summary import EngineSummary
from ds_guard.events.models import (
    LEARNING_TOPICS,
    CheckpointEvent,
    EvaluationEvent,
    Event,
    IncidentEvent,
    NoticeEvent,
    ProgressEvent,
    RestartEvent,
    ResumeEvent,
    StartEvent,
    StopEvent,
)

_NONFINITE_KINDS = ("gradient", "loss", "input", "buffer")
_STANDSTILL_TOPICS = ("hang", "slow-rank")


@dataclass(frozen=True)
class Relaunch:
    """A start that the supervisor did not announce: torchrun's restart, or the user's."""

    attempt: int
    step: int


class RunSummary:
    """Give it a run's events in order, and read it at any time."""

    def __init__(self) -> None:
        self.engines: dict[int, EngineSummary] = {}
        self.starts: Ends[StartEvent] = Ends(50)
        self.restarts: Ends[RestartEvent | Relaunch] = Ends(50)
        self.faults: Ends[IncidentEvent] = Ends(100)
        """Every incident but routine overflows, which would crowd the others out."""
        self.overflows: Ends[IncidentEvent] = Ends(20)
        self.notices: Ends[NoticeEvent] = Ends(25)
        self.checkpoint_events: Ends[CheckpointEvent] = Ends(25)
        self.last_saved: CheckpointEvent | None = None
        self.refused_checkpoints = 0
        self.kinds: Counter[str] = Counter()
        self.actions: Counter[str] = Counter()
        self.topics: Counter[str] = Counter()
        self.nonfinite_steps = 0
        """Without routine overflows."""
        self.nonfinite_metrics = 0
        self.applied_nonfinite = 0
        """Steps whose NaN or inf gradients reached the optimizer, because the guard only observed."""
        self.profiles: list[str] = []
        """Every recovery profile that was used, in order of first use."""
        self.supervisor_stop: StopEvent | None = None
        self.hang: NoticeEvent | None = None
        """The latest diagnosis of a hang, until the run gets on."""
        self.pending_restart: RestartEvent | None = None
        """The latest restart, until the run takes a step again."""
        self.zero_loss: NoticeEvent | None = None
        self.slow_rank: NoticeEvent | None = None
        self.bad_exports: dict[str | None, NoticeEvent] = {}
        """By path, those of this attempt that have not been replaced."""
        self.attempt = 0
        self.first_time: float | None = None
        self.last_time: float | None = None
        self.last_sign_of_life: float | None = None
        """The time of the last event that is not a remark on the run's standing still."""
        self._finish: StopEvent | None = None
        self._started: set[int] = set()
        self._metric_streak = 0
        self._last_nonfinite: tuple[int, int, int] | None = None

    @property
    def main(self) -> EngineSummary:
        """The engine that trained furthest, or the first of equals. Another may be a frozen reference model.

        An engine that has ended gives way to a later one, once that has taken a step.
        """
        return (
            max(
                self.engines.values(),
                key=lambda one: (one.is_current and one.furthest_step > 0, one.furthest_step, -one.index),
                default=None,
            )
            or EngineSummary()
        )

    @property
    def skipped_steps(self) -> int:
        """Of all engines and attempts, including steps that a restart has since rolled back."""
        return sum(engine.skips.total for engine in self.engines.values())

    @property
    def consecutive_nonfinite(self) -> int:
        return max(self.main.consecutive, self._metric_streak)

    @property
    def divergence(self) -> IncidentEvent | None:
        return next(filter(None, (engine.divergence for engine in self.engines.values())), None)

    @property
    def learning_notices(self) -> list[NoticeEvent]:
        """Those that still stand, oldest first: at most one for each topic and engine."""
        notices = (one for engine in self.engines.values() for one in engine.learning_notices.values())
        return sorted([*notices, *list(self.bad_exports.values())[:1]], key=lambda one: one.time)

    @property
    def checked(self) -> set[str]:
        """The learning topics that any engine was checked for."""
        return {topic for engine in self.engines.values() for topic in engine.checked}

    @property
    def guard_stop(self) -> StopEvent | None:
        """Return how the ranks ended. A failure outranks an orderly exit, and the guard's own its echoes."""
        failures = (engine.stop for engine in self.engines.values() if engine.stop)
        return min(failures, key=lambda stop: stop.reason in ("error", "signal"), default=self._finish)

    def add(self, event: Event) -> None:
        if self.first_time is None:
            self.first_time = event.time
        self.last_time = event.time
        if not (isinstance(event, NoticeEvent) and event.topic in _STANDSTILL_TOPICS):
            self.last_sign_of_life = event.time
        if event.attempt > self.attempt:
            self.begin_attempt()
        if isinstance(event, ProgressEvent):
            self._add_progress(event)
        elif isinstance(event, IncidentEvent):
            self._add_incident(event)
        elif isinstance(event, StartEvent):
            self._add_start(event)
        elif isinstance(event, NoticeEvent):
            self._add_notice(event)
        elif isinstance(event, EvaluationEvent):
            self._engine(event).add_evaluation(event)
        elif isinstance(event, CheckpointEvent):
            self._add_checkpoint(event)
        elif isinstance(event, RestartEvent):
            self._add_restart(
                event.model_copy(update={"resume_from": None}) if event.awaits_resume else event
            )
            self.pending_restart = event
            self.profiles += [name for name in event.profiles if name not in self.profiles]
        elif isinstance(event, ResumeEvent):
            self._add_resume(event)
        else:
            self._add_stop(event)
        self.attempt = event.attempt if isinstance(event, StartEvent) else max(self.attempt, event.attempt)

    def begin_attempt(self) -> None:
        """Forget how the old processes ended, since new ones take over."""
        self.supervisor_stop = self._finish = self.hang = self.zero_loss = self.slow_rank = None
        self._metric_streak, self.bad_exports = 0, {}
        for engine in self.engines.values():
            engine.stop, engine.consecutive, engine.is_current = None, 0, False
            engine.skips.start_over(from_zero=engine.start is None)

    def _engine(self, event: Event) -> EngineSummary:
        if event.engine not in self.engines:
            self.engines[event.engine] = EngineSummary(event.engine)
        return self.engines[event.engine]

    def _get_on(self, event: Event) -> None:
        self.supervisor_stop = self._finish = self.pending_restart = None
        # A rank that is ended writes its last progress then, with the time at which it took that step.
        if self.hang and event.time >= self.hang.time:
            self.hang = None

    def _add_progress(self, event: ProgressEvent) -> None:
        engine = self._engine(event)
        if event.step != engine.step:
            self._metric_streak = 0
        if event.loss:
            self.zero_loss = None
        engine.add_progress(event)
        for earlier in self.engines.values():
            if not earlier.is_current:  # the script has gone on from its failure to another training
                earlier.stop = None
        self._get_on(event)

    def _add_incident(self, event: IncidentEvent) -> None:
        incident = event.incident
        self._engine(event).add_incident(event)
        self._get_on(event)
        self.kinds[incident.kind] += 1
        self.actions[incident.action] += 1
        identity = (event.attempt, event.engine, incident.step)
        if incident.kind in _NONFINITE_KINDS and identity != self._last_nonfinite:
            self._last_nonfinite = identity
            self.nonfinite_steps += 1
        if incident.action == "applied" and incident.kind in ("gradient", "overflow"):
            self.applied_nonfinite += 1
        (self.overflows if is_routine(event) else self.faults).add(event)

    def _add_start(self, event: StartEvent) -> None:
        # Under the supervisor, a process that follows one that has finished is the script's next stage.
        if event.engine in self._started and not (event.is_supervised and self._engine(event).has_finished):
            earlier = self.starts.last
            self._add_restart(Relaunch(earlier.attempt if earlier else 0, self.main.step))
        is_next_stage = event.is_supervised and event.engine in self._started and not self.supervisor_stop
        self._started.add(event.engine)
        self.starts.add(event)
        # The script has outlived its earlier engines, as one with several stages does.
        for engine in self.engines.values():
            if engine.stop or engine.has_finished:
                engine.is_current = False
                engine.stop = engine.stop if _is_guards_own(engine.stop) else None
        self.supervisor_stop = self._finish = self.hang = None
        self._engine(event).add_start(event, is_next_stage)

    def _add_restart(self, restart: RestartEvent | Relaunch) -> None:
        self.restarts.add(restart)
        self._started.clear()
        self.begin_attempt()

    def _add_resume(self, event: ResumeEvent) -> None:
        for engine in self.engines.values():
            # The training has another number now, as after a skipped stage, and is judged under that.
            if (
                engine.divergence
                and engine.divergence.lineage == event.lineage
                and engine.index != event.engine
            ):
                engine.divergence = None
        restart = self.restarts.last
        if isinstance(restart, RestartEvent) and restart.attempt + 1 == event.attempt and event.checkpoint:
            restart.resume_from = event.checkpoint

    def _add_notice(self, event: NoticeEvent) -> None:
        self.notices.add(event)
        topic: str = event.topic
        self.topics[topic] += 1
        if topic == "bad-export":
            self.bad_exports[event.path] = event
        elif topic == "export-replaced":
            self.bad_exports.pop(event.path, None)
        elif topic in LEARNING_TOPICS:
            self._engine(event).add_learning_notice(event)
        elif topic == "hang":
            # The rank that recorded the finish may have had fewer batches than those that wait for it.
            self.hang, self._finish = event, None
        elif topic == "slow-rank":
            self.slow_rank = event
        elif topic == "zero-loss":
            self.zero_loss = event
        elif topic == "recovered":
            self._engine(event).divergence = None
        elif topic == "metric":
            self.nonfinite_metrics += 1
            self._metric_streak = event.consecutive

    def _add_checkpoint(self, event: CheckpointEvent) -> None:
        self.checkpoint_events.add(event)
        self.hang = None
        if event.action == "saved":
            self.last_saved = event
        elif event.action == "refused":
            self.refused_checkpoints += 1
        else:
            engine = self._engine(event)
            engine.skips.start_over(from_zero=False)
            engine.train_from(event.step)

    def _add_stop(self, event: StopEvent) -> None:
        if event.source == "supervisor":
            self.supervisor_stop = event
            return
        engine = self._engine(event)
        engine.checked.update(event.checked)
        engine.move_to(event.step or engine.step)
        if event.reason == "finished":
            self._finish, engine.has_finished = event, True
            # The script has caught the guard's error, and trained on.
            if engine.stop and _is_guards_own(engine.stop) and event.step > engine.stop.step:
                engine.stop = None
        else:
            engine.stop = engine.stop or event


def _is_guards_own(stop: StopEvent | None) -> bool:
    return stop is not None and stop.reason in ("nonfinite", "diverged")


def is_routine(event: IncidentEvent) -> bool:
    """Whether an incident is only fp16's search for a loss scale."""
    return event.incident.kind == "overflow" and event.incident.action == "skipped"
