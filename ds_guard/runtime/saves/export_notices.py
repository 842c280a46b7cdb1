"""Gives one notice for each bad export, and says when a later save has replaced it."""

from __future__ import annotations

import atexit
import fcntl
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ds_guard.escaping import printable
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.recorder import current_recorder

_LOCK_FOLDER = "bad_exports"


class BadExports:
    """The bad exports that still stand.

    Many ranks may write the same files, and another may replace them. So each bad export has a file in the
    run directory, and the rank that holds its lock is the one that speaks.
    """

    def __init__(self) -> None:
        self._standing: dict[Path, Callable[[], bool]] = {}
        self._locks: dict[Path, IO[str]] = {}

    def report(self, path: Path, message: str, is_still_bad: Callable[[], bool]) -> None:
        """Give the notice, unless this or another rank has given it for the same place."""
        if not self._is_on_record(path):
            self._forget(path)
        if path not in self._standing:
            if not self._claim(path):
                return
            current_recorder().notice("bad-export", message, [own_rank()], path=path)
        self._standing[path] = is_still_bad
        # A script may replace the file by means that are not watched. The last handler runs first.
        atexit.unregister(self.review)
        atexit.register(self.review)

    def review(self) -> None:
        """Withdraw those that have been removed, or replaced by sound files."""
        for path, is_still_bad in list(self._standing.items()):
            with never_failing("checking an export again"):
                if not is_still_bad():
                    self.withdraw(path)

    def withdraw(self, path: Path) -> None:
        """Say that the export at `path` is no longer bad, if any rank has said that it was."""
        if self._is_on_record(path):
            message = printable(f"the bad export {path} has been replaced or removed")
            current_recorder().notice("export-replaced", message, path=path)
            if lock := _lock_file(path):
                lock.unlink(missing_ok=True)
        self._forget(path)

    def _is_on_record(self, path: Path) -> bool:
        lock = _lock_file(path)
        return (path in self._standing and path not in self._locks) or bool(lock and os.path.exists(lock))

    def _claim(self, path: Path) -> bool:
        """Whether this rank is the one to speak. Without a run directory or locks, each does."""
        try:
            if lock := _lock_file(path):
                lock.parent.mkdir(parents=True, exist_ok=True)
                self._locks[path] = lock.open("w")
                fcntl.flock(self._locks[path], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._forget(path)
            return not isinstance(error, BlockingIOError)
        return True

    def _forget(self, path: Path) -> None:
        self._standing.pop(path, None)
        if path in self._locks:
            self._locks.pop(path).close()


def _lock_file(path: Path) -> Path | None:
    run_dir, name = current_recorder().run_dir, hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    return run_dir / _LOCK_FOLDER / f"{name}.lock" if run_dir else None
