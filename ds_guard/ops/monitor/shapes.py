"""The lines of a large piece of a log, grouped by what they look like without their numbers."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import accumulate, compress, count, repeat

# Keeps every byte in its place. Bytes beyond ASCII are made alike, since a progress bar has many.
_MASK = bytes.maketrans(
    (string.ascii_uppercase + string.digits).encode() + bytes(range(128, 256)),
    (string.ascii_lowercase + "0" * 10).encode() + b"#" * 128,
)
_DIGIT = ord("0")
_SAMPLE_BYTES = 2**14
_FEW_SHAPES = 16
_AFTER_A_BAD_LOSS = re.compile(
    rb"(?:nan|inf)(?:(?<=loss....)|(?<=loss.....)|(?<=loss......)|(?<=loss.......))\b.*"
)

_Simplifier = Callable[[bytes], bytes]


def _without_numbers(masked: bytes) -> bytes:
    return masked.translate(None, b"0.-")


def _up_to_a_bad_loss(masked: bytes) -> bytes:
    return _AFTER_A_BAD_LOSS.sub(b"nan", masked)


def _useful_simplifiers(sample: bytes) -> list[_Simplifier]:
    """Each takes time, which pays only where numbers of many widths, or free text, make the lines differ."""
    useful: list[_Simplifier] = []
    for simplify in (_without_numbers, _up_to_a_bad_loss):
        variety, simpler = len(set(sample.split(b"\n"))), simplify(sample)
        if variety > _FEW_SHAPES and variety > 2 * len(set(simpler.split(b"\n"))):
            useful.append(simplify)
            sample = simpler
    return useful


class Shapes:
    """A block of whole lines. A log repeats itself, so most questions need only its few distinct shapes."""

    def __init__(self, block: bytes) -> None:
        self.block = block
        self.masked = block.translate(_MASK)
        """In lower case, with 0 for every digit."""
        self._lines = self._shapes = self.masked.split(b"\n")
        self._simplifiers = _useful_simplifiers(self.masked[-_SAMPLE_BYTES:])
        self._examples: dict[bytes, bytes] = {}
        """For each simplified line, the masked line that stands for all that simplify to it."""
        if self._simplifiers:
            simplified = self._simplify(self.masked).split(b"\n")
            self._examples = dict(zip(simplified, self._lines, strict=True))
            self._shapes = list(map(self._examples.__getitem__, simplified))
        self.counts = Counter(self._shapes)
        self._distinct = list(self.counts)
        self.distinct = b"\n".join([*self._distinct, b""])
        self._with_numbers = b"\n".join([shape for shape in self._distinct if _DIGIT in shape])

    def _simplify(self, masked: bytes) -> bytes:
        for simplify in self._simplifiers:
            masked = simplify(masked)
        return masked

    def shape_of(self, line: bytes) -> bytes:
        masked = line.translate(_MASK)
        return self._examples.get(self._simplify(masked), masked)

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
        for index in compress(count(), map(wanted.__contains__, self._shapes)) if wanted else ():
            place += len(b"\n".join(self._lines[done:index])) + (index > done)
            places.append(place)
            done = index
        return places

    def last_of(self, wanted: Collection[bytes]) -> int:
        """Where the last line of these shapes begins. The block must have one."""
        line = next(compress(reversed(self._lines), map(wanted.__contains__, reversed(self._shapes))))
        return self.masked.rfind(b"\n" + line + b"\n") + 1

    def last_words(self, anchor: bytes, words: Iterable[bytes]) -> list[int]:
        """Where each word last stands, if any line with a number has it. All of them hold `anchor`."""
        if anchor not in self._with_numbers:
            return []
        return [self.masked.rfind(word) for word in words if word in self._with_numbers]

    def counts_after(self, place: int) -> Counter[bytes]:
        """The shapes of the lines below the one at `place`."""
        return Counter(self._shapes[-1 - self.masked.count(b"\n", place) :][1:])
