"""Workflow commands that GitHub Actions shows as annotations on the changed lines."""

from __future__ import annotations

from collections.abc import Sequence

from ds_guard.config.document import Document, Span
from ds_guard.escaping import printable
from ds_guard.lint.finding import Finding
from ds_guard.lint.output.reporter import (
    Reporter,
    Totals,
    describe,
    end_position,
    project_path,
    related_places,
)

_COMMANDS = {"error": "error", "warning": "warning", "advice": "notice"}
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


class GithubReporter(Reporter):
    def add_file(self, document: Document, findings: Sequence[Finding], strict: bool) -> None:
        for finding in findings:
            related = related_places(document, finding)
            title = f"ds_guard ({finding.rule})"
            self._annotate(
                _COMMANDS[finding.severity], title, document, finding.span, describe(finding, related)
            )
            # A pull request shows annotations on its changed files, and may change only the other one.
            for place in related:
                if place.document.name != document.name:
                    own = f"{finding.file}:{finding.line or 1}:{finding.column or 1}"
                    lines = [place.label, f"{finding.severity} at {own}: {finding.message}"]
                    self._annotate("notice", title, place.document, place.span, lines)

    def _annotate(
        self, command: str, title: str, document: Document, span: Span | None, lines: list[str]
    ) -> None:
        line, column = document.position(span.start) if span else (1, 1)
        properties = {"file": project_path(document.name), "line": line, "col": column}
        end = end_position(document, span)
        if end and end[0] == line:  # GitHub takes columns only within one line
            properties |= {"endLine": line, "endColumn": end[1]}
        properties["title"] = title
        listed = ",".join(
            f"{name}={printable(str(value).translate(_PROPERTY_ESCAPES))}"
            for name, value in properties.items()
        )
        # The job's log shows the message alone, so it names the place too.
        message = printable(f"{document.name}:{line}:{column}: ") + "\n".join(map(printable, lines))
        self.stream.write(f"::{command} {listed}::{message.translate(_DATA_ESCAPES)}\n")

    def finish(self, totals: Totals) -> None:
        """Each annotation stands alone."""
