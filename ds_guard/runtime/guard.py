"""The guard of one engine: lists its callbacks, and decides each step together with the other ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import ConfigError, NonFiniteError
from ds_guard.events.incident import Action, Findings, Incident, TensorReport
from ds_guard.runtime.adapters.engine import EngineAdapter, config_of
from ds_guard.runtime.adapters.seam import Seam
from ds_guard.runtime.attempt.plan import current_plan
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.checks.base import Looks
from ds_guard.runtime.checks.disk_space import DiskSpace
from ds_guard.runtime.checks.listing import step_checks
from ds_guard.runtime.collectives import group_members, own_rank
from ds_guard.runtime.data import samplers
from ds_guard.runtime.diagnosis.buffer_faults import BufferCheck
from ds_guard.runtime.diagnosis.examples import ExampleFinder
from ds_guard.runtime.diagnosis.held import InputHolder
from ds_guard.runtime.diagnosis.investigation import Investigator
from ds_guard.runtime.diagnosis.live import LiveReplay
from ds_guard.runtime.diagnosis.origin import OriginFinder
from ds_guard.runtime.diagnosis.outside import OutsideValues
from ds_guard.runtime.diagnosis.probe import WeightsProbe
from ds_guard.runtime.diagnosis.real_pass import RealPassTracer
from ds_guard.runtime.metrics.streaks import MetricStreaks
from ds_guard.runtime.observation.activations import ActivationSampler
from ds_guard.runtime.observation.buffers import BufferKeeper
from ds_guard.runtime.observation.gradient_sources import watch_gradients
from ds_guard.runtime.observation.inputs import InputSanitizer
from ds_guard.runtime.observation.kernels import kernel_for
from ds_guard.runtime.observation.ranges import RangeWarning
from ds_guard.runtime.observation.stages import StageBorders
from ds_guard.runtime.observation.totals import LossReader, ReducedGradientReader
from ds_guard.runtime.policy import Policy, StepFacts, StepVerdict
from ds_guard.runtime.recovery.bad_data import BadDataAllowance
from ds_guard.runtime.recovery.divergence import DivergenceWatch
from ds_guard.runtime.recovery.marks import CheckpointMarks
from ds_guard.runtime.recovery.quarantine import Quarantine
from ds_guard.runtime.recovery.rollback import Rollback
from ds_guard.runtime.reporting.charts import MonitorCharts
from ds_guard.runtime.reporting.hints import Precision
from ds_guard.runtime.reporting.incidents import build_incident, report_incident
from ds_guard.runtime.reporting.progress import ProgressReporter
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.saves.refusal import SaveCheck
from ds_guard.runtime.saves.state import CheckpointState
from ds_guard.runtime.saves.training import Training, TrainingOfEngine
from ds_guard.runtime.settings import reconcile
from ds_guard.runtime.status import gather_status
from ds_guard.runtime.supervision.callbacks import supervision_callbacks

MAX_INCIDENTS = 100
_engine_numbers = itertools.count()


def guard_of(engine: Any) -> Guard | None:
    # Not getattr: the engine passes unknown names on to the model.
    guard: Guard | None = vars(engine).get("ds_guard")
    return guard if guard is not None and guard.is_attached else None


class Guard:
    """Found at `engine.ds_guard`, where `initialize`, `attach` and `install` put it.

    `deferred=True` takes the accelerator's kernel on any device, and False the CPU's. The attributes that
    docs/reference.md does not name are for ds_guard's own integrations.
    """

    def __init__(self, engine: Any, settings: GuardConfig, deferred: bool | None = None) -> None:
        self._adapter = adapter = EngineAdapter(engine)
        self.settings, run_dir, conflict = reconcile(settings, adapter.ranks)
        self.incidents: list[Incident] = []
        """The most recent ones, oldest first, the same on every rank."""
        # Engines on process groups of their own may share a run directory.
        leader = adapter.ranks.leader
        self.recorder = Recorder(run_dir, next(_engine_numbers) + 1000 * leader, leader, engine.global_steps)
        if conflict:
            self.recorder.stop("config", str(conflict))
            raise conflict
        if (plan := current_plan()) and plan.quarantine:
            self.settings = self.settings.model_copy(update={"quarantine": True})
        self._policy = Policy(self.settings, adapter.unsafe_to_skip)
        self._training = TrainingOfEngine(adapter)
        self._metrics = MetricStreaks(self.settings, self.recorder)
        self._seam = Seam(adapter)
        self.patches = self._seam.patches
        """An integration adds its own wraps, which then end with the guard."""
        self._kernel = kernel_for(adapter.device, deferred)
        self._seam.open(self._make_callbacks(), self._update)
        self._announce()

    def _make_recovery(self, replay: LiveReplay) -> list[Callback | None]:
        """Return the remedies, in the order in which they are tried. Raises ConfigError on all ranks."""
        adapter, settings, policy, recorder = self._adapter, self.settings, self._policy, self.recorder
        probe = WeightsProbe(adapter, replay)
        self._watch = watch = DivergenceWatch(settings, policy, probe, adapter, recorder)
        rollback = (
            Rollback(adapter, settings, policy, watch) if settings.on_divergence == "rollback" else None
        )
        samplers.exclusions.clear()  # an earlier engine's quarantine is not this one's
        try:
            if rollback:
                recorder.warn(rollback.describe_or_refuse())
            self._quarantine = (
                Quarantine(adapter, settings, policy, recorder) if settings.quarantine else None
            )
        except ConfigError as error:
            recorder.stop("config", str(error))
            raise
        marks = CheckpointMarks(self._training, watch, adapter.ranks, recorder)
        return [watch, probe, self._quarantine, BadDataAllowance(settings, policy), rollback, marks]

    def _make_callbacks(self) -> list[Callback]:
        """They are called in this order. One that is None is not needed by this engine."""
        adapter, settings, recorder, policy = self._adapter, self.settings, self.recorder, self._policy
        engine, passes, threshold = adapter.engine, self._seam.passes, settings.range_warning
        kernel, buffers = self._kernel, BufferKeeper(engine.module, settings)
        replay = LiveReplay(adapter, settings, buffers)
        recovery = self._make_recovery(replay)
        self._gradients = gradients = watch_gradients(adapter, passes, kernel)
        self.progress = ProgressReporter(adapter, settings, policy, recorder, gradients.names)
        self.save_check = SaveCheck(engine.module, settings, recorder, adapter.ranks, engine)
        examples, tracer = ExampleFinder(adapter, settings, recorder), RealPassTracer(adapter, passes)
        activations = ActivationSampler(adapter) if threshold and adapter.computes_in_fp16 else None
        origins = OriginFinder(
            adapter, settings, replay, tracer, recorder.run_dir, examples, self._is_quarantining
        )
        self._investigator = Investigator(adapter, settings, gradients.names, origins, examples)
        self.outside_values = OutsideValues()
        looks = Looks(adapter)
        self.disk_space = DiskSpace(adapter, recorder, looks, lambda: self.progress.total_steps)
        holds_inputs = (settings.diagnose or settings.save_replays) and not adapter.is_pipeline
        callbacks = [
            *supervision_callbacks(adapter, self._training, recorder.run_dir),
            buffers,
            InputSanitizer(engine, settings, kernel) if settings.sanitize_inputs else None,
            InputHolder(adapter, settings.max_held_bytes, settings.on_divergence != "off")
            if holds_inputs
            else None,
            replay if replay.keeps_healthy_batch else None,
            examples,
            self.outside_values,
            *recovery,
            activations,
            StageBorders(engine) if adapter.is_pipeline else None,
            gradients,
            LossReader(adapter),
            ReducedGradientReader(adapter, kernel, gradients.parameters),
            BufferCheck(adapter, buffers, replay, kernel),
            tracer,
            *step_checks(adapter, recorder, looks),
            self.disk_space,
            self.progress,
            MonitorCharts(adapter, policy) if own_rank() == 0 and adapter.has_monitor else None,
            RangeWarning(adapter, threshold, recorder, gradients.names, activations) if threshold else None,
            self.save_check,
            recorder,
        ]
        needed = [callback for callback in callbacks if callback is not None]
        return [*needed, CheckpointState(adapter, self._training, recorder, policy, self.save_check, needed)]

    @property
    def training(self) -> Training:
        return self._training()

    def _is_quarantining(self) -> bool:
        return self._quarantine is not None and self._quarantine.has_room

    @property
    def healthy_until(self) -> int | None:
        """While the run has diverged, or may have: the last step whose weights were healthy."""
        return self._watch.healthy_until

    @property
    def has_high_loss(self) -> bool:
        """Whether the loss has been high for some steps, and the data are not known to be the cause."""
        return self._watch.has_tested_rise

    @property
    def is_attached(self) -> bool:
        """False once the engine has been destroyed."""
        return self._seam.is_open

    def detach(self) -> None:
        """Leave the engine as it was without the guard."""
        self._seam.close()

    def gradient_stats(self) -> list[TensorReport]:
        """This rank's local gradients in the last healthy step, largest first, loss scale divided out."""
        return self._gradients.last_healthy_reports()

    def check_metrics(self, metrics: Mapping[str, Any] | None, group: Any = None) -> dict[str, float]:
        """Record non-finite metrics, apply the policy to them, and return them.

        Local, unless given a process group. A metric counts toward `max_consecutive`, or raises, only when
        no rank has a finite value for it. Absent and None entries are no error.
        """
        self.progress.record_evaluation(metrics)
        fault = self._metrics.check(metrics, group)
        if fault is None:
            return {}
        if set([own_rank()] if group is None else group_members(group)).issuperset(
            self._adapter.ranks.members
        ):
            self._remember(fault.incident)
        if fault.error:
            raise fault.error
        return fault.values

    def _announce(self) -> None:
        adapter, recorder = self._adapter, self.recorder
        settings = self.settings.model_dump(mode="json", exclude={"run_dir"})
        config = config_of(adapter.engine)
        recorder.start(adapter.describe(), adapter.ranks.size, config, settings, self.progress.total_steps)
        if adapter.unsafe_to_skip and self.settings.on_nonfinite == "skip":
            recorder.warn(
                f"a bad step will raise, because it cannot be skipped safely: {adapter.unsafe_to_skip}"
            )
        if self.settings.save_replays and recorder.run_dir is None:
            recorder.warn("save_replays does nothing without a run_dir")

    def _update(self, step: Step, take_step: Callable[[], None]) -> NonFiniteError | None:
        """One optimizer step, from top to bottom."""
        adapter, policy, seam = self._adapter, self._policy, self._seam
        seam.notify("before_update", step)
        self._compare_with_other_ranks(step)
        verdict, findings = policy.judge(facts := self._facts(step)), None
        for callback in seam.listeners("judge"):
            verdict = callback.judge(step, verdict)
        if verdict.kind:
            findings = self._investigator.investigate(step, verdict)
            verdict = self._with_remedies(step, verdict, findings)

        # Where a skip of ours is unsafe, a routine overflow is left to DeepSpeed.
        if verdict.skip and (verdict.stop or not adapter.unsafe_to_skip):
            adapter.skip_step(take_step, step.status.bad_gradients)
        else:
            step.applied = adapter.apply_step(take_step, step.status.overflow_scan_would_pass)
        if not step.applied and findings is None:
            verdict = policy.revise_as_bad(facts)
            findings = self._investigator.after_deepspeed_skipped(step, verdict)
            verdict = self._with_remedies(step, verdict, findings)

        self.recorder.step = step.number
        step.incident = incident = self._build_incident(findings, verdict, step.applied) if findings else None
        seam.notify("after_update", step)
        if incident is None:
            return None
        for callback in seam.listeners("recover"):
            callback.recover(incident)
        if incident.rolled_back_to is not None:
            seam.notify("after_rollback", incident.rolled_back_to)
        self._remember(incident)
        return report_incident(incident, verdict.stop, self.settings, self.recorder)

    def _with_remedies(self, step: Step, verdict: StepVerdict, findings: Findings) -> StepVerdict:
        for callback in self._seam.listeners("remedy"):
            verdict = callback.remedy(step, verdict, findings)
        return verdict

    def _build_incident(self, findings: Findings, verdict: StepVerdict, applied: bool) -> Incident:
        adapter, scale = self._adapter, self._adapter.scale
        is_scaled = adapter.computes_in_fp16 and scale.in_use and scale.reaches_loss
        precision = Precision(adapter.computes_in_fp16, is_scaled, scale.dynamic)
        consecutive = self._policy.consecutive if verdict.counted else 0
        return build_incident(findings, verdict, self._action(verdict, applied), consecutive, precision)

    def _compare_with_other_ranks(self, step: Step) -> None:
        adapter = self._adapter
        step.status = status = gather_status(
            step.reading, step.host_copies, adapter.ranks, adapter.device, self._kernel.reads_are_free
        )
        for callback in self._seam.listeners("examine"):
            callback.examine(step)
        step.scale = (status.scale if adapter.scale.reaches_loss else 1.0) or 1.0
        if status.reads_reduced:
            step.grad_norm = (
                math.hypot(*status.reduced_norms) / math.sqrt(adapter.gradient_copies) / step.scale
            )

    def _facts(self, step: Step) -> StepFacts:
        status, scale = step.status, self._adapter.scale
        bad_gradients = status.bad_gradients
        loss_came_first = not set(status.loss_ranks).isdisjoint(status.gradient_ranks or status.reduced_ranks)
        searching = bad_gradients and scale.dynamic and self._adapter.computes_in_fp16 and not loss_came_first
        return StepFacts(
            bad_gradients=bad_gradients,
            bad_loss=bool(status.loss_ranks),
            no_finite_loss=status.no_finite_loss,
            scale_can_help=searching and status.lowest_scale > scale.minimum,
            scale_collapsed=bad_gradients and scale.collapsed,
            bad_buffers=step.buffer_fault is not None,
            bad_inputs=bool(status.masking_ranks),
            unmasked_inputs=bool(status.harmful_input_ranks),
            masked_share=status.masked_tokens / (status.supervised_tokens or math.inf),
            loss=status.mean_loss(),
            grad_norm=step.grad_norm,
            number=step.number,
        )

    def _action(self, verdict: StepVerdict, applied: bool) -> Action:
        if verdict.stop or verdict.rolled_back_to is not None:
            return "raised" if verdict.stop else "rolled-back"
        # DeepSpeed calls a step skipped although ZenFlow has made a part of its update.
        if not applied and not self._adapter.updates_during_backward:
            return "skipped"
        return "masked" if verdict.kind == "input" and self.settings.on_nonfinite != "warn" else "applied"

    def _remember(self, incident: Incident) -> None:
        self.incidents.append(incident)
        del self.incidents[:-MAX_INCIDENTS]
