"""The lines of a large piece of a log, grouped by what they look like without their numbers."""

from __future__ import annotations

import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import accumulate, compress, count, repeat

# Keeps every byte in its place. Bytes beyond ASCII are made alike, since a progress bar has many.
_MASK = bytes.maketrans(
    (string.ascii_uppercase + string.digits).encode() + bytes(range(128, 256)),
    (string.ascii_lowercase + "0" * 10).encode() + b"#" * 128,
)
_DIGIT = ord("0")
_SAMPLE_BYTES = 2**14
_LAST_LINES_BYTES = 2**10
_FEW_SHAPES = 16
_FEW_SEARCHES = 8
_STRETCH = re.compile(rb"(?s:.{1,512})[^\n]*\n?")
_AFTER_A_BAD_LOSS = re.compile(
    rb"(?:nan|inf)(?:(?<=loss....)|(?<=loss.....)|(?<=loss......)|(?<=loss.......))\b.*"
)

_Simplifier = Callable[[bytes], bytes]


def _without_numbers(masked: bytes) -> bytes:
    return masked.translate(None, b"0.-")


def _up_to_a_bad_loss(masked: bytes) -> bytes:
    return _AFTER_A_BAD_LOSS.sub(b"nan", masked)


def _variety(masked: bytes) -> int:
    return len(set(masked.split(b"\n")))


def _useful_simplifiers(sample: bytes) -> list[_Simplifier]:
    """Each takes time, which pays only where numbers of many widths, or free text, make the lines differ."""
    useful: list[_Simplifier] = []
    for simplify in (_without_numbers, _up_to_a_bad_loss):
        simpler = simplify(sample)
        if _variety(sample) > max(_FEW_SHAPES, 2 * _variety(simpler)):
            useful.append(simplify)
            sample = simpler
    return useful


class Shapes:
    """A block of whole lines. A log repeats itself, so most questions need only its few distinct shapes."""

    def __init__(self, block: bytes) -> None:
        self.block = block
        self.masked = block.translate(_MASK)
        """In lower case, with 0 for every digit."""
        sample = self.masked[-_SAMPLE_BYTES:]
        self._simplifiers = _useful_simplifiers(sample)
        self._examples: dict[bytes, bytes] = {}
        """For each simplified line, the masked line that stands for all that simplify to it."""
        is_varied = 4 * _variety(sample) > sample.count(b"\n")
        self.counts = Counter(self._shapes_in(self.masked)) if is_varied else self._count_by_stretches()
        self._distinct = list(self.counts)
        self.distinct = b"\n".join([*self._distinct, b""])
        self._with_numbers = b"\n".join([shape for shape in self._distinct if _DIGIT in shape])

    def _count_by_stretches(self) -> Counter[bytes]:
        """Where whole stretches of lines repeat, only one of each is split."""
        by_repeats = defaultdict(list)
        for stretch, repeats in Counter(_STRETCH.findall(self.masked)).items():
            by_repeats[repeats].append(stretch)
        counts: Counter[bytes] = Counter()
        for repeats, stretches in by_repeats.items():
            for shape, lines in Counter(self._shapes_in(b"".join(stretches))).items():
                counts[shape] += repeats * lines
        return counts

    def _shapes_in(self, masked: bytes) -> list[bytes]:
        lines = masked.split(b"\n")
        if not self._simplifiers:
            return lines
        return list(map(self._examples.setdefault, self._simplify(masked).split(b"\n"), lines))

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
        if not wanted or (len(wanted) <= _FEW_SEARCHES and not self._simplifiers):
            text = b"\n" + self.masked if wanted else b""
            return [place for shape in wanted for place in _occurrences(b"\n%s\n" % shape, text)]
        return self._places_after(0, wanted)

    def last_of(self, wanted: Collection[bytes]) -> int:
        """Where the last line of these shapes begins, or -1."""
        window = _LAST_LINES_BYTES
        while True:
            start = self.masked.rfind(b"\n", 0, max(0, len(self.masked) - window)) + 1
            if (places := self._places_after(start, wanted)) or not start:
                return places[-1] if places else -1
            window *= 8

    def _places_after(self, start: int, wanted: Collection[bytes]) -> list[int]:
        masked = self.masked[start:]
        lengths = list(accumulate(map(len, masked.split(b"\n")), initial=start))
        indices = compress(count(), map(wanted.__contains__, self._shapes_in(masked)))
        return [lengths[index] + index for index in indices]

    def last_words(self, anchor: bytes, words: Iterable[bytes]) -> list[int]:
        """Where each word last stands, if any line with a number has it. All of them hold `anchor`."""
        if anchor not in self._with_numbers:
            return []
        return [self.masked.rfind(word) for word in words if word in self._with_numbers]

    def counts_after(self, place: int) -> Counter[bytes]:
        """The shapes of the lines below the one at `place`."""
        return Counter(self._shapes_in(self.masked[place:])[1:])


def _occurrences(line: bytes, text: bytes) -> Iterator[int]:
    place = -1
    while (place := text.find(line, place + 1)) >= 0:
        yield place
