"""Picks the checkpoint to resume from. The choice depends on the files alone, so all ranks agree."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ds_guard.checkpoints.layout import (
    LATEST,
    TRAINER_STATE,
    Checkpoint,
    find_checkpoints,
    modified_at,
    read_json,
    read_latest,
)
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.scan import scan
from ds_guard.events.incident import Record
from ds_guard.files import replace_file

_VERDICT_VERSION = 2


class Choice(NamedTuple):
    checkpoint: Checkpoint | None
    rejected: list[tuple[Checkpoint, Problem]]
    """The checkpoints that would have gone before it, each with its first problem."""
    doubt: Problem | None = None
    """Why the chosen one is not clean, if it is not."""


class _Verdict(Record):
    version: int = _VERDICT_VERSION
    problem: Problem | None


def choose(
    directory: Path,
    cache: Path | None,
    since: float = 0.0,
    tick: Callable[[], None] = lambda: None,
    check: Callable[[Checkpoint], Problem | None] | None = None,
) -> Choice:
    """The checkpoint that `latest` names, or the best other one, of those saved after `since`.

    Of the processes that share a `cache`, only one reads the shards. `tick` is called while reading.
    `check` takes the place of `first_problem`.
    """
    rejected: list[tuple[Checkpoint, Problem]] = []
    for checkpoint, must_be_clean in _candidates(directory):
        # Trainer writes its state last, so new weights beside an old state are an earlier run's folder.
        if (modified_at(checkpoint.path / TRAINER_STATE) or checkpoint.modified) < since:
            continue
        problem = check(checkpoint) if check else first_problem(checkpoint, cache, tick)
        if problem is None or not (problem.is_damage or must_be_clean):
            return Choice(checkpoint, rejected, problem)
        rejected.append((checkpoint, problem))
    # Another random state is still better than starting over.
    usable = next((pair for pair in rejected if pair[1].costs_only_random_state), None)
    if usable is None:
        return Choice(None, rejected)
    return Choice(usable[0], [pair for pair in rejected if pair is not usable], usable[1])


def _candidates(directory: Path) -> list[tuple[Checkpoint, bool]]:
    """In order of preference, each with whether it is past `latest`, where an unverified save may be torn."""
    found = find_checkpoints(directory)
    tag = read_latest(directory)
    latest = next((one for one in found if tag and one.path == directory / tag), None)
    pointed_at = _changed_at(directory / LATEST)
    if latest is None or not latest.files:
        return [(one, bool(pointed_at) and _was_saved_after(one, pointed_at)) for one in found]
    # A tag goes before `latest` only if it is a later save of the same series, cut off before `latest`
    # was moved. One that the user went back from, or that an earlier run left, is a last resort.
    place = found.index(latest)
    ahead = [
        one
        for one in found[:place]
        if _series(one) == _series(latest) and one.modified > latest.modified
        if _was_saved_after(one, pointed_at)
    ]
    order = ahead + found[place:] + [one for one in found[:place] if one not in ahead]
    return [(one, one in found[:place]) for one in order]


def _changed_at(path: Path) -> float:
    """A file that was moved into place keeps its time of modification. 0 for one that is not there."""
    try:
        return path.stat().st_ctime
    except OSError:
        return 0.0


def _was_saved_after(checkpoint: Checkpoint, moment: float) -> bool:
    """All of it. File times move in ticks, so its first file may seem as old as what came just before."""
    # Offload files keep the times of their originals.
    times = [modified_at(file) for file in checkpoint.saved_files() if file.suffix != ".swp"]
    return checkpoint.modified > moment and min(times, default=moment) >= moment


def _series(checkpoint: Checkpoint) -> str:
    return re.sub(r"\d+", "", checkpoint.tag)


def first_problem(
    checkpoint: Checkpoint, cache: Path | None, tick: Callable[[], None] = lambda: None
) -> Problem | None:
    def read() -> Problem | None:
        return next(scan(checkpoint, lambda _file, _bytes: tick()), None)

    if cache is None:
        return read()
    with contextlib.ExitStack() as held:
        try:
            entry = cache / f"{_fingerprint(checkpoint)}.json"
            cache.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context(open(entry.with_suffix(".lock"), "w"))
        except OSError:
            return read()
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(ValueError):
            return _Verdict.model_validate(read_json(entry)).problem
        problem = read()
        with contextlib.suppress(OSError):
            replace_file(entry, _Verdict(problem=problem).model_dump_json())
        return problem


def _fingerprint(checkpoint: Checkpoint) -> str:
    files = sorted({*checkpoint.files, *checkpoint.offload_files, *checkpoint.path.glob("*")})
    stamps = [(checkpoint.name_of(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    identity = (_VERDICT_VERSION, str(checkpoint.path.resolve()), stamps)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
