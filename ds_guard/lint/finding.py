"""What the linter reports."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from ds_guard.config.document import Document, KeyPath, Span
from ds_guard.knowledge.frontends import EVERY

Severity = Literal["error", "warning", "advice"]
GRAVITY: dict[Severity, int] = {"advice": 0, "warning": 1, "error": 2}
Phase = Literal["config", "initialize", "training"]


@dataclass(frozen=True)
class SetValue:
    """Replace the value at `path`, or add the key if it is absent."""

    path: KeyPath
    value: Any


@dataclass(frozen=True)
class MoveKey:
    """Rename a key, move it to another block, or both. Absent parent blocks are created."""

    path: KeyPath
    to: KeyPath


@dataclass(frozen=True)
class RemoveKey:
    path: KeyPath


Edit = SetValue | MoveKey | RemoveKey


@dataclass(frozen=True)
class Fix:
    """Edits that are applied together or not at all. An unsafe fix changes how the run trains."""

    edits: tuple[Edit, ...]
    safe: bool = True


@dataclass(frozen=True)
class Location:
    """A place that a finding points at.

    A rule about a config leaves `document` out and names a key, which the engine then looks up.
    """

    document: Document | None = field(default=None, compare=False, repr=False)
    span: Span | None = None
    label: str = ""
    path: KeyPath | None = None
    """The key to look up, if it is not the finding's own."""
    on_key: bool = False
    """Mark the key, not its value."""
    file: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", self.document.name if self.document else "")

    @classmethod
    def of_file(cls, name: str) -> Location:
        """Return the place that stands for a whole file."""
        return cls(Document(name, None))


@dataclass(frozen=True)
class Finding:
    """One problem. `line` and `column` count from 1, and are None for a config given as a dict."""

    severity: Severity
    message: str
    help: str
    places: tuple[Location, ...] = ()
    """The fault first, and then what it conflicts with. Empty for a problem that is in no file."""
    rule: str = ""
    path: KeyPath | None = None
    """The key, flag or variable at fault."""
    label: str = ""
    """What will happen, shown under the marked source."""
    fix: Fix | None = field(default=None, hash=False)
    phase: Phase | None = None
    """When DeepSpeed fails; for errors in a config only."""
    only: frozenset[str] = field(default=EVERY, repr=False)
    """The front ends under which it holds."""
    explains: tuple[str, ...] = ()
    """Keys of the config. What the config's own rules say of them has the same cause, and is left out."""
    cause: Hashable = field(default=None, compare=False, repr=False)
    """Launches whose findings have the same rule, severity and cause share one, with all places."""

    @property
    def file(self) -> str:
        return self.places[0].file if self.places else ""

    @property
    def span(self) -> Span | None:
        return self.places[0].span if self.places else None

    @property
    def line(self) -> int | None:
        return self._position[0]

    @property
    def column(self) -> int | None:
        return self._position[1]

    @property
    def _position(self) -> tuple[int, int] | tuple[None, None]:
        if self.span and (document := self.places[0].document):
            return document.position(self.span.start)
        return None, None

    @property
    def key(self) -> str | None:
        return dotted(self.path) if self.path else None

    @property
    def notes(self) -> tuple[Location, ...]:
        """The places after the first."""
        return self.places[1:]

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}:{self.column}"
        parts = (place, f"{self.severity}[{self.rule}]", self.key, self.message)
        return ": ".join(filter(None, parts)) + (f" (help: {self.help})" if self.help else "")


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
