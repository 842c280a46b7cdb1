"""`zero-learning-rate`: every group's rate has been 0 for a while, and training goes on."""

from __future__ import annotations

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Step
from ds_guard.runtime.checks.base import Check, Looks
from ds_guard.runtime.reporting.recorder import Recorder

_STEPS_AFTER_A_RATE = 10
_STEPS_FROM_THE_START = 25


class ZeroLearningRate(Check):
    """Counts applied steps only, because a skipped one does not move a warm-up on."""

    topic = "zero-learning-rate"

    def __init__(self, adapter: EngineAdapter, recorder: Recorder, looks: Looks) -> None:
        super().__init__(adapter, recorder, looks)
        self._streak = 0
        self._had_rate = False

    def before_update(self, step: Step) -> None:
        step.reading.has_zero_rate = float(self._adapter.learning_rate() == 0)

    def after_update(self, step: Step) -> None:
        if not step.applied or self._has_told:
            return
        if not step.status.every_rate_is_zero:
            if not self._had_rate and self._adapter.learning_rate() is not None:
                self._note_checked()
            self._streak, self._had_rate = 0, True
            return
        self._streak += 1
        if self._streak >= (_STEPS_AFTER_A_RATE if self._had_rate else _STEPS_FROM_THE_START):
            finding = f"the learning rate has been 0 for {self._streak} steps, and training goes on"
            self._tell(step.number, finding, *self._cause_and_remedy(step))

    def _cause_and_remedy(self, step: Step) -> tuple[str, str]:
        planned = self._adapter.planned_steps()
        longer = "set the schedule's length to the number of optimizer steps, and step it once for each"
        if planned is not None and planned < step.number:
            return f"the schedule is {planned:,} steps long, and the run is longer", longer
        if self._had_rate:
            return "the schedule has ended before the run: it is too short, or is stepped too often", longer
        return (
            "the rate is set to 0, or a schedule that begins at 0 is never stepped",
            "set a rate above 0, and pass the scheduler to deepspeed.initialize or step it yourself",
        )
