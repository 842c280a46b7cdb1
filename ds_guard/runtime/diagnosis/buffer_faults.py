"""Finds a persistent buffer that a step has made non-finite, though its loss and gradients are finite."""

from __future__ import annotations

from torch import Tensor

from ds_guard.events.incident import Findings
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.diagnosis.held import HeldCall, held_calls
from ds_guard.runtime.diagnosis.live import LiveReplay
from ds_guard.runtime.diagnosis.rerun import call_again
from ds_guard.runtime.diagnosis.tensor_reports import MAX_REPORTING_RANKS, RankFaultReport, take_tensors
from ds_guard.runtime.diagnosis.tracer import Culprit, Tracer, damage_of
from ds_guard.runtime.observation.buffers import BufferKeeper
from ds_guard.runtime.observation.kernels import FusedKernel
from ds_guard.runtime.reporting.recorder import MAX_LISTED_RANKS
from ds_guard.runtime.reporting.wording import name_ranks
from ds_guard.runtime.tensors.stats import is_finite, tensor_stats


class BufferCheck(Callback):
    """A replay tells an overflow from an inf that is written on purpose. Without one, only NaN counts."""

    def __init__(
        self, adapter: EngineAdapter, buffers: BufferKeeper, replay: LiveReplay, kernel: FusedKernel
    ) -> None:
        self._adapter, self._buffers, self._replay, self._kernel = adapter, buffers, replay, kernel
        self._by_design: set[str] = set()

    def before_update(self, step: Step) -> None:
        if pairs := self._pairs():
            before, now = (self._kernel.absmax_each(side) for side in zip(*pairs.values(), strict=True))
            step.reading.spoilt_buffers = (before.isfinite() & ~now.isfinite()).sum()

    def examine(self, step: Step) -> None:
        status, ranks = step.status, self._adapter.ranks
        # A step that is bad anyway has its buffers put back.
        if not status.buffer_ranks or status.bad_gradients or status.loss_ranks or status.masking_ranks:
            return
        spoilt = {
            name: now
            for name, (before, now) in self._pairs().items()
            if is_finite(before) and not is_finite(now)
        }
        stats = {name: tensor_stats(now) for name, now in spoilt.items()}
        calls = [call for backward in step.passes for call in held_calls(backward)[0]]
        traced = None
        if not (self._replay.standing_refusal or ranks.ranks_where(not calls)):
            traced = self._replay.without_trace(calls, lambda calls: self._trace(calls, list(spoilt)))
        culprits = traced or {}
        faulty = {name: one for name, one in stats.items() if culprits.get(name, one.nan)}
        self._by_design |= spoilt.keys() - faulty.keys()
        own = RankFaultReport.of(faulty, 1.0)
        own.culprit = next(filter(None, culprits.values()), None)
        if not (sources := ranks.ranks_where(bool(faulty))):
            return
        reports = ranks.share_from(sources[:MAX_REPORTING_RANKS], own)
        step.buffer_fault = findings = Findings(
            step=step.number,
            kind="buffer",
            ranks=sources[:MAX_LISTED_RANKS],
            rank_count=len(sources),
            loss=status.mean_loss(),
        )
        take_tensors(findings, reports)
        findings.origin = reports[0].culprit.as_origin(sources[0]) if reports[0].culprit else None
        findings.summary = f"the buffer {findings.tensors[0].name} became non-finite on {name_ranks(sources)}"

    def _pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {
            name: pair for name, pair in self._buffers.before_and_now().items() if name not in self._by_design
        }

    def _trace(self, calls: list[HeldCall], names: list[str]) -> dict[str, Culprit | None]:
        """Return, for each buffer that goes bad again, what computed its value; None if that was written."""
        model = self._adapter.engine.module
        tracer = Tracer(model)
        with tracer.following_modules():
            for call in calls:
                call_again(model, call, self._adapter.device, tracer)
        found: dict[str, Culprit | None] = {}
        for name, (_, now) in self._buffers.before_and_now().items():
            if name in names and not is_finite(now):
                # Batch norm and fused operations write without returning, so they leave no trail.
                unseen = Culprit(
                    0, "forward", name.rpartition(".")[0], damage_of(now).non_finite, f"{name} overflowed"
                )
                found[name] = None if tracer.was_written(now) else tracer.blame(now) or unseen
        return found
