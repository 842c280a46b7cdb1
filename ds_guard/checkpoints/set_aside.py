"""Moves a checkpoint out of the way, without deleting it.

The new names match neither Trainer's search for checkpoints nor its rotation.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
from pathlib import Path

_UNUSABLE = re.compile(r"unusable-\d+-")
_KEPT = re.compile(r"^kept-\d+-")


def set_aside(path: Path) -> Path:
    """Rename what no restart may load to `unusable-N-NAME`."""
    # Accelerate takes the number in any name within its `checkpoints` for that of a save.
    is_accelerates = path.parent.name == "checkpoints" and re.fullmatch(r"checkpoint_\d+", path.name)
    return _rename(path, "unusable", path.parent.parent if is_accelerates else path.parent)


def was_set_aside(path: Path) -> bool:
    return bool(_UNUSABLE.match(path.name))


def keep(path: Path) -> Path:
    """Rename a good checkpoint that a save would overwrite to `kept-N-NAME`. It can still be resumed."""
    return _rename(path, "kept", path.parent)


def link_into(folder: Path, path: Path) -> Path | None:
    """Give a checkpoint's files second names in a folder, which takes no room. None across file systems."""
    place = folder / f"{path.parent.name}-{path.name}"
    try:
        shutil.rmtree(place, ignore_errors=True)
        return Path(shutil.copytree(path, place, copy_function=os.link))
    except OSError:
        shutil.rmtree(place, ignore_errors=True)
        return None


def original_name(path: Path) -> str:
    """Return the name that a checkpoint had before it was kept."""
    return _KEPT.sub("", path.name)


def _rename(path: Path, prefix: str, folder: Path) -> Path:
    names = (f"{prefix}-{number}-{path.name}" for number in itertools.count(1))
    return path.rename(next(place for place in map(folder.joinpath, names) if not place.exists()))
