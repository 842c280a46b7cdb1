"""`quarantine.txt`: the dataset indices that a run leaves out, for people to read and edit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ds_guard.escaping import printable

QUARANTINE_FILE = "quarantine.txt"
VERSION = 1
MAX_ENTRIES = 10**7
_HEADER = re.compile(r"# ds_guard quarantine, version (\d+)(?:, for a dataset of (\d+) examples)?")
_ENTRY = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")


@dataclass
class QuarantineList:
    indices: set[int] = field(default_factory=set)
    dataset_size: int | None = None
    """It tells the training set from the others, and from one that has been edited since."""


def read_quarantine(path: Path) -> QuarantineList:
    """Raises ValueError, with the line at fault."""
    found = QuarantineList()
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.exists() else []
    for number, line in enumerate(lines, start=1):
        if header := _HEADER.match(line):
            if int(header[1]) > VERSION:
                raise ValueError(f"{path} has format version {header[1]}; upgrade ds_guard to read it")
            found.dataset_size = int(header[2]) if header[2] else found.dataset_size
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


def append_to_quarantine(path: Path, dataset_size: int, entries: Iterable[tuple[int, str]]) -> None:
    """Each entry is an index and a remark. What people have written stays as it is."""
    before = path.read_bytes() if path.exists() else b""
    lines = [] if before.endswith(b"\n") or not before else [""]
    if b"# ds_guard quarantine" not in before:
        lines.append(f"# ds_guard quarantine, version {VERSION}, for a dataset of {dataset_size} examples")
        lines.append("# One index or range (10-19) a line. Edits count from the next start.")
    lines += [f"{index}  # {printable(remark)}" for index, remark in entries]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")
