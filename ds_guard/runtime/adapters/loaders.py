"""Sees which indices go into each batch of a tracked dataset, through any sampler and any workers.

Accelerate copies loaders and DeepSpeed makes a new one each epoch, so it is the dataset that is tracked, and
torch's `DataLoader` is wrapped as a class. Loaders of other datasets are left as they are.
"""

from __future__ import annotations

import copy
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.diagnosis.batches import Batches, all_tracked, batches_of, forget_all, start_tracking
from ds_guard.runtime.failures import never_failing

index_filters: list[Callable[[Sequence[int], int], Sequence[int]]] = []
"""Each may exchange indices of a batch, given the dataset's size."""
_patches = Patches()


def dataset_of(loader: Any) -> Any:
    """None for what is not built on torch's `DataLoader`."""
    is_known = isinstance(loader, DataLoader) or type(loader).__name__ == "DeepSpeedDataLoader"
    return loader.dataset if is_known else None


def track_dataset(dataset: Any) -> Batches:
    if not hasattr(DataLoader._get_iterator, "__wrapped__") or not all_tracked():
        _patches.undo()
        _patches.wrap(DataLoader, "_get_iterator", _tracked_iterator)
    return start_tracking(dataset)


def stop_tracking() -> None:
    _patches.undo()
    forget_all()


class _Sampler:
    """Draws exactly as the sampler inside it does, and notes each draw until its batch arrives."""

    def __init__(self, inner: Any, size: int, is_batched: bool) -> None:
        self._inner, self._size, self._is_batched = inner, size, is_batched
        self.pending: deque[list[int] | None] = deque()

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        return map(self._noted, iter(self._inner))

    def _noted(self, drawn: Any) -> Any:
        is_one = not self._is_batched and not isinstance(drawn, (list, tuple))
        try:
            indices = (
                [operator.index(index) for index in ([drawn] if is_one else drawn)]
                if is_one or hasattr(drawn, "__len__")
                else None
            )
        except TypeError:  # a dataset may take keys of any kind
            indices = None
        kept = indices
        for exchange in index_filters if kept else ():
            kept = list(exchange(kept or [], self._size))
        self.pending.append(kept)
        return drawn if kept == indices or kept is None else kept[0] if is_one else kept


def _tracked_iterator(get_iterator: Callable[[Any], Any], loader: Any) -> Any:
    batches, sampler = batches_of(loader.dataset), None
    if batches is None:
        return get_iterator(loader)
    if batches.size is not None and not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = _Sampler(getattr(loader, name), batches.size, is_batched=name == "batch_sampler")
        loader = copy.copy(loader)
        vars(loader)[name] = sampler
    iterator = get_iterator(loader)
    # Weakly, since the workers end when the last reference to their iterator goes.
    own, batch_size, is_in_order = weakref.ref(iterator), loader.batch_size, getattr(loader, "in_order", True)

    def next_data() -> Any:
        iterator: Any = own()
        try:
            batch = type(iterator)._next_data(iterator)
        finally:
            indices = sampler.pending.popleft() if sampler and sampler.pending else None
        with never_failing("noting a batch's examples"):
            if sampler is None:
                batches.add_from_stream(
                    batch, _first_place(batches.dataset, iterator._num_yielded, batch_size or 1)
                )
            else:
                batches.add(batch, indices if is_in_order else None)
        return batch

    iterator._next_data = next_data
    return iterator


def _first_place(dataset: Any, earlier_batches: int, batch_size: int) -> int:
    """Accelerate's shard of a stream gives each rank its slice of every global batch."""
    if type(dataset).__name__ != "IterableDatasetShard":
        return earlier_batches * batch_size
    return int((earlier_batches * dataset.num_processes + dataset.process_index) * batch_size)
