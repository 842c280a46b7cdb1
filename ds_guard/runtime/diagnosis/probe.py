"""Tests whether the weights have been damaged, by giving them an earlier micro-batch again."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.diagnosis.held import HeldCall, held_calls
from ds_guard.runtime.diagnosis.live import LiveReplay
from ds_guard.runtime.diagnosis.rerun import call_again, outermost
from ds_guard.runtime.tensors.samples import estimate_worsening, sample_rows
from ds_guard.runtime.tensors.trees import own_loss_path


class WeightsProbe(Callback):
    """Holds one micro-batch of a step with an ordinary loss. A healthy step costs it no operation."""

    def __init__(self, adapter: EngineAdapter, replay: LiveReplay) -> None:
        self._adapter, self._replay = adapter, replay
        self.step = -math.inf
        """The one that the micro-batch is from."""
        self._calls: list[HeldCall] = []
        self._loss: Tensor | None = None
        self._passes, self._scale = 1, 1.0
        self._offered: Step | None = None

    def hold(self, step: Step) -> None:
        """Take this step's last micro-batch, if the step turns out healthy."""
        self._offered = step

    def after_update(self, step: Step) -> None:
        offered, self._offered = self._offered, None
        if offered is not step or step.incident is not None or not step.passes:
            return
        calls, _ = held_calls(step.passes[-1])
        self._calls = [replace(call, gradients={}, oversized_gradients={}) for call in calls]
        self.step, self._loss = step.number, step.passes[-1].loss
        self._passes, self._scale = len(step.passes), step.scale

    def after_weights_loaded(self) -> None:
        self.step, self._calls = -math.inf, []

    def after_rollback(self, to_step: int) -> None:
        self.after_weights_loaded()

    def measure(self) -> float | None:
        """Return by how much that step's loss would be higher now, or None. All ranks must call it."""
        ranks = self._adapter.ranks
        if self._replay.standing_refusal or ranks.ranks_where(not self._calls or self._loss is None):
            return None
        own = self._replay.without_trace(self._calls, self._worsening)
        rows = ranks.gather(torch.tensor([own is not None, own or 0.0], dtype=torch.float32)).tolist()
        known = [math.inf if math.isnan(value) else value for is_known, value in rows if is_known]
        return self._passes * sum(known) / len(known) if known else None

    def _worsening(self, calls: list[HeldCall]) -> float | None:
        assert self._loss is not None
        loss, parts, own_losses = float(self._loss), [], []
        for call in calls:
            outputs = call_again(self._adapter.engine.module, call, self._adapter.device)
            if (path := own_loss_path(outputs)) is not None and path in call.output_ranges:
                own_losses.append((float(call.output_ranges[path][0]), float(outputs[path].detach())))
                continue
            for path, output in outermost(
                {p: outputs[p] for p in call.gradient_samples if p in outputs}
            ).items():
                before, now = call.output_samples[path], sample_rows(output, len(call.output_ranges))
                gradient = call.gradient_samples[path].float() / self._scale
                if now is not None and now.shape == before.shape and gradient.any():
                    share = now.numel() / output.numel()
                    parts.append(estimate_worsening(before, now, gradient, share, loss))
        if own_losses and (before_all := sum(before for before, _ in own_losses)):
            # The pass's loss is the model's own, times the factor that accumulation gives it.
            parts.append(sum(now - before for before, now in own_losses) * abs(loss / before_all))
        return sum(parts) if parts and loss else None
