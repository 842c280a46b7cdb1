"""Text that remembers where each character was typed, and which parts cannot be known.

An unknown part is one character from a plane that Unicode leaves unassigned. It therefore survives
concatenation, splitting and `eval` like any other character.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

from ds_guard.config.document import Span
from ds_guard.launch.shell.limits import LimitError

Run = tuple[int, int, Span | None, "Text | None"]
"""Characters of one origin: `(end, shift, span, earlier)`. A run begins where the one before it ends.

Without a span, the character at `index` was typed at the offset `index + shift` in `Sources`. With one, it
was computed there; if by an expansion, it is the character at `index + shift` of the text `earlier`.
A plain tuple, since a large project makes millions.
"""

_PLANE = 0x10000
_UNKNOWN = re.compile("[\U00040000-\U0009ffff]")
# Between two characters of one word there may be quotes, or an expansion that gave nothing.
_WIDEST_GAP = 40


class Kind(IntEnum):
    """What is known of an unknown part. The value is its plane."""

    ONE_WORD = 4
    ANYTHING = 5
    OUTSIDE = 6
    """A variable or argument that the script was given. A default takes it to be unset."""
    WORDS = 7
    """It is known to hold blanks on some path."""
    LIST = 8
    """Any number of array items, or of lines of output."""
    START = 9
    """The directory where the script was started."""


_KINDS = {kind.value: kind for kind in Kind}
START = chr(Kind.START * _PLANE)


def kind_of(character: str) -> Kind | None:
    return Kind(ord(character) // _PLANE) if _UNKNOWN.fullmatch(character) else None


def is_known(chars: str) -> bool:
    return chars.isascii() or not _UNKNOWN.search(chars)


def kinds_in(chars: str) -> set[Kind]:
    return set() if chars.isascii() else {_KINDS[ord(each) // _PLANE] for each in _UNKNOWN.findall(chars)}


def known_parts(chars: str) -> list[str]:
    return _UNKNOWN.split(chars)


def shape(chars: str) -> str:
    """The text, with all unknown parts of one kind made equal."""
    if chars.isascii():
        return chars
    return _UNKNOWN.sub(lambda match: chr(ord(match[0]) // _PLANE * _PLANE), chars)


@dataclass(eq=False, slots=True)
class Text:
    """Characters, and the runs that say where they come from. It is never changed."""

    chars: str = ""
    runs: tuple[Run, ...] = ()

    @classmethod
    def at(cls, chars: str, span: Span) -> Text:
        """Text that was computed, not typed."""
        return cls(chars, ((len(chars), 0, span, None),) if chars else ())

    @classmethod
    def typed_at(cls, chars: str, offset: int) -> Text:
        return cls(chars, ((len(chars), offset, None, None),) if chars else ())

    @classmethod
    def join(cls, texts: Iterable[Text], separator: Text | None = None) -> Text:
        parts = [part for text in texts for part in (separator, text)][1:] if separator else list(texts)
        if len(parts) == 1:
            return parts[0]
        runs, length = [], 0
        for part in parts:
            for end, shift, span, earlier in part.runs:
                runs.append((end + length, shift - length, span, earlier))
            length += len(part.chars)
        return cls("".join([part.chars for part in parts]), tuple(runs))

    def __add__(self, other: Text) -> Text:
        length = len(self.chars)
        moved = [(end + length, shift - length, span, earlier) for end, shift, span, earlier in other.runs]
        return Text(self.chars + other.chars, (*self.runs, *moved))

    def __getitem__(self, where: slice) -> Text:
        start, stop, _ = where.indices(len(self.chars))
        if start >= stop:
            return Text()
        if stop - start == len(self.chars):
            return self
        runs, index, end = [], bisect_left(self.runs, (start + 1,)), 0
        while end < stop:
            end, shift, span, earlier = self.runs[index]
            runs.append(((end if end < stop else stop) - start, shift + start, span, earlier))
            index += 1
        return Text(self.chars[where], tuple(runs))

    def __len__(self) -> int:
        return len(self.chars)

    def through(self, span: Span) -> Text:
        """The same text, as the expansion at `span` gives it."""
        return Text(self.chars, ((len(self.chars), 0, span, self),) if self.chars else ())

    def span(self, otherwise: Span) -> Span:
        """Where the whole text first stood together."""
        if not self.runs:
            return otherwise
        text = self._typed()
        (_, first_shift, first, _), (end, last_shift, last, _) = text.runs[0], text.runs[-1]
        start, least = first or (first_shift, first_shift + 1)
        return Span(start, max(least, last.end if last else end + last_shift))

    def offsets(self) -> list[int]:
        """Where each character, and the end, stood when the whole text first stood together."""
        offsets: list[int] = []
        last = []
        for end, shift, span, _ in self._typed().runs:
            start = len(offsets)
            offsets += [span.start] * (end - start) if span else range(start + shift, end + shift)
            last = [span.end if span else end + shift]
        return offsets + last

    def _typed(self) -> Text:
        text = found = self
        while earlier := text._before_expansion():
            text = earlier
            if len(text.runs) == 1 or text._stands_together():
                found = text
        return found

    def _before_expansion(self) -> Text | None:
        """The text as it was before, if all of it comes from one expansion."""
        if len(self.runs) == 1:
            end, shift, _, earlier = self.runs[0]
            return earlier and earlier[shift : end + shift]
        pieces, start = [], 0
        for end, shift, span, earlier in self.runs:
            if earlier is None or span != self.runs[0][2]:
                return None
            pieces.append(earlier[start + shift : end + shift])
            start = end
        return Text.join(pieces)

    def _stands_together(self) -> bool:
        for (at, shift, span, _), (_, next_shift, next_span, _) in pairwise(self.runs):
            start, end = span or (at + shift - 1, at + shift)
            if not start <= (next_span.start if next_span else at + next_shift) <= end + _WIDEST_GAP:
                return False
        return True


class Unknowns:
    """Hands out the characters that stand for unknown parts, and keeps their names."""

    def __init__(self) -> None:
        self._names = ["PWD"]
        self._numbers = {"PWD": 0}
        self._uses: Counter[str] = Counter()

    def named(self, name: str, kind: Kind) -> str:
        """Returns the unknown part with this name, which is the same each time."""
        if name not in self._numbers:
            if len(self._names) == _PLANE:
                raise LimitError(f"has more than {_PLANE:,} values that cannot be known")
            self._numbers[name] = len(self._names)
            self._names.append(name)
        return chr(kind * _PLANE + self._numbers[name])

    def fresh(self, name: str, kind: Kind = Kind.ANYTHING) -> str:
        """Returns an unknown part that equals no other."""
        name = self.show(name)[:40] if is_known(name) else "?"
        self._uses[name] += 1
        return self.named(f"{name}#{self._uses[name]}" if name in self._numbers else name, kind)

    def name_of(self, character: str) -> str:
        number = ord(character) % _PLANE
        return self._names[number] if number < len(self._names) else "?"

    def show(self, chars: str) -> str:
        if chars.isascii():
            return chars
        return _UNKNOWN.sub(lambda match: "${" + self.name_of(match[0]) + "}", chars)


def as_scalar(text: Text) -> Text:
    """Lists that are joined into one string split again only where they are not quoted."""
    return text if text.chars.isascii() else _with_kind(text, Kind.WORDS, instead_of={Kind.LIST})


def as_list(text: Text) -> Text:
    return _with_kind(text, Kind.LIST, instead_of={Kind.ANYTHING, Kind.OUTSIDE, Kind.WORDS})


def _with_kind(text: Text, kind: Kind, instead_of: set[Kind]) -> Text:
    def changed(match: re.Match[str]) -> str:
        plane, number = divmod(ord(match[0]), _PLANE)
        return chr((kind if plane in instead_of else plane) * _PLANE + number)

    return text if is_known(text.chars) else Text(_UNKNOWN.sub(changed, text.chars), text.runs)
