"""Reports a run that ends with a wrecked loss, too soon after the wreck for the usual verdict."""

from __future__ import annotations

from ds_guard.events.incident import Incident
from ds_guard.events.models import IncidentEvent
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.reporting.hints import AFTER_DIVERGENCE
from ds_guard.runtime.saves.known import KnownCheckpoints


def divergence_at_end(policy: Policy, checkpoints: KnownCheckpoints, step: int) -> IncidentEvent | None:
    found = policy.divergence.verdict_at_end()
    if found is None or policy.has_reported_divergence:
        return None
    good = checkpoints.last_good(found.healthy_until)
    incident = Incident(
        step=step,
        kind="divergence",
        action="applied",
        summary=f"the run has ended diverged: {found}",
        healthy_until=found.healthy_until,
        last_good_checkpoint=str(good) if good else None,
        hint=AFTER_DIVERGENCE,
    )
    return IncidentEvent(step=step, incident=incident, is_from_ending=True)
