"""Moves a checkpoint out of a restart's way, without deleting it."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

_PREFIX = "unusable"


def set_aside(path: Path) -> Path:
    """The new name matches neither Trainer's search for checkpoints nor its rotation."""
    names = (f"{_PREFIX}-{number}-{path.name}" for number in itertools.count(1))
    return path.rename(next(place for place in map(path.with_name, names) if not place.exists()))


def was_set_aside(path: Path) -> bool:
    return bool(re.match(rf"{_PREFIX}-\d+-", path.name))
