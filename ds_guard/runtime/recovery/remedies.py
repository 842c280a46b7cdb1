"""What can be done about a bad step, short of ending the run."""

from __future__ import annotations

from dataclasses import replace

from ds_guard.events.incident import Incident
from ds_guard.runtime.policy import Policy, Verdict
from ds_guard.runtime.recovery.quarantine import Quarantine
from ds_guard.runtime.recovery.rollback import NoWayBackError, Rollback
from ds_guard.runtime.supervision.plan import current_plan


class Remedies:
    """All ranks must call it. It goes by the incident and the policy, which all share."""

    def __init__(self, policy: Policy, quarantine: Quarantine | None, rollback: Rollback | None) -> None:
        self._policy, self._quarantine, self._rollback = policy, quarantine, rollback
        plan = current_plan()
        self._steps_to_pass = plan.bad_steps_to_pass if plan else 0

    def revise(self, verdict: Verdict, incident: Incident) -> Verdict:
        """Sets `incident.rolled_back_to` where the run is to go back."""
        policy = self._policy
        # A fault of the data says nothing against the weights.
        if self._quarantine and self._quarantine.take(incident) and (verdict.is_at_limit or not verdict.stop):
            policy.excuse(verdict)
            return replace(verdict, counted=False, stop=None)
        if not verdict.is_at_limit:
            return verdict
        may_be_data = incident.kind != "divergence" and incident.is_data_fault is not False
        if may_be_data and self._steps_to_pass > 0:
            self._steps_to_pass -= max(policy.consecutive, 1)
            policy.forget_streak()
            return replace(verdict, counted=False, stop=None)
        if self._rollback is None or (healthy_until := policy.healthy_until) is None:
            return verdict
        try:
            incident.rolled_back_to = self._rollback.choose(healthy_until)
        except NoWayBackError as reason:
            return replace(
                verdict, stop=f"{verdict.stop}, and {reason}" if verdict.kind != "divergence" else str(reason)
            )
        incident.healthy_until = healthy_until
        return replace(verdict, stop=None)
