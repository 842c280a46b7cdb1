"""Tells a training's checkpoints apart once it has diverged: the last good one, and those in doubt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ds_guard.events.incident import Findings
from ds_guard.events.models import IncidentEvent
from ds_guard.runtime.callbacks import Callback, CheckpointCall, Step
from ds_guard.runtime.collectives import RankGroup, own_rank
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.policy import StepVerdict
from ds_guard.runtime.recovery.divergence import DivergenceWatch
from ds_guard.runtime.reporting.incidents import build_incident
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.saves.training import TrainingOfEngine


class CheckpointMarks(Callback):
    """An untested verdict marks nothing, unless the user has asked for it to be acted on."""

    def __init__(
        self, training: TrainingOfEngine, watch: DivergenceWatch, ranks: RankGroup, recorder: Recorder
    ) -> None:
        self._training, self._watch, self._ranks, self._recorder = training, watch, ranks, recorder
        recorder.before_finish = self._finish

    def remedy(self, step: Step, verdict: StepVerdict, findings: Findings) -> StepVerdict:
        if verdict.kind != "divergence":
            return verdict
        leader = self._ranks.leader
        (good,) = self._ranks.share_from([leader], self._last_good(verdict) if own_rank() == leader else None)
        return replace(verdict, last_good_checkpoint=good)

    def after_update(self, step: Step) -> None:
        training, incident = self._training(), step.incident
        training.has_diverged = self._watch.has_diverged
        self._recorder.lineage = training.identity.lineage.id
        if incident and incident.healthy_until is not None and not incident.is_only_a_doubt:
            training.mark_diverged_after(incident.healthy_until, write_markers=incident.action != "applied")

    def after_rollback(self, to_step: int) -> None:
        self._training().has_diverged = False

    @contextmanager
    def around_save(self, call: CheckpointCall) -> Iterator[None]:
        self._training().has_diverged = self._watch.has_diverged
        yield

    def _last_good(self, verdict: StepVerdict) -> str | None:
        path = self._training().last_healthy(verdict.healthy_until or 0)
        return str(path) if path else None

    def _finish(self) -> IncidentEvent | None:
        """End the training. Returns the verdict on its last steps, if they have diverged."""
        training, step = self._training(), self._recorder.step
        training.end(self._recorder)
        if (verdict := self._watch.verdict_at_end()) is None:
            return None
        findings = Findings(
            step=step, kind="divergence", summary=f"the run has ended diverged: {verdict.detail}"
        )
        incident = build_incident(
            findings, replace(verdict, last_good_checkpoint=self._last_good(verdict)), "applied"
        )
        with never_failing("marking the diverged checkpoints"):
            if not incident.is_only_a_doubt:
                training.mark_diverged_after(verdict.healthy_until or 0, write_markers=False)
        lineage = training.identity.lineage.id
        return IncidentEvent(step=step, incident=incident, lineage=lineage, is_from_ending=True)
