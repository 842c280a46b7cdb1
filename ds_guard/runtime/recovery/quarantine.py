"""Keeps examples that caused a fault out of later batches. Others take their places, so no batch shrinks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from pathlib import Path

import torch
from torch.nn import Module

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import ConfigError
from ds_guard.events.examples import describe_example
from ds_guard.events.incident import Example, Incident
from ds_guard.events.quarantine_file import (
    QuarantineList,
    append_to_quarantine,
    quarantine_path,
    read_quarantines,
)
from ds_guard.runtime.adapters import samplers
from ds_guard.runtime.callbacks import Callback, ForwardCall, Step
from ds_guard.runtime.collectives import RankGroup, own_rank
from ds_guard.runtime.diagnosis.batches import Batches, all_tracked
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import describe_origin


class Quarantine(Callback):
    """Every rank holds the same lists, because they grow only by incidents, which all share.

    There is one for the dataset that the ranks split, and one for each rank that has its own.
    """

    def __init__(self, model: Module, settings: GuardConfig, recorder: Recorder, ranks: RankGroup) -> None:
        """All ranks must call it."""
        self._model, self._limit, self._recorder = model, settings.max_quarantined, recorder
        self._run_dir, self._leads = recorder.run_dir, own_rank() == ranks.leader
        (read,) = ranks.share_from([ranks.leader], self._read() if self._leads else None)
        if not isinstance(read, dict):
            raise ConfigError(str(read))
        self._lists: dict[int | None, QuarantineList] = defaultdict(QuarantineList, read)
        self._met_again: set[tuple[int | None, int]] = set()
        self._warnings: set[str] = set()
        self._is_checked = False
        samplers.exclusions.append(self._left_out_of)
        if self._run_dir is None:
            self._warn("without a run_dir, the quarantine ends with this process")
        elif count := self._count:
            self._warn(f"{self._path(next(iter(read)))} leaves out {count:,} of the examples")

    def _read(self) -> dict[int | None, QuarantineList] | str:
        try:
            return read_quarantines(self._run_dir) if self._run_dir else {}
        except (ValueError, OSError) as error:
            return str(error)

    def _path(self, rank: int | None) -> Path:
        return quarantine_path(self._run_dir or Path(), rank)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._recorder.warn(text)

    @property
    def _count(self) -> int:
        return sum(len(listed.indices) for listed in self._lists.values())

    @property
    def has_room(self) -> bool:
        return self._count < self._limit and not any(listed.is_half_full for listed in self._lists.values())

    def take(self, incident: Incident) -> bool:
        """Whether all of an incident's examples are left out from now on, so that it will not come again."""
        is_news, added = False, defaultdict(list)
        for example in incident.examples if incident.is_data_fault else ():
            index, size, rank = example.loader_index, example.dataset_size, example.dataset_rank
            if index is None or size is None or not example.is_cause:
                continue
            listed = self._lists[rank]
            if not listed.adopt(size):
                self._warn(
                    f"nothing is quarantined: {self._path(rank)} is for a dataset of {listed.dataset_size:,} "
                    f"examples, and this one has {size:,}; delete it if the data have changed"
                )
                continue
            if index in listed.indices:
                # Workers may have drawn it before it was listed.
                is_news |= (rank, index) not in self._met_again
                self._met_again.add((rank, index))
            elif self.has_room:
                listed.indices.add(index)
                added[rank, size].append((index, _remark(incident, example)))
            example.is_quarantined = index in listed.indices
            if not self.has_room:
                self._warn(
                    f"the quarantine is full at {self._count:,} (max_quarantined, or half of the data)"
                )
        for (rank, size), entries in added.items() if self._leads and self._run_dir else ():
            with never_failing("writing the quarantine"):
                append_to_quarantine(self._path(rank), size, entries)
        return (is_news or bool(added)) and all(example.is_quarantined for example in incident.examples)

    def before_forward(self, call: ForwardCall) -> None:
        # A newer guard has set it aside, in case that this engine was done with.
        if self._left_out_of not in samplers.exclusions and torch.is_grad_enabled():
            samplers.exclusions.append(self._left_out_of)

    def before_update(self, step: Step) -> None:
        if self._is_checked:
            return
        self._is_checked = True
        sizes = [batches.size for batches in all_tracked() if batches.size and batches.is_trained_on]
        for rank in (None, own_rank()):
            listed = self._lists[rank]
            fitting = [size for size in sizes if listed.dataset_size in (None, size)]
            if not listed.indices:
                continue
            if not fitting:
                size = listed.dataset_size
                cause = f"no loader has a dataset of {size:,} examples" if size else "no loader is tracked"
                self._warn(f"{self._path(rank)} has no effect: {cause}; delete it if the data have changed")
            elif all(index in listed.indices for index in range(fitting[0])):
                self._warn(
                    f"{self._path(rank)} has no effect: it lists every example, and none is left to train on"
                )
            elif max(listed.indices) >= fitting[0]:
                self._warn(
                    f"{self._path(rank)} lists {max(listed.indices)}, but the last index is {fitting[0] - 1}"
                )

    def close(self) -> None:
        if self._left_out_of in samplers.exclusions:
            samplers.exclusions.remove(self._left_out_of)

    def _left_out_of(self, loader: Batches) -> list[Set[int]]:
        """Evaluation keeps its examples. Until a loader has been trained on, the model's mode must tell."""
        if not (loader.is_trained_on or (self._model.training and torch.is_grad_enabled())):
            return []
        own = (self._lists[None], self._lists[own_rank()])
        lists = [one.indices for one in own if one.indices and one.dataset_size in (None, loader.size)]
        alike = (one for one in all_tracked() if one.is_trained_on and one.size == loader.size)
        if lists and loader.is_trained_on and any(one.dataset is not loader.dataset for one in alike):
            self._warn(
                f"the quarantine cannot tell datasets of {loader.size:,} examples apart, and holds for each"
            )
        return list(lists)


def _remark(incident: Incident, example: Example) -> str:
    text = f"step {incident.step}: {describe_example(example.model_copy(update={'text': None}))}"
    if incident.origin:
        text += f"; {describe_origin(incident.origin.model_copy(update={'micro_batch': None}))}"
    return text
