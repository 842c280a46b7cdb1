"""Follows the loss, tests each rise, and gives the verdict that a run has diverged."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from ds_guard.config.guard_config import GuardConfig
from ds_guard.curves.divergence import FROM_THE_DATA, STEPS_BEFORE_TEST, DivergenceDetector, Rise
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.diagnosis.probe import Answer, WeightsProbe
from ds_guard.runtime.policy import Policy, StepVerdict
from ds_guard.runtime.reporting.recorder import Recorder

# Damage shows in full on old batches too. In a few steps, new data cost those far less.
_SHARE_OF_THE_WEIGHTS = 0.4
# Of the outputs' own size. It is all that there is to go by for most losses outside the model.
_LARGE_CHANGE = 0.65
_RAISED_RATE = 4


class _Rates:
    """Notes when the learning rate is far above any that the run has trained well at."""

    def __init__(self, steps_to_prove: int) -> None:
        self.raised_at: int | None = None
        self._unproven: deque[tuple[int, float]] = deque()
        self._steps_to_prove, self._highest = steps_to_prove, 0.0

    def add(self, step: int, rate: float) -> None:
        """Call it for each step that is part of no rise."""
        self._unproven.append((step, rate))
        if len(self._unproven) > self._steps_to_prove:
            self._highest = max(self._highest, self._unproven.popleft()[1])
        limit = _RAISED_RATE * self._highest or math.inf
        self.raised_at = next((at for at, one in self._unproven if one > limit), None)

    def forget_unproven(self) -> None:
        self._unproven.clear()
        self.raised_at = None


class DivergenceWatch(Callback):
    """Every rank gives its detector the same numbers, so all test at the same step."""

    def __init__(
        self,
        settings: GuardConfig,
        policy: Policy,
        probe: WeightsProbe,
        adapter: EngineAdapter,
        recorder: Recorder,
    ) -> None:
        self._wanted, self._patience = settings.on_divergence, settings.divergence_patience
        self._detector = DivergenceDetector(
            settings.divergence_rise, self._patience, settings.divergence_window
        )
        self._policy, self._recorder = policy, recorder
        # The verdict at the end may be asked for when the engine has long been freed.
        self._probe: WeightsProbe = weakref.proxy(probe)
        self._adapter: EngineAdapter = weakref.proxy(adapter)
        self._rates = _Rates(self._patience)
        self._step = recorder.step
        self._loaded_at = -math.inf
        self._reported: Rise | None = None
        self._from_the_data: Rise | None = None
        """Until it has lasted for long enough to be worth a notice."""

    @property
    def healthy_until(self) -> int | None:
        """While the loss is high and the weights may be the cause: the last step at which they were sound."""
        return self._detector.rise.healthy_until if self._detector.rise else None

    @property
    def has_tested_rise(self) -> bool:
        """Whether the loss is high, and not merely for a step or two."""
        rise = self._detector.rise
        return rise is not None and rise.high_steps >= STEPS_BEFORE_TEST

    @property
    def high_since(self) -> int | None:
        return self._detector.rise.since if self._detector.rise else None

    @property
    def has_diverged(self) -> bool:
        """Whether there is a verdict that may be acted on."""
        found = self._detector.verdict
        return found is not None and (found.is_tested or self._wanted != "warn")

    def judge(self, step: Step, verdict: StepVerdict) -> StepVerdict:
        self._step, loss, norm = step.number, step.status.mean_loss(), step.grad_norm or 0.0
        if self._wanted == "off" or loss is None or not math.isfinite(loss):
            return verdict
        detector = self._detector
        detector.add(step.number, loss, norm if math.isfinite(norm) else 0.0)
        if (rise := detector.rise) is None:
            # The latest batch leaves the weights no time to forget it. A raised rate may do harm slowly.
            if self._rates.raised_at is None or self._probe.is_empty:
                self._probe.hold(step)
            self._rates.add(step.number, self._adapter.learning_rate() or 0.0)
        elif (rise.high_steps, rise.quiet_steps) == (STEPS_BEFORE_TEST, 0):
            self._test(rise)
        self._follow_data(loss)
        found = detector.verdict
        if found is None or found is self._reported or verdict.kind not in (None, "spike"):
            return verdict
        self._reported = found
        self._policy.count_incident("divergence")
        stop = None if self._wanted == "warn" else f'on_divergence is "{self._wanted}"'
        may_be_remedied = self._wanted == "rollback"
        return replace(_verdict_on(found), skip=bool(stop), stop=stop, is_at_limit=may_be_remedied)

    def verdict_at_end(self) -> StepVerdict | None:
        """Return the verdict on the last few steps, if none has been given."""
        found = self._detector.verdict_at_end
        return None if found is None or found is self._reported else _verdict_on(found)

    def _test(self, rise: Rise) -> None:
        high = [point.loss for point in rise.points if rise.band.is_high(point)]
        # The first may have been a bad batch, whose update did the damage.
        to_explain = min(high[-1], median(high)) - rise.band.loss
        answers = self._probe.measure()
        own = [int(rise.since <= self._loaded_at + STEPS_BEFORE_TEST), self._rates.raised_at or 0]
        is_newly_loaded, raised_at = map(
            max, zip(*self._adapter.ranks.gather_numbers(own).values(), strict=True)
        )
        leniency = 0.25 if raised_at else 1.0
        if answers and _show_damage(answers, to_explain, leniency):
            # A batch that is answered as before may itself be from after the damage.
            last_sound = next(
                (one for one in answers if _show_damage([one], to_explain, leniency)), answers[-1]
            )
            self._detector.blame_weights(last_sound.step - 1)
        elif answers or is_newly_loaded:
            self._detector.blame_data()
            self._from_the_data = self._from_the_data or rise

    def _follow_data(self, loss: float) -> None:
        if (rise := self._from_the_data) is None:
            return
        rise.high_steps += loss > rise.band.loss + rise.band.margin
        if self._step >= rise.since + self._patience:
            self._from_the_data = None
            if rise.high_steps > self._patience / 2:
                self._recorder.leaders_notice("harder-data", f"{rise}; {FROM_THE_DATA}")

    def after_update(self, step: Step) -> None:
        if self._reported and self._reported is not self._detector.rise:
            self._reported = None
            message = "the loss is back at its earlier level, and has stayed there"
            self._recorder.leaders_notice("recovered", message)

    def after_weights_loaded(self) -> None:
        self._loaded_at = self._step

    def after_rollback(self, to_step: int) -> None:
        self._detector.start_over_at(self._step)
        self._rates.forget_unproven()
        self._loaded_at, self._reported = self._step, None

    def state_dict(self) -> dict[str, Any]:
        return {"divergence": self._detector.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._detector.load_state_dict(state.get("divergence", {}) if self._wanted != "off" else {})
        self._step = self._loaded_at = self._recorder.step
        self._reported = self._from_the_data = None


def _show_damage(answers: list[Answer], to_explain: float, leniency: float) -> bool:
    change, size = sum(one.squared_change for one in answers), sum(one.squared_size for one in answers)
    is_worse = fmean(one.worsening for one in answers) >= leniency * _SHARE_OF_THE_WEIGHTS * to_explain
    return is_worse or change > (leniency * _LARGE_CHANGE) ** 2 * size > 0


def _verdict_on(rise: Rise) -> StepVerdict:
    return StepVerdict(
        "divergence", detail=str(rise), healthy_until=rise.healthy_until, is_untested=not rise.is_tested
    )
