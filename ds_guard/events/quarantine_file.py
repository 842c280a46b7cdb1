"""`quarantine.txt`: the dataset indices that a run leaves out, for people to read and edit."""

from __future__ import annotations

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from pathlib import Path

from ds_guard.escaping import printable
from ds_guard.events.redaction import redact_text
from ds_guard.files import replace_file

VERSION = 1
MAX_ENTRIES = 10**7
_HEADER = re.compile(r"# ds_guard quarantine, version (\d+)(?:, for a dataset of (\d+) examples)?")
_RANK_FILE = re.compile(r"quarantine\.rank([0-9]+)\.txt")
_ENTRY = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")
_BY_CONTENT = re.compile(r"\s*([0-9]{1,18})\s*# content ([0-9a-f]{12})\b")


@dataclass(frozen=True)
class Entry:
    index: int
    content: str | None = None
    """A digest of the example. Without one, the entry holds for whatever stands at its index."""


@dataclass
class QuarantineList:
    indices: set[int] = field(default_factory=set)
    """Of the entries without a digest."""
    by_content: set[Entry] = field(default_factory=set)
    dataset_size: int | None = None
    """The training set's size, which tells it from other datasets and from an edited version."""

    def __len__(self) -> int:
        return len(self.indices) + len(self.by_content)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self.by_content if entry.content else entry.index in self.indices

    def add(self, entry: Entry) -> None:
        if entry.content:
            self.by_content.add(entry)
        else:
            self.indices.add(entry.index)

    def discard(self, entry: Entry) -> None:
        if entry.content:
            self.by_content.discard(entry)
        else:
            self.indices.discard(entry.index)

    @property
    def is_half_full(self) -> bool:
        return self.dataset_size is not None and len(self) >= self.dataset_size // 2

    def adopt(self, dataset_size: int) -> bool:
        """Return whether the list is for this dataset. One that is bound to no size takes this one."""
        if not self.indices:
            self.dataset_size = dataset_size
        if self.dataset_size is None:
            self.dataset_size = dataset_size
            self.indices = {index for index in self.indices if index < dataset_size}
        return self.dataset_size == dataset_size


def quarantine_path(run_dir: Path, rank: int | None) -> Path:
    """Return the run's quarantine file, or with `rank`, that of a dataset which only this rank reads."""
    return run_dir / ("quarantine.txt" if rank is None else f"quarantine.rank{rank}.txt")


def read_quarantines(run_dir: Path) -> dict[int | None, QuarantineList]:
    names = (_RANK_FILE.fullmatch(path.name) for path in sorted(run_dir.glob("quarantine.rank*.txt")))
    paths = {
        rank: quarantine_path(run_dir, rank) for rank in (None, *(int(name[1]) for name in names if name))
    }
    return {rank: read_quarantine(path) for rank, path in paths.items() if path.exists()}


def read_quarantine(path: Path) -> QuarantineList:
    """Read a quarantine file. Raises ValueError that names the line at fault."""
    found = QuarantineList()
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.exists() else []
    for number, line in enumerate(lines, start=1):
        if header := _HEADER.match(line):
            if int(header[1]) > VERSION:
                raise ValueError(f"{path} has format version {header[1]}; upgrade ds_guard to read it")
            found.dataset_size = int(header[2]) if header[2] else found.dataset_size
        if known := _BY_CONTENT.match(line):
            found.add(Entry(int(known[1]), known[2]))
            continue
        for text in filter(None, map(str.strip, line.partition("#")[0].split(","))):
            entry = _ENTRY.fullmatch(text)
            listed = range(int(entry[1]), int(entry[2] or entry[1]) + 1) if entry else range(0)
            if not listed:
                raise ValueError(
                    f"{path}:{number}: {printable(text[:40])!r} is no index, or range such as 10-19"
                )
            if len(found.indices) + len(listed) > MAX_ENTRIES:
                raise ValueError(
                    f"{path}:{number}: it lists more than {MAX_ENTRIES:,}, which is ds_guard's limit"
                )
            found.indices.update(listed)
    return found


def append_to_quarantine(path: Path, dataset_size: int, entries: Iterable[tuple[Entry, str]]) -> None:
    """Append each entry with its remark, redacted. What people have written stays as it is."""
    before = path.read_bytes() if path.exists() else b""
    lines = [] if before.endswith(b"\n") or not before else [""]
    if b"# ds_guard quarantine" not in before:
        lines.append(f"# ds_guard quarantine, version {VERSION}, for a dataset of {dataset_size} examples")
        lines.append("# One index or range (10-19) a line. Edits count from the next start.")
    lines += [_beginning_of(entry) + printable(redact_text(remark)) for entry, remark in entries]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")


def remove_from_quarantine(path: Path, entries: Set[Entry]) -> None:
    """Delete the lines that `append_to_quarantine` wrote for these."""
    ours = tuple(f"{_beginning_of(entry)}step ".encode() for entry in entries)
    lines = path.read_bytes().splitlines(keepends=True)
    replace_file(path, b"".join(line for line in lines if not line.startswith(ours)))


def _beginning_of(entry: Entry) -> str:
    return f"{entry.index}  # " + (f"content {entry.content}; " if entry.content else "")
