"""Leaves a note in a checkpoint while a save overwrites it, so that the scanner can tell a torn one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_guard.checkpoints.overwrites import begin_overwrite, end_overwrite
from ds_guard.runtime.failures import never_failing


class OverwriteNotes:
    """Saving the same step of the same run again needs no note: any mix of its files is whole."""

    def __init__(self) -> None:
        self._current: tuple[str, int] | None = None

    def remember(self, folder: Path, step: int) -> None:
        """The folder holds this run as it is at `step`."""
        self._current = os.path.abspath(folder), step

    @contextmanager
    def saving(self, folder: Path, step: int, writes: bool) -> Iterator[None]:
        """`writes` is true on one rank for each copy of the folder. The note stays if the save fails."""
        with never_failing("noting that a checkpoint is being overwritten"):
            if writes and folder.is_dir() and self._current != (os.path.abspath(folder), step):
                begin_overwrite(folder)
        yield
        self.remember(folder, step)
        with never_failing("noting that a checkpoint has been overwritten"):
            if writes:
                end_overwrite(folder)
