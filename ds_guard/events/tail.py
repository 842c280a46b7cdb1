"""Reads a growing file a piece at a time, across rotation and truncation."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

CHUNK_BYTES = 2**20
_FINGERPRINT_BYTES = 256


class Tail:
    """Each call of `chunks` yields what was written since the last one.

    An empty chunk marks the start of a new file: half a line from before it will never be completed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.modified: float | None = None
        self._file: BinaryIO | None = None
        self._last_read = b""

    def chunks(self) -> Iterator[bytes]:
        if self._file is not None:
            if self._was_rewritten(self._file):
                self._file.seek(0)
                self._last_read = b""
                yield b""
            yield from self._read(self._file)
            if not self._was_replaced(self._file):
                return
            self.close()
            yield b""
        try:
            self._file = open(self.path, "rb", buffering=0)  # noqa: SIM115 (kept open between calls)
        except FileNotFoundError:
            return
        yield from self._read(self._file)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
        self._last_read = b""

    def _read(self, file: BinaryIO) -> Iterator[bytes]:
        while chunk := file.read(CHUNK_BYTES):
            self._last_read = (self._last_read + chunk[-_FINGERPRINT_BYTES:])[-_FINGERPRINT_BYTES:]
            yield chunk
        self.modified = os.fstat(file.fileno()).st_mtime

    def _was_rewritten(self, file: BinaryIO) -> bool:
        # Comparing sizes would miss a file that was emptied and has outgrown our offset since.
        if not file.seekable():
            return False
        length = len(self._last_read)
        return os.pread(file.fileno(), length, file.tell() - length) != self._last_read

    def _was_replaced(self, file: BinaryIO) -> bool:
        try:
            # Opening, unlike stat, makes an NFS client fetch what other hosts have written.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return False
        try:
            return not os.path.sameopenfile(descriptor, file.fileno())
        finally:
            os.close(descriptor)
