"""Checks what a call that exports a model has written. It raises nothing and uses no collective."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.nn import Module

from ds_guard.checkpoints.allowances import ALLOWANCES_KEY, EMPTY_KEY, GUARD_STATE_FILE, Allowed, merged
from ds_guard.checkpoints.export_scan import ExportScan, has_parameter_name
from ds_guard.checkpoints.exports import Export, group_shards, weight_files
from ds_guard.files import replace_file
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.saves.export_notices import BadExports
from ds_guard.runtime.saves.export_verdict import (
    FindMissing,
    ModelFacts,
    allowed_among,
    are_finite,
    describe,
    find_problems,
)

_ACTIVITY = "checking an export"
_RECORD_VERSION = 1
logger = logging.getLogger("ds_guard")

_Stamps = dict[Path, tuple[int, int, int]]


@dataclass
class ExportCall:
    """One call that exports a model, on a rank that may write it."""

    folder: Path
    model: Module
    file_name: str | None = None
    """Where the caller chooses it."""
    was_checked: Callable[[], bool] = lambda: False
    """Whether the guard has just found these weights finite."""
    find_missing: FindMissing | None = None
    subfolders: tuple[str, ...] = ()
    """Those that it writes to as well."""
    why_no_result: Callable[[Export], str | None] = lambda _export: None
    """Says why one of its exports is not the run's result, if it is not. A bad one then gets a warning."""

    def stamps(self) -> _Stamps:
        if self.file_name:
            return _stamps([self.folder / self.file_name])
        folders = [self.folder, *(self.folder / name for name in self.subfolders)]
        return _stamps(file for folder in folders for file in weight_files(folder))


class _Running(threading.local):
    """A thread's export. Trainer's `save_model` calls `save_pretrained`, and may delete what that wrote."""

    def __init__(self) -> None:
        self.calls: list[tuple[ExportCall, _Stamps]] | None = None
        """The outermost first, each with its folder's files as they were before. None outside an export."""
        self.sources: dict[Path, Callable[[], Iterable[Any]]] = {}
        """By folder, the tensors that were handed over to be written."""


_running = _Running()
_bad_exports = BadExports()


@contextlib.contextmanager
def exporting(describe_call: Callable[[], ExportCall | None]) -> Iterator[None]:
    """Surround an export. Its files are checked when the outermost such block ends without an error.

    `describe_call` returns None on a rank that writes nothing.
    """
    is_outermost = _running.calls is None
    calls = _running.calls = [] if _running.calls is None else _running.calls
    try:
        with never_failing(_ACTIVITY):
            if call := describe_call():
                call.folder = call.folder.resolve()
                calls.append((call, call.stamps()))
        yield
        if is_outermost and calls:
            with never_failing(_ACTIVITY):
                _check_calls(calls)
            _bad_exports.review()
    finally:
        if is_outermost:
            _running.calls, _running.sources = None, {}


def note_source(tensors: Callable[[], Iterable[Any]]) -> None:
    """Name the tensors that the running export writes, so that its files need not be read back."""
    if _running.calls:
        _running.sources[_running.calls[-1][0].folder] = tensors


def _check_calls(calls: list[tuple[ExportCall, _Stamps]]) -> None:
    seen: set[Path] = set()
    for call, before in reversed(calls):  # the innermost knows the names under which it has saved
        written = [file for file, stamp in call.stamps().items() if before.get(file) != stamp]
        for export in group_shards(file for file in written if file not in seen):
            _check(export, call, [other for other, _ in calls if other.folder == call.folder])
        seen.update(written)


def _check(export: Export, call: ExportCall, same_place: list[ExportCall]) -> None:
    facts, stamps = ModelFacts.of(call.model), _stamps(export.files)
    scan = ExportScan(export, export.folder, facts.sizes)
    if not scan.is_readable:  # another rank is writing the same files, and will check them
        return
    source = _running.sources.get(call.folder)
    intended = allowed_among(scan.tensors, facts.allowed_at_start)
    allowed = merged(facts.allowed, intended)

    def is_known_finite() -> bool:
        return any(one.was_checked() for one in same_place) or (source is not None and are_finite(source()))

    problems = find_problems(scan, export, allowed, is_known_finite, call.find_missing)
    if not problems:
        # Transformers leaves an earlier single file beside new shards, and then loads that one.
        if not (export.is_sharded and export.path.exists()):
            _bad_exports.withdraw(export.path)
        empty = [name for name in scan.tensors if facts.sizes.get(name) == 0]
        # The record is left only where the scanner would fail the export without it.
        if "nan" in intended.values() or any(map(has_parameter_name, [*intended, *empty])):
            record = {"version": _RECORD_VERSION, ALLOWANCES_KEY: intended, EMPTY_KEY: empty}
            replace_file(export.folder / GUARD_STATE_FILE, json.dumps(record))
        return
    message = describe(export.path, problems, facts.is_partitioned)
    if reason := next(filter(None, (one.why_no_result(export) for one in same_place)), None):
        logger.warning("ds_guard: %s\n  This does not fail the run: %s.", message, reason)
    else:
        absent = [one.tensor for one in problems if one.kind == "missing" and one.tensor]
        is_still_bad = functools.partial(_is_still_bad, export, stamps, facts.sizes, allowed, absent)
        _bad_exports.report(export.path, message, is_still_bad)


def _is_still_bad(
    export: Export, stamps: _Stamps, sizes: dict[str, int], allowed: dict[str, Allowed], absent: list[str]
) -> bool:
    now = _stamps(export.files)
    if not now or now == stamps:
        return bool(now)
    scan = ExportScan(export, export.folder, sizes)
    if not scan.is_readable or not scan.tensors.keys() >= set(absent):
        return True
    return bool(find_problems(scan, export, allowed, is_known_finite=lambda: False))


def _stamps(files: Iterable[Path]) -> _Stamps:
    """Return what changes with each write, for those of the files that exist."""
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            stamps[file] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return stamps
