"""Gets a run past a stretch of bad data that no quarantine can leave out, such as a stream's."""

from __future__ import annotations

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.incident import Findings, blames_the_data
from ds_guard.runtime.attempt.plan import current_plan
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.policy import Policy, StepVerdict


class BadDataAllowance(Callback):
    """Lets a limited number of skipped steps pass where a limit on bad steps would end the run."""

    def __init__(self, settings: GuardConfig, policy: Policy) -> None:
        plan = current_plan()
        self._policy = policy
        self._from_plan = plan.bad_steps_to_pass if plan else 0
        """For faults that may be the data's."""
        # A rollback would have got past that many, at the cost of healthy steps.
        rollbacks = settings.max_rollbacks if settings.on_divergence == "rollback" else 0
        self._most = max(rollbacks * settings.max_consecutive, settings.quarantine * settings.max_quarantined)
        self._used = 0

    def remedy(self, step: Step, verdict: StepVerdict, findings: Findings) -> StepVerdict:
        if not verdict.is_at_limit or verdict.kind == "divergence" or findings.is_data_fault is False:
            return verdict
        steps = max(self._policy.consecutive, 1)
        if self._from_plan > 0:
            self._from_plan -= steps
        elif blames_the_data(findings) and self._used < self._most:
            self._used += steps
        else:
            return verdict
        self._policy.forget_streak()
        return verdict.excused()

    def after_update(self, step: Step) -> None:
        """Each healthy step earns one back."""
        self._used -= self._used > 0 and step.incident is None
