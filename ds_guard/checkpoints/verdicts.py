"""Decides whether a restart may load a checkpoint, reading as little of it as is safe."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint, read_json
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.records import is_as_checked
from ds_guard.checkpoints.scan import scan
from ds_guard.events.incident import Record
from ds_guard.events.models import current_attempt
from ds_guard.files import replace_file
from ds_guard.terminal import ProgressLine

_VERDICT_VERSION = 4
# After one failure the cause may as well have been the file system, or a lack of memory.
_FAILURES_TO_FALL_BACK = 2


class _Verdict(Record):
    version: int = _VERDICT_VERSION
    problem: Problem | None


class Verdicts:
    """Of the processes that share a `folder`, only one reads a checkpoint.

    A save that the guard checked and saw complete is not scanned, unless it has failed to load. Without a
    folder such a failure could not be noted, so every checkpoint is scanned.
    """

    def __init__(self, folder: Path | None, tick: Callable[[], None] = lambda: None) -> None:
        """`tick` is called again and again during a scan, and may raise to end it."""
        self._folder = folder
        self._tick = tick

    def first_problem(self, checkpoint: Checkpoint) -> Problem | None:
        with contextlib.ExitStack() as held:
            try:
                stem = self._stem(checkpoint)
                failures = len(list(stem.parent.glob(f"{stem.name}.*.failed")))
                entry = stem.with_suffix(".scanned" if failures else ".json")
                lock = held.enter_context(open(stem.with_suffix(".lock"), "w"))
            except OSError:
                return self._read(checkpoint, may_trust=False)
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                problem = _Verdict.model_validate(read_json(entry)).problem
            except ValueError:
                problem = self._read(checkpoint, may_trust=not failures)
                with contextlib.suppress(OSError):
                    replace_file(entry, _Verdict(problem=problem).model_dump_json())
        if failures >= _FAILURES_TO_FALL_BACK and not (problem and problem.is_damage):
            return Problem(
                kind="unloadable", file=checkpoint.tag, message=f"{failures} attempts failed on it"
            )
        return problem

    @contextlib.contextmanager
    def noting_failure(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Surround a load. If it raises, the next attempt scans the checkpoint."""
        try:
            yield
        except Exception:
            self.note_failure(checkpoint)
            raise

    def note_failure(self, checkpoint: Checkpoint) -> None:
        with contextlib.suppress(OSError):
            self._stem(checkpoint).with_suffix(f".{current_attempt()}.failed").touch()

    def forget_failed_loads(self) -> None:
        """Give every checkpoint a new chance, as after someone may have fixed the cause."""
        with contextlib.suppress(OSError):
            for note in self._folder.glob("*.*.failed") if self._folder else ():
                # One failure stays on record, so that the checkpoint is still scanned.
                note.replace(note.with_name(f"{note.name.partition('.')[0]}.earlier.failed"))

    def _read(self, checkpoint: Checkpoint, may_trust: bool) -> Problem | None:
        reads_contents = not (may_trust and is_as_checked(checkpoint))
        size = sum(file.stat().st_size for file in checkpoint.files if file.exists())

        def advance(_file: Path, amount: int) -> None:
            self._tick()
            line.advance(amount)

        with (
            ProgressLine(f"ds_guard: scanning {checkpoint.tag}", size) as line,
            contextlib.closing(scan(checkpoint, advance, reads_contents)) as problems,
        ):
            return next(problems, None)

    def _stem(self, checkpoint: Checkpoint) -> Path:
        """Return the name of the notes on these very files. Raises OSError where none can be kept."""
        if self._folder is None:
            raise FileNotFoundError
        self._folder.mkdir(parents=True, exist_ok=True)
        files = sorted({*checkpoint.files, *checkpoint.offload_files, *checkpoint.path.glob("*")})
        stamps = [(checkpoint.name_of(one), (stat := one.stat()).st_size, stat.st_mtime_ns) for one in files]
        identity = (_VERDICT_VERSION, str(checkpoint.path.resolve()), stamps)
        return self._folder / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def looks_good(checkpoint: Checkpoint) -> bool:
    """Whether it is complete and unmarked. Its values are not read."""
    return not any(problem.is_damage for problem in scan(checkpoint, reads_contents=False))
