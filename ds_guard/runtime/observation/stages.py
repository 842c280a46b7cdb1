"""Tells whether a pipeline stage made its fault or was handed it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ds_guard.runtime.callbacks import Callback, ForwardCall, Step
from ds_guard.runtime.tensors.stats import absmax
from ds_guard.runtime.tensors.trees import tensors_in


class StageBorders(Callback):
    """Looks at the activations and gradients that cross a stage's borders, without a host sync."""

    def __init__(self, engine: Any) -> None:
        self._is_first = bool(engine.is_first_stage())
        self._is_last = bool(engine.is_last_stage())
        self._bad: dict[str, Tensor] = {}

    def after_forward(self, call: ForwardCall) -> None:
        if not call.outputs:
            return
        for tensor in () if self._is_first else tensors_in(call.args):
            if tensor.requires_grad:
                self._note("input", tensor)
        if not self._is_last:
            for tensor in call.outputs.values():
                self._note("output", tensor)
            call.listeners.append(lambda _pass, _path, gradient: self._note("gradient", gradient))

    def before_update(self, step: Step) -> None:
        bad, self._bad = self._bad, {}
        inherited = bad.get("input")
        if "gradient" in bad:
            from_later_stage = bad["gradient"] & ~bad["output"]
            inherited = from_later_stage if inherited is None else inherited | from_later_stage
        step.reading.inherited = 0.0 if inherited is None else inherited

    def _note(self, border: str, tensor: Tensor) -> None:
        self._bad[border] = ~absmax(tensor).isfinite() | self._bad.get(border, False)
