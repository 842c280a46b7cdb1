"""Findings for scripts."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TextIO

from ds_guard.config.document import Document
from ds_guard.lint.finding import Finding
from ds_guard.lint.output.reporter import Reporter, Totals

FORMAT_VERSION = 1
_FIELDS = ("file", "line", "column", "key", "rule", "severity", "message", "help")


class JsonReporter(Reporter):
    """`files` comes after `findings`, so that findings need not be held."""

    def __init__(self, stream: TextIO, release: str) -> None:
        super().__init__(stream, release)
        self._files: list[str] = []
        self._separator = ""
        stream.write(f'{{"version": {FORMAT_VERSION}, "deepspeed": {json.dumps(release)}, "findings": [')

    def add_file(self, document: Document, findings: Sequence[Finding], strict: bool) -> None:
        self._files.append(document.name)
        for finding in findings:
            record = json.dumps({name: getattr(finding, name) for name in _FIELDS})
            self.stream.write(f"{self._separator}\n  {record}")
            self._separator = ","

    def finish(self, totals: Totals) -> None:
        self.stream.write('\n], "files": ')
        json.dump(self._files, self.stream)
        self.stream.write("}\n")
