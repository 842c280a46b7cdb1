"""Notices a finite loss that has risen and stays high.

A step is high if its loss is well above the level that the run had reached when the rise began. A rise
becomes a verdict after `patience` high steps, unless it is falling back fast. A curve cannot show whether
the data or the weights are the cause: whoever can test that calls `blame_data` or `blame_weights`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from ds_guard.curves.level import Band, Level, Point

RISE, PATIENCE, WINDOW = 0.6, 20, 100
"""The defaults of the public settings."""
STEPS_BEFORE_TEST = 3
"""So that a lone spike costs no test, and the weights have had no time to learn new data."""
FROM_THE_DATA = "the weights are not the cause, so this is taken as the new level of the data"
_FEW_STEPS = 5


@dataclass
class Rise:
    """The steps since the loss left its level."""

    band: Band
    since: int
    """The first high step."""
    healthy_until: int
    """The last step whose weights gave an ordinary loss."""
    points: list[Point] = field(default_factory=list)
    """The latest."""
    high_steps: int = 0
    quiet_steps: int = 0
    """Since the last high one."""
    is_tested: bool = False
    """Whether a test has shown that the weights are the cause."""
    has_lasted: bool = False

    @property
    def loss(self) -> float:
        """The mean of its latest high steps."""
        high = [point.loss for point in self.points if self.band.is_high(point)]
        return fmean(high[-_FEW_STEPS:] or [self.band.loss])

    def is_healing(self, patience: int) -> bool:
        """Whether, at its present rate of fall, it is over within twice the patience."""
        excesses = [point.loss - self.band.loss for point in self.points[-patience:]]
        half = len(excesses) // 2
        before, now = fmean(excesses[:half] or excesses), fmean(excesses[half:])
        return now <= 0 or (now < before and now * (now / before) ** (2 * patience / half) < self.band.margin)

    def __str__(self) -> str:
        return f"the loss went from {self.band.loss:.3g} to {self.loss:.3g}, high since step {self.since}"


class DivergenceDetector:
    """Give it each step's finite loss and gradient norm, and read `verdict`."""

    def __init__(self, rise: float = RISE, patience: int = PATIENCE, window: int = WINDOW) -> None:
        self.rise: Rise | None = None
        self.last_ordinary = 0
        """The last step whose loss was not even raised."""
        self._settings = rise, window
        self._patience = patience
        self._level = Level(rise, window)

    @property
    def verdict(self) -> Rise | None:
        return self.rise if self.rise and self.rise.has_lasted else None

    @property
    def verdict_at_end(self) -> Rise | None:
        """The verdict on a run that ends now. If a test has blamed its weights, a few steps are enough."""
        rise = self.rise
        is_bad = rise and rise.is_tested and rise.high_steps >= _FEW_STEPS and not rise.quiet_steps
        return rise if is_bad else self.verdict

    def add(self, step: int, loss: float, norm: float = 0.0) -> None:
        point, band = Point(step, loss, norm), self._level.band
        if self.rise is None and not band.is_high(point):
            self.last_ordinary = step if loss <= band.ordinary else self.last_ordinary
            self._level.add(point)
            return
        # A step's loss comes from the weights of the step before. A slow rise began before it showed.
        climb = step - self.last_ordinary - 1
        self.rise = rise = self.rise or Rise(band, step, max(0, self.last_ordinary - 1 - climb))
        rise.points = [*rise.points[1 - 2 * self._patience :], point]
        if band.is_high(point):
            rise.high_steps, rise.quiet_steps = rise.high_steps + 1, 0
            rise.has_lasted |= rise.high_steps >= self._patience and not rise.is_healing(self._patience)
        else:
            rise.quiet_steps += 1
            enough = self._patience if rise.is_tested or rise.has_lasted else _FEW_STEPS
            # Against a run's very first steps, only a rise without a break counts.
            if rise.quiet_steps >= enough or not (self._level.is_established or rise.has_lasted):
                self._end(rise)

    def blame_weights(self, healthy_until: int) -> None:
        """Note that the weights are the cause, and the last step at which the test shows them sound."""
        if rise := self.rise:
            rise.is_tested, rise.healthy_until = True, min(rise.healthy_until, healthy_until)

    def blame_data(self) -> None:
        """End the rise, and take its high steps as the run's new level."""
        if rise := self.rise:
            self._level.shift_to(filter(rise.band.is_high, rise.points))
            self.rise, self.last_ordinary = None, rise.points[-1].step

    def start_over_at(self, step: int) -> None:
        """Forget the rise, because the weights have been replaced by healthy ones."""
        self.rise, self.last_ordinary = None, step + 1

    def _end(self, rise: Rise) -> None:
        is_damage = rise.has_lasted or (rise.is_tested and self._level.is_established)
        for point in rise.points:
            if not (is_damage and rise.band.is_high(point)):
                self._level.add(point)
        self.rise, self.last_ordinary = None, rise.points[-1].step

    def state_dict(self) -> dict[str, Any]:
        rise = self.rise and asdict(self.rise) | {
            "band": list(self.rise.band),
            "points": [list(point) for point in self.rise.points],
        }
        return {"level": self._level.state_dict(), "rise": rise, "last_ordinary": self.last_ordinary}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._level, self.rise = Level(*self._settings), None
        self.last_ordinary = state.get("last_ordinary", 0)
        if "level" not in state:
            self._load_blocks(state)
            return
        self._level.load_state_dict(state["level"])
        if rise := state["rise"]:
            points = [Point(*point) for point in rise["points"]]
            self.rise = Rise(**{**rise, "band": Band(*rise["band"]), "points": points})

    def _load_blocks(self, state: Mapping[str, Any]) -> None:
        """Read the released form: the medians of blocks of 20 steps, the last steps, and any verdict."""
        for step, loss, _, norm, *_ in state.get("blocks", ()):
            for _ in range(20):
                self._level.add(Point(step, loss, norm))
        recent = [Point(*values[:3]) for values in state.get("recent", ())]
        if verdict := state.get("verdict"):
            since, healthy_until, *_ = verdict
            self.rise = Rise(self._level.band, since, healthy_until, recent, self._patience, has_lasted=True)
            return
        for point in recent:
            self._level.add(point)
            self.last_ordinary = point.step
