"""Reads the guard's and the supervisor's own lines in a log, for a monitor that has no run directory."""

from __future__ import annotations

import re
from typing import NamedTuple

from ds_guard.logs.lines import Heard

GUARD_PREFIX = "ds_guard:"

_MAX_DIAGNOSIS_CHARACTERS = 500
_SKIP = re.compile(r"ds_guard: (?:engine \d+: )?step \d{1,12} skipped")
_RESTART = re.compile(r"ds_guard: restart \d+ of ")
_DIAGNOSIS = re.compile(r"ds_guard: (?:(attempt \d+ failed \(\w+\): )|(?=ranks? \d|the ranks ))(.+)")
_REPORT_ROW = re.compile(r"  \S+  ")


class Diagnosis(NamedTuple):
    """The guard's word on a hang, or the supervisor's on a failed attempt."""

    text: str
    ends_attempt: bool
    heard: Heard


class GuardLines:
    """Keeps the guard's skips, diagnoses and restarts. The rest of its reports repeats the metrics."""

    def __init__(self) -> None:
        self.skips = 0
        self.restarts = 0
        self.restart_line = 0
        self.diagnosis: Diagnosis | None = None
        self.is_in_report = False

    def add(self, line: str, heard: Heard) -> None:
        self.is_in_report = True
        if _SKIP.search(line):
            self.skips += 1
        elif _RESTART.search(line):
            self.restarts, self.restart_line = self.restarts + 1, heard.line
        elif match := _DIAGNOSIS.search(line):
            self.diagnosis = Diagnosis(match[2][:_MAX_DIAGNOSIS_CHARACTERS], bool(match[1]), heard)

    def continues_report(self, unlabelled: str) -> bool:
        """Whether a line is a row of the report that the guard has just begun."""
        return self.is_in_report and bool(_REPORT_ROW.match(unlabelled))
