"""Builds a bad step's incident, the same on every rank, from what a few ranks saw."""

from __future__ import annotations

from collections.abc import Sequence

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.incident import Incident, NonFinite, Origin
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Step
from ds_guard.runtime.diagnosis.examples import ExampleFinder, examples_of
from ds_guard.runtime.diagnosis.live import has_bad_loss
from ds_guard.runtime.diagnosis.origin import OriginFinder
from ds_guard.runtime.diagnosis.rows import MAX_SAMPLES, Rows
from ds_guard.runtime.diagnosis.tensor_reports import (
    MAX_REPORTING_RANKS,
    MAX_TENSORS,
    RankFaultReport,
    count_in_reduced,
    named_reduced,
    take_tensors,
    worst_value,
)
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.observation.inputs import poisoned_features
from ds_guard.runtime.policy import Verdict
from ds_guard.runtime.reporting.recorder import MAX_LISTED_RANKS
from ds_guard.runtime.reporting.wording import name_ranks
from ds_guard.runtime.tensors.stats import FP16_MAX, is_finite


class Investigator:
    """Every branch here follows from the step's status, which all ranks share, so their collectives match."""

    def __init__(
        self,
        adapter: EngineAdapter,
        settings: GuardConfig,
        names: Sequence[str],
        origins: OriginFinder,
        examples: ExampleFinder,
    ) -> None:
        self._examples = examples
        self._adapter = adapter
        self._settings = settings
        self._names = names
        self._origins = origins

    def investigate(self, step: Step, verdict: Verdict) -> Incident:
        """Build the incident. All ranks must call it, before the step's gradients are applied or dropped."""
        incident, status = self._blank(step, verdict), step.status
        if verdict.kind == "spike":
            incident.summary = f"spike, {verdict.detail}"
            incident.origin_reason = "no value was non-finite"
        elif verdict.kind == "divergence":
            incident.summary = f"the run has diverged: {verdict.detail}"
        elif verdict.kind == "input":
            self._look_at_inputs(incident, step)
        elif status.reduced_ranks and not status.gradient_ranks and status.saw_local_gradients:
            self._look_at_reduction(incident, step)
        else:
            self._look_at_passes(incident, step, verdict)
        return incident

    def after_deepspeed_skipped(self, step: Step, verdict: Verdict) -> Incident:
        """Describe a step that DeepSpeed skipped because the gradient norm overflowed. No collective."""
        incident = self._blank(step, verdict)
        _name_ranks(incident, _largest_contributors(step))
        largest = step.status.largest_finite_absmax / step.scale
        incident.summary = (
            f"DeepSpeed found the gradient norm non-finite; the largest gradient is {largest:.3g}"
        )
        incident.origin = Origin(
            phase="reduction", value=NonFinite.INF, detail="the gradients are finite, but their norm is not"
        )
        return incident

    def _blank(self, step: Step, verdict: Verdict) -> Incident:
        return Incident(
            step=step.number,
            kind=verdict.kind or "gradient",
            action=verdict.action,
            counts_from="none",
            loss=step.status.mean_loss(finite_only=False),
            loss_scale=step.status.scale if self._adapter.scale.in_use else None,
        )

    def _share(self, ranks: Sequence[int], own: RankFaultReport) -> list[RankFaultReport]:
        return self._adapter.ranks.share_from(ranks[:MAX_REPORTING_RANKS], own)

    def _look_at_inputs(self, incident: Incident, step: Step) -> None:
        status, own, rows = step.status, RankFaultReport(), Rows()
        with never_failing("counting bad inputs"):
            if poisoned := poisoned_features(step.passes):
                # Reversed, so that a feature's earliest bad micro-batch is the one that stays.
                own = RankFaultReport.of({feature.name: feature.stats for feature in poisoned[::-1]}, 1.0)
                own.micro_batch = poisoned[0].micro_batch
                first = [feature.rows for feature in poisoned if feature.micro_batch == own.micro_batch]
                own.samples = sorted({row for bad in first for row in bad})[:MAX_SAMPLES]
                rows = Rows(
                    own.samples, {row: at for bad in first[::-1] for row, at in bad.positions.items()}
                )
        ranks = sorted({*status.masking_ranks, *status.harmful_input_ranks})
        reports = self._share(ranks, own)
        _name_ranks(incident, ranks)
        take_tensors(incident, reports)
        incident.counts_from = "hook"
        incident.origin = Origin(
            phase="input",
            rank=ranks[0],
            micro_batch=reports[0].micro_batch,
            value=worst_value(reports[0].tensors),
        )
        incident.samples = reports[0].samples
        backward = next((one for one in step.passes if one.micro_batch == own.micro_batch), None)
        incident.examples = examples_of(self._examples.find(ranks[:MAX_REPORTING_RANKS], backward, rows))
        # Features that the loop computes may be bad for any example.
        incident.is_data_fault = any(example.is_cause for example in incident.examples) or None
        incident.summary = f"non-finite inputs on {name_ranks(ranks)}"
        if not status.harmful_input_ranks:
            incident.summary += (
                f", {status.masked_tokens:.0f} of {status.supervised_tokens:.0f} supervised tokens masked"
            )
        elif self._settings.on_nonfinite != "warn":
            incident.summary += ", with no loss_mask or labels to mask them in"

    def _look_at_reduction(self, incident: Incident, step: Step) -> None:
        status, own = step.status, RankFaultReport()
        with never_failing("reading the reduced gradient"):
            bad = [name for name, _, piece in named_reduced(self._adapter) if not is_finite(piece)]
            own = RankFaultReport(uncounted=bad[:MAX_TENSORS], tensor_count=len(bad))
        reports = self._share(status.reduced_ranks, own)
        # A sum of small values cannot overflow; then the fault is with those who hold the result.
        addends = len(status.absmax) * max(1, len(step.passes))
        summed_too_far = status.largest_finite_absmax * addends >= FP16_MAX
        ranks = _largest_contributors(step) if summed_too_far else status.reduced_ranks
        bad_names = dict.fromkeys(name for report in reports for name in report.uncounted)
        _name_ranks(incident, ranks)
        count_in_reduced(incident, self._adapter, [(name, ranks[0]) for name in bad_names], step.scale)
        incident.tensor_count = max(len(bad_names), *(report.tensor_count for report in reports))
        detail = (
            "finite gradients overflowed when summed" if summed_too_far else "the local gradients were finite"
        )
        incident.origin = Origin(
            phase="reduction", rank=ranks[0], value=worst_value(incident.tensors), detail=detail
        )
        incident.summary = f"gradients of {name_ranks(ranks)} became non-finite in accumulation or reduction"

    def _look_at_passes(self, incident: Incident, step: Step, verdict: Verdict) -> None:
        status = step.status
        ranks = status.gradient_ranks or status.loss_ranks or status.reduced_ranks
        ranks = [rank for rank in ranks if rank not in status.inheriting_ranks] or ranks
        reports = self._share(ranks, self._own_report(step))
        _name_ranks(incident, ranks)
        take_tensors(incident, reports)
        incident.counts_from = "hook" if incident.tensors else "none"
        mended = {self._names[index] for index in step.gradients.mended}
        self._origins.explain(incident, step, verdict, reports[0].micro_batch or 1, mended)
        if not incident.tensors:
            uncounted = [
                (name, rank) for rank, one in zip(ranks, reports, strict=False) for name in one.uncounted
            ]
            count_in_reduced(incident, self._adapter, uncounted, step.scale)
        named = name_ranks(incident.ranks, incident.rank_count)
        incident.summary = {
            "gradient": f"non-finite gradients from {named}",
            "overflow": f"fp16 overflow on {named} at loss scale {status.scale:g}",
            "loss": f"non-finite loss on {named}, with finite gradients",
        }[incident.kind]

    def _own_report(self, step: Step) -> RankFaultReport:
        own = RankFaultReport()
        with never_failing("finding the faulty micro-batch"):
            faults = {self._names[index]: fault for index, fault in step.gradients.unmended_faults.items()}
            own = RankFaultReport.of({name: f.stats for name, f in faults.items() if f.stats}, step.scale)
            own.uncounted = [name for name, fault in faults.items() if not fault.stats][:MAX_TENSORS]
            own.tensor_count = len(faults)
            bad_losses = (backward.micro_batch for backward in step.passes if has_bad_loss(backward))
            own.micro_batch = min((f.micro_batch for f in faults.values()), default=None) or next(
                bad_losses, None
            )
        return own


def _name_ranks(incident: Incident, ranks: Sequence[int]) -> None:
    incident.ranks, incident.rank_count = list(ranks[:MAX_LISTED_RANKS]), len(ranks)


def _largest_contributors(step: Step) -> list[int]:
    largest = step.status.largest_finite_absmax
    ranks = sorted(rank for rank, value in step.status.absmax.items() if value >= largest / 16)
    return ranks or sorted(step.status.absmax)
