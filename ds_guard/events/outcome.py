"""How a run has ended, and why. The exit status, the monitor, the manifest and the report all ask here."""

from __future__ import annotations

from dataclasses import dataclass

from ds_guard.events.engine_summary import EngineSummary
from ds_guard.events.models import IncidentEvent, NoticeEvent, RestartEvent, StopEvent
from ds_guard.events.summary import RunSummary

Trouble = StopEvent | RestartEvent | NoticeEvent | IncidentEvent

_MOST_NAMED_RANKS = 8


@dataclass(frozen=True)
class RunOutcome:
    stop: StopEvent | None
    """None while no ending is recorded. Its reason is "finished" only for a success."""
    trouble: Trouble | None
    """The event that best explains why the run is not training well."""
    faulty_ranks: str = ""
    """Such as "ranks 1, 3", if the trouble is that the guard raised for their NaN or inf values."""

    @property
    def reason(self) -> str:
        return self.stop.reason if self.stop else "unfinished"

    @property
    def explanation(self) -> str:
        """Return the trouble's message. Its first line names the cause and, where it is known, the rank."""
        cause, newline, rest = self.trouble.message.partition("\n") if self.trouble else ("", "", "")
        is_named = "rank" in cause or not (cause and self.faulty_ranks)
        return cause + ("" if is_named else f" (NaN or inf on {self.faulty_ranks})") + newline + rest


def outcome_of(summary: RunSummary, stop: StopEvent | None = None) -> RunOutcome:
    """Judge a run by its record. The supervisor passes the `stop` that it has not written yet."""
    stop = stop or summary.supervisor_stop or summary.guard_stop
    if stop and stop.reason == "finished":
        stop = _hidden_failure(summary) or stop
    trouble = _trouble(summary, stop)
    return RunOutcome(stop, trouble, _faulty_ranks(summary, trouble))


def _hidden_failure(summary: RunSummary) -> StopEvent | None:
    """Return why a run that has left in good order is no success."""
    if (stop := summary.guard_stop) and stop.reason in ("nonfinite", "diverged"):
        return stop  # the script caught the error, and did not train on
    if summary.divergence:
        return StopEvent(reason="diverged", message=summary.divergence.message, source="supervisor")
    for notice in summary.bad_exports.values():
        return StopEvent(reason="gave-up", message=notice.message, step=notice.step)
    for engine in summary.engines.values():
        if engine.is_current and engine.last_streak > 1 and not engine.is_streak_from_data:
            message = (
                f"the run ended in {engine.last_streak} bad steps in a row, which its data do not explain"
            )
            return StopEvent(reason="nonfinite", message=message, step=engine.step)
    engine = summary.main
    settings = engine.start.guard if engine.start else {}
    if (
        passes_bad_data(summary)
        and engine.steps_not_applied > settings.get("max_skipped_share", 1) * engine.step
    ):
        message = (
            f"the command finished, but {describe_skips(engine)} (max_skipped_share); fix the data first"
        )
        return StopEvent(reason="gave-up", message=message)
    return None


def passes_bad_data(summary: RunSummary) -> bool:
    """Whether quarantine or skip-data lifts the guard's limits, so that no count of skips ends the run."""
    start, restart = summary.main.start, summary.restarts.last
    is_skipping = isinstance(restart, RestartEvent) and "skip-data" in restart.profiles
    return is_skipping or bool(start and start.guard.get("quarantine"))


def describe_skips(engine: EngineSummary) -> str:
    return f"{engine.steps_not_applied:,} of {engine.step:,} steps were skipped"


def _trouble(summary: RunSummary, stop: StopEvent | None) -> Trouble | None:
    if stop is None:
        return (
            summary.hang
            or summary.pending_restart
            or summary.divergence
            or summary.zero_loss
            or summary.slow_rank
        )
    if stop.reason == "finished":
        return summary.zero_loss
    if stop.reason == "diverged" and stop.source == "supervisor":
        return summary.divergence or stop
    # A timeout or a signal that ends a hang says less than the diagnosis of it.
    return summary.hang if summary.hang and stop.reason in ("error", "signal") else stop


def _faulty_ranks(summary: RunSummary, trouble: Trouble | None) -> str:
    fault = summary.faults.last
    if not (fault and trouble) or (fault.attempt, fault.step) != (trouble.attempt, trouble.step):
        return ""
    ranks = fault.incident.ranks if fault.incident.action == "raised" else []
    total = max(fault.incident.rank_count, len(ranks))
    if ranks and total > _MOST_NAMED_RANKS:
        return f"{total:,} ranks"
    return f"rank{'s' * (total > 1)} {', '.join(map(str, ranks))}" if ranks else ""
