"""Completes each incident, and tells the log and the events of it."""

from __future__ import annotations

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import DivergenceError, NonFiniteError
from ds_guard.events.incident import Incident
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.policy import Verdict
from ds_guard.runtime.reporting.hints import Precision, hint_for
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import full_report


def report_incident(
    incident: Incident, verdict: Verdict, adapter: EngineAdapter, settings: GuardConfig, recorder: Recorder
) -> NonFiniteError | None:
    """Returns the error that ends the run, if the verdict does."""
    scale = adapter.scale
    is_scaled = adapter.computes_in_fp16 and scale.in_use and scale.reaches_loss
    incident.hint = hint_for(incident, Precision(adapter.computes_in_fp16, is_scaled, scale.dynamic))
    limit = (
        None
        if settings.on_nonfinite == "warn" or incident.action == "rolled-back"
        else settings.max_consecutive
    )
    recorder.incident(incident, limit, verdict.stop)
    if not verdict.stop:
        return None
    if incident.kind == "divergence":
        recorder.stop("diverged", f"step {incident.step}: {incident.summary}; {verdict.stop}")
        return DivergenceError(full_report(incident, limit, verdict.stop), incident.step, incident)
    recorder.stop("nonfinite", f"step {incident.step}: {verdict.stop}")
    return NonFiniteError(full_report(incident, limit, verdict.stop), incident.step, incident)
