"""The lines of a large piece of a log, grouped by what they look like without their numbers."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, compress, count, repeat

# Keeps every byte in its place. Bytes beyond ASCII are made alike, since a progress bar has many.
_MASK = bytes.maketrans(
    (string.ascii_uppercase + string.digits).encode() + bytes(range(128, 256)),
    (string.ascii_lowercase + "0" * 10).encode() + b"#" * 128,
)


def shape_of(line: bytes) -> bytes:
    return line.translate(_MASK)


class Shapes:
    """A block of whole lines. A log repeats itself, so most questions need only its few distinct shapes."""

    def __init__(self, block: bytes) -> None:
        self.block = block
        self.masked = shape_of(block)
        """In lower case, with 0 for every digit."""
        self._lines = self.masked.split(b"\n")
        self.counts = Counter(self._lines)
        self._distinct = list(self.counts)
        self.distinct = b"\n".join([*self._distinct, b""])

    def matching(self, pattern: re.Pattern[bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Each shape with a match, the text up to that, and the match's one group.

        The pattern must take in the rest of its line. No line costs a Python call, since all may match.
        """
        pieces = pattern.split(self.distinct)
        gaps = pieces[:-1:2]
        indices = accumulate(map(bytes.count, gaps, repeat(b"\n")))
        return zip(map(self._distinct.__getitem__, indices), gaps, pieces[1::2], strict=True)

    def line_count(self, wanted: Iterable[bytes]) -> int:
        return sum(map(self.counts.__getitem__, wanted))

    def places(self, wanted: Collection[bytes]) -> list[int]:
        """Where each line of these shapes begins."""
        places, place, done = [], 0, 0
        for index in compress(count(), map(wanted.__contains__, self._lines)) if wanted else ():
            place += len(b"\n".join(self._lines[done:index])) + (index > done)
            places.append(place)
            done = index
        return places

    def last_of(self, wanted: Collection[bytes]) -> int:
        """Where the last line of these shapes begins. The block must have one."""
        shape = next(filter(wanted.__contains__, reversed(self._lines)))
        return self.masked.rfind(b"\n" + shape + b"\n") + 1

    def last_words(self, anchor: bytes, words: Iterable[bytes]) -> list[int]:
        """Where each word last stands. All hold `anchor`, so that one search can rule them out."""
        if anchor not in self.distinct:
            return []
        return [self.masked.rfind(word) for word in words if word in self.distinct]

    def counts_after(self, place: int) -> Counter[bytes]:
        """The shapes of the lines below the one at `place`."""
        return Counter(self._lines[-1 - self.masked.count(b"\n", place) :][1:])
