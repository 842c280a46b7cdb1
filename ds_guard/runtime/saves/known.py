"""The checkpoints that this process has saved or loaded, and which of them hold wrecked weights."""

from __future__ import annotations

from pathlib import Path

from ds_guard.checkpoints.diverged import is_marked_diverged, mark_diverged
from ds_guard.checkpoints.layout import LATEST, read_latest
from ds_guard.files import replace_file


class KnownCheckpoints:
    """A step's number alone does not tell, since the count goes on after a rollback."""

    def __init__(self) -> None:
        self.steps: dict[Path, int] = {}
        self._wrecked: set[Path] = set()

    def add(self, folder: Path, step: int, is_wrecked: bool) -> None:
        self.steps[folder] = step
        self._wrecked = self._wrecked | {folder} if is_wrecked else self._wrecked - {folder}

    def is_wrecked(self, folder: Path) -> bool:
        return folder in self._wrecked or is_marked_diverged(folder)

    def last_good(self, until: int, directory: Path | None = None) -> Path | None:
        """Of those that are still there."""
        early = (one for one, step in self.steps.items() if step <= until and directory in (None, one.parent))
        good = (one for one in early if one.exists() and not self.is_wrecked(one))
        return max(good, key=self.steps.__getitem__, default=None)

    def doubt_after(self, healthy_until: int) -> list[Path]:
        later = [folder for folder, step in self.steps.items() if step > healthy_until]
        self._wrecked.update(later)
        return later

    def keep_restarts_from(self, folders: list[Path], healthy_until: int) -> None:
        """Nothing is moved, since the script may still look for its own checkpoints."""
        for folder in filter(Path.exists, folders):
            mark_diverged(folder, healthy_until)
            directory = folder.parent
            if read_latest(directory) == folder.name and (good := self.last_good(healthy_until, directory)):
                replace_file(directory / LATEST, good.name)
