"""Gives a parser as few lines of a large block as it needs, and counts the rest for it."""

from __future__ import annotations

from typing import Protocol

from ds_guard.logs import skim
from ds_guard.logs.flood import Counts, Flood, LineKind
from ds_guard.logs.shapes import Shapes
from ds_guard.logs.tally import Tally

WHOLE_BELOW = 2**15
_FEW_LINES = 24
_MANY_LINES = 256
_LASTING_STREAK = 16

_Flooding = list[tuple[LineKind, set[bytes], int]]
"""The kinds of line that are counted without being parsed, each with its shapes and lines in the block."""


class Parser(Protocol):
    tally: Tally

    @property
    def counts(self) -> Counts: ...

    def set_counts(self, counts: Counts) -> None: ...

    @property
    def bar_total(self) -> int | None: ...

    def add_line(self, raw: bytes) -> None: ...


class BlockReader:
    """Small blocks are parsed whole, large ones are skimmed, and floods of bad lines are counted by kind."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._flood = Flood()

    def read(self, block: bytes) -> None:
        """`block` holds whole lines, ended by newlines."""
        if len(block) < WHOLE_BELOW:
            for line in filter(None, block.split(b"\n")):
                self._parser.add_line(line[: skim.MAX_LINE_BYTES])
            return
        shapes = Shapes(block)
        notable = skim.notable_shapes(shapes)
        lines = {name: shapes.line_count(alike) for name, alike in notable.items()}
        known = self._flood.known_kinds() if sum(lines.values()) > _FEW_LINES else {}
        unknown = {shape: name for name, alike in notable.items() if name not in known for shape in alike}
        middle = block.rfind(b"\n", 0, len(block) // 2) + 1
        if shapes.line_count(unknown) > _MANY_LINES and middle >= WHOLE_BELOW:
            # What the first half teaches may spare parsing the second.
            self.read(block[:middle])
            self.read(block[middle:])
            return
        flooding = [(known[name], alike, lines[name]) for name, alike in notable.items() if name in known]
        streak = self._parser.tally.open_streak
        events = self._count(shapes, flooding, unknown)
        if flooding:
            healthy = skim.last_healthy_metric(shapes, notable.values())
            self._mend_streak(shapes, flooding, healthy, streak, events)

    def _count(self, shapes: Shapes, flooding: _Flooding, unknown: dict[bytes, bytes]) -> int:
        """Counts the flooding lines and parses the unknown ones. Returns how many events they made."""
        parser = self._parser
        before, added = parser.counts, Counts()
        for kind, _, lines in flooding:
            kind.seen += lines
            added = added.plus(kind.worth_of_last(lines))
        # The last line of each kind may change the status, as an exception does.
        places = shapes.places(unknown) + [shapes.last_of(alike) for _, alike, _ in flooding]
        for line in skim.skim(shapes, places, parser.bar_total):
            if name := unknown.get(shapes.shape_of(line)):
                added = added.plus(self._learn_from(line, name))
            else:
                parser.add_line(line)
        if flooding:
            after = before.plus(added)
            if b"skipped=" in shapes.distinct:  # DeepSpeed's own count overrules the sum of its messages
                after = after._replace(own_skips=parser.counts.own_skips)
            parser.set_counts(after)
        return added.events

    def _learn_from(self, line: bytes, name: bytes) -> Counts:
        before = self._parser.counts
        self._parser.add_line(line)
        added = self._parser.counts.plus(before, -1)
        self._flood.learn(name, added, self._parser.tally.last_rank)
        return added

    def _mend_streak(
        self, shapes: Shapes, flooding: _Flooding, healthy: int, streak: int, events: int
    ) -> None:
        """The streak goes on through the block, or starts below the last healthy metric, at `healthy`."""
        tally = self._parser.tally
        if healthy < 0 or (tally.some_ranks_stay_healthy and streak >= _LASTING_STREAK):
            tally.set_streak(streak + events)
            return
        below = shapes.counts_after(healthy)
        worths = (kind.worth_of_last(sum(below[shape] for shape in alike)) for kind, alike, _ in flooding)
        tally.set_streak(sum(worth.events for worth in worths))
