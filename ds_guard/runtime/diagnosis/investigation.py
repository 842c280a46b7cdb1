"""Gathers a bad step's findings, the same on every rank, from what a few ranks saw."""

from __future__ import annotations

from collections.abc import Sequence

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.incident import Findings, NonFinite, Origin
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Step
from ds_guard.runtime.data.rows import MAX_SAMPLES, Rows
from ds_guard.runtime.diagnosis.examples import ExampleFinder, examples_of
from ds_guard.runtime.diagnosis.live import has_bad_loss
from ds_guard.runtime.diagnosis.origin import OriginFinder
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
from ds_guard.runtime.policy import StepVerdict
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

    def investigate(self, step: Step, verdict: StepVerdict) -> Findings:
        """Diagnose a step. All ranks must call it, before the step's gradients are applied or dropped."""
        if verdict.kind == "buffer" and step.buffer_fault:
            return step.buffer_fault
        findings, status = self._blank(step, verdict), step.status
        if verdict.kind == "spike":
            findings.summary = f"spike, {verdict.detail}"
            findings.origin_reason = "no value was non-finite"
        elif verdict.kind == "divergence":
            doubt = "may have diverged (untested)" if verdict.is_untested else "has diverged"
            findings.summary = f"the run {doubt}: {verdict.detail}"
        elif verdict.kind == "input":
            self._look_at_inputs(findings, step)
        elif status.reduced_ranks and not status.gradient_ranks and status.saw_local_gradients:
            self._look_at_reduction(findings, step)
        else:
            self._look_at_passes(findings, step, verdict)
        return findings

    def after_deepspeed_skipped(self, step: Step, verdict: StepVerdict) -> Findings:
        """Describe a step that DeepSpeed skipped because the gradient norm overflowed. No collective."""
        findings = self._blank(step, verdict)
        _name_ranks(findings, _largest_contributors(step))
        largest = step.status.largest_finite_absmax / step.scale
        findings.summary = (
            f"DeepSpeed found the gradient norm non-finite; the largest gradient is {largest:.3g}"
        )
        findings.origin = Origin(
            phase="reduction", value=NonFinite.INF, detail="the gradients are finite, but their norm is not"
        )
        return findings

    def _blank(self, step: Step, verdict: StepVerdict) -> Findings:
        return Findings(
            step=step.number,
            kind=verdict.kind or "gradient",
            counts_from="none",
            loss=step.status.mean_loss(finite_only=False),
            loss_scale=step.status.scale if self._adapter.scale.in_use else None,
        )

    def _share(self, ranks: Sequence[int], own: RankFaultReport) -> list[RankFaultReport]:
        return self._adapter.ranks.share_from(ranks[:MAX_REPORTING_RANKS], own)

    def _look_at_inputs(self, findings: Findings, step: Step) -> None:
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
        _name_ranks(findings, ranks)
        take_tensors(findings, reports)
        findings.counts_from = "hook"
        findings.origin = Origin(
            phase="input",
            rank=ranks[0],
            micro_batch=reports[0].micro_batch,
            value=worst_value(reports[0].tensors),
        )
        findings.samples = reports[0].samples
        backward = next((one for one in step.passes if one.micro_batch == own.micro_batch), None)
        findings.examples = examples_of(self._examples.find(ranks[:MAX_REPORTING_RANKS], backward, rows))
        # Features that the loop computes may be bad for any example.
        findings.is_data_fault = any(example.is_cause for example in findings.examples) or None
        findings.summary = f"non-finite inputs on {name_ranks(ranks)}"
        if not status.harmful_input_ranks:
            findings.summary += (
                f", {status.masked_tokens:.0f} of {status.supervised_tokens:.0f} supervised tokens masked"
            )
        elif self._settings.on_nonfinite != "warn":
            findings.summary += ", with no loss_mask or labels to mask them in"

    def _look_at_reduction(self, findings: Findings, step: Step) -> None:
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
        _name_ranks(findings, ranks)
        count_in_reduced(findings, self._adapter, [(name, ranks[0]) for name in bad_names], step.scale)
        findings.tensor_count = max(len(bad_names), *(report.tensor_count for report in reports))
        detail = (
            "finite gradients overflowed when summed" if summed_too_far else "the local gradients were finite"
        )
        findings.origin = Origin(
            phase="reduction", rank=ranks[0], value=worst_value(findings.tensors), detail=detail
        )
        findings.summary = f"gradients of {name_ranks(ranks)} became non-finite in accumulation or reduction"

    def _look_at_passes(self, findings: Findings, step: Step, verdict: StepVerdict) -> None:
        status = step.status
        ranks = status.gradient_ranks or status.loss_ranks or status.reduced_ranks
        ranks = [rank for rank in ranks if rank not in status.inheriting_ranks] or ranks
        reports = self._share(ranks, self._own_report(step))
        _name_ranks(findings, ranks)
        take_tensors(findings, reports)
        findings.counts_from = "hook" if findings.tensors else "none"
        fixed = {self._names[index] for index in step.gradients.fixed}
        self._origins.explain(findings, step, verdict, reports[0].micro_batch or 1, fixed)
        if not findings.tensors:
            uncounted = [
                (name, rank) for rank, one in zip(ranks, reports, strict=False) for name in one.uncounted
            ]
            count_in_reduced(findings, self._adapter, uncounted, step.scale)
        named = name_ranks(findings.ranks, findings.rank_count)
        findings.summary = {
            "gradient": f"non-finite gradients from {named}",
            "overflow": f"fp16 overflow on {named} at loss scale {status.scale:g}",
            "loss": f"non-finite loss on {named}, with finite gradients",
        }[findings.kind]

    def _own_report(self, step: Step) -> RankFaultReport:
        own = RankFaultReport()
        with never_failing("finding the faulty micro-batch"):
            faults = {self._names[index]: fault for index, fault in step.gradients.unfixed_faults.items()}
            own = RankFaultReport.of({name: f.stats for name, f in faults.items() if f.stats}, step.scale)
            own.uncounted = [name for name, fault in faults.items() if not fault.stats][:MAX_TENSORS]
            own.tensor_count = len(faults)
            bad_losses = (backward.micro_batch for backward in step.passes if has_bad_loss(backward))
            own.micro_batch = min((f.micro_batch for f in faults.values()), default=None) or next(
                bad_losses, None
            )
        return own


def _name_ranks(findings: Findings, ranks: Sequence[int]) -> None:
    findings.ranks, findings.rank_count = list(ranks[:MAX_LISTED_RANKS]), len(ranks)


def _largest_contributors(step: Step) -> list[int]:
    largest = step.status.largest_finite_absmax
    ranks = sorted(rank for rank, value in step.status.absmax.items() if value >= largest / 16)
    return ranks or sorted(step.status.absmax)
