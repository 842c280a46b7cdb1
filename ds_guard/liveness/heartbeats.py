"""The heartbeat in which each rank says where it is, and the file that holds it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ds_guard.events.incident import Record
from ds_guard.events.redaction import redact_record

# Frameworks and schedulers use SIGUSR1 and SIGUSR2 to ask for a checkpoint.
STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGPROF

Phase = Literal["start-up", "training", "evaluation", "saving", "finishing"]

_MISSED_PULSES = 4
_RESERVED_BYTES = 2**15


class Collective(Record):
    """One entry of torch's flight recorder."""

    number: int
    """The same on all ranks of the group, unless it is a send or a receive."""
    name: str
    values: int = 0
    is_p2p: bool = False
    called_at: int = 0
    """In nanoseconds, by this rank's clock."""


class Group(Record):
    """One rank's view of a process group."""

    size: int
    issued: int = 0
    """The group's sequence number, which torch counts with or without the flight recorder."""
    recent: list[Collective] = []
    pending: Collective | None = None
    """The oldest that has not finished."""


class Departure(Record):
    """Where a rank left the order of modules that all ranks had recorded."""

    pass_id: tuple[int, int]
    place: int
    expected: str
    called: str


class ModuleCalls(Record):
    """The last modules whose parameters ZeRO-3 fetched in one forward and backward pass."""

    pass_id: tuple[int, int]
    """The engine's micro-step, and the count of forward passes within it."""
    first: int = 0
    """The place of `names[0]` in the pass."""
    names: list[str]
    follows_recorded_order: bool = False
    departure: Departure | None = None


class Pace(Record):
    """A step's seconds without its waits, as the lower quartile and the median of many steps."""

    step_seconds: float
    between_passes: tuple[float, float]
    in_all: tuple[float, float]


class Silence(Record):
    """Why a rank writes no heartbeat. One that is not stopped, and gave its stack, holds the GIL."""

    rank: int
    is_stopped: bool = False
    stack: str | None = None


class Heartbeat(Record):
    """Where one rank is."""

    version: int = 1
    rank: int
    host: str
    pid: int
    training_thread: int = 0
    pulse: int = 0
    """Counts the writes. It stops when the whole process does, or when the GIL is never released."""
    phase: Phase = "start-up"
    step: int = 0
    marks: int = 0
    """Counts every entry to and return from the engine, so it changes while the rank works."""
    marks_in_step: int = 0
    stack: str | None = None
    """The training thread's stack, once it has stood still for a while."""
    world_size: int = 0
    is_closed: bool = False
    """Its engines are gone, so this is its last heartbeat."""
    is_overdue: bool = False
    """It has stood still for many times the length of a step."""
    has_slow_work: bool = False
    """Its stack shows it compiling, saving or evaluating, or keeps changing."""
    transfers: int = 0
    """Grows while the rank stands still and it or its children move data in bulk."""
    groups: dict[str, Group] = {}
    modules: ModuleCalls | None = None
    silent_neighbours: list[Silence] = []
    pace: Pace | None = None

    @property
    def is_local(self) -> bool:
        """Whether the rank runs on the reader's own node."""
        return self.host == socket.gethostname()


class HeartbeatFile:
    """Writes one rank's heartbeat in place, within space taken at the start, so a full disk cannot stop it.

    No fsync: it could wait behind a whole checkpoint, and a heartbeat need not survive a crash.
    """

    def __init__(self, directory: Path, rank: int) -> None:
        self._path = heartbeat_file(directory, rank)
        self._used = 0

    def write(self, beat: Heartbeat) -> None:
        beat = redact_record(beat)
        try:
            self._overwrite(beat.model_dump_json().encode())
        except (OSError, ValueError):  # too long for the space that is left, or a path that is not UTF-8
            details = {"stack", "groups", "modules", "silent_neighbours"}
            self._overwrite(beat.model_dump_json(exclude=details).encode())

    def _overwrite(self, data: bytes) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            size = os.fstat(file.fileno()).st_size
            is_ready = self._used and size >= _RESERVED_BYTES
            to_cover = self._used if is_ready else max(size, _RESERVED_BYTES)
            self._used = 0  # after a failed write, anything may be left
            file.write(data.ljust(to_cover))
        self._used = len(data)


class HeartbeatReader:
    """Keeps each rank's last heartbeat. Silence is timed here, because the nodes' clocks may differ."""

    def __init__(self, directory: Path, pulse_seconds: float) -> None:
        self.beats: dict[int, Heartbeat] = {}
        self._directory = directory
        self._longest_gap = _MISSED_PULSES * pulse_seconds + 0.5
        self._heard_at: dict[int, float] = {}
        self._read_at: dict[int, float] = {}

    def read(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._read_at[rank] = time.monotonic()
            with contextlib.suppress(OSError, ValueError):  # a read may also meet half a write
                beat = Heartbeat.model_validate_json(heartbeat_file(self._directory, rank).read_bytes())
                before = self.beats.get(rank)
                if before is None or (before.pid, before.pulse) != (beat.pid, beat.pulse):
                    self._heard_at[rank] = time.monotonic()
                self.beats[rank] = beat

    def read_all(self) -> None:
        ranks = set(self.beats)
        with contextlib.suppress(OSError):
            numbers = [path.stem.partition("-")[2] for path in self._directory.glob("rank-*.json")]
            ranks.update(int(number) for number in numbers if number.isdecimal())
        self.read(sorted(ranks))

    def is_silent(self, rank: int) -> bool:
        return rank in self.beats and self._read_at[rank] - self._heard_at[rank] > self._longest_gap

    def silent_ranks(self) -> set[int]:
        return set(filter(self.is_silent, self.beats))


def heartbeat_file(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.json"


def stack_file(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.stack"


def step_file(directory: Path, rank: int) -> Path:
    """Return the file with the rank's step, as eight little-endian bytes. Its last heartbeat may be older."""
    return directory / f"rank-{rank}.step"
