"""Turns the paths of a command line into the configs to check, one at a time."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ds_guard.config.document import MAX_BYTES, Document
from ds_guard.config.reading import YAML_SUFFIXES, parse_document, read_document
from ds_guard.errors import UsageError
from ds_guard.lint.api import lint_document, referenced_config
from ds_guard.lint.finding import Finding
from ds_guard.lint.options import LintOptions
from ds_guard.lint.project.discovery import looks_like_config, walk
from ds_guard.lint.project.settings import Settings, SettingsFinder

STDIN = "-"


@dataclass(frozen=True)
class Source:
    """A config, with each set of options that it runs under: several Accelerate files may share it."""

    path: str
    document: Document
    settings: Settings
    contexts: Sequence[LintOptions]
    piped: bytes = b""
    """What was read from stdin, which a filter must hand on even if it is not text."""

    def lint(self, document: Document) -> list[Finding]:
        """Lints this config, or an edited copy of it."""
        ignored = self.settings.ignored_in(self.path)
        findings = {
            (finding.line or 0, finding.column or 0, finding.rule, finding.key, finding.message): finding
            for options in self.contexts
            for finding in lint_document(document, options)
            if finding.rule not in ignored
        }
        return [findings[place] for place in sorted(findings, key=lambda place: place[:2])]


@dataclass
class _Target:
    """A file that Accelerate files point at."""

    path: str
    name: str
    contexts: list[LintOptions]


class Sources:
    """With `discover`, a named file is judged by its content as if a walk had met it."""

    def __init__(
        self, paths: Sequence[str], settings: SettingsFinder, discover: bool, warn: Callable[[str], None]
    ) -> None:
        missing = [path for path in paths if path != STDIN and not os.path.exists(path)]
        if missing:
            raise UsageError(f"no such file or directory: {', '.join(map(repr, missing))}")
        self._paths = list(dict.fromkeys(paths))
        self._settings = settings
        self._discover = discover
        self._warn = warn
        self._piped = _read_stdin() if STDIN in paths else b""
        self._stdin = parse_document(self._piped, STDIN) if STDIN in paths else None
        self._targets: dict[str, _Target] = {}
        # A config must be checked with its Accelerate file's world size, whichever of the two comes first.
        if self._stdin:
            self._note_reference(STDIN, self._stdin)
        for path in self._files(YAML_SUFFIXES, warn=lambda message: None):
            if os.path.isfile(path):  # a pipe can be read only once
                self._note_reference(path, read_document(path))

    def __iter__(self) -> Iterator[Source]:
        checked: set[str] = set()
        if self._stdin:
            yield replace(self._source(STDIN, self._stdin), piped=self._piped)
        for path in self._files(("",), self._warn):
            absolute = os.path.abspath(path)
            if absolute not in checked:
                checked.add(absolute)
                yield self._source(path, read_document(path))
        reached = self._targets.keys() & map(os.path.realpath, checked) if self._targets else set()
        for target in [target for real, target in self._targets.items() if real not in reached]:
            if not self._settings.for_file(target.path).excludes(target.path):
                yield self._source(target.path, read_document(target.path, target.name))

    def _source(self, path: str, document: Document) -> Source:
        settings = self._settings.for_file(path)
        self._note_reference(path, document)
        target = self._targets.get(os.path.realpath(path)) if self._targets else None
        return Source(path, document, settings, list(target.contexts) if target else [settings.options])

    def _note_reference(self, path: str, document: Document) -> None:
        reference = referenced_config(document, self._settings.for_file(path).options)
        if reference:
            new = _Target(os.fspath(reference.path), reference.name, [])
            target = self._targets.setdefault(os.path.realpath(reference.path), new)
            if reference.options not in target.contexts:
                target.contexts.append(reference.options)

    def _files(self, suffixes: tuple[str, ...], warn: Callable[[str], None]) -> Iterator[str]:
        def passed_over(error: OSError) -> None:
            warn(f"passed over {error.filename}: {error.strerror}")

        for named in self._paths:
            if named == STDIN:
                continue
            is_directory = os.path.isdir(named)
            for path in walk(named, passed_over) if is_directory else [named]:
                try:
                    if path.lower().endswith(suffixes) and self._is_wanted(path, is_directory):
                        yield path
                except OSError as error:
                    passed_over(error)

    def _is_wanted(self, path: str, walked: bool) -> bool:
        if not (walked or self._discover):
            return True
        return looks_like_config(path) and not self._settings.for_file(path).excludes(path)


def _read_stdin() -> bytes:
    if sys.stdin is None:
        raise UsageError("standard input is closed")
    return sys.stdin.buffer.read(MAX_BYTES + 1)
