"""A run's curves at a bounded resolution. Extremes survive, so that a spike of one step still shows."""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass

from ds_guard.events.models import EvaluationEvent, IncidentEvent, ProgressEvent
from ds_guard.events.summary import is_routine

MAX_POINTS = 600
MAX_LOST_STRETCHES = 10
MAX_COLUMNS = 120
MAX_LAYERS = 4096
MAX_MARKS = 200
_SPIKE_RANGES = 2
METRICS = ("loss", "eval_loss", "learning_rate", "grad_norm", "loss_scale", "step_seconds")


@dataclass(slots=True)
class Bucket:
    first: int
    last: int
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    count: int = 0
    """Of finite values; `nonfinite` counts the others."""
    nonfinite: int = 0
    low_step: int = 0
    high_step: int = 0

    def add(self, step: int, value: float) -> None:
        self.last = step
        if math.isfinite(value):
            self._include(Bucket(step, step, value, value, value, 1, 0, step, step))
        else:
            self.nonfinite += 1

    def absorb(self, later: Bucket) -> None:
        self.last = later.last
        self.nonfinite += later.nonfinite
        if later.count:
            self._include(later)

    def point(self, usual_range: float) -> tuple[float, float]:
        """The step and value that stand for the bucket: its mean, unless that would flatten a spike."""
        rise, fall = self.high - self.mean, self.mean - self.low
        if max(rise, fall) <= _SPIKE_RANGES * usual_range:
            return (self.first + self.last) / 2, self.mean
        is_peak = rise > _SPIKE_RANGES * usual_range and rise >= fall / 2
        return (self.high_step, self.high) if is_peak else (self.low_step, self.low)

    def _include(self, other: Bucket) -> None:
        if other.low < self.low:
            self.low, self.low_step = other.low, other.low_step
        if other.high > self.high:
            self.high, self.high_step = other.high, other.high_step
        self.count += other.count
        share = other.count / self.count
        self.mean = self.mean * (1 - share) + other.mean * share  # a sum could overflow


class Curve:
    """Buckets of `width` steps, which doubles whenever there are too many."""

    def __init__(self) -> None:
        self.width = 1
        self.buckets: list[Bucket] = []
        self.lost: deque[list[Bucket]] = deque(maxlen=MAX_LOST_STRETCHES)
        """Stretches that a restart rolled back."""

    def add(self, step: int, value: float) -> None:
        if not self.buckets or self.buckets[-1].first // self.width != step // self.width:
            self.buckets.append(Bucket(step, step))
        self.buckets[-1].add(step, value)
        while len(self.buckets) > MAX_POINTS:
            self._coarsen()

    def roll_back(self, step: int) -> None:
        """Training goes on from `step`, which was reached before."""
        kept = [bucket for bucket in self.buckets if bucket.first < step]
        if len(kept) < len(self.buckets):
            self.lost.append(kept[-1:] + self.buckets[len(kept) :])
        self.buckets = kept

    def _coarsen(self) -> None:
        self.width *= 2
        merged: list[Bucket] = []
        for bucket in self.buckets:
            if merged and merged[-1].first // self.width == bucket.first // self.width:
                merged[-1].absorb(bucket)
            else:
                merged.append(bucket)
        self.buckets = merged


class LayerGrid:
    """The largest absmax of each layer in each column of steps, over all attempts. NaN counts as inf."""

    def __init__(self) -> None:
        self.width = 1
        self.layers: dict[str, int] = {}
        self.columns: dict[int, dict[int, float]] = {}
        self.is_cut = False

    def add(self, step: int, absmax: dict[str, float]) -> None:
        column = self.columns.setdefault(step // self.width, {})
        for name, value in absmax.items():
            if name not in self.layers and len(self.layers) == MAX_LAYERS:
                self.is_cut = True
                continue
            row = self.layers.setdefault(name, len(self.layers))
            column[row] = max(column.get(row, 0.0), math.inf if math.isnan(value) else value)
        while len(self.columns) > MAX_COLUMNS:
            self._coarsen()

    def _coarsen(self) -> None:
        self.width *= 2
        narrow, self.columns = self.columns, {}
        for index, values in narrow.items():
            column = self.columns.setdefault(index // 2, {})
            for row, value in values.items():
                column[row] = max(column.get(row, 0.0), value)


class Marks:
    """How many incidents fell in each stretch of `width` steps."""

    def __init__(self) -> None:
        self.width = 1
        self.counts: Counter[int] = Counter()
        self.first_steps: dict[int, int] = {}

    def add(self, step: int) -> None:
        self._count(step, 1)
        while len(self.counts) > MAX_MARKS:
            self.width *= 2
            counts, first_steps = self.counts, self.first_steps
            self.counts, self.first_steps = Counter(), {}
            for index, amount in counts.items():
                self._count(first_steps[index], amount)

    def _count(self, step: int, amount: int) -> None:
        self.counts[step // self.width] += amount
        self.first_steps.setdefault(step // self.width, step)


class EngineSeries:
    def __init__(self) -> None:
        self.curves = {metric: Curve() for metric in METRICS}
        self.grid = LayerGrid()
        self.faults = Marks()
        self.overflows = Marks()
        self.first_step = math.inf
        self.last_step = 0
        self.evaluation_name: str | None = None
        """Of several evaluation sets, the first is drawn."""
        self._latest = (0, 0)

    def add_progress(self, event: ProgressEvent) -> None:
        self._move_to(event)
        for metric, curve in self.curves.items():
            if (value := getattr(event, metric, None)) is not None:
                curve.add(event.step, value)
        if event.layers:
            self.grid.add(event.step, event.layers)

    def add_evaluation(self, event: EvaluationEvent) -> None:
        self.evaluation_name = self.evaluation_name or event.name
        if event.name == self.evaluation_name:
            curve = self.curves["eval_loss"]
            if curve.buckets and event.step < curve.buckets[-1].last:
                curve.roll_back(event.step)
            curve.add(event.step, event.loss)
            self._cover(event.step)

    def add_incident(self, event: IncidentEvent) -> None:
        self._cover(event.incident.step)
        (self.overflows if is_routine(event) else self.faults).add(event.incident.step)
        # Most steps have no progress event, so only the incident may know a spike's height.
        incident = event.incident
        if (
            incident.kind == "spike"
            and incident.loss is not None
            and (event.attempt, event.step) != self._latest
        ):
            self._move_to(event)
            self.curves["loss"].add(event.step, incident.loss)

    def _move_to(self, event: ProgressEvent | IncidentEvent) -> None:
        attempt, step = self._latest
        if event.step < step or (event.step == step and event.attempt != attempt):
            for curve in self.curves.values():
                curve.roll_back(event.step)
        self._latest = (event.attempt, event.step)
        self._cover(event.step)

    def _cover(self, step: int) -> None:
        self.first_step, self.last_step = min(self.first_step, step), max(self.last_step, step)
