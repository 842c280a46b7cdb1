"""The last batches that this process drew from each tracked loader, with their examples' indices."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.diagnosis.rows import main_input, row_inputs
from ds_guard.runtime.tensors.trees import named_tensors

_MOST_LOADERS = 8
_LARGEST_COPIED = 2**22
_serials = itertools.count()
_tracked: list[Batches] = []


@dataclass(eq=False)
class Batch:
    """As the loader gave it."""

    source: Batches
    tensors: dict[str, Tensor]
    indices: Sequence[int] | None
    first_place: int | None = None
    """In a stream."""
    items: Any = None
    """The batch itself, if it holds no tensor, as one of prompts does."""
    serial: int = field(default_factory=lambda: next(_serials))
    collation: Any = None
    """What its examples gave when they were read again, once a fault has called for that."""

    @property
    def size(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())

    @property
    def rows(self) -> int:
        inputs = row_inputs([self.tensors], {})
        return len(main_input(inputs)) if inputs else 0


class Batches:
    """Of one loader, which is known by its dataset and its samplers."""

    def __init__(self, dataset: Any, size: int | None = None, samplers: Sequence[Any] = ()) -> None:
        self.dataset, self.samplers = dataset, samplers
        self.size = size
        """None for a stream."""
        self.recent: deque[Batch] = deque()
        self.kept = 4
        """Loops draw a whole step's batches at once, and some more ahead."""
        self.max_bytes = 2**28
        self.healthy: Batch | None = None
        self.drawn_since_forward = 0
        self.is_drawn_ahead = False
        self.is_trained_on = False
        self.is_shared = False
        """Whether the ranks split one dataset, so that an index means the same to all."""
        self.tokenizer: Any = None
        self.original_index: Callable[[int, Tensor | None], int | None] | None = None
        """For a dataset that a trainer made of the user's: from its index and an example's tokens."""
        self.collate_again: Callable[[Sequence[int]], list[Any]] | None = None
        """For a collator of the user's own: the examples together, in reverse, and then each alone."""

    def add(self, batch: Any, indices: Sequence[int] | None, first_place: int | None = None) -> None:
        tensors = {name: _to_keep(one) for name, one in named_tensors(batch, enter_objects=True)}
        self.recent.append(Batch(self, tensors, indices, first_place, None if tensors else batch))
        self.drawn_since_forward += 1
        room = min(self.kept, max(2, self.max_bytes // max(self.recent[-1].size, 1)))
        while len(self.recent) > room:
            self.recent.popleft()


def _to_keep(tensor: Tensor) -> Tensor:
    """Each tensor from a worker holds a file open, and a process may have only so many."""
    is_from_worker = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_shared()
    return tensor.clone() if is_from_worker and tensor.nbytes <= _LARGEST_COPIED else tensor


def all_tracked() -> list[Batches]:
    return _tracked


def batches_of(dataset: Any, samplers: Sequence[Any] = ()) -> Batches | None:
    same_data = (batches for batches in _tracked if batches.dataset is dataset)
    own = set(map(id, samplers))
    return next((one for one in same_data if not own or not own.isdisjoint(map(id, one.samplers))), None)


def start_tracking(dataset: Any, size: int | None = None, samplers: Sequence[Any] = ()) -> Batches:
    if (batches := batches_of(dataset, samplers)) is None:
        _tracked[:] = [*_tracked[1 - _MOST_LOADERS :], batches := Batches(dataset, size, samplers)]
    return batches


def forget_all() -> None:
    _tracked.clear()
