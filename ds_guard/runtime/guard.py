"""The guard of one engine: observes a step, judges it, then applies or skips it on every rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import NonFiniteError
from ds_guard.events.incident import Incident, TensorReport
from ds_guard.events.writer import resolve_run_dir
from ds_guard.runtime.adapters.engine import EngineAdapter, config_of
from ds_guard.runtime.adapters.patching import wrap_method
from ds_guard.runtime.collectives import group_size, never_failing, own_rank
from ds_guard.runtime.diagnosis.investigation import Investigator
from ds_guard.runtime.metrics.streaks import MetricWatch
from ds_guard.runtime.observation.gradients import full_size
from ds_guard.runtime.observation.observer import Observation, Observer
from ds_guard.runtime.policy import Policy, StepFacts, Verdict
from ds_guard.runtime.reporting.hints import Precision, hint_for
from ds_guard.runtime.reporting.progress import ProgressReporter
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import full_report
from ds_guard.runtime.saves.checkpoints import SaveGuard

MOST_INCIDENTS = 100
_engine_numbers = itertools.count()


def guard_of(engine: Any) -> Guard | None:
    # Not getattr: the engine passes unknown names on to the model.
    guard: Guard | None = vars(engine).get("ds_guard")
    return guard


class Guard:
    """Found at `engine.ds_guard`. Made by `initialize`, `attach` and `install`, not by hand."""

    def __init__(self, engine: Any, settings: GuardConfig, deferred: bool | None = None) -> None:
        self.settings = settings
        self.incidents: list[Incident] = []
        """The most recent ones, oldest first, the same on every rank."""
        self._adapter = adapter = EngineAdapter(engine)
        self._recorder = Recorder(resolve_run_dir(settings.run_dir), next(_engine_numbers))
        self._recorder.step = engine.global_steps
        self._policy = Policy(settings, adapter.unsafe_to_skip)
        self._observer = Observer(
            adapter, settings, adapter.device.type != "cpu" if deferred is None else deferred
        )
        self._investigator = Investigator(adapter, self._observer, settings, self._recorder.run_dir)
        self._progress = ProgressReporter(
            adapter, settings, self._policy, self._recorder, self._observer.watch.names
        )
        SaveGuard(engine, settings, self._policy, self._recorder)
        self._metrics = MetricWatch(settings, self._recorder)
        self._last_healthy: Observation | None = None
        self._inside_public_step = False
        self._pending_error: NonFiniteError | None = None

        adapter.wrap_optimizer_step(self._around_optimizer_step)
        wrap_method(engine, "train_batch" if adapter.is_pipeline else "step", self._raising_afterwards)
        wrap_method(engine, "destroy", self._around_destroy)
        self._announce()

    def gradient_stats(self) -> list[TensorReport]:
        """This rank's local gradients in the last healthy step, largest first, loss scale divided out."""
        seen, watch, rank = self._last_healthy, self._observer.watch, own_rank()
        if seen is None:
            return []
        return [
            TensorReport(
                name=watch.names[index],
                rank=rank,
                nan=0,
                inf=0,
                numel=full_size(watch.parameters[index]),
                finite_absmax=absmax / seen.scale,
            )
            for index, absmax in sorted(seen.gradients.absmax.items(), key=lambda item: -item[1])
        ]

    def check_metrics(self, metrics: Mapping[str, Any] | None, group: Any = None) -> dict[str, float]:
        """Record non-finite metrics, apply the policy to them, and return them.

        Local, unless given a process group. A metric counts toward `max_consecutive`, or raises, only when
        no rank has a finite value for it. Absent and None entries are no error.
        """
        fault = self._metrics.check(metrics, group)
        if fault is None:
            return {}
        if (1 if group is None else group_size(group)) == group_size():
            self._remember(fault.incident)
        if fault.error:
            raise fault.error
        return fault.values

    def _announce(self) -> None:
        adapter, recorder = self._adapter, self._recorder
        settings = self.settings.model_dump(mode="json", exclude={"run_dir"})
        recorder.start(adapter.describe(), config_of(adapter.engine), settings, self._progress.total_steps)
        if adapter.unsafe_to_skip and self.settings.on_nonfinite == "skip":
            recorder.warn(
                f"a bad step will raise, because it cannot be skipped safely: {adapter.unsafe_to_skip}"
            )
        if self.settings.save_replays and recorder.run_dir is None:
            recorder.warn("save_replays does nothing without a run_dir")

    def _raising_afterwards(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Lets DeepSpeed finish its bookkeeping first, so that the engine stays usable."""
        self._inside_public_step = True
        try:
            result = step(*args, **kwargs)
        finally:
            self._inside_public_step = False
        self._raise_pending()
        return result

    def _raise_pending(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error is not None:
            raise error

    def _around_optimizer_step(self, take_step: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._recorder.resume()
        try:
            self._guard_step(self._observer.observe(), lambda: take_step(*args, **kwargs))
        finally:
            self._observer.end_step()
        if not self._inside_public_step:
            self._raise_pending()

    def _guard_step(self, seen: Observation, take_step: Callable[[], None]) -> None:
        facts = self._facts(seen)
        verdict = self._policy.judge(facts)
        incident = self._investigator.investigate(seen, verdict) if verdict.kind else None
        if verdict.skip:
            self._adapter.skip_step(take_step, seen.bad_gradients)
            applied = False
        else:
            applied = self._adapter.apply_step(take_step)
        if not applied and incident is None:
            verdict = self._policy.revise_as_bad(facts)
            incident = self._investigator.after_deepspeed_skipped(seen, verdict)

        self._recorder.step = seen.step
        if incident is None:
            self._last_healthy = seen
        else:
            self._restore_buffers(applied)
        with never_failing("reporting progress"):
            self._progress.report(seen)
        if incident is not None:
            self._conclude(incident, verdict, applied)

    def _facts(self, seen: Observation) -> StepFacts:
        survey, scale = seen.survey, self._adapter.scale
        bad_gradients = seen.bad_gradients
        loss_came_first = not set(survey.loss_ranks).isdisjoint(survey.gradient_ranks)
        searching = bad_gradients and scale.dynamic and self._adapter.computes_in_fp16 and not loss_came_first
        return StepFacts(
            bad_gradients=bad_gradients,
            bad_loss=bool(survey.loss_ranks),
            no_finite_loss=survey.no_finite_loss,
            scale_can_help=searching and survey.lowest_scale > scale.minimum,
            scale_collapsed=bad_gradients and scale.collapsed,
            bad_inputs=bool(survey.input_ranks),
            unmasked_inputs=bool(survey.unmasked_ranks),
            masked_share=survey.masked_tokens / (survey.supervised_tokens or math.inf),
            loss=survey.mean_loss(),
            grad_norm=seen.grad_norm,
        )

    def _restore_buffers(self, applied: bool) -> None:
        if self.settings.on_nonfinite != "warn":
            with never_failing("restoring buffers"):
                buffers = self._observer.buffers
                buffers.restore_poisoned() if applied else buffers.restore()

    def _conclude(self, incident: Incident, verdict: Verdict, applied: bool) -> None:
        adapter, settings = self._adapter, self.settings
        observes_only = settings.on_nonfinite == "warn"
        if not verdict.stop:
            masked = incident.kind == "input" and not observes_only
            incident.action = "skipped" if not applied else "masked" if masked else "applied"
        incident.consecutive = self._policy.consecutive if verdict.counted else 0
        scaled = adapter.computes_in_fp16 and adapter.scale.in_use and adapter.scale.reaches_loss
        incident.hint = hint_for(incident, Precision(adapter.computes_in_fp16, scaled, adapter.scale.dynamic))
        self._remember(incident)
        limit = None if observes_only else settings.max_consecutive
        self._recorder.incident(incident, limit, verdict.stop)
        if verdict.stop:
            self._recorder.stop("nonfinite", f"step {incident.step}: {verdict.stop}")
            self._pending_error = NonFiniteError(
                full_report(incident, limit, verdict.stop), incident.step, incident
            )

    def _remember(self, incident: Incident) -> None:
        self.incidents.append(incident)
        del self.incidents[:-MOST_INCIDENTS]

    def _around_destroy(self, destroy: Callable[[], None], /) -> None:
        self._observer.remove_hooks()
        self._recorder.close()
        destroy()
