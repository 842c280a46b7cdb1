"""Counts the bad lines of a log that has too many to parse.

What each kind of line adds to the counts is learnt from the lines that are parsed. Where eight ranks print
every NaN loss, eight such lines make one event.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

# Launchers forward each rank's output in bursts, so a short sample may hold only one rank's.
_LONG_SAMPLE_LINES = 2048
_SAMPLE_LINES = 64
_SAMPLE_EVENTS = 32
_MOST_KINDS = 4096
_MOST_RANKS = 4096


class Counts(NamedTuple):
    """All that a line can add to."""

    events: int = 0
    own_skips: int = 0
    guard_skips: int = 0
    restarts: int = 0

    def plus(self, other: Counts, sign: int = 1) -> Counts:
        return Counts(*(own + sign * more for own, more in zip(self, other, strict=True)))


@dataclass
class LineKind:
    """The lines that one print statement wrote: how many were seen, and what the parsed ones added up to."""

    seen: int = 0
    parsed: int = 0
    counts: Counts = field(default_factory=Counts)
    ranks: set[str] = field(default_factory=set)

    @property
    def is_known(self) -> bool:
        has_enough_events = not 0 < max(self.counts) < _SAMPLE_EVENTS or self.parsed >= _LONG_SAMPLE_LINES
        return self.parsed >= _SAMPLE_LINES and has_enough_events

    def worth_of_last(self, lines: int) -> Counts:
        """What the last so many of the lines seen have added."""
        copies = map(self._copies, self.counts)
        return Counts(
            *(math.ceil(self.seen / each) - math.ceil((self.seen - lines) / each) for each in copies)
        )

    def _copies(self, amount: int) -> float:
        """How many lines make one of a count."""
        if amount <= 0:
            return math.inf
        copies = self.parsed / amount
        # The sample ends in the middle of a step, or of a round of bursts.
        if len(self.ranks) / 2 < copies <= len(self.ranks):
            return len(self.ranks)
        return round(copies) if abs(copies - round(copies)) < 0.05 * copies else copies


class Flood:
    """Learns the kinds of bad lines from those that are parsed."""

    def __init__(self) -> None:
        self._kinds: dict[bytes, LineKind] = {}
        self._parsed = 0

    def learn(self, name: bytes, added: Counts, rank: str | None) -> None:
        self._parsed += 1
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds = self.known_kinds()
        kind = self._kinds.setdefault(name, LineKind())
        kind.seen, kind.parsed, kind.counts = kind.seen + 1, kind.parsed + 1, kind.counts.plus(added)
        if rank is not None and len(kind.ranks) < _MOST_RANKS:
            kind.ranks.add(rank)

    def known_kinds(self) -> dict[bytes, LineKind]:
        if self._parsed < _LONG_SAMPLE_LINES:
            return {}
        return {name: kind for name, kind in self._kinds.items() if kind.is_known}
