"""Decides which training of an earlier attempt, if any, a starting one continues.

Position alone cannot tell, since scripts skip the folds that they have finished. Nor can equality alone,
since a name or a split may be drawn anew at each start.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ds_guard.checkpoints.lineage import Lineage

DEFINING_TRAITS = ("data", "settings", "layers", "arguments", "folder")
"""Besides these, `model` must always agree. Any other trait only tells equals apart."""


class Match(NamedTuple):
    lineage: Lineage
    is_same: bool
    differences: list[str]


def recognise(starting: Lineage, earlier: Iterable[Lineage], directory: Path | None) -> Match | None:
    """Return the earlier training that is most like this one, and whether it is the same.

    `directory` is where the starting one saves or loads, if that is known.
    """
    candidates = [one for one in earlier if _may_come_again(one, starting, directory)]
    if not candidates:
        return None
    closest = min(candidates, key=lambda one: _distance(one, starting))
    differences = _differences(closest, starting)
    return Match(closest, _is_same(closest, starting, differences, directory), differences)


def _may_come_again(earlier: Lineage, starting: Lineage, directory: Path | None) -> bool:
    if not earlier.traits:  # adopted from an older record, which shows only where it saved
        return directory in earlier.directories
    has_had_its_turn = earlier.launch == starting.launch and earlier.has_ended
    return earlier.traits["model"] == starting.traits["model"] and not has_had_its_turn


def _differences(earlier: Lineage, starting: Lineage) -> list[str]:
    return [name for name in DEFINING_TRAITS if earlier.traits.get(name) != starting.traits.get(name)]


def _distance(earlier: Lineage, starting: Lineage) -> tuple[int, int, int]:
    shared = len(earlier.traits.items() & starting.traits.items())
    return len(_differences(earlier, starting)), -shared, earlier.number


def _is_same(earlier: Lineage, starting: Lineage, differences: list[str], directory: Path | None) -> bool:
    if not differences or not earlier.traits:
        return True
    # Only an interrupted training is sure to come again, and so may be known in spite of differences.
    if earlier.has_ended or earlier.launch == starting.launch:
        return False
    # Between two supervisors, someone may have made another experiment of it. Slurm's requeueing does not.
    ours, theirs = starting.slurm_job, earlier.slurm_job
    is_requeued = ours is not None and theirs is not None and ours[0] == theirs[0] and ours != theirs
    if earlier.supervisor != starting.supervisor and not is_requeued:
        return False
    return directory in earlier.directories or differences == ["folder"] or "folder" not in differences
