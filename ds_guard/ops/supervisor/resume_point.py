"""Leaves a run's checkpoints so that "the latest" is a clean one, whoever loads it. Nothing is deleted."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ds_guard.checkpoints.layout import LATEST, TRAINER_FOLDER, Checkpoint, find_checkpoints, read_latest
from ds_guard.checkpoints.resume import Choice
from ds_guard.files import replace_file
from ds_guard.ops.supervisor.options import Options

_OUTPUT_OPTION = re.compile(r"out|save|ckpt|checkpoint")
_USUAL_NAMES = ("checkpoints", "checkpoint", "ckpt", "ckpts")
_INPUT_OPTION = re.compile(r"load|resume|from|init|pretrain|teacher")


def save_directory(saved_in: Path) -> Path:
    """Trainer gives DeepSpeed a new directory for each checkpoint."""
    return saved_in.parent if TRAINER_FOLDER.fullmatch(saved_in.name) else saved_in


def save_directories(options: Options, announced: set[Path], since: float) -> list[Path]:
    known = {*options.checkpoint_dirs, *announced}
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


def repair(directory: Path, choice: Choice, move_folders: bool, say: Callable[[str], None]) -> None:
    for checkpoint, problem in choice.rejected:
        say(f"cannot resume from {checkpoint.path}: {problem}")
        # Trainer takes the highest number, and has no pointer that could be moved.
        if move_folders and _trainer_would_take(directory, checkpoint):
            say(f"moved it to {_set_aside(checkpoint.path)}")
    latest, chosen = read_latest(directory), choice.checkpoint
    if chosen and chosen.state_dir == chosen.path != directory and not chosen.is_trainer_folder:
        tag = str(chosen.path.relative_to(directory))
        if tag != latest and ((directory / LATEST).exists() or chosen.tag.startswith("global_step")):
            replace_file(directory / LATEST, tag)
            say(f"{directory / LATEST} now names {tag}")
    elif chosen is None and latest and any(one.path == directory / latest for one, _ in choice.rejected):
        say(f"no checkpoint is usable; moved {directory / LATEST} to {_set_aside(directory / LATEST)}")


def _trainer_would_take(directory: Path, checkpoint: Checkpoint) -> bool:
    return checkpoint.path != directory and checkpoint.is_trainer_folder and checkpoint.path.exists()


def _set_aside(path: Path) -> Path:
    """The new name matches neither Trainer's search for checkpoints nor its rotation."""
    names = (f"unusable-{number}-{path.name}" for number in itertools.count(1))
    return path.rename(next(place for place in map(path.with_name, names) if not place.exists()))
