"""Tests whether the weights have been damaged, by giving them earlier micro-batches again."""

from __future__ import annotations

import functools
import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.data.rows import main_input, row_inputs
from ds_guard.runtime.diagnosis.held import HeldCall, held_calls
from ds_guard.runtime.diagnosis.live import LiveReplay
from ds_guard.runtime.diagnosis.rerun import call_again, outermost
from ds_guard.runtime.tensors.samples import estimate_worsening, sample_rows, squared_change_and_size
from ds_guard.runtime.tensors.trees import own_loss_path

# Damaged weights get a single example right by chance, so tiny batches are held from several steps.
_ENOUGH_ROWS, _MOST_STEPS = 16, 8


class Answer(NamedTuple):
    """How today's weights answer one step's micro-batch, beside how they did. A mean over the ranks."""

    step: int
    worsening: float
    """By how much that step's loss would be higher. 0 for an outside loss that is no cross-entropy."""
    squared_change: float
    squared_size: float
    """Of the outputs. Both are 0 where the model gives its own loss."""


class _Held(NamedTuple):
    step: int
    calls: list[HeldCall]
    loss: Tensor | None
    passes: int
    scale: float


class WeightsProbe(Callback):
    """Holds the last micro-batch of the steps that it is given."""

    def __init__(self, adapter: EngineAdapter, replay: LiveReplay) -> None:
        self._adapter, self._replay = adapter, replay
        self._held: deque[_Held] = deque(maxlen=_MOST_STEPS)
        self._offered: Step | None = None

    @property
    def is_empty(self) -> bool:
        return not self._held

    def hold(self, step: Step) -> None:
        """Take this step's last micro-batch, if the step turns out healthy."""
        self._offered = step

    def after_update(self, step: Step) -> None:
        offered, self._offered = self._offered, None
        if offered is not step or step.incident is not None or not step.passes:
            return
        calls = [
            replace(call, gradients={}, oversized_gradients={}) for call in held_calls(step.passes[-1])[0]
        ]
        self._held.append(_Held(step.number, calls, step.passes[-1].loss, len(step.passes), step.scale))
        while len(self._held) > math.ceil(_ENOUGH_ROWS / (_rows(calls) * self._adapter.ranks.size)):
            self._held.popleft()

    def after_weights_loaded(self) -> None:
        self._held.clear()

    def after_rollback(self, to_step: int) -> None:
        self._held.clear()

    def measure(self) -> list[Answer]:
        """Return an answer for each step that can be tested, the newest first. All ranks must call it."""
        ranks = self._adapter.ranks
        if self._replay.standing_refusal:
            return []
        usable = [one for one in reversed(self._held) if one.calls and one.loss is not None]
        count = min(number for (number,) in ranks.gather_numbers([len(usable)]).values())
        answers = []
        for held in usable[:count]:
            own = self._replay.without_trace(held.calls, functools.partial(self._answer, held))
            row = torch.tensor([own is not None, *(own or (0.0, 0.0, 0.0))], dtype=torch.float32)
            table = ranks.gather(row).cpu().nan_to_num(math.inf, math.inf, -math.inf)
            step = min(number for (number,) in ranks.gather_numbers([held.step]).values())
            if known := int(table[:, 0].sum()):
                answers.append(Answer(step, *(table[:, 1:].double().sum(0) / known).tolist()))
        return answers

    def _answer(self, held: _Held, calls: list[HeldCall]) -> tuple[float, float, float] | None:
        assert held.loss is not None
        loss, parts, own_losses = float(held.loss), list[tuple[float, float, float]](), []
        for call in calls:
            outputs = call_again(self._adapter.engine.module, call, self._adapter.device)
            path = own_loss_path(outputs)
            if path is not None and (path in call.gradient_samples or not call.gradient_samples):
                own_losses.append((float(call.output_ranges[path][0]), float(outputs[path].detach())))
                continue
            for path, output in outermost(
                {one: outputs[one] for one in call.gradient_samples if one in outputs}
            ).items():
                before, now = call.output_samples[path], sample_rows(output)
                if now is not None and now.shape == before.shape:
                    gradient, share = (
                        call.gradient_samples[path].float() / held.scale,
                        now.numel() / output.numel(),
                    )
                    worsening = held.passes * estimate_worsening(before, now, gradient, share)
                    parts.append((worsening, *squared_change_and_size(before, now)))
        if own_losses:
            # The pass's loss is the model's own, times the factor that accumulation gives it.
            then, now_in_all = map(sum, zip(*own_losses, strict=True))
            parts.append(((now_in_all - then) * (held.passes * abs(loss / then) if then else 1), 0.0, 0.0))
        worsening, change, size = map(sum, zip((0.0, 0.0, 0.0), *parts, strict=True))
        return (worsening, change, size) if parts else None


def _rows(calls: list[HeldCall]) -> int:
    """Return how many examples a micro-batch has, or tokens. Where that is unknown, it counts as enough."""
    if not (inputs := row_inputs(calls[0].args, calls[0].kwargs) if calls else {}):
        return _ENOUGH_ROWS
    main = main_input(inputs)
    return max(1, len(main) if main.is_floating_point() else main.numel())
