"""Builds a bad step's incident, the same on every rank, from what a few ranks saw."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.incident import Incident, Kind, Origin, TensorReport
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.optimizers import local_part
from ds_guard.runtime.collectives import (
    gather_rows,
    group_device,
    never_failing,
    own_rank,
    ranks_where,
    share_from,
)
from ds_guard.runtime.diagnosis.rows import MOST_SAMPLES
from ds_guard.runtime.diagnosis.tracer import Culprit
from ds_guard.runtime.observation.activations import FP16_MAX
from ds_guard.runtime.observation.gradients import full_size
from ds_guard.runtime.observation.observer import Observation, Observer
from ds_guard.runtime.policy import Verdict
from ds_guard.runtime.reporting.rate_limit import Allowance
from ds_guard.runtime.reporting.recorder import MOST_RANKS
from ds_guard.runtime.reporting.wording import name_ranks
from ds_guard.runtime.tensors.stats import TensorStats, is_finite, tensor_stats

# These two bound what an incident gathers, whatever the world size.
MOST_WITNESSES = 4
MOST_TENSORS = 16


@dataclass
class Testimony:
    """What one rank tells the others."""

    tensors: list[TensorReport] = field(default_factory=list)
    tensor_count: int = 0
    uncounted: list[str] = field(default_factory=list)
    """Tensors known to be bad, whose values were not counted."""
    micro_batch: int | None = None
    samples: list[int] = field(default_factory=list)
    culprit: Culprit | None = None
    reason: str | None = None


def _worst_first(tensors: Sequence[TensorReport]) -> list[TensorReport]:
    return sorted(tensors, key=lambda tensor: -(tensor.nan + tensor.inf))


def _testify_about(stats: Mapping[str, TensorStats], scale: float) -> Testimony:
    rank = own_rank()
    worst = sorted(stats.items(), key=lambda named: -(named[1].nan + named[1].inf))[:MOST_TENSORS]
    tensors = [
        TensorReport(
            name=name, rank=rank, nan=s.nan, inf=s.inf, numel=s.numel, finite_absmax=s.finite_absmax / scale
        )
        for name, s in worst
    ]
    return Testimony(tensors, len(stats))


def _take_tensors(incident: Incident, testimonies: Sequence[Testimony]) -> None:
    incident.tensors = _worst_first([tensor for testimony in testimonies for tensor in testimony.tensors])
    incident.tensor_count = sum(testimony.tensor_count for testimony in testimonies)


def _name_ranks(incident: Incident, ranks: Sequence[int]) -> None:
    incident.ranks, incident.rank_count = list(ranks[:MOST_RANKS]), len(ranks)


class Investigator:
    """Every branch here follows from the survey, which all ranks share, so their collectives match."""

    def __init__(
        self, adapter: EngineAdapter, observer: Observer, settings: GuardConfig, run_dir: Path | None
    ) -> None:
        self._adapter = adapter
        self._observer = observer
        self._settings = settings
        self._run_dir = run_dir
        self._replays = {kind: Allowance(burst=5, refill_steps=100) for kind in ("gradient", "loss")}
        self._last_bad_step: dict[Kind, int] = {}

    def investigate(self, seen: Observation, verdict: Verdict) -> Incident:
        assert verdict.kind is not None
        incident = self._blank(seen, verdict)
        if verdict.kind == "spike":
            incident.summary = f"spike, {verdict.detail}"
            incident.origin_reason = "no value was non-finite"
        elif verdict.kind == "input":
            self._look_at_inputs(incident, seen)
        elif seen.reduction_ranks:
            self._look_at_reduction(incident, seen)
        else:
            self._look_at_passes(incident, seen, verdict)
        return incident

    def after_deepspeed_skipped(self, seen: Observation, verdict: Verdict) -> Incident:
        """DeepSpeed also skips when the norm of finite gradients overflows. No collective."""
        incident = self._blank(seen, verdict)
        _name_ranks(incident, _largest_contributors(seen))
        largest = max(seen.survey.absmax) / seen.scale
        incident.summary = (
            f"DeepSpeed found the gradient norm non-finite; the largest gradient is {largest:.3g}"
        )
        incident.origin = Origin(phase="reduction", detail="the gradients are finite, but their norm is not")
        return incident

    def _blank(self, seen: Observation, verdict: Verdict) -> Incident:
        return Incident(
            step=seen.step,
            kind=verdict.kind or "gradient",
            action=verdict.action,
            counts_from="none",
            loss=seen.survey.mean_loss(finite_only=False),
            loss_scale=seen.survey.scale if self._adapter.scale.in_use else None,
        )

    def _look_at_inputs(self, incident: Incident, seen: Observation) -> None:
        survey = seen.survey
        own = Testimony()
        with never_failing("counting bad inputs"):
            poisoned = self._observer.inputs.poisoned()[::-1]
            if poisoned:
                # Reversed, so that a feature's earliest bad micro-batch is the one that stays.
                own = _testify_about({feature.name: feature.stats for feature in poisoned}, 1.0)
                own.micro_batch = poisoned[-1].micro_batch
                rows = {row for f in poisoned if f.micro_batch == own.micro_batch for row in f.rows}
                own.samples = sorted(rows)[:MOST_SAMPLES]
        testimonies = share_from(survey.input_ranks[:MOST_WITNESSES], own)
        _name_ranks(incident, survey.input_ranks)
        _take_tensors(incident, testimonies)
        incident.counts_from = "hook"
        incident.origin = Origin(
            phase="input", rank=survey.input_ranks[0], micro_batch=testimonies[0].micro_batch
        )
        incident.samples = testimonies[0].samples
        incident.summary = f"non-finite inputs on {name_ranks(survey.input_ranks)}"
        if not survey.unmasked_ranks:
            incident.summary += (
                f", {survey.masked_tokens:.0f} of {survey.supervised_tokens:.0f} supervised tokens masked"
            )
        elif self._settings.on_nonfinite != "warn":
            incident.summary += ", with no loss_mask or labels to mask them in"

    def _look_at_reduction(self, incident: Incident, seen: Observation) -> None:
        own = Testimony()
        with never_failing("reading the reduced gradient"):
            names = self._names()
            bad = [
                names[id(p)] for p, piece in self._adapter.optimizer.named_reduced() if not is_finite(piece)
            ]
            own = Testimony(uncounted=bad[:MOST_TENSORS], tensor_count=len(bad))
        testimonies = share_from(seen.reduction_ranks[:MOST_WITNESSES], own)
        # A sum of small values cannot overflow; then the fault is with those who hold the result.
        addends = len(seen.survey.absmax) * max(1, seen.micro_batches)
        summed_too_far = max(seen.survey.absmax) * addends >= FP16_MAX
        ranks = _largest_contributors(seen) if summed_too_far else seen.reduction_ranks
        bad_names = dict.fromkeys(name for testimony in testimonies for name in testimony.uncounted)
        _name_ranks(incident, ranks)
        self._count_in_reduced(incident, [(name, ranks[0]) for name in bad_names], seen.scale)
        incident.tensor_count = max(len(bad_names), *(testimony.tensor_count for testimony in testimonies))
        detail = (
            "finite gradients overflowed when summed" if summed_too_far else "the local gradients were finite"
        )
        incident.origin = Origin(phase="reduction", rank=ranks[0], detail=detail)
        incident.summary = f"gradients of {name_ranks(ranks)} became non-finite in accumulation or reduction"

    def _look_at_passes(self, incident: Incident, seen: Observation, verdict: Verdict) -> None:
        survey = seen.survey
        ranks = survey.gradient_ranks or survey.loss_ranks
        ranks = [rank for rank in ranks if rank not in survey.inheriting_ranks] or ranks
        witnesses = ranks[:MOST_WITNESSES]
        testimonies = share_from(witnesses, self._testify_about_step(seen))
        _name_ranks(incident, ranks)
        _take_tensors(incident, testimonies)
        incident.counts_from = "hook" if incident.tensors else "none"

        incident.origin_reason = self._reason_not_to_replay(seen.step, verdict)
        micro_batch = testimonies[0].micro_batch or 1
        if incident.origin_reason is None:
            self._replay(incident, seen, witnesses, micro_batch)
        uncounted = [
            (name, rank) for rank, t in zip(witnesses, testimonies, strict=True) for name in t.uncounted
        ]
        if uncounted and not incident.tensors:
            self._count_in_reduced(incident, uncounted, seen.scale)
        if verdict.kind != "overflow" and self._settings.save_replays and self._observer.replay.holds_inputs:
            self._save(incident, seen, micro_batch)

        named = name_ranks(incident.ranks, incident.rank_count)
        incident.summary = {
            "gradient": f"non-finite gradients from {named}",
            "overflow": f"fp16 overflow on {named} at loss scale {survey.scale:g}",
            "loss": f"non-finite loss on {named}, with finite gradients",
        }[incident.kind]

    def _testify_about_step(self, seen: Observation) -> Testimony:
        faults, names = seen.gradients.faults, self._observer.watch.names
        own = _testify_about({names[i]: f.stats for i, f in faults.items() if f.stats}, seen.scale)
        own.uncounted = [names[index] for index, fault in faults.items() if not fault.stats][:MOST_TENSORS]
        own.tensor_count = len(faults)
        with never_failing("finding the faulty micro-batch"):
            first = min((fault.micro_batch for fault in faults.values()), default=None)
            own.micro_batch = first or min(self._observer.bad_losses(), default=None)
        return own

    def _reason_not_to_replay(self, step: int, verdict: Verdict) -> str | None:
        if verdict.kind not in ("gradient", "loss"):
            return "routine overflows are not diagnosed"
        if refusal := self._observer.replay.standing_refusal:
            return refusal
        continues_streak = self._last_bad_step.get(verdict.kind) == step - 1
        self._last_bad_step[verdict.kind] = step
        if verdict.stop or (not continues_streak and self._replays[verdict.kind].take(step)):
            return None
        return "diagnosis is rate-limited; see the earlier incidents"

    def _replay(self, incident: Incident, seen: Observation, witnesses: list[int], micro_batch: int) -> None:
        will_save = bool(self._settings.save_replays) and own_rank() in witnesses
        finding = self._observer.replay.diagnose(
            micro_batch, micro_batch in self._observer.bad_losses(), will_save
        )
        own = _testify_about(finding.gradients, seen.scale)
        own.culprit, own.reason = finding.culprit, finding.reason
        heard = dict(zip(witnesses, share_from(witnesses, own), strict=True))
        culprits = {rank: testimony.culprit for rank, testimony in heard.items() if testimony.culprit}
        if not incident.tensors and any(testimony.tensors for testimony in heard.values()):
            _take_tensors(incident, list(heard.values()))
            incident.counts_from = "replay"
        if not culprits:
            incident.origin_reason = heard[witnesses[0]].reason
            return
        rank, culprit = min(culprits.items(), key=lambda item: item[1].from_peer)
        if not culprit.from_peer:
            # Expert and tensor parallelism hand a fault on through activations.
            handed = [other for other, cause in culprits.items() if cause.from_peer]
            incident.ranks = [other for other in incident.ranks if other not in handed]
            incident.rank_count -= len(handed)
        if culprit.stored and self._adapter.stage == 3 and (owners := self._owners_of_bad(culprit.stored)):
            rank, culprit.detail = owners[0], f"{culprit.detail} in the shard of {name_ranks(owners)}"
        detail = f"{culprit.detail} ({Path(culprit.source).name})" if culprit.source else culprit.detail
        module = culprit.module or None if culprit.phase == "loss" else culprit.module
        incident.origin = Origin(
            phase=culprit.phase, module=module, rank=rank, micro_batch=micro_batch, detail=detail
        )
        incident.samples = culprit.samples or []

    def _owners_of_bad(self, name: str) -> list[int]:
        """ZeRO-3 gathers one rank's bad shard to all."""
        weights = dict(self._adapter.engine.module.named_parameters()).get(name)
        return ranks_where(weights is not None and not is_finite(local_part(weights)))

    def _save(self, incident: Incident, seen: Observation, micro_batch: int) -> None:
        saver = incident.ranks[0]
        path = None
        if own_rank() == saver and self._run_dir is not None:
            with never_failing("saving the micro-batch"):
                path = self._observer.replay.save(
                    self._run_dir, seen.step, micro_batch, micro_batch in self._observer.bad_losses()
                )
        incident.replay_file = share_from([saver], str(path) if path else None)[0]

    def _names(self) -> dict[int, str]:
        watch = self._observer.watch
        return {id(parameter): name for name, parameter in zip(watch.names, watch.parameters, strict=True)}

    def _count_in_reduced(self, incident: Incident, wanted: list[tuple[str, int]], scale: float) -> None:
        """Each rank counts in its own slice. A name is listed once, under the first rank that had it bad."""
        blamed = dict(wanted[::-1])
        names = list(dict.fromkeys(name for name, _ in wanted))[:MOST_TENSORS]
        if not names:
            return
        counts = torch.zeros(len(names), 4, dtype=torch.float64)
        with never_failing("reading the reduced gradient"):
            known = self._names()
            for parameter, piece in self._adapter.optimizer.named_reduced():
                if known.get(id(parameter)) in names:
                    stats = tensor_stats(piece)
                    row = [stats.nan, stats.inf, stats.finite_absmax, full_size(parameter)]
                    counts[names.index(known[id(parameter)])] = counts.new_tensor(row)
        table = gather_rows(counts.to(group_device())).cpu()
        largest = table.amax(dim=0).tolist()
        totals = table.sum(dim=0).tolist() if self._adapter.optimizer.partitioned else largest
        reports = [
            TensorReport(
                name=name,
                rank=blamed[name],
                nan=int(nan),
                inf=int(inf),
                numel=int(size),
                finite_absmax=top / scale,
            )
            for name, (nan, inf, _, _), (_, _, top, size) in zip(names, totals, largest, strict=True)
        ]
        incident.tensors, incident.counts_from = _worst_first(reports), "reduced gradient"


def _largest_contributors(seen: Observation) -> list[int]:
    largest = max(filter(math.isfinite, seen.survey.absmax), default=0.0)
    return [rank for rank, value in enumerate(seen.survey.absmax) if value >= largest / 16]
