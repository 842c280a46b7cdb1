"""Keeps examples that caused a fault out of later batches. Others take their places, so no batch shrinks."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import ConfigError
from ds_guard.events.examples import describe_example
from ds_guard.events.incident import Example, Incident
from ds_guard.events.quarantine_file import (
    QUARANTINE_FILE,
    QuarantineList,
    append_to_quarantine,
    read_quarantine,
)
from ds_guard.runtime.adapters import loaders
from ds_guard.runtime.callbacks import Callback
from ds_guard.runtime.collectives import RankGroup, own_rank
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import describe_origin

_STAND_INS = 1024


class Quarantine(Callback):
    """Every rank holds the same list, because it grows only by incidents, which all share."""

    def __init__(self, settings: GuardConfig, recorder: Recorder, ranks: RankGroup) -> None:
        """All ranks must call it."""
        self._limit, self._recorder = settings.max_quarantined, recorder
        self._path = recorder.run_dir / QUARANTINE_FILE if recorder.run_dir else None
        self._leads = own_rank() == ranks.leader
        (read,) = ranks.share_from([ranks.leader], self._read() if self._leads else None)
        if not isinstance(read, QuarantineList):
            raise ConfigError(str(read))
        self._list = read
        self._clean: deque[int] = deque(maxlen=_STAND_INS)
        self._has_met_its_dataset = not read.indices
        loaders.index_filters.append(self._without_quarantined)
        if self._path is None:
            recorder.warn("without a run_dir, the quarantine ends with this process")
        elif read.indices:
            recorder.warn(f"{self._path} leaves out {len(read.indices):,} of the examples")

    def _read(self) -> QuarantineList | str:
        try:
            return read_quarantine(self._path) if self._path else QuarantineList()
        except (ValueError, OSError) as error:
            return str(error)

    @property
    def has_room(self) -> bool:
        size = self._list.dataset_size
        return len(self._list.indices) < min(self._limit, size // 2 if size else self._limit)

    def take(self, incident: Incident) -> bool:
        """Whether all of an incident's examples are left out from now on."""
        added = []
        for example in incident.examples if incident.is_data_fault else ():
            index, size = example.loader_index, example.dataset_size
            if index is None or size is None or self._list.dataset_size not in (None, size):
                continue
            self._list.dataset_size = size
            if index not in self._list.indices and self.has_room:
                self._list.indices.add(index)
                added.append((index, _remark(incident, example)))
                if not self.has_room:
                    self._recorder.warn(
                        f"the quarantine is full at {len(self._list.indices):,} (max_quarantined)"
                    )
            example.is_quarantined = index in self._list.indices
        if added and self._leads and self._path and self._list.dataset_size:
            with never_failing("writing the quarantine"):
                append_to_quarantine(self._path, self._list.dataset_size, added)
        return bool(added) and all(example.is_quarantined for example in incident.examples)

    def before_update(self, step: Any) -> None:
        if not self._has_met_its_dataset:
            self._has_met_its_dataset = True
            size = self._list.dataset_size
            cause = f"no loader has a dataset of {size:,} examples" if size else "no loader is tracked"
            self._recorder.warn(f"{self._path} has no effect: {cause}; delete it if the data have changed")

    def close(self) -> None:
        loaders.index_filters.remove(self._without_quarantined)

    def _without_quarantined(self, indices: Sequence[int], dataset_size: int) -> Sequence[int]:
        """A stand-in is one that this sampler has given, so a held-out split stays held out."""
        if self._list.dataset_size is None and self._list.indices:
            self._list.dataset_size = dataset_size  # a list written by hand is for the first that is read
        if self._list.dataset_size not in (None, dataset_size):
            return indices
        self._has_met_its_dataset = True
        banned = self._list.indices
        clean = [index for index in indices if index not in banned]
        self._clean.extend(clean)
        if len(clean) == len(indices):
            return indices
        stand_ins = clean or [index for index in self._clean if index not in banned and index < dataset_size]
        return [
            stand_ins[index % len(stand_ins)] if index in banned and stand_ins else index for index in indices
        ]


def _remark(incident: Incident, example: Example) -> str:
    origin = (
        f"; {describe_origin(incident.origin.model_copy(update={'micro_batch': None}))}"
        if incident.origin
        else ""
    )
    return f"step {incident.step}: {describe_example(example.model_copy(update={'text': None}))}{origin}"
