"""Reads one stretch of a file, for its checksum and its NaN and inf. This is the scan's unit of work."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from ds_guard.checkpoints.crc import share_of_crc
from ds_guard.checkpoints.floats import FORMATS, count_nonfinite

STRETCH_BYTES = 4 * 2**20
_CHUNK_BYTES = 2**18


class Stretch(NamedTuple):
    owner: int
    """The number of the storage or tensor that it is part of."""
    start: int
    nbytes: int
    dtype: str
    """The values are looked at only if this is one of `FORMATS`."""
    counts_all: bool = True
    """False if it is enough to know that there is a non-finite value."""
    checksum_end: int | None = None
    """Where the data end that one CRC covers. None if no checksum is wanted."""

    def split(self) -> Iterator[Stretch]:
        """Yield parts of at most `STRETCH_BYTES`."""
        for done in range(0, self.nbytes, STRETCH_BYTES):
            yield self._replace(start=self.start + done, nbytes=min(STRETCH_BYTES, self.nbytes - done))


class Tally(NamedTuple):
    """What a stretch holds. One owner's tallies add up in any order, and their checksums by XOR."""

    owner: int
    nbytes: int
    checksum: int
    nan: int
    inf: int


def read_stretch(descriptor: int, stretch: Stretch) -> Tally:
    number, end = FORMATS.get(stretch.dtype), stretch.start + stretch.nbytes
    crc = nan = inf = 0
    for start in range(stretch.start, end, _CHUNK_BYTES):
        chunk = os.pread(descriptor, min(_CHUNK_BYTES, end - start), start)
        if stretch.checksum_end is not None:
            crc = zlib.crc32(chunk, crc)
        if number and (stretch.counts_all or not nan + inf):
            more_nan, more_inf = count_nonfinite(chunk, number)
            nan, inf = nan + more_nan, inf + more_inf
    checksum = 0 if stretch.checksum_end is None else share_of_crc(crc, stretch.checksum_end - end)
    return Tally(stretch.owner, stretch.nbytes, checksum, nan, inf)
