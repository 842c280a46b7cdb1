"""Reads a tracked loader's examples once more, beside its own iterators."""

from __future__ import annotations

import copy
import functools
import hashlib
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ds_guard.runtime.data.batches import Batches
from ds_guard.runtime.tensors.randomness import randomness_kept

_COLLATORS_THAT_KEEP_ORDER = ("torch.", "transformers.", "trl.")
_WORKER_SECONDS = 60
_DEEPEST = 6


def has_own_collator(batches: Batches) -> bool:
    if (loader := batches.loader) is None or loader.batch_sampler is None:
        return False
    collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)  # Trainer wraps it
    return not str(getattr(collator, "__module__", "")).startswith(_COLLATORS_THAT_KEEP_ORDER)


def collate_again(batches: Batches, indices: Sequence[int]) -> list[Any]:
    """Return the examples collated together, in reverse, and then each alone."""
    collate = functools.partial(_collate_in_parts, batches.loader.collate_fn)
    (parts,) = _read(batches.loader, collate, batch_sampler=[list(indices)])
    return list(parts)


def digest_examples(batches: Batches, indices: Sequence[int]) -> list[str | None]:
    """Return a digest of each example's content. None for one that cannot be read twice with one result."""
    loader = batches.loader
    # Each reading seeds the generators for the next, so that a random augmentation gives the same again.
    order = [*indices[:1], *(index for index in indices for _ in range(2))]
    try:
        if loader.batch_sampler is not None:
            found = _read(loader, _digest_then_seed, batch_sampler=[[index] for index in order])
        else:
            keys = [[index] for index in order] if batches.is_indexed_by_lists else order
            found = _read(loader, _digest_then_seed, sampler=keys, batch_size=None)
    except Exception:
        return [None] * len(indices)
    return [one if one == again else None for one, again in zip(found[1::2], found[2::2], strict=True)]


def _read(loader: Any, collate: Callable[[Any], Any], **sampling: Any) -> list[Any]:
    """In a worker if the loader has any, since a file that this process opened would be passed on to them."""
    workers = min(1, loader.num_workers)
    again = DataLoader(
        loader.dataset,
        collate_fn=collate,
        num_workers=workers,
        timeout=workers * _WORKER_SECONDS,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
        **sampling,
    )
    with randomness_kept(torch.device("cpu"), with_host=True):
        return list(again)


def _collate_in_parts(collate: Callable[[Any], Any], examples: list[Any]) -> list[Any]:
    """A collator may change what it is given."""
    parts = (examples, examples[::-1], *([one] for one in examples))
    return [collate(copy.deepcopy(part)) for part in parts]


def _digest_then_seed(example: Any) -> str:
    digest = hashlib.blake2b(digest_size=6)
    _add(digest.update, example, _DEEPEST)
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)
    return digest.hexdigest()


def _add(update: Callable[[bytes], None], value: Any, depth: int) -> None:
    if isinstance(value, Tensor):
        values = value.detach().cpu().to_dense().contiguous().reshape(-1)
        update(values.view(torch.uint8).numpy().tobytes())
    elif value is None or isinstance(value, str | bytes | int | float):
        update(repr(value).encode(errors="replace"))
    elif hasattr(value, "tobytes"):  # an array or an image
        update(value.tobytes())
    elif depth:
        parts = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for part in parts.items() if isinstance(parts, Mapping) else parts:
            _add(update, part, depth - 1)
