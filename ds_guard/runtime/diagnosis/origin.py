"""Finds where a fault in the forward or backward pass arose: by a replay, or else in a later real pass."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.incident import Findings, Kind, NoOrigin
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.optimizers import local_part
from ds_guard.runtime.attempt.plan import current_plan
from ds_guard.runtime.callbacks import BackwardPass, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.data.rows import MAX_SAMPLES, Rows
from ds_guard.runtime.diagnosis.examples import ExampleFinder, examples_of
from ds_guard.runtime.diagnosis.live import LiveReplay, has_bad_loss
from ds_guard.runtime.diagnosis.outside import outside_culprit
from ds_guard.runtime.diagnosis.real_pass import RealPassTracer
from ds_guard.runtime.diagnosis.rerun import Reason
from ds_guard.runtime.diagnosis.tensor_reports import MAX_REPORTING_RANKS, RankFaultReport, take_tensors
from ds_guard.runtime.diagnosis.tracer import Culprit, damage_of
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.policy import StepVerdict
from ds_guard.runtime.reporting.rate_limit import RateLimit
from ds_guard.runtime.reporting.wording import name_ranks
from ds_guard.runtime.tensors.stats import is_finite

_RATE_LIMITED = Reason("diagnosis is rate-limited; see the earlier incidents", NoOrigin.RATE_LIMITED)


class OriginFinder:
    """Gives an incident its origin. All ranks call it, and branch alike, so that their collectives match."""

    def __init__(
        self,
        adapter: EngineAdapter,
        settings: GuardConfig,
        replay: LiveReplay,
        tracer: RealPassTracer,
        run_dir: Path | None,
        examples: ExampleFinder,
        wants_every_origin: Callable[[], bool],
    ) -> None:
        self._examples = examples
        self._wants_every_origin = wants_every_origin
        self._adapter = adapter
        self._settings = settings
        self._replay = replay
        self._tracer = tracer
        self._run_dir = run_dir
        self._replays = {kind: RateLimit(burst=5, refill_steps=100) for kind in ("gradient", "loss")}
        self._rows = Rows()
        self._is_in_model = False
        self._has_trusted_tokens = False
        self._last_bad_step: dict[Kind, int] = {}

    def explain(
        self, findings: Findings, step: Step, verdict: StepVerdict, micro_batch: int, fixed: Collection[str]
    ) -> None:
        """Sets `origin` or `origin_reason`, and saves the micro-batch if asked to."""
        if verdict.kind == "overflow":
            findings.origin_reason = "routine overflows are not diagnosed"
            return
        backward = next((one for one in step.passes if one.micro_batch == micro_batch), None)
        reason = self._why_no_replay(step.number, verdict)
        if reason is None:
            reason = self._ask_replay(findings, step, backward, micro_batch, fixed)
            if findings.origin and self._replay.keeps_healthy_batch:
                self._compare_with_healthy_batch(findings)
        if findings.origin is None and self._tracer.is_tracing:
            self._ask_tracer(findings, backward, micro_batch)
        if findings.origin is None and reason is not None:
            findings.origin_reason, findings.no_origin = reason.text, reason.kind
            is_limited = reason.kind is NoOrigin.RATE_LIMITED
            wants_tracing = self._settings.diagnose and not is_limited and not verdict.stop
            if wants_tracing and (steps := self._tracer.start(step.number)):
                findings.origin_reason += f"; for {steps} steps the real passes are traced, should it repeat"
        self._save(findings, step, backward)

    def _why_no_replay(self, step: int, verdict: StepVerdict) -> Reason | None:
        assert verdict.kind is not None
        if not self._settings.diagnose:
            return Reason("diagnose is off")
        if refusal := self._replay.standing_refusal:
            return Reason(refusal)
        continues_streak = self._last_bad_step.get(verdict.kind) == step - 1
        self._last_bad_step[verdict.kind] = step
        is_granted = verdict.stop or self._wants_every_origin()
        is_granted = is_granted or (not continues_streak and self._replays[verdict.kind].take(step))
        return None if is_granted else _RATE_LIMITED

    def _ask_replay(
        self,
        findings: Findings,
        step: Step,
        backward: BackwardPass | None,
        micro_batch: int,
        fixed: Collection[str],
    ) -> Reason | None:
        """Set the origin from a replay, or return why it found none."""
        will_save = bool(self._settings.save_replays) and own_rank() in findings.ranks[:MAX_REPORTING_RANKS]
        finding = self._replay.diagnose(backward, fixed, will_save)
        own = RankFaultReport.of(finding.gradients, step.scale)
        own.culprit, own.reason = finding.culprit, finding.reason
        reports = self._take_origin(findings, own, micro_batch, backward, can_replay=True)
        if not findings.tensors and any(report.tensors for report in reports):
            take_tensors(findings, reports)
            findings.counts_from = "replay"
        return reports[0].reason

    def _ask_tracer(self, findings: Findings, backward: BackwardPass | None, micro_batch: int) -> None:
        own = RankFaultReport()
        with never_failing("tracing real passes"):
            # A pipeline stage has no loss of its own to show for a pass.
            has_no_finite_loss = self._adapter.is_pipeline and findings.kind == "loss"
            if backward is not None:
                own.culprit = self._tracer.find_culprit(
                    backward, has_bad_loss(backward) or has_no_finite_loss
                )
        self._take_origin(findings, own, micro_batch, backward, can_replay=False)

    def _take_origin(
        self,
        findings: Findings,
        own: RankFaultReport,
        micro_batch: int,
        backward: BackwardPass | None,
        can_replay: bool,
    ) -> list[RankFaultReport]:
        if own.culprit is None or own.culprit.phase == "loss":
            with never_failing("looking at what went into the loss"):
                own.culprit = outside_culprit(backward) or own.culprit
                if own.culprit and own.culprit.value is None and backward and backward.loss is not None:
                    own.culprit.value = damage_of(backward.loss.detach()).non_finite
        sources = findings.ranks[:MAX_REPORTING_RANKS]
        reports = self._adapter.ranks.share_from(sources, own)
        culprits = {rank: one.culprit for rank, one in zip(sources, reports, strict=True) if one.culprit}
        if not culprits:
            return reports
        rank, culprit = min(culprits.items(), key=lambda item: item[1].from_peer)
        if not culprit.from_peer:
            # Expert and tensor parallelism hand a fault on through activations.
            handed = [other for other, cause in culprits.items() if cause.from_peer]
            findings.ranks = [other for other in findings.ranks if other not in handed]
            findings.rank_count -= len(handed)
        if culprit.stored and self._adapter.stage == 3 and (owners := self._owners_of_bad(culprit.stored)):
            rank, culprit.detail = owners[0], f"{culprit.detail} in the shard of {name_ranks(owners)}"
        findings.origin = culprit.as_origin(rank, micro_batch)
        self._rows = Rows(culprit.samples or [])
        self._is_in_model = culprit.phase in ("forward", "backward") or bool(culprit.source)
        findings.samples = list(self._rows)
        blamed = [other for other, cause in culprits.items() if _may_be_in_data(cause)]
        if blamed:
            self._name_examples(findings, blamed, own.culprit, backward, can_replay and self._is_in_model)
        elif culprit.stored:
            findings.is_data_fault = False
        return reports

    def _name_examples(
        self,
        findings: Findings,
        blamed: list[int],
        own: Culprit | None,
        backward: BackwardPass | None,
        can_replay: bool,
    ) -> None:
        rows = Rows(own.samples or []) if own else Rows()
        found = self._examples.find(blamed, backward, rows)
        unclear = {
            row.rank for row in found if row.example and not (row.is_singled_out or row.example.holds_nan)
        }
        if unclear and can_replay:
            behind = self._replay.rows_behind(backward, own if own_rank() in unclear else None)
            if changed := self._adapter.ranks.ranks_where(behind is not None):
                again = self._examples.find(changed, backward if behind else None, Rows(behind or []))
                found = [*(row for row in found if row.rank not in changed), *again]
        findings.examples = examples_of(found)

    def _compare_with_healthy_batch(self, findings: Findings) -> None:
        assert findings.origin is not None
        holds_nan = bool(findings.examples) and all(example.holds_nan for example in findings.examples)
        if findings.origin.phase == "input" or (findings.origin.phase == "loss" and holds_nan):
            findings.is_data_fault = True
        elif findings.is_data_fault is None and self._is_in_model:
            fails = self._replay.healthy_batch_fails_too()
            findings.is_data_fault = self._other_data_passed(findings) or None if fails is None else not fails

    def _other_data_passed(self, findings: Findings) -> bool:
        """Whether this step itself shows that other data pass. Before a healthy step, nothing else can."""
        assert findings.origin is not None
        rows, plan = self._rows, current_plan()
        if plan and plan.quarantine:
            return True  # an earlier attempt has shown it, and this one may have resumed among those data
        if (findings.origin.micro_batch or 1) > 1 or 0 < len(rows) < min(rows.total, MAX_SAMPLES):
            return True
        # The tokens before the fault passed. But so they would if it struck every row at that length.
        is_first, self._has_trusted_tokens = not self._has_trusted_tokens, True
        return is_first and findings.rank_count == len(rows) == 1 and any(rows.positions.values())

    def _owners_of_bad(self, name: str) -> list[int]:
        """Return the ranks whose own shard of a weight is non-finite. ZeRO-3 gathers it to all."""
        weights = dict(self._adapter.engine.module.named_parameters()).get(name)
        return self._adapter.ranks.ranks_where(weights is not None and not is_finite(local_part(weights)))

    def _save(self, findings: Findings, step: Step, backward: BackwardPass | None) -> None:
        saver, path = findings.ranks[0], None
        if own_rank() == saver and self._settings.save_replays and self._run_dir and backward:
            with never_failing("saving the micro-batch"):
                path = self._replay.save(self._run_dir, step.number, backward)
        findings.replay_file = self._adapter.ranks.share_from([saver], str(path) if path else None)[0]


def _may_be_in_data(culprit: Culprit) -> bool:
    return not (culprit.stored or culprit.from_peer)
