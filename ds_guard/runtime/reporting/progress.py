"""Reports on steps that need no investigation: progress events, DeepSpeed's monitor, range warnings."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.models import ProgressEvent
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.observation.activations import FP16_MAX, SQUARE_LIMIT, RangeAlarm
from ds_guard.runtime.observation.observer import Observation
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.supervision import plan as supervised

_MOST_LAYERS = 128
_NUMBERED_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.)")


def layer_of(parameter_name: str) -> str:
    """`model.layers.7` for anything inside that layer; otherwise the module that owns the parameter."""
    numbered = _NUMBERED_LAYER.match(parameter_name)
    return numbered.group() if numbered else parameter_name.rpartition(".")[0] or parameter_name


class ProgressReporter:
    def __init__(
        self,
        adapter: EngineAdapter,
        settings: GuardConfig,
        policy: Policy,
        recorder: Recorder,
        names: Sequence[str],
    ) -> None:
        self._adapter = adapter
        self._settings = settings
        self._policy = policy
        self._recorder = recorder
        self._names = names
        self._layers = [layer_of(name) for name in names]
        self._rank = own_rank()
        self._alarm = RangeAlarm(settings.range_warning) if settings.range_warning else None
        self._steps_seen = 0
        self._next_layers = 0
        self.total_steps = settings.total_steps or adapter.planned_steps()

    def report(self, seen: Observation) -> None:
        largest = max(filter(math.isfinite, seen.survey.absmax), default=0.0)
        if self._recorder.writes_events:
            self._write_progress(seen, largest / seen.scale)
        if self._rank == 0 and self._adapter.has_monitor:
            self._write_to_monitor(seen, largest / seen.scale)
        if self._alarm and not seen.bad_gradients:
            self._check_ranges(self._alarm, seen, largest)

    def _write_progress(self, seen: Observation, absmax: float) -> None:
        rate = self._adapter.learning_rate()
        event = ProgressEvent(
            step=seen.step,
            total_steps=self.total_steps,
            loss=seen.survey.mean_loss(self._settings.finite_mean),
            grad_norm=seen.grad_norm,
            loss_scale=seen.survey.scale if self._adapter.scale.in_use else None,
            learning_rate=rate and rate * supervised.learning_rate_factor(),
            skipped_steps=self._adapter.engine.skipped_steps,
            consecutive=self._policy.consecutive,
            absmax=absmax,
        )
        self._steps_seen += 1
        due = seen.step % self._settings.progress_every == 0 or seen.step == self.total_steps
        if not (due or self._steps_seen == 1):
            self._recorder.unwritten_progress = event
            return
        if self._steps_seen >= self._next_layers:
            event.layers = self._absmax_by_layer(seen)
            # Ever sparser, so that a million steps add a few thousand of these at most.
            self._next_layers = self._steps_seen + self._steps_seen // 500
        self._recorder.unwritten_progress = None
        self._recorder.write(event)

    def _absmax_by_layer(self, seen: Observation) -> dict[str, float]:
        layers: dict[str, float] = {}
        for index, value in sorted(seen.gradients.absmax.items()):
            layer = self._layers[index]
            if layer in layers or len(layers) < _MOST_LAYERS:
                layers[layer] = max(layers.get(layer, 0.0), float(f"{value / seen.scale:.3g}"))
        return layers

    def _write_to_monitor(self, seen: Observation, absmax: float) -> None:
        counts = self._policy.counts
        values = {
            "ds_guard/skipped_steps": self._adapter.engine.skipped_steps,
            "ds_guard/consecutive_bad_steps": self._policy.consecutive,
            "ds_guard/incidents": sum(counts.values()) - counts.get("overflow", 0),
            "ds_guard/overflows": counts.get("overflow", 0),
            "ds_guard/loss_scale": seen.survey.scale,
            "ds_guard/grad_absmax": absmax,
        }
        self._adapter.write_to_monitor(values)

    def _check_ranges(self, alarm: RangeAlarm, seen: Observation, largest: float) -> None:
        """Only the rank that is nearest to a limit speaks."""
        survey, messages = seen.survey, []
        limit, limit_name, divisor = self._gradient_limit(seen)
        if largest / divisor >= alarm.threshold * limit and survey.absmax.index(largest) == self._rank:
            index = max(seen.gradients.absmax, key=seen.gradients.absmax.__getitem__)
            messages.append(
                alarm.message(f"the gradient of {self._names[index]}", largest / divisor, limit, limit_name)
            )
        activation = max(survey.activation_absmax)
        if seen.largest_activation and survey.activation_absmax.index(activation) == self._rank:
            messages.append(
                alarm.message(
                    f"the output of {seen.largest_activation}", activation, FP16_MAX, "fp16's limit"
                )
            )
        for message in filter(None, messages):
            self._recorder.notice("range", f"{message} on rank {self._rank}", [self._rank])

    def _gradient_limit(self, seen: Observation) -> tuple[float, str, float]:
        scale = self._adapter.scale
        if not self._adapter.computes_in_fp16:
            return SQUARE_LIMIT, "what fp32 can square, as Adam and the norm do", 1.0
        if scale.dynamic and scale.reaches_loss:
            # A dynamic scale keeps gradients near the limit on purpose, until it has no room left.
            return FP16_MAX, "fp16's limit at the lowest loss scale", seen.scale / scale.minimum
        return FP16_MAX, "fp16's limit", 1.0
