"""The last batches that this process drew from each tracked loader, with their examples' indices."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.data.rows import main_input, row_inputs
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
    """Of one loader, which is known by its dataset and its samplers. It keeps none of those alive."""

    def __init__(self, dataset: Any, size: int | None = None) -> None:
        self.dataset_id = id(dataset)
        self._anchors: dict[int, Callable[[], Any]] = {}
        """What only this loader and the frameworks' copies of it hold. It is tracked while any is left."""
        self._plain: dict[int, Any] = {}
        self._loaders: list[weakref.ref[Any]] = []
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
        self.is_asked_for = False
        """Whether the user has called `track` on it."""
        self.is_shared = False
        """Whether the ranks split one dataset, so that an index means the same to all."""
        self.tokenizer: Any = None
        self.original_index: Callable[[int, Tensor | None], int | None] | None = None
        """For a dataset that a trainer made of the user's: from its index and an example's tokens."""
        self.is_indexed_by_lists = False
        self.can_collate_again = True

    @property
    def loader(self) -> Any:
        """The latest torch loader that has drawn for it and still exists, or None."""
        return next((loader for one in self._loaders if (loader := one()) is not None), None)

    def add_loaders(self, *loaders: Any) -> None:
        self._loaders = [*map(weakref.ref, loaders), *(one for one in self._loaders if one() is not None)][:4]

    def add_anchors(self, anchors: Sequence[Any]) -> None:
        tracked = _tracked  # a module's names are gone when the last anchors go at exit

        def drop(key: int, _reference: object) -> None:
            self._anchors.pop(key, None)
            if not self._anchors:
                self.recent.clear()  # a batch may be a view of the dataset
                self.healthy = None
                tracked[:] = [one for one in tracked if one is not self]

        for anchor in anchors:
            if type(anchor) in (list, range, tuple):  # they take no weak reference, and hold only indices
                self._plain[id(anchor)] = anchor
            else:
                with contextlib.suppress(TypeError):
                    self._anchors[id(anchor)] = weakref.ref(anchor, functools.partial(drop, id(anchor)))

    def is_anchored_to(self, things: Sequence[Any]) -> bool:
        return any(id(one) in self._anchors or id(one) in self._plain for one in things)

    def last_held(self, index: int | None) -> int:
        """Return the serial number of its last batch with this example, or -1."""
        return max((batch.serial for batch in self.recent if index in (batch.indices or ())), default=-1)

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
    return list(_tracked)


def batches_of(dataset: Any, samplers: Sequence[Any] = ()) -> Batches | None:
    same_data = (batches for batches in all_tracked() if batches.dataset_id == id(dataset))
    return next((one for one in same_data if not samplers or one.is_anchored_to(samplers)), None)


def start_tracking(
    loader: Any, dataset: Any, size: int | None = None, samplers: Sequence[Any] = ()
) -> Batches:
    """A stream has no samplers, and is known by its dataset alone."""
    if (batches := batches_of(dataset, samplers)) is None:
        _tracked[:] = [*_tracked[1 - _MOST_LOADERS :], batches := Batches(dataset, size)]
    batches.add_anchors([loader, *(samplers or [dataset])])
    return batches


def forget_all() -> None:
    _tracked.clear()
