"""Sees which indices go into each batch of a tracked loader, through any sampler and any workers.

Accelerate copies loaders and DeepSpeed makes a new one each epoch, so torch's `DataLoader` is wrapped as a
class. A loader with another dataset or sampler than the tracked ones is left as it is.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.adapters.samplers import NotingSampler, samplers_of
from ds_guard.runtime.diagnosis.batches import Batches, all_tracked, batches_of, forget_all, start_tracking
from ds_guard.runtime.failures import never_failing

_COLLATORS_THAT_KEEP_ORDER = ("torch.", "transformers.", "trl.")
_WORKER_SECONDS = 60
_patches = Patches()


def is_loader(loader: Any) -> bool:
    """Whether it is built on torch's `DataLoader`."""
    return isinstance(loader, DataLoader) or type(loader).__name__ == "DeepSpeedDataLoader"


def track_loader(loader: Any, is_trained_on: bool = False) -> Batches:
    if not hasattr(DataLoader._get_iterator, "__wrapped__") or not all_tracked():
        _patches.undo()
        _patches.wrap(DataLoader, "_get_iterator", _tracked_iterator)
    dataset = loader.dataset
    if _is_stream(dataset):
        batches = start_tracking(dataset)
    else:
        batches = start_tracking(dataset, len(dataset), samplers_of(loader))
    batches.is_trained_on |= is_trained_on
    return batches


def stop_tracking() -> None:
    _patches.undo()
    forget_all()


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized)


def _tracked_iterator(get_iterator: Callable[[Any], Any], loader: Any) -> Any:
    batches = batches_of(loader.dataset, () if _is_stream(loader.dataset) else samplers_of(loader))
    if batches is None:
        return get_iterator(loader)
    sampler = None
    if batches.size is not None:
        is_batched = loader.batch_sampler is not None
        if is_batched and _has_own_collator(loader):
            batches.collate_again = functools.partial(_collate_again, get_iterator, copy.copy(loader))
        name = "batch_sampler" if is_batched else "sampler"
        sampler = NotingSampler(getattr(loader, name), batches, is_batched)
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
                batches.add(
                    batch, None, _first_place(batches.dataset, iterator._num_yielded, batch_size or 1)
                )
            else:
                batches.add(batch, indices if is_in_order else None)
        return batch

    iterator._next_data = next_data
    return iterator


def _has_own_collator(loader: Any) -> bool:
    collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)  # Trainer wraps it
    return not str(getattr(collator, "__module__", "")).startswith(_COLLATORS_THAT_KEEP_ORDER)


def _collate_again(get_iterator: Callable[[Any], Any], loader: Any, indices: Sequence[int]) -> list[Any]:
    """In a worker if the loader has any, since a file that this process opened would be passed on to them."""
    workers = min(1, loader.num_workers)
    loader = copy.copy(loader)
    vars(loader).update(
        batch_sampler=[list(indices)],
        collate_fn=functools.partial(_collate_in_parts, loader.collate_fn),
        num_workers=workers,
        timeout=workers * _WORKER_SECONDS,
        persistent_workers=False,
        in_order=True,
        pin_memory=False,
        generator=torch.Generator(),
    )
    (batches,) = get_iterator(loader)
    return list(batches)


def _collate_in_parts(collate: Callable[[Any], Any], examples: list[Any]) -> list[Any]:
    """A collator may change what it is given."""
    parts = (examples, examples[::-1], *([one] for one in examples))
    return [collate(copy.deepcopy(part)) for part in parts]


def _first_place(dataset: Any, earlier_batches: int, batch_size: int) -> int:
    """Accelerate's shard of a stream gives each rank its slice of every global batch."""
    if type(dataset).__name__ != "IterableDatasetShard":
        return earlier_batches * batch_size
    return int((earlier_batches * dataset.num_processes + dataset.process_index) * batch_size)
