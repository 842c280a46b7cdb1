"""Marks in the run directory that say where a save is under way.

One that a kill leaves behind leads any later supervisor to the damage, also after a first save.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ds_guard.checkpoints.layout import modified_at
from ds_guard.files import replace_file

_FOLDER = "supervisor/saving"


def mark_save(run_dir: Path, directory: Path) -> Path:
    """Returns the mark, which is to be removed when the save has ended."""
    place = os.fsencode(os.path.abspath(directory))
    mark = run_dir / _FOLDER / f"{hashlib.sha256(place).hexdigest()[:32]}.path"
    mark.parent.mkdir(parents=True, exist_ok=True)
    replace_file(mark, place)
    return mark


def unfinished_saves(run_dir: Path, since: float) -> list[Path]:
    """The directories of the saves that began after `since` and have not ended."""
    directories = []
    for mark in (run_dir / _FOLDER).glob("*.path"):
        with contextlib.suppress(OSError):  # its save has just ended
            if modified_at(mark) >= since:
                directories.append(Path(os.fsdecode(mark.read_bytes())))
    return directories
