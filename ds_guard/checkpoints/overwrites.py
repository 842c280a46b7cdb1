"""The note that a guarded save keeps in a checkpoint for as long as it is overwriting it.

The note lists the files as they were. A save that was cut off has torn the checkpoint if it replaced some
of them, and has not if it replaced none or all.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint, read_json
from ds_guard.checkpoints.problems import Problem
from ds_guard.events.incident import Record
from ds_guard.files import replace_file

OVERWRITE_FILE = "ds_guard_overwrite.json"


class _Note(Record):
    version: int = 1
    files: dict[str, tuple[int, int]]
    """The size and the time in nanoseconds of each."""
    was_torn: bool = False


def begin_overwrite(folder: Path) -> None:
    checkpoint = Checkpoint(folder)
    if files := _stamps(checkpoint):
        note = _Note(files=files, was_torn=cut_off_overwrite(checkpoint) is not None)
        replace_file(folder / OVERWRITE_FILE, note.model_dump_json())


def end_overwrite(folder: Path) -> None:
    (folder / OVERWRITE_FILE).unlink(missing_ok=True)


def cut_off_overwrite(checkpoint: Checkpoint) -> Problem | None:
    try:
        note = _Note.model_validate(read_json(checkpoint.path / OVERWRITE_FILE))
    except ValueError:
        return None
    files = _stamps(checkpoint)
    kept = [name for name, stamp in files.items() if note.files.get(name) == stamp]
    if not kept or (len(kept) == len(files) and not note.was_torn):
        return None
    return Problem(kind="torn", file=kept[0], message="a save over this checkpoint stopped before it")


def _stamps(checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    stamps = {}
    for path in checkpoint.saved_files():
        # NFS refreshes what it knows of another node's file only when the file is opened.
        with contextlib.suppress(OSError), path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamps[checkpoint.name_of(path)] = status.st_size, status.st_mtime_ns
    return stamps
