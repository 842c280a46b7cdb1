"""What a checkpoint says of itself: the record of its save, and the mark of divergence.

Both list samples of the files that they speak of. So they survive any copy, and lapse when a program
without the guard saves over those files.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Literal

from ds_guard.checkpoints.layout import Checkpoint, read_json
from ds_guard.checkpoints.samples import Sample, are_unchanged, sample_files, was_saved_over
from ds_guard.events.incident import Record
from ds_guard.files import replace_file

SAVE_FILE = "ds_guard_save.json"
DIVERGED_FILE = "ds_guard_diverged.json"


class Source(Record):
    """A checkpoint of another training that this one began from."""

    path: str
    step: int
    lineage: str | None = None


class SaveRecord(Record):
    """Written when a save has ended."""

    version: Literal[1] = 1
    lineage: str
    step: int
    continued_from: list[Source] = []
    """The nearest first."""
    run: str | None = None
    traits: dict[str, str] = {}
    """With `run`, they let a supervised training find its checkpoints if the run directory is lost."""
    files: dict[str, Sample] = {}
    """Empty if the files were still being written in the background."""
    is_checked: bool = False
    """The guard found the saved state finite."""
    is_suspect: bool = False
    """It was saved while the loss looked diverged. Unlike the mark, this keeps no restart away."""
    round: str | None = None
    """Shared by the saves that engines which train together made in turn."""
    partners: int = 0
    """How many other engines' saves of that round a resume needs."""
    companions: int = 0
    """How many other engines train with it and are resumed. Some may be saved less often."""


class _Mark(Record):
    version: int = 1
    healthy_until: int = 0
    files: dict[str, Sample] = {}


def read_record(checkpoint: Checkpoint) -> SaveRecord | None:
    """Return the record of the save that the checkpoint holds now, if it has one."""
    for folder in _folders_of(checkpoint):
        with contextlib.suppress(ValueError):
            record = SaveRecord.model_validate(read_json(folder / SAVE_FILE))
            is_outdated = was_saved_over(folder, record.files)
            return None if is_outdated else record
    return None


def write_record(folder: Path, record: SaveRecord) -> None:
    _write_note(folder / SAVE_FILE, record)


def is_as_checked(checkpoint: Checkpoint) -> bool:
    """Whether the guard checked this save, saw it complete, and its files are still those."""
    record = read_record(checkpoint)
    return bool(
        record and record.is_checked and record.files and are_unchanged(checkpoint.path, record.files)
    )


def mark_diverged(checkpoint: Checkpoint, healthy_until: int) -> None:
    mark = _Mark(healthy_until=healthy_until, files=sample_files(checkpoint))
    _write_note(checkpoint.path / DIVERGED_FILE, mark)


def is_marked_diverged(checkpoint: Checkpoint) -> bool:
    for folder in _folders_of(checkpoint):
        with contextlib.suppress(ValueError):
            mark = _Mark.model_validate(read_json(folder / DIVERGED_FILE))
            if mark.files:
                return not was_saved_over(folder, mark.files)
            # Older marks list no files. Only a save without the guard would have left one in place.
            facts = checkpoint.description
            return facts.step is None or facts.has_guard_state
    return False


def _folders_of(checkpoint: Checkpoint) -> list[Path]:
    """Return its own folder, and the tag inside if it is a `checkpoint-N`."""
    return [folder for folder in dict.fromkeys([checkpoint.path, checkpoint.state_dir]) if folder]


def _write_note(path: Path, note: Record) -> None:
    """Write a file, and keep its folder's time, by which Trainer decides what to delete."""
    before = path.parent.stat()
    replace_file(path, note.model_dump_json())
    with contextlib.suppress(OSError):
        os.utime(path.parent, ns=(before.st_atime_ns, before.st_mtime_ns))
