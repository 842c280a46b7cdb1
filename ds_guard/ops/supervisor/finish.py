"""Decides whether a command that exited with 0 has left a trained model."""

from __future__ import annotations

from ds_guard.events.models import StopEvent
from ds_guard.events.summary import RunSummary
from ds_guard.liveness.plan import Plan


def judge_finish(finished: StopEvent, summary: RunSummary, plan: Plan) -> StopEvent:
    if summary.divergence:
        return StopEvent(reason="diverged", message=summary.divergence.message)
    engine = summary.main
    settings = engine.start.guard if engine.start else {}
    # Both get past bad data by lifting the guard's limits, so nothing else would notice.
    if not engine.steps_not_applied or not (plan.bad_steps_to_pass or settings.get("quarantine")):
        return finished
    skipped = f"{engine.steps_not_applied:,} of {engine.step:,} steps were skipped"
    if engine.steps_not_applied > settings.get("max_skipped_share", 1) * engine.step:
        return StopEvent(
            reason="gave-up",
            message=f"the command finished, but {skipped} (max_skipped_share); mend the data first",
        )
    return StopEvent(reason="finished", message="\n".join(filter(None, [finished.message, skipped])))
