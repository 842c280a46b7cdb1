"""Leads from an index in the dataset that a TRL trainer prepared back to the one that the user gave."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy
from torch import Tensor

from ds_guard.integrations.callers import calling
from ds_guard.runtime.adapters.patching import Patches

_SFT = "trl.trainer.sft_trainer"
_SEARCH_SECONDS = 20
_packing = Patches()
_before_packing: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def remember_packing() -> None:
    """SFTTrainer packs as it is built, and keeps no trace of the examples that it packed."""
    module = sys.modules.get(_SFT)
    if not hasattr(module, "pack_dataset") or hasattr(vars(module)["pack_dataset"], "__wrapped__"):
        return

    def pack(original: Callable[..., Any], /, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if (trainer := calling(_SFT, "SFTTrainer")) is not None:
            _before_packing.setdefault(trainer, dataset)  # the training set comes first
        return original(dataset, *args, **kwargs)

    _packing.wrap(module, "pack_dataset", pack)


def forget_packing() -> None:
    _packing.undo()
    _before_packing.clear()


def way_back(trainer: Any) -> Callable[[int, Tensor | None], int | None] | None:
    """Gives the user's index from the loader's and the example's tokens. None where the two are the same."""
    args, prepared, unpacked = trainer.args, trainer.train_dataset, _before_packing.get(trainer)
    is_skipped = getattr(trainer, "_skip_prepare_dataset", getattr(trainer, "_is_vision_dataset", False))
    if is_skipped or not hasattr(trainer, "_prepare_dataset") or not hasattr(prepared, "_indices"):
        return None
    seed = args.seed if getattr(args, "shuffle_dataset", False) else None
    if getattr(args, "packing", False):
        return lambda _, tokens: _before_shuffling(unpacked, _search(unpacked, tokens), seed)
    if getattr(args, "max_length", None) is None:
        return lambda index, _: _before_shuffling(prepared, index, seed)
    # TRL has written a new table, and dropping and shuffling its rows have left their indices.
    indices = prepared._indices
    return None if indices is None else lambda index, _: int(indices.column(0)[index].as_py())


def _before_shuffling(dataset: Any, index: int | None, seed: int | None) -> int | None:
    if index is None or seed is None:
        return index
    return int(numpy.random.default_rng(seed).permutation(len(dataset))[index])


def _search(unpacked: Any, tokens: Tensor | None) -> int | None:
    """Where the example with these tokens stands. Packing may have cut it short."""
    if unpacked is None or tokens is None:
        return None
    wanted, deadline, place, cut = tokens.tolist(), time.monotonic() + _SEARCH_SECONDS, 0, None
    for rows in unpacked.select_columns("input_ids").with_format("numpy").iter(10_000):
        for number, ids in enumerate(rows["input_ids"], start=place):
            ends_alike = len(ids) >= len(wanted) and ids[len(wanted) - 1] == wanted[-1]
            if ends_alike and ids[: len(wanted)].tolist() == wanted:
                if len(ids) == len(wanted):
                    return number
                cut = number if cut is None else cut
        place += len(rows["input_ids"])
        if time.monotonic() > deadline:
            break
    return cut
