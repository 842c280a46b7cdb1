"""Decides whether a tag's files come from one save. Saving over a tag replaces them one by one.

Most signs of a tear also have an innocent cause. A warm start restarts the optimizer's count, scripts swap
in averaged weights, and a copy changes the files' times. Such signs count in pairs.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ds_guard.checkpoints.description import RankFiles
from ds_guard.checkpoints.experts import expert_optimizers
from ds_guard.checkpoints.layout import LATEST, Checkpoint
from ds_guard.checkpoints.overwrites import cut_off_overwrite
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.shards import Shard, open_shard
from ds_guard.checkpoints.signs import ModelSigns, count_updates

# DeepSpeed's first rank writes these beside the tag when it has written its own files.
_END_OF_SAVE = (LATEST, "zero_to_fp32.py")
_FIRST_RANKS_FILES = ("layer_0_expert_0_mp_rank_00_model_states.pt", "mp_rank_00_model_states.pt")
_OTHER_COUNT = "its optimizer has taken {} steps, and that in {} {}"
_OTHER_WEIGHTS = "its weights are not those in {}"
_OLDER = "it is older than {}, which a save writes before it"


class _Rank(NamedTuple):
    """One optimizer shard, and what the model file that goes with it expects of it."""

    files: RankFiles
    shard: str
    updates: int | None
    expected_updates: int
    is_recorded: bool
    """Whether the guard recorded the count, which is otherwise inferred from the step."""
    differing_weights: float | None


def find_tear(checkpoint: Checkpoint, tick: Callable[[Path], None]) -> Problem | None:
    """A torn file; failing that, one that may be torn and is therefore unverified."""
    if problem := cut_off_overwrite(checkpoint):
        return problem
    if checkpoint.state_dir is None:
        return None
    tag = checkpoint if checkpoint.state_dir == checkpoint.path else Checkpoint(checkpoint.state_dir)
    found = [cut_off_overwrite(tag)]
    with contextlib.suppress(OSError):  # a file has gone, which the scan reports
        found += _Comparison(tag, tick).problems()
    problem = max(filter(None, found), key=lambda one: one.is_damage, default=None)
    return problem and problem.model_copy(update={"file": checkpoint.name_of(tag.path / problem.file)})


class _Comparison:
    """Holds the files of one tag against each other."""

    def __init__(self, tag: Checkpoint, tick: Callable[[Path], None]) -> None:
        self._tag = tag
        self._tick = tick
        self._steps: dict[str, int] = {}
        self._ranks: list[_Rank] = []
        for name, ranks in itertools.groupby(tag.rank_files, key=lambda files: files.model):
            with contextlib.suppress(Exception):  # the scan says what is wrong with the file
                self._read(name, list(ranks))

    def _read(self, name: str, ranks: list[RankFiles]) -> None:
        with self._opened(name) as shard:
            model = ModelSigns(shard)
            self._steps[name] = model.step
            # A shard's place in the weights follows from the shards before it. With round-robin
            # gradients, DeepSpeed states wrong places.
            is_placed = not self._tag.description.setting("zero_optimization", "round_robin_gradients")
            for files in ranks:
                if files.optimizer is None or not (self._tag.path / files.optimizer).exists():
                    is_placed = False
                    continue
                with self._opened(files.optimizer) as shard:
                    updates = count_updates(shard)
                    differing = model.share_of_differing_weights(shard) if is_placed else None
                recorded = model.recorded_updates
                expected = model.updates if recorded is None or updates == model.updates else recorded
                self._ranks.append(
                    _Rank(files, files.optimizer, updates, expected, bool(recorded), differing)
                )

    def _opened(self, name: str) -> contextlib.AbstractContextManager[Shard]:
        path = self._tag.path / name
        self._tick(path)
        return open_shard(path)

    def problems(self) -> Iterator[Problem | None]:
        newest = max(self._steps, key=self._steps.__getitem__, default="")
        for name, step in self._steps.items():
            if step != self._steps[newest]:
                yield _torn(name, f"it is of step {step}, and {newest} of step {self._steps[newest]}")
        for _, group in itertools.groupby(self._ranks, key=lambda rank: rank.files.model_rank):
            peers = list(group)
            yield from map(self._against_its_model, peers)
            yield self._odd_one_among(peers)
        yield self._odd_expert_optimizer()
        yield self._early_layer()
        yield self._late_offload_files()

    def _against_its_model(self, rank: _Rank) -> Problem | None:
        if rank.differing_weights == 0:
            return None
        model, is_counted = rank.files.model, rank.updates is not None
        times = self._time(rank.shard), self._time(model)
        is_older = rank.files.writes_model and times[0] < times[1]
        is_apart = is_older and self._a_save_ended_between(*times)
        # The first rank ends a save without waiting, so only its own shard must come before that.
        if rank.files == self._tag.rank_files[0]:
            is_apart |= self._a_save_ended_between(*reversed(times))
        weights_differ = (rank.differing_weights or 0) >= 0.5
        if (is_counted or rank.is_recorded) and rank.updates != rank.expected_updates:
            is_sure = (rank.is_recorded and is_counted) or weights_differ or is_apart
            is_sure |= is_older and self._was_copied_with_its_time(rank.shard)
            count = f"its optimizer has taken {rank.updates or 0} steps, and {model} {rank.expected_updates}"
            return (_torn if is_sure else _unverified)(rank.shard, count)
        weights = _OTHER_WEIGHTS.format(model)
        if weights_differ and is_apart and (is_older or not is_counted):
            return _torn(rank.shard, weights)
        if is_apart and is_older:
            return self._by_time_alone(rank.shard, model, may_be_torn=not is_counted)
        return _unverified(rank.shard, weights) if weights_differ and not is_counted else None

    def _odd_one_among(self, peers: list[_Rank]) -> Problem | None:
        """Data-parallel ranks step together, whatever the script does to them."""
        fitting = [rank for rank in peers if rank.differing_weights == 0]
        if len(fitting) == len(peers):
            return None
        right = fitting[0] if fitting else max(peers, key=lambda rank: rank.updates or 0)
        for rank in peers:
            if rank.updates != right.updates:
                counts = _OTHER_COUNT.format(rank.updates or 0, right.shard, right.updates or 0)
                return _torn(rank.shard, counts)
            is_odd = fitting and rank.updates is None and rank.differing_weights == 1
            if is_odd and self._a_save_ended_between(*sorted(map(self._time, (rank.shard, right.shard)))):
                return _torn(rank.shard, _OTHER_WEIGHTS.format(rank.files.model))
        return None

    def _odd_expert_optimizer(self) -> Problem | None:
        counts = {}
        for path in expert_optimizers(self._tag):
            with contextlib.suppress(Exception), self._opened(path.name) as shard:
                counts[path.name] = count_updates(shard) or 0
        if len(set(counts.values())) < 2:
            return None
        behind, *_, ahead = sorted(counts, key=counts.__getitem__)
        return _torn(behind, _OTHER_COUNT.format(counts[behind], ahead, counts[ahead]))

    def _early_layer(self) -> Problem | None:
        """Pipeline layers and experts hold no step, but each rank writes them before its other files."""
        states = [file.name for file in self._tag.saved_files() if file.suffix == ".pt"]
        layers = [name for name in states if name.startswith("layer_")]
        others = [name for name in states if not name.startswith("layer_")]
        # With parallel writes, some ranks write nothing but layers.
        if not (layers and others) or self._tag.description.setting("checkpoint", "parallel_write"):
            return None
        pairs = [(max(layers, key=self._time), max(others, key=self._time))]
        pairs += [_FIRST_RANKS_FILES] if set(_FIRST_RANKS_FILES) <= set(states) else []
        for layer, other in pairs:
            if self._a_save_ended_between(self._time(other), self._time(layer)):
                return self._by_time_alone(other, layer)
        return None

    def _late_offload_files(self) -> Problem | None:
        """DeepSpeed fails to copy them over an earlier save's, once it has replaced the other files."""
        if not (self._tag.offload_files and self._steps):
            return None
        # The copy keeps each file's time of modification, so only its time of change says when it came.
        file = max(self._tag.offload_files, key=lambda one: one.stat().st_ctime_ns)
        model = min(self._steps, key=self._time)
        is_apart = self._a_save_ended_between(file.stat().st_ctime_ns, self._time(model))
        return self._by_time_alone(self._tag.name_of(file), model) if is_apart else None

    def _by_time_alone(self, older: str, newer: str, may_be_torn: bool = True) -> Problem:
        """A tag that is named after its step is seldom overwritten, and never by another step."""
        numbers = set(map(int, re.findall(r"\d{1,18}", self._tag.tag)))
        is_torn = may_be_torn and self._tag.description.step not in numbers
        return (_torn if is_torn else _unverified)(older, _OLDER.format(newer))

    def _a_save_ended_between(self, earlier: int, later: int) -> bool:
        """A copy makes new files, which shows in their folder's time. An overwrite does not."""
        folder = self._tag.path
        ends = [file.stat().st_mtime_ns for file in map(folder.with_name, _END_OF_SAVE) if file.exists()]
        return any(max(earlier, folder.stat().st_mtime_ns) <= end < later for end in ends)

    def _was_copied_with_its_time(self, name: str) -> bool:
        status = (self._tag.path / name).stat()
        return status.st_ctime_ns > status.st_mtime_ns

    def _time(self, name: str) -> int:
        return (self._tag.path / name).stat().st_mtime_ns


def _torn(file: str, message: str) -> Problem:
    return Problem(kind="torn", file=file, message=message)


def _unverified(file: str, message: str) -> Problem:
    return Problem(kind="unverified", file=file, message=message)
