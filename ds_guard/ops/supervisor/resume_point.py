"""Leaves a run's checkpoints so that "the latest" is a clean one, whoever loads it. Nothing is deleted."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ds_guard.checkpoints.layout import (
    LATEST,
    OFFLOAD_FOLDER,
    TRAINER_FOLDER,
    Checkpoint,
    find_checkpoints,
    read_latest,
)
from ds_guard.checkpoints.resume import Choice
from ds_guard.checkpoints.set_aside import set_aside
from ds_guard.checkpoints.unfinished import unfinished_saves
from ds_guard.files import replace_file
from ds_guard.ops.supervisor.options import Options

_OUTPUT_OPTION = re.compile(r"out|save|ckpt|checkpoint")
_USUAL_NAMES = ("checkpoints", "checkpoint", "ckpt", "ckpts")
_INPUT_OPTION = re.compile(r"load|resume|from|init|pretrain|teacher")


def save_directory(saved_in: Path) -> Path:
    """Trainer gives DeepSpeed a new directory for each checkpoint."""
    return saved_in.parent if TRAINER_FOLDER.fullmatch(saved_in.name) else saved_in


def save_directories(options: Options, announced: set[Path], since: float) -> list[Path]:
    unfinished = map(save_directory, unfinished_saves(options.run_dir, since))
    known = {*options.checkpoint_dirs, *announced, *unfinished}
    return sorted(known or set(_likely_save_directories(options.command, options.run_dir, since)))


def _likely_save_directories(command: Sequence[str], run_dir: Path, since: float) -> Iterator[Path]:
    """For a command that says nothing of its checkpoints: places it was given, and has saved to."""
    places = [run_dir]
    for before, word in itertools.pairwise(command):
        option, _, value = word.partition("=") if "=" in word else (before, "", word)
        is_positional = "=" not in word and not option.startswith("-")
        if value and (is_positional or (_OUTPUT_OPTION.search(option) and not _INPUT_OPTION.search(option))):
            places.append(Path(value).absolute())
    for place in filter(os.path.isdir, places):
        # The subfolders of any other place could be other jobs'.
        for folder in [place, *(place.glob("*") if place == run_dir else map(place.joinpath, _USUAL_NAMES))]:
            if any(one.path != folder and one.modified >= since for one in find_checkpoints(folder)):
                yield folder


def set_aside_diverged(paths: Sequence[Path], say: Callable[[str], None]) -> list[Path]:
    """Returns those moved. `repair` then points `latest` at the one before, or the run starts over."""
    moved = list(filter(Path.exists, paths))
    for path in moved:
        say(f"{path} was saved after the run had diverged; moved it to {set_aside(path)}")
    for directory in {path.parent for path in moved}:
        is_dangling = (tag := read_latest(directory)) is not None and directory / tag in moved
        if is_dangling and not find_checkpoints(directory):
            set_aside(directory / LATEST)
    return moved


def repair(
    directory: Path,
    choice: Choice,
    move_folders: bool,
    say: Callable[[str], None],
    moved: Sequence[Path] = (),
) -> None:
    latest, chosen = read_latest(directory), choice.checkpoint
    for checkpoint, problem in choice.rejected:
        if checkpoint.path not in moved:
            say(f"cannot resume from {checkpoint.path}: {problem}")
        is_in_the_way = move_folders and (_trainer_would_take(checkpoint) or _blocks_a_save(checkpoint))
        # A run that starts over would soon save over the only weights that are left.
        is_reused = problem.kind == "torn" or not re.search(r"\d", checkpoint.tag)
        is_last_copy = chosen is None and checkpoint.tag == latest and is_reused
        if (is_in_the_way or is_last_copy) and checkpoint.path != directory and checkpoint.path.exists():
            say(f"moved it to {set_aside(checkpoint.path)}")
    if chosen and chosen.state_dir == chosen.path != directory and not chosen.is_trainer_folder:
        tag = str(chosen.path.relative_to(directory))
        # With node-local storage only the first node has a `latest`, and the others cannot tell.
        may_create = chosen.tag.startswith("global_step") and choice.doubt is None
        if tag != latest and ((directory / LATEST).exists() or may_create):
            replace_file(directory / LATEST, tag)
            say(f"{directory / LATEST} now names {tag}")
    elif chosen is None and latest and any(one.path == directory / latest for one, _ in choice.rejected):
        say(f"no checkpoint is usable; moved {directory / LATEST} to {set_aside(directory / LATEST)}")
    elif chosen and chosen.has_weights_only:
        advice = (
            "; under DeepSpeed, Trainer resumes from it only with ds_guard inside" if move_folders else ""
        )
        say(f"{chosen.path} was saved with save_only_model, so the optimizer's state is lost{advice}")


def _blocks_a_save(checkpoint: Checkpoint) -> bool:
    """DeepSpeed refuses to save over NVMe offload files, so the run would crash on reaching this step."""
    return checkpoint.state_dir is not None and (checkpoint.state_dir / OFFLOAD_FOLDER).is_dir()


def _trainer_would_take(checkpoint: Checkpoint) -> bool:
    """It takes the highest number, whatever the folder holds, and has no pointer that could be moved."""
    is_bare = checkpoint.state_dir is None and bool(TRAINER_FOLDER.fullmatch(checkpoint.tag))
    return checkpoint.is_trainer_folder or is_bare
