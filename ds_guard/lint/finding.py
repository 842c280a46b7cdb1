"""What the linter reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ds_guard.config.document import Document, KeyPath, Span

Severity = Literal["error", "warning", "advice"]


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
class Note:
    """A second place that a finding points at, such as the other key of a conflict."""

    span: Span
    label: str
    document: Document | None = field(default=None, compare=False, repr=False)
    """The file that it points into. None stands for the finding's own."""


@dataclass(frozen=True)
class Finding:
    """One problem. `line` and `column` count from 1, and are None for a config given as a dict."""

    file: str
    line: int | None
    column: int | None
    key: str | None
    rule: str
    severity: Severity
    message: str
    help: str
    label: str = ""
    """What will happen, shown under the marked source."""
    span: Span | None = None
    notes: tuple[Note, ...] = ()
    fix: Fix | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}:{self.column}"
        key = f"{self.key}: " if self.key else ""
        advice = f" (help: {self.help})" if self.help else ""
        return f"{place}: {self.severity}[{self.rule}]: {key}{self.message}{advice}"
