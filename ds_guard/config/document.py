"""A parsed config that remembers where each key and value stands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

KeyPath = tuple[str | int, ...]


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
