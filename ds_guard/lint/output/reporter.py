"""What the formats share."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TextIO

from ds_guard.config.document import Document, Span
from ds_guard.escaping import printable
from ds_guard.lint.finding import Finding
from ds_guard.lint.passed_over import PassedOver, What

if TYPE_CHECKING:
    from ds_guard.launch.launch import Launch

FORMATS = ("text", "json", "sarif", "github", "junit")
_PASSED_OVER: dict[What, tuple[str, str]] = {
    "file": ("{}", "file"),
    "commands": ("the rest of {}", "script"),
    "template": ("{} with placeholders", "command"),
    "config": ("the config of {}", "launch"),
    "flags": ("some flags of {}", "launch"),
    "world-size": ("the world size of {}", "launch"),
}


@dataclass
class Totals:
    files: int = 0
    severities: Counter[str] = field(default_factory=Counter)
    fixed: int = 0
    fixable: int = 0
    fixable_unsafely: int = 0
    passed_over: Sequence[PassedOver] = ()
    releases: Sequence[str] = ()
    """Those of DeepSpeed that the files were checked for."""


class Described(Protocol):
    """A rule, or a check of another command, as a format lists it."""

    @property
    def severity(self) -> str: ...
    @property
    def summary(self) -> str: ...
    @property
    def explanation(self) -> str: ...


class RelatedPlace(NamedTuple):
    """One of a finding's other places."""

    document: Document
    span: Span
    line: int
    column: int
    label: str

    @property
    def where(self) -> str:
        return f"{self.document.name}:{self.line}:{self.column}"


class Reporter(ABC):
    def __init__(self, stream: TextIO, release: str) -> None:
        self.stream = stream
        self.release = release
        self.rules: Mapping[str, Described] | None = None
        """What the findings' rule names stand for. None for the linter's own."""

    @abstractmethod
    def add_file(self, document: Document, findings: Sequence[Finding], strict: bool) -> None:
        """Writes the findings that point into `document`. Their other places may point anywhere."""

    def add_launch(self, launch: Launch) -> None:  # noqa: B027
        """Records a launch, in the formats that list them."""

    @abstractmethod
    def finish(self, totals: Totals) -> None: ...


def open_reporter(
    format: str, stream: TextIO, release: str, rules: Mapping[str, Described] | None = None
) -> Reporter:
    module = importlib.import_module(f"ds_guard.lint.output.{format}")
    reporter: Reporter = getattr(module, f"{format.capitalize()}Reporter")(stream, release)
    reporter.rules = rules
    return reporter


def fails(finding: Finding, strict: bool) -> bool:
    return finding.severity == "error" or (strict and finding.severity == "warning")


def related_places(document: Document, finding: Finding) -> list[RelatedPlace]:
    homes = [(place.document or document, place.span, place.label) for place in finding.places[1:]]
    return [
        RelatedPlace(home, span, *home.position(span.start), label) for home, span, label in homes if span
    ]


def describe(finding: Finding, related: Sequence[RelatedPlace] = ()) -> list[str]:
    """The lines of a finding for a format that shows no source."""
    notes = [f"note: {place.where}: {place.label}" for place in related]
    lines = [finding.message, finding.label, *notes, finding.help and f"help: {finding.help}"]
    return [printable(line) for line in lines if line]


def end_position(document: Document, span: Span | None) -> tuple[int, int] | None:
    """The line and column just past a span that is not empty."""
    if span is None:
        return None
    end = document.position(min(span.end, len(document.text)))
    return end if end > document.position(span.start) else None


def project_path(name: str) -> str:
    """A path as code hosts want it: with slashes, and relative where it is under the working directory."""
    inside = os.path.abspath(name).removeprefix(os.path.join(os.getcwd(), ""))
    return inside.replace(os.sep, "/")


def summary(totals: Totals, release: str) -> str:
    if not totals.files:
        return " ".join(["No DeepSpeed configs found.", *_unknown(totals.passed_over)])
    counts = totals.severities
    found = [_count(counts[severity], severity) for severity in ("error", "warning") if counts[severity]]
    if counts["advice"]:
        found.append(_count(counts["advice"], "piece") + " of advice")
    verdict = f"Found {', '.join(found)}" if found else "No problems"
    sentences = [f"Fixed {_count(totals.fixed, 'problem')}."] if totals.fixed else []
    sentences.append(f"{verdict} in {_count(totals.files, 'file')} (DeepSpeed {release}).")
    if totals.fixable:
        sentences.append(f"--fix mends {totals.fixable}.")
    if totals.fixable_unsafely:
        more = " more" if totals.fixable or totals.fixed else ""
        sentences.append(f"--fix --unsafe-fixes mends {totals.fixable_unsafely}{more}.")
    return " ".join(sentences + _unknown(totals.passed_over))


def _unknown(passed_over: Sequence[PassedOver]) -> list[str]:
    counts = Counter(one.what for one in passed_over)
    parts = [
        phrase.format(_count(counts[what], noun))
        for what, (phrase, noun) in _PASSED_OVER.items()
        if counts[what]
    ]
    return [f"Passed over as unknown: {', '.join(parts)} (--format json says where)."] if parts else []


def _count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{ending}"
