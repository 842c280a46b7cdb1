"""What the monitor says about a run."""

from __future__ import annotations

from collections import deque
from datetime import timedelta
from typing import Literal

from ds_guard.escaping import printable
from ds_guard.events.incident import Record
from ds_guard.terminal import progress_bar

State = Literal["running", "stalled", "diverged", "finished", "stopped"]
PACE_SAMPLES = 20


class Status(Record):
    """A run's state and counts. None stands for what the source does not tell."""

    version: int = 1
    state: State = "running"
    step: int | None = None
    total_steps: int | None = None
    steps_per_second: float | None = None
    eta_seconds: float | None = None
    loss: float | None = None
    loss_scale: float | None = None
    skipped_steps: int | None = None
    nonfinite_events: int = 0
    consecutive_nonfinite: int | None = None
    restarts: int | None = None
    idle_seconds: float | None = None
    message: str | None = None
    """What is wrong. The first line names the cause; advice and stacks may follow."""

    def as_json(self) -> str:
        return self.model_dump_json(exclude=None if self.message else {"message"})

    def explanation(self) -> list[str]:
        """Return lines for a terminal: the state and the cause, and then the rest of the message."""
        cause, *rest = map(printable, (self.message or "").split("\n"))
        label = "warning" if self.state == "running" else self.state
        return [f"{label:8}  {cause}", *(f"  {line}" for line in rest)]

    def fill_in_eta(self) -> None:
        if self.state == "finished":
            self.eta_seconds = 0
        elif (
            self.eta_seconds is None and self.steps_per_second and self.total_steps and self.step is not None
        ):
            self.eta_seconds = round(max(0, self.total_steps - self.step) / self.steps_per_second, 1)

    def __str__(self) -> str:
        parts = [f"{self.state:8}"]
        if self.step is None:
            parts.append("step ?")
        elif self.total_steps:
            share = min(1, self.step / self.total_steps)
            parts.append(f"{progress_bar(share, 10)} {self.step}/{self.total_steps}")
        else:
            parts.append(f"step {self.step}")
        if rate := self.steps_per_second:
            parts.append(f"{rate:.1f} step/s" if rate >= 1 else f"{1 / rate:.1f} s/step")
        if self.eta_seconds is not None and self.state == "running":
            parts.append(f"ETA {_duration(self.eta_seconds)}")
        if self.state == "stalled" and self.idle_seconds:
            parts.append(f"idle {_duration(self.idle_seconds)}")
        if self.loss is not None:
            parts.append(f"loss {self.loss:.4g}")
        if self.loss_scale is not None:
            parts.append(f"scale {self.loss_scale:g}")
        if self.skipped_steps is not None:
            parts.append(f"skips {self.skipped_steps}")
        streak = f" ({self.consecutive_nonfinite} in a row)" if self.consecutive_nonfinite else ""
        parts.append(f"non-finite {self.nonfinite_events}{streak}")
        if self.restarts:
            parts.append(f"restarts {self.restarts}")
        return "  ".join(parts)


class Pace:
    """The recent rate of steps."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque(maxlen=PACE_SAMPLES)

    def add(self, time: float, step: int) -> None:
        if self._samples and step < self._samples[-1][1]:
            self.reset()
        if not self._samples or step > self._samples[-1][1]:
            self._samples.append((time, step))

    def reset(self) -> None:
        self._samples.clear()

    @property
    def steps_per_second(self) -> float | None:
        seconds = self._seconds()
        return float(f"{(self._samples[-1][1] - self._samples[0][1]) / seconds:.4g}") if seconds else None

    @property
    def seconds_between_samples(self) -> float:
        return self._seconds() / max(1, len(self._samples) - 1)

    def _seconds(self) -> float:
        seconds = self._samples[-1][0] - self._samples[0][0] if self._samples else 0.0
        return seconds if 0 < seconds < 1e12 else 0.0


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))
