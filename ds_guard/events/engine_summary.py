"""What the events of one engine add up to."""

from __future__ import annotations

from dataclasses import dataclass, field

from ds_guard.events.incident import NoOrigin, blames_the_data
from ds_guard.events.models import (
    EvaluationEvent,
    IncidentEvent,
    MemoryUse,
    NoticeEvent,
    ProgressEvent,
    StartEvent,
    StopEvent,
)

_DEFAULT_LIMIT = 10


class SkipCount:
    """Skipped steps over all attempts.

    Incidents tell of each one, but a command without the guard has only the counter in its progress events.
    Loading a checkpoint sets that counter back, so only its growth since then is taken.
    """

    def __init__(self) -> None:
        self._earlier = self._incidents = self._counted = self._counted_until = 0
        self._first_count: int | None = 0

    @property
    def total(self) -> int:
        return self._earlier + max(self._incidents, self._counted)

    def start_over(self, from_zero: bool) -> None:
        self._earlier = self.total
        self._incidents = self._counted = self._counted_until = 0
        self._first_count = 0 if from_zero else None

    def add_progress(self, event: ProgressEvent) -> None:
        if self._first_count is None:
            self._first_count = max(0, event.skipped_steps - self._incidents)
        self._counted = max(self._counted, event.skipped_steps - self._first_count)
        self._counted_until = event.step

    def add_incident(self, event: IncidentEvent) -> None:
        # The step at which the guard raises is not applied either, and DeepSpeed counts it as skipped.
        if event.incident.action in ("skipped", "raised", "rolled-back"):
            self._incidents += 1
            self._counted += event.step > self._counted_until


@dataclass
class EngineSummary:
    """Where one engine stands."""

    index: int = 0
    start: StartEvent | None = None
    """The latest one."""
    stop: StopEvent | None = None
    """The first failure that it has not trained on from."""
    step: int = 0
    furthest_step: int = 0
    planned_steps: int | None = None
    loss: float | None = None
    loss_scale: float | None = None
    learning_rate: float | None = None
    step_seconds: float | None = None
    evaluation: EvaluationEvent | None = None
    """The latest one. With several evaluation sets, it is of the first."""
    learning_notices: dict[str, NoticeEvent] = field(default_factory=dict)
    """The first of each topic. They lapse when the training starts over, and not when it resumes."""
    checked: set[str] = field(default_factory=set)
    memory: MemoryUse | None = None
    """The highest peak of any attempt. A script may reset the counters in between."""
    consecutive: int = 0
    last_streak: int = 0
    """The bad steps in a row that it last took. Unlike `consecutive`, a restart does not clear it."""
    is_streak_from_data: bool = False
    """Whether the last of those bad steps that was explained came from the data."""
    skips: SkipCount = field(default_factory=SkipCount)
    steps_not_applied: int = 0
    """Of those that led to the present weights, whichever attempt took them."""
    divergence: IncidentEvent | None = None
    """Until the loss recovers, or the run goes back to before it."""
    has_finished: bool = False
    is_current: bool = True
    """False once it has ended and another engine has been started."""
    _earlier_topics: set[str] = field(default_factory=set)
    """Of the notices from before the latest start, until its first step shows whether it resumed."""

    @property
    def total_steps(self) -> int | None:
        """The run's length. It may come from a schedule, so it is unknown once the run has passed it."""
        return self.planned_steps if self.planned_steps and self.step <= self.planned_steps else None

    @property
    def max_consecutive(self) -> int:
        limit = self.start.guard.get("max_consecutive") if self.start else None
        return limit if isinstance(limit, int) else _DEFAULT_LIMIT

    @property
    def only_warns(self) -> bool:
        return self.start is not None and self.start.guard.get("on_nonfinite") == "warn"

    def add_start(self, event: StartEvent, is_next_stage: bool = False) -> None:
        self.skips.start_over(from_zero=self.start is None and not event.step)
        if self.has_finished:  # the directory is being used for another run
            self.furthest_step = 0
        self.start, self.stop, self.consecutive = event, None, 0
        self.planned_steps = event.total_steps or self.planned_steps
        self._earlier_topics = set() if is_next_stage else set(self.learning_notices)
        self.divergence = None if event.guard.get("on_divergence") == "off" else self.divergence
        self.move_to(event.step)

    def add_progress(self, event: ProgressEvent) -> None:
        self.planned_steps = event.total_steps or self.planned_steps
        self.learning_rate = self.learning_rate if event.learning_rate is None else event.learning_rate
        self.step_seconds = event.step_seconds or self.step_seconds
        if event.step == 1:
            self.checked = set()
            for topic in self._earlier_topics:
                del self.learning_notices[topic]
        self._earlier_topics = set()
        self.checked.update(event.checked or ())
        self.loss = self.loss if event.loss is None else event.loss
        self.loss_scale, self.consecutive = event.loss_scale, event.consecutive
        self.last_streak = event.consecutive
        if event.memory and (self.memory is None or event.memory.peak >= self.memory.peak):
            self.memory = event.memory
        self.skips.add_progress(event)
        self.steps_not_applied = event.skipped_steps
        if self.divergence and self.divergence.is_from_ending:
            self.divergence = None
        self.train_from(event.step)

    def add_evaluation(self, event: EvaluationEvent) -> None:
        last = self.evaluation
        if last is None or last.name == event.name or last.step != event.step:
            self.evaluation = event

    def add_learning_notice(self, event: NoticeEvent) -> None:
        if event.topic in self._earlier_topics or event.topic not in self.learning_notices:
            self._earlier_topics.discard(event.topic)
            self.learning_notices[event.topic] = event

    def add_incident(self, event: IncidentEvent) -> None:
        incident = event.incident
        # Where diagnosis is rate-limited, the last one that was made still stands.
        begins_anew = incident.consecutive == 1 and incident.no_origin is not NoOrigin.RATE_LIMITED
        if begins_anew or blames_the_data(incident) or incident.is_data_fault is False:
            self.is_streak_from_data = blames_the_data(incident)
        # A routine overflow or a spike neither ends a streak nor adds to it.
        if incident.kind not in ("overflow", "spike"):
            self.last_streak = incident.consecutive * (incident.action != "rolled-back")
        self.consecutive = incident.consecutive
        self.skips.add_incident(event)
        self.move_to(event.step)
        if event.incident.action == "rolled-back":
            self.divergence, self.consecutive = None, 0
        elif incident.kind == "divergence" and not incident.is_only_a_doubt:
            self.divergence = event

    def train_from(self, step: int) -> None:
        if self.divergence and step <= (self.divergence.incident.healthy_until or 0):
            self.divergence = None
        self.move_to(step)

    def move_to(self, step: int) -> None:
        if self.stop and step > self.stop.step:  # the script caught the error and went on
            self.stop = None
        self.step, self.furthest_step = step, max(self.furthest_step, step)
        self.has_finished, self.is_current = False, True
