"""Sees which indices go into each batch of a tracked loader, through any sampler and any workers.

Accelerate copies loaders, DeepSpeed makes a new one each epoch, and torchdata has iterators of its own. All
derive from torch's base iterator, so that is wrapped as a class. It leaves other loaders as they are.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.data.batches import Batches, batches_of, forget_all, start_tracking
from ds_guard.runtime.data.samplers import Draws, samplers_of
from ds_guard.runtime.failures import never_failing

_ATTRIBUTE = "_ds_guard_draws"
_patches = Patches()


def is_loader(loader: Any) -> bool:
    """Whether it is built on torch's `DataLoader`."""
    return isinstance(loader, DataLoader) or type(loader).__name__ == "DeepSpeedDataLoader"


def track_loader(loader: Any, is_trained_on: bool = False) -> Batches:
    if not hasattr(_BaseDataLoaderIter._next_index, "__wrapped__"):
        _patches.wrap(_BaseDataLoaderIter, "__init__", _begin)
        _patches.wrap(_BaseDataLoaderIter, "_reset", _reset)
        _patches.wrap(_BaseDataLoaderIter, "_next_index", _draw)
        _patches.wrap(_BaseDataLoaderIter, "__next__", _deliver)
    dataset = loader.dataset
    if _is_stream(dataset):
        batches = start_tracking(loader, dataset)
    else:
        batches = start_tracking(loader, dataset, len(dataset), samplers_of(loader))
    batches.is_trained_on |= is_trained_on
    # Accelerate has a stateful loader make its iterator at once, and workers may persist.
    inner = vars(loader).get("base_dataloader", loader)
    if (iterator := vars(inner).get("_iterator")) is not None and _ATTRIBUTE not in vars(iterator):
        in_flight = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        _follow(iterator, inner, batches).pending.extend([None] * in_flight)
    return batches


def stop_tracking() -> None:
    _patches.undo()
    forget_all()


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized)


def _begin(initialize: Callable[..., None], iterator: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    initialize(iterator, loader, *args, **kwargs)
    with never_failing("following a loader"):
        batches = batches_of(loader.dataset, () if _is_stream(loader.dataset) else samplers_of(loader))
        if batches is not None:
            _follow(iterator, loader, batches)


def _follow(iterator: Any, loader: Any, batches: Batches) -> Draws:
    # The iterator may outlive its loader, and must not keep it, as that may keep the iterator.
    settings = copy.copy(loader)
    vars(settings)["_iterator"] = None
    batches.add_loaders(loader, settings)
    vars(iterator)[_ATTRIBUTE] = draws = Draws(batches, settings)
    return draws


def _reset(reset: Callable[..., None], iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    reset(iterator, *args, **kwargs)
    if draws := vars(iterator).get(_ATTRIBUTE):
        draws.begin_epoch()


def _draw(next_index: Callable[[Any], Any], iterator: Any) -> Any:
    draws: Draws | None = vars(iterator).get(_ATTRIBUTE)
    if draws is None or draws.batches.size is None:
        return next_index(iterator)
    # A sampler whose position is saved must not be drawn from ahead of time.
    is_saved = any(hasattr(one, "state_dict") for one in (iterator._sampler_iter, iterator._index_sampler))
    return draws.draw(lambda: next_index(iterator), may_look_ahead=not is_saved)


def _deliver(next_batch: Callable[[Any], Any], iterator: Any) -> Any:
    draws: Draws | None = vars(iterator).get(_ATTRIBUTE)
    if draws is None:
        return next_batch(iterator)
    try:
        batch = next_batch(iterator)
    finally:
        indices = draws.pending.popleft() if draws.pending else None
    with never_failing("noting a batch's examples"):
        loader = draws.loader
        if draws.batches.size is None:
            place = _first_place(loader.dataset, iterator._num_yielded - 1, loader.batch_size or 1)
            draws.batches.add(batch, None, place)
        else:
            draws.batches.add(batch, indices if getattr(loader, "in_order", True) else None)
    return batch


def _first_place(dataset: Any, earlier_batches: int, batch_size: int) -> int:
    """Accelerate's shard of a stream gives each rank its slice of every global batch."""
    if type(dataset).__name__ != "IterableDatasetShard":
        return earlier_batches * batch_size
    return int((earlier_batches * dataset.num_processes + dataset.process_index) * batch_size)
