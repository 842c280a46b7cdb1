"""JUnit XML: a suite for each file, and a case for each finding or for a clean file."""

from __future__ import annotations

import html
import shutil
import tempfile
from collections.abc import Sequence
from typing import TextIO

from ds_guard.config.document import Document
from ds_guard.escaping import printable
from ds_guard.lint.finding import Finding
from ds_guard.lint.output.reporter import Reporter, Totals, describe, fails, related_places


class JunitReporter(Reporter):
    """The root element states the totals, so the suites wait in a file that spills to disk."""

    def __init__(self, stream: TextIO, release: str) -> None:
        super().__init__(stream, release)
        self._suites = tempfile.SpooledTemporaryFile(2**20, "w+", encoding="ascii")  # noqa: SIM115
        self._tests = self._failures = 0

    def add_file(self, document: Document, findings: Sequence[Finding], strict: bool) -> None:
        name = _escape(document.name)
        cases = [_case(document, finding, strict) for finding in findings]
        cases = cases or [f'    <testcase classname="{name}" name="validate-config" time="0"/>\n']
        failures = sum(fails(finding, strict) for finding in findings)
        self._tests += len(cases)
        self._failures += failures
        opening = f'  <testsuite name="{name}" {_counts(len(cases), failures)} skipped="0">\n'
        self._suites.write(f"{opening}{''.join(cases)}  </testsuite>\n")

    def finish(self, totals: Totals) -> None:
        self.stream.write('<?xml version="1.0" encoding="UTF-8"?>\n')
        self.stream.write(f'<testsuites name="ds_guard" {_counts(self._tests, self._failures)}>\n')
        with self._suites as suites:
            suites.seek(0)
            shutil.copyfileobj(suites, self.stream)
        self.stream.write("</testsuites>\n")


def _counts(tests: int, failures: int) -> str:
    return f'tests="{tests}" failures="{failures}" errors="0" time="0"'


def _case(document: Document, finding: Finding, strict: bool) -> str:
    place = f"{finding.line}:{finding.column}"
    heading = f"{finding.file}:{place}: {finding.severity}[{finding.rule}]"
    details = "\n".join(
        _escape(line) for line in (heading, *describe(finding, related_places(document, finding)))
    )
    if fails(finding, strict):
        body = f'<failure type="{finding.severity}" message="{_escape(finding.message)}">{details}</failure>'
    else:
        body = f"<system-out>{details}</system-out>"
    # GitLab keeps only the first of several cases with one name.
    name = _escape(" ".join(part for part in (finding.rule, finding.key, f"at {place}") if part))
    return f'    <testcase classname="{_escape(finding.file)}" name="{name}" time="0">{body}</testcase>\n'


def _escape(text: str) -> str:
    """XML 1.0 has no way to write most control characters, and ASCII suits any terminal encoding."""
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
