"""Maps a tensor's non-finite values back to rows of the batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.tensors.trees import named_tensors

MAX_SAMPLES = 64
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "hidden_states")


@dataclass(frozen=True)
class BatchLayout:
    """The leading sizes of a call's main input."""

    rows: int = 0
    tokens: int = 0

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> BatchLayout:
        inputs = [(name, t) for name, t in named_tensors((args, kwargs), enter_objects=True) if t.ndim]
        if not inputs:
            return cls()
        _, main = min(inputs, key=lambda named: not named[0].endswith(_MAIN_INPUTS))
        return cls(main.shape[0], main.shape[1] if main.ndim > 1 else 0)

    def bad_rows(self, tensor: Tensor) -> list[int] | None:
        """None where the shape does not show the batch."""
        dimension = self._batch_dimension(tensor)
        if dimension is None:
            return None
        # A -inf beside worse values is a mask as a rule, and every row has those.
        bad = tensor.isnan() | tensor.isposinf()
        if not bad.any():
            bad = tensor.isneginf()
        by_row = bad.movedim(dimension, 0).reshape(self.rows, -1).any(dim=1)
        return by_row.nonzero().flatten().tolist()[:MAX_SAMPLES]

    def extremes_by_row(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Minima and maxima, left on the device. One pair for all where the shape does not show the batch."""
        dimension = self._batch_dimension(tensor)
        others = [axis for axis in range(tensor.ndim) if axis != dimension]
        low, high = (tensor.amin(others), tensor.amax(others)) if others else (tensor.clone(),) * 2
        if dimension is None or len(high) == self.rows:
            return low, high
        return low.view(self.rows, -1).amin(1), high.view(self.rows, -1).amax(1)

    def _batch_dimension(self, tensor: Tensor) -> int | None:
        if not (self.rows and tensor.ndim and tensor.numel()) or tensor.layout is not torch.strided:
            return None
        if not tensor.is_floating_point():
            return None
        first = tensor.shape[0]
        if first == self.rows:
            return 0
        if tensor.ndim >= 3 and tensor.shape[:2] == (self.tokens, self.rows):
            return 1
        # Rows flattened with their tokens (less one after a causal shift), or with attention heads.
        flattened = first in (self.rows * self.tokens, self.rows * (self.tokens - 1))
        return 0 if flattened or (tensor.ndim == 3 and first % self.rows == 0) else None
