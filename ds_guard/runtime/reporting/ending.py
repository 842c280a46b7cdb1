"""Ends a training, and reports a loss that has diverged too late for the usual verdict."""

from __future__ import annotations

from ds_guard.events.incident import Incident
from ds_guard.events.models import IncidentEvent
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.reporting.hints import AFTER_DIVERGENCE
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.saves.training import TrainingOfEngine


def finish_training(
    policy: Policy, training_of: TrainingOfEngine, recorder: Recorder
) -> IncidentEvent | None:
    """Return the verdict on the last steps, if they have diverged."""
    training, step = training_of(), recorder.step
    training.end(recorder)
    found = policy.divergence.verdict_at_end()
    if found is None or policy.has_reported_divergence:
        return None
    training.mark_diverged_after(found.healthy_until, write_markers=False)
    good = training.last_healthy(found.healthy_until)
    incident = Incident(
        step=step,
        kind="divergence",
        action="applied",
        summary=f"the run has ended diverged: {found}",
        healthy_until=found.healthy_until,
        last_good_checkpoint=str(good) if good else None,
        hint=AFTER_DIVERGENCE,
    )
    lineage = training.identity.lineage.id
    return IncidentEvent(step=step, incident=incident, lineage=lineage, is_from_ending=True)
