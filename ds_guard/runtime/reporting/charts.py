"""Adds the guard's counts to DeepSpeed's own monitor: TensorBoard, W&B, Comet or CSV."""

from __future__ import annotations

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.policy import Policy


class MonitorCharts(Callback):
    """For rank 0, which alone has a monitor."""

    def __init__(self, adapter: EngineAdapter, policy: Policy) -> None:
        self._adapter = adapter
        self._policy = policy

    def after_update(self, step: Step) -> None:
        counts = self._policy.counts
        values = {
            "ds_guard/skipped_steps": self._adapter.engine.skipped_steps,
            "ds_guard/consecutive_bad_steps": self._policy.consecutive,
            "ds_guard/incidents": sum(counts.values()) - counts.get("overflow", 0),
            "ds_guard/overflows": counts.get("overflow", 0),
            "ds_guard/loss_scale": step.status.scale,
            "ds_guard/grad_absmax": step.status.largest_finite_absmax / step.scale,
        }
        self._adapter.write_to_monitor(values)
