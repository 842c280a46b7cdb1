"""Tells whether a pipeline stage made its fault or was handed it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.tensors.stats import absmax
from ds_guard.runtime.tensors.trees import tensors_in


class StageBorders:
    """Looks at the activations and gradients that cross a stage's borders, without a host sync."""

    def __init__(self, engine: Any) -> None:
        self._is_first = bool(engine.is_first_stage())
        self._is_last = bool(engine.is_last_stage())
        self._bad: dict[str, Tensor] = {}
        self.handle = engine.module.register_forward_hook(self._after_forward)

    def _after_forward(self, _module: Any, inputs: Any, outputs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        for tensor in () if self._is_first else tensors_in(inputs):
            if tensor.requires_grad:
                self._note("input", tensor)
        for tensor in () if self._is_last else tensors_in(outputs):
            if tensor.requires_grad:
                self._note("output", tensor)
                tensor.register_hook(lambda gradient: self._note("gradient", gradient))

    def _note(self, border: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._bad[border] = ~absmax(tensor).isfinite() | self._bad.get(border, False)

    def take_inherited(self) -> float | Tensor:
        bad, self._bad = self._bad, {}
        inherited = bad.get("input")
        if "gradient" in bad and "output" in bad:
            from_later_stage = bad["gradient"] & ~bad["output"]
            inherited = from_later_stage if inherited is None else inherited | from_later_stage
        return 0.0 if inherited is None else inherited
