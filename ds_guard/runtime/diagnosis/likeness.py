"""Tells which of some examples a row is, though it has been padded, masked or made noisy."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_FARTHEST = 0.4


def distance(row: Tensor, example: Tensor) -> float:
    """From 0 where the row is the example, padded on either side, to 1 where they have nothing in common."""
    if (
        row.ndim != example.ndim
        or not example.numel()
        or row.is_floating_point() != example.is_floating_point()
    ):
        return 1.0
    if any(own > size for own, size in zip(example.shape, row.shape, strict=True)):
        return 1.0
    row, example = row.cpu(), example.cpu()
    ends = (
        row[tuple(slice(size) for size in example.shape)],
        row[tuple(slice(-size, None) for size in example.shape)],
    )
    return min(_difference(end, example) for end in ends)


def _difference(one: Tensor, other: Tensor) -> float:
    if not one.is_floating_point():
        return float((one != other).double().mean())
    one, other = one.double(), other.double()
    is_same = (one == other) | (one.isnan() & other.isnan())
    relative = ((one - other).abs() / (one.abs() + other.abs())).nan_to_num(1.0)
    return float(torch.where(is_same, 0.0, relative).mean())


def nearest(row: Tensor, examples: Sequence[Tensor | None]) -> int | None:
    """None unless one of them is near, and much nearer than the rest."""
    distances = [1.0 if example is None else distance(row, example) for example in examples]
    least, second, *_ = *sorted(distances), 1.0, 1.0
    return distances.index(least) if least < min(_FARTHEST, second / 2) else None
