"""Builds each incident, and tells the log and the events of it."""

from __future__ import annotations

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import DivergenceError, NonFiniteError
from ds_guard.events.incident import Action, Findings, Incident
from ds_guard.runtime.policy import StepVerdict
from ds_guard.runtime.reporting.hints import Precision, hint_for
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import full_report


def build_incident(
    findings: Findings,
    verdict: StepVerdict,
    action: Action,
    consecutive: int = 0,
    precision: Precision | None = None,
) -> Incident:
    """Join what was found out about a step with what was decided."""
    examples = [
        example.model_copy(update={"is_quarantined": place in verdict.quarantined})
        for place, example in enumerate(findings.examples)
    ]
    return Incident(
        **{**dict(findings), "examples": examples},
        action=action,
        consecutive=consecutive,
        hint=hint_for(findings, verdict, precision),
        healthy_until=verdict.healthy_until,
        is_untested=verdict.is_untested,
        last_good_checkpoint=verdict.last_good_checkpoint,
        rolled_back_to=verdict.rolled_back_to,
    )


def report_incident(
    incident: Incident, stop: str | None, settings: GuardConfig, recorder: Recorder
) -> NonFiniteError | None:
    """Record an incident. Returns the error that ends the run, if there is a reason to `stop`."""
    has_limit = settings.on_nonfinite != "warn" and incident.action != "rolled-back"
    limit = settings.max_consecutive if has_limit else None
    recorder.incident(incident, limit, stop)
    if not stop:
        return None
    if incident.kind == "divergence":
        recorder.stop("diverged", f"step {incident.step}: {incident.summary}; {stop}")
        return DivergenceError(full_report(incident, limit, stop), incident.step, incident)
    recorder.stop("nonfinite", f"step {incident.step}: {stop}")
    return NonFiniteError(full_report(incident, limit, stop), incident.step, incident)
