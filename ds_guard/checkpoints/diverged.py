"""The mark on a checkpoint whose weights are finite, but which was saved after the run had gone wrong."""

from __future__ import annotations

import json
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint, modified_at
from ds_guard.files import replace_file

DIVERGED_FILE = "ds_guard_diverged.json"


def mark_diverged(folder: Path, healthy_until: int) -> None:
    replace_file(folder / DIVERGED_FILE, json.dumps({"version": 1, "healthy_until": healthy_until}))


def unmark_diverged(folder: Path) -> None:
    (folder / DIVERGED_FILE).unlink(missing_ok=True)


def is_marked_diverged(folder: Path) -> bool:
    """A save without the guard leaves the mark in place, and outdates it."""
    marked_at = modified_at(folder / DIVERGED_FILE)
    return marked_at > 0 and marked_at >= Checkpoint(folder).modified
