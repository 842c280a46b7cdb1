"""Remembers what the model was given in a few steps, as checksums."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ds_guard.runtime.callbacks import Callback, ForwardCall
from ds_guard.runtime.checks.base import Looks
from ds_guard.runtime.checks.checksums import digest, is_readable, lane_sums, read_sums
from ds_guard.runtime.data.batches import Batches, all_tracked
from ds_guard.runtime.tensors.trees import named_tensors

FIRST_STEPS = 10
_MOST_CALLS = 64
_MOST_TENSORS = 16


def training_loader() -> Batches | None:
    """Return the tracked training loader that was drawn from last. An earlier stage's may still be there."""
    loaders = (one for one in all_tracked() if one.is_trained_on and one.recent)
    return max(loaders, key=lambda one: one.recent[-1].serial, default=None)


class BatchChecksums(Callback):
    """Sums the inputs of each training call on their device. Steps are numbered as `Looks` counts them."""

    def __init__(self, looks: Looks) -> None:
        self._looks = looks
        self.wanted = set(range(1, FIRST_STEPS + 1))
        self._calls: dict[int, list[list[Tensor]]] = {}

    def before_forward(self, call: ForwardCall) -> None:
        if (step := self._looks.steps + 1) not in self.wanted or not torch.is_grad_enabled():
            return
        calls = self._calls.setdefault(step, [])
        if len(calls) < _MOST_CALLS:
            named = named_tensors((call.args, call.kwargs), enter_objects=True)
            tensors = itertools.islice((one for _, one in named if is_readable(one)), _MOST_TENSORS)
            if sums := [lane_sums(tensor) for tensor in tensors]:
                calls.append(sums)

    def of_step(self, step: int) -> list[int]:
        """Return a checksum for each of a step's calls that was given tensors. It reads from the device."""
        calls = self._calls.get(step, [])
        return [digest(list(read_sums(dict(enumerate(sums))).values())) for sums in calls]
