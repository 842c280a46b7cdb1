"""Workflow commands that GitHub Actions shows as annotations on the changed lines."""

from __future__ import annotations

from collections.abc import Sequence

from ds_guard.config.document import Document
from ds_guard.escaping import printable
from ds_guard.lint.finding import Finding
from ds_guard.lint.output.reporter import Reporter, Totals, describe, end_position, project_path

_COMMANDS = {"error": "error", "warning": "warning", "advice": "notice"}
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


class GithubReporter(Reporter):
    def add_file(self, document: Document, findings: Sequence[Finding], strict: bool) -> None:
        for finding in findings:
            line, column = finding.line or 1, finding.column or 1
            properties = {"file": project_path(finding.file), "line": line, "col": column}
            end = end_position(document, finding)
            if end and end[0] == line:  # GitHub takes columns only within one line
                properties |= {"endLine": line, "endColumn": end[1]}
            properties["title"] = f"ds_guard ({finding.rule})"
            listed = ",".join(
                f"{name}={printable(str(value).translate(_PROPERTY_ESCAPES))}"
                for name, value in properties.items()
            )
            # The job's log shows the message alone, so it names the place too.
            place = printable(f"{finding.file}:{line}:{column}: ")
            message = (place + "\n".join(describe(finding))).translate(_DATA_ESCAPES)
            self.stream.write(f"::{_COMMANDS[finding.severity]} {listed}::{message}\n")

    def finish(self, totals: Totals) -> None:
        """Each annotation stands alone."""
