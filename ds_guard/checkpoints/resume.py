"""Picks the checkpoint to resume from. The choice depends on the files alone, so all ranks agree."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ds_guard.checkpoints.layout import Checkpoint, find_checkpoints, read_json, read_latest
from ds_guard.checkpoints.scan import scan
from ds_guard.events.incident import Record
from ds_guard.files import replace_file


class Choice(NamedTuple):
    checkpoint: Checkpoint | None
    rejected: list[tuple[Checkpoint, str]]
    """The newer checkpoints, each with its first problem."""


class _Verdict(Record):
    version: int = 1
    problem: str | None


def choose(
    directory: Path, cache: Path | None, since: float = 0.0, tick: Callable[[], None] = lambda: None
) -> Choice:
    """The newest complete, clean checkpoint saved after `since`.

    Of the processes that share a `cache`, only one reads the shards. `tick` is called while reading.
    """
    rejected: list[tuple[Checkpoint, str]] = []
    for checkpoint in _candidates(directory):
        if checkpoint.modified < since:
            continue
        problem = _first_problem(checkpoint, cache, tick)
        if problem is None:
            return Choice(checkpoint, rejected)
        rejected.append((checkpoint, problem))
    return Choice(None, rejected)


def _candidates(directory: Path) -> list[Checkpoint]:
    found = find_checkpoints(directory)
    tag = read_latest(directory)
    latest = next((one for one in found if tag and one.path == directory / tag), None)
    if latest is None or not latest.files:
        return found
    # A tag goes before `latest` only if it is a later save of the same series, cut off before `latest`
    # was moved. One left by an earlier run, or saved with save_latest=False, is a last resort.
    place = found.index(latest)
    ahead = [
        one for one in found[:place] if one.modified > latest.modified and _series(one) == _series(latest)
    ]
    return ahead + found[place:] + [one for one in found[:place] if one not in ahead]


def _series(checkpoint: Checkpoint) -> str:
    return re.sub(r"\d+", "", checkpoint.tag)


def _first_problem(checkpoint: Checkpoint, cache: Path | None, tick: Callable[[], None]) -> str | None:
    def read() -> str | None:
        return next(map(str, scan(checkpoint, lambda _file, _bytes: tick())), None)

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
    files = sorted({*checkpoint.files, *checkpoint.path.glob("*")})
    stamps = [(checkpoint.name_of(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    return hashlib.sha256(repr((str(checkpoint.path.resolve()), stamps)).encode()).hexdigest()[:32]
