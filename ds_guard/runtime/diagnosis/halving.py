"""Finds the one row behind a fault that shows in all rows or in none, by replaying parts of the batch."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Sequence
from dataclasses import replace

from torch import Tensor

from ds_guard.runtime.data.rows import main_input, row_inputs
from ds_guard.runtime.diagnosis.held import HeldCall
from ds_guard.runtime.tensors.copies import map_tensors
from ds_guard.runtime.tensors.trees import named_tensors

Search = Generator[list[int], bool, list[int] | None]
"""Yields the rows to put in the batch, and is told whether the fault came again."""


def search(count: int) -> Search:
    """Returns the row, no row if it takes several together, or None if each half has its own."""
    halves = list(range(count // 2)), list(range(count // 2, count))
    first_fails = yield _filled(halves[0], halves[0], count)
    second_fails = yield _filled(halves[1], halves[1], count)
    if first_fails == second_fails:
        return None if first_fails else []
    suspects, clean = halves if first_fails else halves[::-1]
    while len(suspects) > 1:
        half = suspects[: len(suspects) // 2]
        suspects = half if (yield _filled(half, clean, count)) else suspects[len(half) :]
    return suspects if (yield _filled(suspects, clean, count)) else []


def _filled(kept: list[int], others: list[int], count: int) -> list[int]:
    """The batch keeps its shape, and a kept row its place and thereby its dropout."""
    filling, stays = itertools.cycle(others), set(kept)
    return [row if row in stays else next(filling) for row in range(count)]


def exchangeable_rows(calls: Sequence[HeldCall]) -> int:
    """0 where some input has no row for each example, since a mismatch can end a GPU's process."""
    if len(calls) != 1 or not (inputs := row_inputs(calls[0].args, calls[0].kwargs)):
        return 0
    count, tensors = (
        len(main_input(inputs)),
        named_tensors((calls[0].args, calls[0].kwargs), enter_objects=True),
    )
    return count if all(len(tensor) in (1, count) for _, tensor in tensors if tensor.ndim) else 0


def with_rows(call: HeldCall, rows: list[int]) -> HeldCall:
    def exchanged(tensor: Tensor) -> Tensor:
        if not tensor.ndim or len(tensor) != len(rows):
            return tensor
        return tensor.detach()[rows].requires_grad_(tensor.requires_grad)

    args, kwargs, gradients, ranges = map_tensors(
        exchanged, (call.args, call.kwargs, call.gradients, call.oversized_gradients)
    )
    return replace(
        call, args=args, kwargs=kwargs, gradients=gradients, oversized_gradients=ranges, output_ranges={}
    )
