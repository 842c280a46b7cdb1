"""A parsed config that remembers where each key and value stands."""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

KeyPath = tuple[str | int, ...]

# Real configs stay under 20 KB, 8 levels and 500 values.
MAX_BYTES = 4 * 2**20
MAX_YAML_BYTES = 256 * 2**10
MAX_DEPTH = 100
MAX_VALUES = 20_000
MAX_YAML_VALUES = 5_000

LINE_BREAK = re.compile(r"\r\n?|\n")
BOM = "\ufeff"


class Span(NamedTuple):
    """Character offsets into `Document.text`; `end` is exclusive."""

    start: int
    end: int


class Entry(NamedTuple):
    """Where one member stands. List items and the root have no key."""

    key: Span | None
    value: Span


class Duplicate(NamedTuple):
    path: KeyPath
    first: Span
    again: Span


class Problem(NamedTuple):
    """Something wrong with the text itself."""

    message: str
    help: str
    span: Span
    over_limit: bool = False
    """The text passed a limit of ds_guard's own; DeepSpeed may well read it."""


class UnreadableError(Exception):
    """Ends a parse. The readers turn it into `Document.unreadable`."""

    def __init__(self, message: str, help: str, start: int, end: int, over_limit: bool = False) -> None:
        super().__init__(message)
        self.problem = Problem(message, help, Span(start, end), over_limit)

    @classmethod
    def past_limit(cls, what: str, offset: int) -> UnreadableError:
        help = "real configs are far smaller; check that this file is one"
        return cls(f"the file {what}, which is ds_guard's limit", help, offset, offset + 1, over_limit=True)


@dataclass
class Document:
    name: str
    data: Any
    """Plain dicts, lists and scalars, as DeepSpeed reads them. Of duplicate keys the last is kept."""
    text: str = ""
    syntax: Literal["hjson", "yaml", "dict"] = "dict"
    entries: dict[KeyPath, Entry] = field(default_factory=dict)
    duplicates: list[Duplicate] = field(default_factory=list)
    unreadable: Problem | None = None
    """Why DeepSpeed cannot read the text at all; `data` is then None."""
    not_strict_json: Problem | None = None
    """Why `json.load`, which Transformers and Accelerate use, refuses text that hjson reads."""

    @cached_property
    def _line_starts(self) -> list[int]:
        first = 1 if self.text.startswith(BOM) else 0  # editors do not count the mark as a column
        return [first, *(match.end() for match in LINE_BREAK.finditer(self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of an offset, both from 1. A column is one code point."""
        offset = max(offset, self._line_starts[0])
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def line_span(self, line: int) -> Span:
        """Where a line stands, without its line break."""
        start = self._line_starts[line - 1]
        if line == len(self._line_starts):
            return Span(start, len(self.text))
        following = self._line_starts[line]
        return Span(start, following - (2 if self.text.endswith("\r\n", start, following) else 1))
