"""Lists a checkpoint's files for the manifest, with their sizes and SHA-256."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.cores import usable_cores
from ds_guard.events.models import EVENTS_FILE, MANIFEST_FILE
from ds_guard.terminal import ProgressLine

_Advance = Callable[[int], None]


def list_files(path: Path, hashes: bool) -> dict[str, Any]:
    """Return an entry for each file, and one SHA-256 for them all if each has its own."""
    files = _files_under(path) if os.path.exists(path) else []
    entries = _hashed_entries(files, path) if hashes else [_entry(file, path, None) for file in files]
    whole = None
    if entries and all(entry["sha256"] for entry in entries):
        listing = "".join(f"{entry['sha256']}  {entry['path']}\n" for entry in entries)
        whole = hashlib.sha256(os.fsencode(listing)).hexdigest()
    return {"files": entries, "sha256": whole}


def _files_under(path: Path) -> list[Path]:
    if os.path.isfile(path):
        return [path]
    found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    own_files = (MANIFEST_FILE, EVENTS_FILE) if os.path.exists(path / EVENTS_FILE) else ()
    return sorted((file for file in found if os.path.isfile(file) and file.name not in own_files), key=str)


def _hashed_entries(files: list[Path], checkpoint: Path) -> list[dict[str, Any]]:
    """Hash one file on each core. hashlib releases the GIL, so threads are enough."""
    sizes = {file: _entry(file, checkpoint, None)["bytes"] or 0 for file in files}
    line = ProgressLine(f"hashing {checkpoint.name}", sum(sizes.values()))
    lock, is_over = threading.Lock(), threading.Event()

    def advance(nbytes: int) -> None:
        if is_over.is_set():
            raise CancelledError
        with lock:
            line.advance(nbytes)

    with line, ThreadPoolExecutor(usable_cores()) as pool:
        try:
            # The largest go first, so that the threads finish together.
            by_size = sorted(files, key=sizes.__getitem__, reverse=True)
            futures = {file: pool.submit(_entry, file, checkpoint, advance) for file in by_size}
            return [futures[file].result() for file in files]
        finally:
            is_over.set()  # Ctrl-C must not wait for the rest


def _entry(file: Path, checkpoint: Path, advance: _Advance | None) -> dict[str, Any]:
    """Describe a file. It is hashed only if there is an `advance` to report to."""
    name = file.name if file == checkpoint else file.relative_to(checkpoint).as_posix()
    try:
        return {"path": name, "bytes": file.stat().st_size, "sha256": advance and _hash_file(file, advance)}
    except OSError as error:
        return {"path": name, "bytes": None, "sha256": None, "error": error.strerror}


def _hash_file(path: Path, advance: _Advance) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
            advance(len(chunk))
    return digest.hexdigest()
