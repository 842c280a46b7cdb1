"""Moves a checkpoint out of the way, without deleting it.

The new names match neither Trainer's search for checkpoints nor its rotation.
"""

from __future__ import annotations

import itertools
import re
from pathlib import Path

_UNUSABLE = re.compile(r"unusable-\d+-")
_KEPT = re.compile(r"^kept-\d+-")


def set_aside(path: Path) -> Path:
    """Rename what no restart may load to `unusable-N-NAME`."""
    return _rename(path, "unusable")


def was_set_aside(path: Path) -> bool:
    return bool(_UNUSABLE.match(path.name))


def keep(path: Path) -> Path:
    """Rename a good checkpoint that a save would overwrite to `kept-N-NAME`. It can still be resumed."""
    return _rename(path, "kept")


def original_name(path: Path) -> str:
    """Return the name that a checkpoint had before it was kept."""
    return _KEPT.sub("", path.name)


def _rename(path: Path, prefix: str) -> Path:
    names = (f"{prefix}-{number}-{path.name}" for number in itertools.count(1))
    return path.rename(next(place for place in map(path.with_name, names) if not place.exists()))
