"""Measures whether processes move data in bulk, as in an upload, by the kernel's own counts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ds_guard.liveness.kernel import open_files, tcp_traffic

WAIT_BEFORE_MEASURING = 0.25
"""The share of the stall timeout that passes first, so that a step that is merely long pays nothing."""

_BYTES_PER_SECOND = 2**17
# Logging and polling move few bytes at a time, however often they do it.
_SMALLEST_WRITE = 4096
_SMALLEST_SEGMENT = 1000


class _Count(NamedTuple):
    moved: int
    least: int = 0
    """What its calls or segments would have moved if each were just large enough to count."""


class TransferMeter:
    """Counts writes, reads from storage and TCP traffic. Reading a cached file again is only polling.

    What the calling thread writes is left out, so that heartbeats are no sign of work.
    """

    def __init__(self, stall_timeout: float) -> None:
        self._enough = _BYTES_PER_SECOND * stall_timeout
        self._counts: dict[tuple[str, int], _Count] | None = None
        self._moved = 0

    def has_moved_enough(self, pids: Iterable[int]) -> bool:
        """Whether a stall timeout's worth has been moved since the first call, or since the last True."""
        before, self._counts = self._counts, dict(_read_counts(list(pids)))
        if before is None:
            return False
        for key, count in self._counts.items():
            earlier = before.get(key, _Count(0))
            if count.moved - earlier.moved >= max(0, count.least - earlier.least):
                self._moved += count.moved - earlier.moved
        if self._moved < self._enough:
            return False
        self._moved = 0
        return True


def _read_counts(pids: list[int]) -> Iterator[tuple[tuple[str, int], _Count]]:
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):
            io = _read_io(str(pid))
            if pid == os.getpid():
                own = _read_io("thread-self")
                io = {name: number - own[name] for name, number in io.items()}
            yield ("written", pid), _Count(io["wchar"], io["syscw"] * _SMALLEST_WRITE)
            yield ("read", pid), _Count(io["read_bytes"])
    names = {name for pid in pids for _, name in open_files(pid)}
    for one in tcp_traffic():
        if f"socket:[{one.inode}]" in names:
            yield ("sent", one.inode), _Count(one.sent, one.segments_sent * _SMALLEST_SEGMENT)
            yield ("received", one.inode), _Count(one.received, one.segments_received * _SMALLEST_SEGMENT)


def _read_io(entry: str) -> dict[str, int]:
    lines = Path("/proc", entry, "io").read_text(encoding="ascii").splitlines()
    return {name: int(number) for name, _, number in (line.partition(": ") for line in lines)}
