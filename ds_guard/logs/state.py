"""Decides a run's state from what its log has shown."""

from __future__ import annotations

from ds_guard.events.redaction import redact_text
from ds_guard.logs.errors import Error
from ds_guard.logs.exits import Exit
from ds_guard.logs.reader import LogReader
from ds_guard.logs.status import Status

_MAX_ERROR_CHARACTERS = 500


def status_of(log: LogReader, max_nonfinite: int) -> Status:
    progress, diagnosis = log.progress, log.guard.diagnosis
    status = Status(
        step=progress.step,
        total_steps=progress.total,
        steps_per_second=progress.steps_per_second,
        eta_seconds=progress.bar.remaining_seconds if progress.bar else None,
        loss=progress.loss,
        loss_scale=log.skips.loss_scale,
        skipped_steps=max(log.skips.count or 0, log.guard.skips) or log.skips.count,
        nonfinite_events=log.tally.events,
        consecutive_nonfinite=log.tally.consecutive,
        restarts=log.guard.restarts or None,
    )
    # A diagnosis also explains a restart, until the new attempt takes a step.
    if diagnosis and log.has_step_after(diagnosis.heard):
        diagnosis = None
    restart_line = log.guard.restart_line
    errors = [error for error in log.last_errors() if error.heard.line > restart_line]
    exits = [one for one in log.last_exits() if one.heard.line > restart_line]
    is_dead = bool(exits or (diagnosis and diagnosis.ends_attempt and diagnosis.heard.line > restart_line))
    high_loss = None if errors or is_dead else log.curve.describe_divergence()
    if nonfinite := [raised for error in errors for raised in error.chain if raised.is_nonfinite]:
        status.state, status.message = "diverged", nonfinite[0].first_line[:_MAX_ERROR_CHARACTERS]
    elif reason := log.divergence(max_nonfinite) or log.stuck.zero_loss(max_nonfinite) or high_loss:
        status.state, status.message = "diverged", reason
    elif progress.is_complete and not is_dead:
        status.state = "finished"
    elif errors or is_dead:
        status.state, status.message = "stopped", diagnosis.text if diagnosis else _why_stopped(errors, exits)
    elif diagnosis:
        status.message = diagnosis.text
    status.message = status.message and redact_text(status.message)
    return status


def _why_stopped(errors: list[Error], exits: list[Exit]) -> str:
    """Quote the first error and the first report. Later ones only follow from them."""
    causes = [f"the launcher says: {one.words}" for one in exits[:1]]
    for error in ([one for one in errors if one.chain[-1].is_config_error] or errors)[:1]:
        rank = "" if error.rank is None else f"rank {error.rank}: "
        # A rank that was killed left no traceback, and the others' errors only follow from its end.
        place = 1 if exits and exits[0].was_killed else 0
        causes.insert(place, rank + error.chain[-1].first_line[:_MAX_ERROR_CHARACTERS])
    return "\n".join(causes)
