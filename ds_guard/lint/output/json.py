"""Findings for scripts."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from ds_guard.config.document import Document
from ds_guard.lint.finding import Finding
from ds_guard.lint.output.reporter import Reporter, Totals, related_places

if TYPE_CHECKING:
    from ds_guard.launch.launch import Launch

FORMAT_VERSION = 1
_FIELDS = ("file", "line", "column", "key", "rule", "severity", "message", "help")


class JsonReporter(Reporter):
    """`files` and `launches` come after `findings`, so that findings need not be held."""

    def __init__(self, stream: TextIO, release: str) -> None:
        super().__init__(stream, release)
        self._files: list[str] = []
        self._launches: dict[object, dict[str, Any]] = {}
        self._separator = ""
        stream.write(f'{{"version": {FORMAT_VERSION}, "deepspeed": {json.dumps(release)}, "findings": [')

    def add_file(self, document: Document, findings: Sequence[Finding], strict: bool) -> None:
        self._files.append(document.name)
        for finding in findings:
            record = {name: getattr(finding, name) for name in _FIELDS}
            record["related"] = [
                {
                    "file": place.document.name,
                    "line": place.line,
                    "column": place.column,
                    "label": place.label,
                }
                for place in related_places(document, finding)
            ]
            self.stream.write(f"{self._separator}\n  {json.dumps(record)}")
            self._separator = ","

    def add_launch(self, launch: Launch) -> None:
        document = launch.place.document
        record = {
            "file": document.name,
            "line": document.position(launch.place.span.start)[0],
            "launcher": launch.launcher,
            "world_size": launch.world_size,
            "config": launch.config.name if launch.config else None,
        }
        # A loop's rounds may differ in nothing that is shown. A whole notebook may be one line.
        self._launches[(launch.place.span.start, *record.values())] = record

    def finish(self, totals: Totals) -> None:
        self.stream.write('\n], "files": ')
        json.dump(self._files, self.stream)
        self.stream.write(', "launches": ')
        json.dump(list(self._launches.values()), self.stream)
        self.stream.write(', "unknown": ')
        json.dump([one._asdict() for one in totals.passed_over], self.stream)
        self.stream.write(f', "releases": {json.dumps(list(totals.releases or [self.release]))}}}\n')
