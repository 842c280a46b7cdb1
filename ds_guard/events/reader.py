"""Reads a run directory's events, whatever state a killed writer left them in."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ds_guard.errors import UsageError
from ds_guard.events.models import EVENTS_FILE, FORMAT_VERSION, Event
from ds_guard.events.tail import Tail

MAX_LINE_BYTES = 32 * 2**20
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def read_events(run_dir: Path | str) -> Iterator[Event]:
    """Yield every event in order, passing over half-written, corrupt and unknown lines.

    Raises UsageError if there is no record, or on reaching an event in a newer format.
    """
    follower = EventFollower(Path(run_dir))
    if not follower.path.is_file():
        raise UsageError(f"{run_dir} is not a run directory: it has no {EVENTS_FILE}")
    return _read_and_close(follower)


def _read_and_close(follower: EventFollower) -> Iterator[Event]:
    try:
        yield from follower.poll()
    finally:
        follower.close()


class EventFollower:
    """Each `poll` yields the events written since the last one. The file need not exist yet."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / EVENTS_FILE
        self.unreadable_lines = 0
        self._tail = Tail(self.path)
        self._pending = b""

    def poll(self) -> Iterator[Event]:
        for chunk in self._tail.chunks():
            if not chunk or len(self._pending) > MAX_LINE_BYTES:
                self._pending = b""
            *lines, self._pending = (self._pending + chunk).split(b"\n")
            for line in lines:
                if event := self._parse(line):
                    yield event
                elif line.strip():
                    self.unreadable_lines += 1
        # No prefix of a JSON object is valid, so a last line that parses only lacks its newline.
        if self._pending.endswith(b"}") and (event := self._parse(self._pending)):
            self._pending = b""
            yield event

    def close(self) -> None:
        self._tail.close()

    def _parse(self, line: bytes) -> Event | None:
        event: Event | None
        try:
            event = _EVENT.validate_json(line)
            version = event.version
        except ValidationError:
            event, version = None, _stated_version(line)
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} is in format version {version}, and this ds_guard reads up to "
                f"version {FORMAT_VERSION}; upgrade ds_guard"
            )
        return event


def _stated_version(line: bytes) -> int:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return 0
    version = fields.get("version") if isinstance(fields, dict) else None
    return version if isinstance(version, int) else 0
