"""Gives a lineage to the checkpoints that record none: an unguarded command's, and an older release's."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ds_guard.checkpoints.layout import TRAINER_FOLDER, Checkpoint, find_checkpoints, read_latest
from ds_guard.checkpoints.lineage import Lineage, Lineages, real_path, sources_through
from ds_guard.checkpoints.overwrites import OVERWRITE_FILE
from ds_guard.checkpoints.records import read_record
from ds_guard.checkpoints.samples import fingerprint
from ds_guard.events.models import CheckpointEvent
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.runs import Run

UNGUARDED = "unguarded"
"""The lineage of all that a command without the guard saves."""

_OUTPUT_OPTION = re.compile(r"out|save|ckpt|checkpoint")
_USUAL_NAMES = ("checkpoints", "checkpoint", "ckpt", "ckpts")
_INPUT_OPTION = re.compile(r"load|resume|from|init|pretrain|teacher")


def watched_directories(options: Options) -> list[Path]:
    """Return where a command that says nothing of its checkpoints may save."""
    return [real_path(one) for one in options.checkpoint_dirs or _likely_directories(options)]


def _likely_directories(options: Options) -> Iterator[Path]:
    places = []
    for before, word in itertools.pairwise(options.command):
        option, _, value = word.partition("=") if "=" in word else (before, "", word)
        is_positional = "=" not in word and not option.startswith("-")
        if value and (is_positional or (_OUTPUT_OPTION.search(option) and not _INPUT_OPTION.search(option))):
            places.append(Path(value))
    # Any other subfolder of these places could be another job's.
    folders = [place / name for place in filter(os.path.isdir, places) for name in ("", *_USUAL_NAMES)]
    return filter(os.path.isdir, [options.run_dir, *options.run_dir.glob("*"), *folders])


def note_what_is_there(run: Run, options: Options, began: float | None = None) -> None:
    """Record the checkpoints that no attempt may claim. An older record shows only when its run `began`."""
    with contextlib.suppress(OSError):
        for directory in watched_directories(options):
            found = [one for one in _inside(directory) if began is None or one.modified < began]
            run.found = sorted({*run.found, *map(fingerprint, found)})
            if (tag := read_latest(directory)) and any(one.path == directory / tag for one in found):
                run.latest.setdefault(directory, tag)


def adopt_unguarded_saves(lineages: Lineages, run: Run, options: Options, announced: Iterable[Path]) -> None:
    """Adopt what the command has said that it saves, and what has appeared where it was expected to."""
    watched, announced = watched_directories(options), set(map(real_path, announced))
    saves = [one for directory in watched for one in _inside(directory)]
    if not options.checkpoint_dirs and announced:
        saves = []  # its own word beats a guess from its command line
    for directory in set(map(save_directory_of, announced)):
        saves += [one for one in _inside(directory) if announced & {one.path, one.state_dir}]
    new = [one for one in saves if fingerprint(one) not in run.found]
    if new := [one for one in new if read_record(one) is None and lineages.owner_of(one) is None]:
        lineage = lineages.by_id.get(UNGUARDED) or lineages.add(Lineage(id=UNGUARDED))
        _adopt(lineages, lineage, new)
        for directory in set(lineage.directories) & set(run.latest) if not lineage.continued_from else ():
            lineage.continued_from = sources_through(Checkpoint(directory / run.latest[directory]))
        lineages.write(lineage)


def adopt_recorded_saves(lineages: Lineages, saves: Iterable[CheckpointEvent]) -> None:
    """Give each engine of a record without lineages the saves that it was the last to make."""
    last = {_folder_of(event): event for event in saves}
    for engine in sorted({event.engine for event in last.values()}):
        own = [(Checkpoint(path), event) for path, event in last.items() if event.engine == engine]
        lineage = lineages.add(Lineage())
        # One of another step is not that save, unless the guard was cut off in replacing it.
        saved = [one for one, event in own if one.step == event.step or (one.path / OVERWRITE_FILE).exists()]
        _adopt(lineages, lineage, [one for one in saved if one.path.exists()])
        lineages.write(lineage)


def save_directory_of(announced: Path) -> Path:
    """Return the directory that a checkpoint is listed in. Trainer gives DeepSpeed a new one for each."""
    return (_trainer_folder_of(announced) or announced).parent


def _adopt(lineages: Lineages, lineage: Lineage, checkpoints: list[Checkpoint]) -> None:
    lineage.adopted = sorted(map(fingerprint, [*lineages.checkpoints_of(lineage), *checkpoints]))
    for directory in {one.path.parent for one in checkpoints}:
        lineage.add_directory(directory)


def _inside(directory: Path) -> list[Checkpoint]:
    return [one for one in find_checkpoints(directory) if one.path != directory and one.path.exists()]


def _folder_of(event: CheckpointEvent) -> Path:
    tag = real_path(event.directory) / (event.tag or "")
    return _trainer_folder_of(tag) or tag


def _trainer_folder_of(tag: Path) -> Path | None:
    return tag.parent if TRAINER_FOLDER.fullmatch(tag.parent.name) else None
