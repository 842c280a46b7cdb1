"""The last batches that this process drew from each tracked dataset, with their examples' indices."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from ds_guard.runtime.tensors.trees import named_tensors

_MOST_DATASETS = 8
_MOST_BYTES = 2**30
_serials = itertools.count()
_tracked: list[Batches] = []


@dataclass(eq=False)
class Batch:
    """The tensors are the loader's own, not copies."""

    source: Batches
    tensors: dict[str, Tensor]
    indices: Sequence[int] | None
    first_place: int | None = None
    """In a stream."""
    items: Any = None
    """The batch itself, if it holds no tensor, as one of prompts does."""
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def size(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())


class Batches:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        is_sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        self.size = len(dataset) if is_sized else None
        self.recent: deque[Batch] = deque()
        self.kept = 4
        """Loops draw a whole step's batches at once, and some more ahead."""
        self.drawn_since_forward = 0
        self.is_drawn_ahead = False
        self.tokenizer: Any = None
        self.original_index: Callable[[int, Tensor | None], int | None] | None = None
        """For a dataset that a trainer made of the user's: from its index and an example's tokens."""

    def add(self, batch: Any, indices: Sequence[int] | None, first_place: int | None = None) -> None:
        tensors = dict(named_tensors(batch, enter_objects=True))
        self.recent.append(Batch(self, tensors, indices, first_place, None if tensors else batch))
        self.drawn_since_forward += 1
        room = min(self.kept, max(2, _MOST_BYTES // max(self.recent[-1].size, 1)))
        while len(self.recent) > room:
            self.recent.popleft()

    def add_from_stream(self, batch: Any, first_place: int) -> None:
        self.add(batch, None, first_place)


def all_tracked() -> list[Batches]:
    return _tracked


def batches_of(dataset: Any) -> Batches | None:
    return next((batches for batches in _tracked if batches.dataset is dataset), None)


def start_tracking(dataset: Any) -> Batches:
    if (batches := batches_of(dataset)) is None:
        _tracked[:] = [*_tracked[1 - _MOST_DATASETS :], batches := Batches(dataset)]
    return batches


def forget_all() -> None:
    _tracked.clear()
