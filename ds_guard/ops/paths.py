"""Paths as the manifest and the report show them."""

from __future__ import annotations

from pathlib import Path

from ds_guard.events.models import CheckpointEvent


def checkpoint_path(event: CheckpointEvent) -> Path:
    return Path(event.directory, event.tag or "")


def shown_path(path: Path | str, run_dir: Path) -> str:
    """Relative where it is inside the run directory."""
    for root in (run_dir.absolute(), run_dir.resolve()):
        if Path(path).is_relative_to(root):
            return Path(path).relative_to(root).as_posix()
    return str(path)
