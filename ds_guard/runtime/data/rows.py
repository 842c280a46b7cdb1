"""Maps a tensor's non-finite values back to rows of the batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.tensors.trees import named_tensors

MAX_SAMPLES = 64
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "hidden_states")


class Rows(list[int]):
    """Rows of a micro-batch, with the first bad token of those whose tensor shows its tokens."""

    def __init__(
        self, rows: Iterable[int] = (), positions: dict[int, int] | None = None, total: int = 0
    ) -> None:
        super().__init__(rows)
        self.positions = positions or getattr(rows, "positions", {})
        self.total = total or getattr(rows, "total", 0)
        """Of the micro-batch, or 0 if that is not known."""

    @classmethod
    def of_tokens(cls, is_bad: Tensor) -> Rows:
        """From a flag for each row and token."""
        rows, firsts = is_bad.any(dim=1).nonzero().flatten().tolist(), is_bad.byte().argmax(dim=1).tolist()
        return cls(rows[:MAX_SAMPLES], {row: firsts[row] for row in rows[:MAX_SAMPLES]}, len(is_bad))


def row_inputs(args: Any, kwargs: Any) -> dict[str, Tensor]:
    """The inputs that have a row for each example, the main one first."""
    inputs = [(name, t) for name, t in named_tensors((args, kwargs), enter_objects=True) if t.ndim]
    inputs.sort(key=lambda named: not named[0].endswith(_MAIN_INPUTS))
    return {name: tensor for name, tensor in inputs if tensor.size(0) == inputs[0][1].size(0)}


def main_input(inputs: dict[str, Tensor]) -> Tensor:
    return next(iter(inputs.values()))


@dataclass(frozen=True)
class BatchLayout:
    """The leading sizes of a call's main input."""

    rows: int = 0
    tokens: int = 0
    is_sequence: bool = False
    """Whether the second size counts tokens, and not features or channels."""

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> BatchLayout:
        if not (inputs := row_inputs(args, kwargs)):
            return cls()
        main = main_input(inputs)
        is_sequence = main.ndim == (3 if main.is_floating_point() else 2)
        return cls(main.shape[0], main.shape[1] if main.ndim > 1 else 0, is_sequence)

    def bad_rows(self, tensor: Tensor) -> Rows | None:
        """None where the shape does not show the batch."""
        dimension = self._batch_dimension(tensor)
        if dimension is None:
            return None
        # A -inf beside worse values is a mask as a rule, and every row has those.
        bad = tensor.isnan() | tensor.isposinf()
        if not bad.any():
            bad = tensor.isneginf()
        bad = bad.movedim(dimension, 0)
        if len(bad) != self.rows:
            bad = bad.unflatten(0, (self.rows, -1))
        # Attention puts its heads before the tokens, and a causal shift drops one token.
        axes = (2, 1) if bad.ndim == 4 and bad.shape[2] == self.tokens else (1,)
        axis = next((at for at in axes if at < bad.ndim and self.tokens - bad.shape[at] in (0, 1)), None)
        if self.is_sequence and axis is not None:
            return Rows.of_tokens(bad.movedim(axis, 1).reshape(self.rows, bad.shape[axis], -1).any(dim=2))
        return Rows(
            bad.reshape(self.rows, -1).any(dim=1).nonzero().flatten().tolist()[:MAX_SAMPLES], total=self.rows
        )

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
