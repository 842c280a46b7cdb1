"""Appends events to a run directory without ever failing the run."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from ds_guard.events.models import EVENTS_FILE, BaseEvent
from ds_guard.events.redaction import redact_record
from ds_guard.events.variables import RUN_DIR_VARIABLE, read_variable

logger = logging.getLogger("ds_guard")


def resolve_run_dir(configured: Path | None = None) -> Path | None:
    """Return the configured run directory, or else the one that the environment names."""
    chosen = configured or read_variable(RUN_DIR_VARIABLE)
    return Path(chosen).absolute() if chosen else None


class EventWriter:
    """Appends events with their free text redacted. Each is one write, so processes can share the file."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / EVENTS_FILE
        self._warned = False

    def write(self, event: BaseEvent) -> None:
        try:
            self._append(redact_record(event).model_dump_json(fallback=repr).encode() + b"\n")
        except (OSError, ValueError) as error:
            if not self._warned:
                self._warned = True
                logger.warning("ds_guard: cannot write %s (%s); training goes on", self.path, error)

    def _append(self, line: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            # A killed writer or a full disk leaves half a line, which must not swallow this one.
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = b"\n" + line
            if file.write(line) != len(line):
                raise OSError("the disk is full")
