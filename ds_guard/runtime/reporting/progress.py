"""Writes a run's progress events."""

from __future__ import annotations

import functools
import re
import statistics
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.models import EvaluationEvent, ProgressEvent
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.attempt.plan import learning_rate_factor
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.reporting.memory import memory_use
from ds_guard.runtime.reporting.metric_values import read_metrics
from ds_guard.runtime.reporting.recorder import Recorder

_MAX_LAYERS = 128
_TIMED_STEPS = 9
_EVALUATION_LOSS = re.compile(r"(eval|val|validation)[_/](.+_)?loss")
_NUMBERED_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.)")


def layer_of(parameter_name: str) -> str:
    """`model.layers.7` for anything inside that layer; otherwise the module that owns the parameter."""
    numbered = _NUMBERED_LAYER.match(parameter_name)
    return numbered.group() if numbered else parameter_name.rpartition(".")[0] or parameter_name


class ProgressReporter(Callback):
    """Writes an event every few steps, and keeps the latest for the end of the run."""

    def __init__(
        self,
        adapter: EngineAdapter,
        settings: GuardConfig,
        policy: Policy,
        recorder: Recorder,
        names: Sequence[str],
    ) -> None:
        # The recorder holds on to this until the process ends, and the engine must be free to go before.
        self._adapter: EngineAdapter = weakref.proxy(adapter)
        self._device = adapter.device
        self._settings = settings
        self._policy = policy
        self._recorder = recorder
        self._layers: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._layers.setdefault(layer_of(name), []).append(index)
        self._learning_rate_factor = learning_rate_factor()
        self._steps_seen = 0
        self._next_layers = 0
        self._last_step_at: float | None = None
        self._durations: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._checks_written = 0
        self.total_steps = settings.total_steps or adapter.planned_steps()

    def record_evaluation(self, metrics: Mapping[str, Any] | None) -> None:
        """Record the evaluation loss among these metrics, if any. Of several, the shortest name wins."""
        if not self._recorder.writes_events:
            return
        with never_failing("recording the evaluation loss"):
            losses = read_metrics(
                {k: v for k, v in (metrics or {}).items() if _EVALUATION_LOSS.fullmatch(str(k))}
            )
            if losses:
                name = min(losses, key=len)
                self._recorder.write(EvaluationEvent(step=self._recorder.step, name=name, loss=losses[name]))

    def after_update(self, step: Step) -> None:
        if not self._recorder.writes_events:
            return
        now, before = time.monotonic(), self._last_step_at
        self._last_step_at = now
        if before is not None:
            self._durations.append(now - before)
        rate, status = self._adapter.learning_rate(), step.status
        # Most are never written, so the event itself is not built yet.
        make_event = functools.partial(
            ProgressEvent,
            time=time.time(),
            step=step.number,
            total_steps=self.total_steps,
            loss=status.mean_loss(self._settings.finite_mean),
            grad_norm=step.grad_norm,
            loss_scale=status.scale if self._adapter.scale.in_use else None,
            learning_rate=rate and rate * self._learning_rate_factor,
            skipped_steps=self._adapter.engine.skipped_steps,
            consecutive=self._policy.consecutive,
            absmax=status.largest_finite_absmax / step.scale,
        )
        self._steps_seen += 1
        due = step.number % self._settings.progress_every == 0 or step.number == self.total_steps
        if not (due or self._steps_seen == 1):
            self._recorder.unwritten_progress = lambda: self._completed(make_event())
            return
        event = self._completed(make_event())
        if self._steps_seen >= self._next_layers:
            event.layers = self._absmax_by_layer(step)
            # Ever sparser, so that a million steps add a few thousand of these at most.
            self._next_layers = self._steps_seen + self._steps_seen // 500
        self._recorder.unwritten_progress = None
        self._recorder.write(event)

    def _completed(self, event: ProgressEvent) -> ProgressEvent:
        """Add what is worked out only for an event that is written."""
        event.memory = memory_use(self._device)
        # The median leaves out the pauses for evaluations and saves.
        event.step_seconds = round(statistics.median_low(self._durations), 6) if self._durations else None
        if len(checked := self._recorder.checked) > self._checks_written:
            event.checked, self._checks_written = sorted(checked), len(checked)
        return event

    def _absmax_by_layer(self, step: Step) -> dict[str, float]:
        absmax, layers = step.gradients.absmax, {}
        for layer, indices in self._layers.items():
            if values := [absmax[index] for index in indices if index in absmax]:
                layers[layer] = float(f"{max(values) / step.scale:.3g}")
            if len(layers) == _MAX_LAYERS:
                break
        return layers
