"""Lists a checkpoint's files for the manifest, with their sizes and SHA-256."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ds_guard.events.models import EVENTS_FILE, MANIFEST_FILE

_HASHING_THREADS = 4


def list_files(path: Path, hashes: bool) -> dict[str, Any]:
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        files = list(
            pool.map(
                lambda file: _file(file, path, hashes), _files_under(path) if os.path.exists(path) else []
            )
        )
    whole = None
    if files and all(file["sha256"] for file in files):
        listing = "".join(f"{file['sha256']}  {file['path']}\n" for file in files)
        whole = hashlib.sha256(os.fsencode(listing)).hexdigest()
    return {"files": files, "sha256": whole}


def _files_under(path: Path) -> list[Path]:
    if os.path.isfile(path):
        return [path]
    found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    own_files = (MANIFEST_FILE, EVENTS_FILE) if os.path.exists(path / EVENTS_FILE) else ()
    return sorted((file for file in found if os.path.isfile(file) and file.name not in own_files), key=str)


def _file(file: Path, checkpoint: Path, hashes: bool) -> dict[str, Any]:
    name = file.name if file == checkpoint else file.relative_to(checkpoint).as_posix()
    try:
        return {"path": name, "bytes": file.stat().st_size, "sha256": _hash_file(file) if hashes else None}
    except OSError as error:
        return {"path": name, "bytes": None, "sha256": None, "error": error.strerror}


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
