"""Picks the checkpoint to resume from. The choice depends on the files alone, so all ranks agree."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ds_guard.checkpoints.layout import LATEST, Checkpoint, find_checkpoints, modified_at, read_latest
from ds_guard.checkpoints.lineage import Lineage, Lineages, is_among, sources_through
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.records import read_record

Check = Callable[[Checkpoint], Problem | None]
"""Gives a checkpoint's first problem."""


class Candidate(NamedTuple):
    checkpoint: Checkpoint
    must_be_clean: bool = False
    """It lies past `latest`, where an unverified save may be torn."""


class Choice(NamedTuple):
    checkpoint: Checkpoint | None
    rejected: list[tuple[Checkpoint, Problem]]
    """The checkpoints that would have gone before it, each with its first problem."""
    doubt: Problem | None = None
    """Why the chosen one is not clean, if it is not."""


def choose(candidates: Iterable[Candidate], check: Check) -> Choice:
    """Return the first usable candidate."""
    rejected: list[tuple[Checkpoint, Problem]] = []
    for checkpoint, must_be_clean in candidates:
        problem = check(checkpoint)
        if problem is None or not (problem.is_damage or must_be_clean):
            return Choice(checkpoint, rejected, problem)
        rejected.append((checkpoint, problem))
    usable = next((pair for pair in rejected if pair[1].beats_starting_over), None)
    if usable is None:
        return Choice(None, rejected)
    return Choice(usable[0], [pair for pair in rejected if pair is not usable], usable[1])


def with_partners(check: Check, lineages: Lineages, lineage: Lineage | None) -> Check:
    """Also refuse a training's save where an engine that trains with it has none from the same round."""

    def partners_at_hand(checkpoint: Checkpoint) -> int:
        usable = (one for one in lineages.partners_of(checkpoint)[1] if not _is_damaged(check(one)))
        return len({owner.id for owner in map(lineages.owner_of, usable) if owner})

    def check_round(checkpoint: Checkpoint) -> Problem | None:
        problem = check(checkpoint)
        if _is_damaged(problem) or lineage is None or lineages.owner_of(checkpoint) is not lineage:
            return problem
        record, needed, found = (
            read_record(checkpoint),
            lineages.partners_of(checkpoint)[0],
            partners_at_hand(checkpoint),
        )
        # A save that some engines did not join is used only if they have no round in common.
        if record and needed <= found < record.companions:
            own = (
                one for one in lineages.checkpoints_of(lineage) if partners_at_hand(one) >= record.companions
            )
            needed = record.companions * any(not _is_damaged(check(one)) for one in own)
        return problem if found >= needed else Problem(kind="unmatched", file=checkpoint.tag)

    return check_round


def _is_damaged(problem: Problem | None) -> bool:
    return problem is not None and problem.is_damage


def candidates_in(directory: Path, lineages: Lineages, lineage: Lineage | None = None) -> list[Candidate]:
    """List what a script that asks for the last checkpoint in a directory may get, the best first.

    That is the training's own, and then what it began from. One that has none there gets what it asks for:
    the last checkpoint, or an earlier one of the same descent.
    """
    found = find_checkpoints(directory)
    owners = {one.path: lineages.owner_of(one) for one in found}
    own = [one for one in found if lineage and owners[one.path] is lineage]
    sources = lineage.continued_from if lineage else []
    related = own + [one for one in found if one not in own and is_among(one, sources)]
    # A training must not get what a later one left in an earlier attempt, unless that one continues it.
    found = [one for one in found if not _is_later_and_unrelated(owners[one.path], lineage)]
    tag = read_latest(directory)
    last = next((one for one in found if (one.path == directory / tag if tag else _is_numbered(one))), None)
    if last is None or not last.files:
        # An empty or garbled `latest` shows that the script expects a checkpoint, but not which.
        expects_one = last is not None or (tag is None and (directory / LATEST).exists())
        return _in_order(directory, related if own or not expects_one else found, None)
    is_anothers = owners[last.path] is not None or (read_record(last) is not None and last not in related)
    if own and last not in own and (is_anothers or not tag):
        return _in_order(directory, related, None)
    if last not in own:
        descent = sources_through(last) if read_record(last) else None
        related += [
            one for one in found if not (descent and read_record(one)) or is_among(one, descent or [])
        ]
    return _in_order(directory, [one for one in found if one in related], last if tag else None)


def _is_later_and_unrelated(owner: Lineage | None, lineage: Lineage | None) -> bool:
    if owner is None or lineage is None or owner.launch == lineage.launch:
        return False
    return owner.number > lineage.number and not owner.descends_from(lineage)


def _is_numbered(checkpoint: Checkpoint) -> bool:
    """Whether it is a `checkpoint-N`, of which scripts take the highest for want of a `latest`."""
    return checkpoint.state_dir != checkpoint.path


def _in_order(directory: Path, found: list[Checkpoint], latest: Checkpoint | None) -> list[Candidate]:
    pointed_at = _changed_at(directory / LATEST)
    if latest is None:
        return [Candidate(one, bool(pointed_at) and _was_saved_after(one, pointed_at)) for one in found]
    # A tag goes before `latest` only if it is a later save of the same series, cut off before `latest`
    # was moved. One that the user went back from is a last resort.
    place = found.index(latest)
    ahead = [
        one
        for one in found[:place]
        if _series(one) == _series(latest) and one.modified > latest.modified
        if read_record(one) is None and _was_saved_after(one, pointed_at)
    ]
    order = ahead + found[place:] + [one for one in found[:place] if one not in ahead]
    return [Candidate(one, one in found[:place]) for one in order]


def _changed_at(path: Path) -> float:
    """Return when a file was last written or moved into place, or 0 if it is not there."""
    try:
        return path.stat().st_ctime
    except OSError:
        return 0.0


def _was_saved_after(checkpoint: Checkpoint, moment: float) -> bool:
    """Whether all of it was. File times move in ticks, so its first file may seem as old as the moment."""
    # Offload files keep the times of their originals.
    times = [modified_at(file) for file in checkpoint.saved_files() if file.suffix != ".swp"]
    return checkpoint.modified > moment and min(times, default=moment) >= moment


def _series(checkpoint: Checkpoint) -> str:
    return re.sub(r"\d+", "", checkpoint.tag)
