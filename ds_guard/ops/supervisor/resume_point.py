"""Leaves each training's checkpoints so that "the latest" is a usable one, whoever loads it.

Nothing is deleted, and nothing of another run is changed.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from ds_guard.checkpoints.layout import LATEST, OFFLOAD_FOLDER, TRAINER_FOLDER, Checkpoint, read_latest
from ds_guard.checkpoints.lineage import Lineage, Lineages
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.resume import Check, Choice, candidates_in, choose, with_partners
from ds_guard.checkpoints.set_aside import set_aside
from ds_guard.files import replace_file

Say = Callable[[str], None]


def prepare_resume(
    lineages: Lineages, lineage: Lineage, check: Check, diverged: list[Checkpoint], say: Say
) -> Checkpoint | None:
    """Return the training's furthest usable checkpoint, after clearing the way to it."""
    diverged_paths = {one.path for one in diverged}

    def check_health(checkpoint: Checkpoint) -> Problem | None:
        is_diverged = checkpoint.path in diverged_paths
        return Problem(kind="diverged", file=checkpoint.tag) if is_diverged else check(checkpoint)

    own = {one.path for one in lineages.checkpoints_of(lineage)}
    found = []
    for directory in sorted({path.parent for path in own}):
        candidates = candidates_in(directory, lineages, lineage)
        choice = choose(candidates, with_partners(check_health, lineages, lineage))
        found += [choice.checkpoint] if choice.checkpoint and choice.checkpoint.path in own else []
        # With ds_guard inside, Trainer is steered past bad folders, and they can stay in place.
        repair(directory, choice, own, diverged_paths, "data" not in lineage.traits, say)
    for checkpoint in diverged:
        if checkpoint.path.exists():
            place = set_aside(_whole_folder(checkpoint))
            say(f"{checkpoint.path} was saved after the run had diverged; moved it to {place}")
    return max(found, key=lambda checkpoint: checkpoint.step or 0, default=None)


def repair(
    directory: Path, choice: Choice, own: set[Path], diverged: set[Path], move_folders: bool, say: Say
) -> None:
    """Point `latest` at the choice, and set aside those of `own` that a restart would trip over."""
    latest, chosen = read_latest(directory), choice.checkpoint
    named = directory / latest if latest else None
    if named is None or named in own or not named.exists():
        _point_latest(directory, latest, choice, say)
    for checkpoint, problem in choice.rejected:
        if checkpoint.path in diverged:
            continue
        say(f"cannot resume from {checkpoint.path}: {problem}")
        is_in_the_way = move_folders and (_script_would_take(checkpoint) or _blocks_a_save(checkpoint))
        # A run that starts over would soon save over the only weights that are left.
        is_reused = problem.kind == "torn" or not re.search(r"\d", checkpoint.tag)
        is_last_copy = chosen is None and checkpoint.path == named and is_reused
        if (is_in_the_way or is_last_copy) and checkpoint.path in own and checkpoint.path.exists():
            say(f"moved it to {set_aside(_whole_folder(checkpoint))}")
    if chosen and chosen.has_weights_only:
        advice = "; under DeepSpeed, Trainer resumes from it only with ds_guard inside" * move_folders
        say(f"{chosen.path} was saved with save_only_model, so the optimizer's state is lost{advice}")


def _point_latest(directory: Path, latest: str | None, choice: Choice, say: Say) -> None:
    chosen, pointer = choice.checkpoint, directory / LATEST
    if chosen and chosen.state_dir == chosen.path != directory and not chosen.is_trainer_folder:
        tag = str(chosen.path.relative_to(directory))
        # With node-local storage only the first node has a `latest`, and the others cannot tell.
        may_create = chosen.tag.startswith("global_step") and choice.doubt is None
        if tag != latest and (pointer.exists() or may_create):
            replace_file(pointer, tag)
            say(f"{pointer} now names {tag}")
    elif chosen is None and latest and any(one.path == directory / latest for one, _ in choice.rejected):
        say(f"no checkpoint is usable; moved {pointer} to {set_aside(pointer)}")


def _whole_folder(checkpoint: Checkpoint) -> Path:
    """Return the folder around a tag that is part of the same save, as under Accelerate, or else its own."""
    parent = checkpoint.path.parent
    return parent if TRAINER_FOLDER.fullmatch(parent.name) or checkpoint.is_accelerates else checkpoint.path


def _blocks_a_save(checkpoint: Checkpoint) -> bool:
    """Whether it has NVMe offload files, over which DeepSpeed refuses to save."""
    return checkpoint.state_dir is not None and (checkpoint.state_dir / OFFLOAD_FOLDER).is_dir()


def _script_would_take(checkpoint: Checkpoint) -> bool:
    """Whether it has a numbered folder. Scripts take the highest, and there is no pointer to move."""
    name = _whole_folder(checkpoint).name
    return checkpoint.is_trainer_folder or bool(
        TRAINER_FOLDER.fullmatch(name) or (checkpoint.is_accelerates and re.search(r"\d", name))
    )
