"""Finds the files that a launch names, although the directory that it starts in is not written down."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ds_guard.lint.spelling import nearest

_PROJECT_FILES = ("pyproject.toml", "setup.py", "requirements.txt")
# This many names in a row, as in jz/configs/ds.json, are not the same by chance.
TELLING_PARTS = 3
_MAX_PATH = 4096
_SUBMODULE_PATH = re.compile(r"^[ \t]*path[ \t]*=(.*)", re.MULTILINE)
_NO_DIGIT = re.compile(r"\D+")


def project_root(path: str, walked: Iterable[str] = ()) -> str:
    """The file's repository. Without one, the widest directory that is known to hold it."""
    parents = Path(os.path.abspath(path)).parents
    if repository := next((parent for parent in parents if os.path.exists(parent / ".git")), None):
        return str(repository)
    marked = next(
        (p for p in parents if any(os.path.exists(p / name) for name in _PROJECT_FILES)), parents[0]
    )
    known = {marked, Path.cwd(), *(Path(os.path.abspath(directory)) for directory in walked)}
    return str(next((parent for parent in reversed(parents[:-1]) if parent in known), parents[0]))


def directories_above(path: str, root: str) -> list[str]:
    """The file's own directory, and those above it as far as the root."""
    parents = [str(parent) for parent in Path(os.path.abspath(path)).parents]
    return parents[: parents.index(root) + 1] if root in parents else parents[:1]


def _is_inside(path: str, directory: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(directory, ""))


class Locator:
    """A launch starts in one of `starts`: the one where most of `witnesses` are, and else the first.

    `directory` is where the command runs, with `${NAME}` for an unknown part. If `anchor` is given, only a
    directory that holds this file is taken for that one.
    """

    def __init__(
        self,
        root: str,
        starts: Sequence[str],
        directory: str,
        witnesses: Sequence[str],
        anchor: str | None = None,
    ) -> None:
        self.root = root
        self._starts = starts
        entered = [] if "${" in directory else [os.path.normpath(os.path.join(s, directory)) for s in starts]
        entered = [base for base in dict.fromkeys(entered) if os.path.isdir(base)]
        if not os.path.isabs(directory):
            entered = [base for base in entered if _is_inside(base, root)]
        self._is_here = bool(entered)
        """Whether the directory that the command runs in is on this machine."""
        parts = directory.rstrip("/").split("/")
        is_outside = directory.startswith(("/", "..", "~", "${"))
        ends = [base for base in self._copies(directory) if os.path.isdir(base)] if is_outside else []
        relative = {os.path.normpath(name) for name in witnesses if not os.path.isabs(name)}
        counts = {
            base: sum(os.path.exists(os.path.join(base, name)) for name in relative)
            for base in entered or [*ends, *starts]
        }
        self._bases = sorted(counts, key=lambda base: -counts[base])
        # `cd $WORK/project` leads to a copy of a directory here if the names agree. `cd $WORK` and
        # `cd /path/to/project` give no name, and do so if the files agree.
        is_unnamed = parts[-1].startswith("${") or directory.startswith("/path/to/")
        self._sure_bases = [
            base
            for base in self._bases
            if entered or os.path.basename(base) == parts[-1] or (is_unnamed and counts[base] >= 2)
            if anchor is None or os.path.exists(os.path.join(base, anchor))
        ]

    def find(self, name: str, is_known: bool = True) -> str | None:
        """The absolute path of what is named, if it is there."""
        if not name or len(name) > _MAX_PATH:
            return None
        if is_known and not os.path.isabs(name):
            is_telling = sum(part not in ("", ".", "..") for part in name.split("/")) >= TELLING_PARTS
            here = [os.path.join(base, name) for base in (self._bases if is_telling else self._sure_bases)]
            return _first(here) or _first(self._from_above(name))
        if is_known and (os.path.exists(name) or _is_inside(name, self.root)):
            return _first([name])
        return _first(self._copies(name))

    def _from_above(self, name: str) -> Iterator[str]:
        """Where a path leads if the launch starts above the project, and names its folder first."""
        folder, *tail = name.removeprefix("./").split("/")
        is_telling = len(tail) >= TELLING_PARTS or folder == os.path.basename(self.root)
        is_other = any(os.path.lexists(os.path.join(base, folder)) for base in self._bases)
        if tail and is_telling and not is_other:
            yield os.path.join(self.root, *tail)

    def _copies(self, name: str) -> Iterator[str]:
        """Where a path into another machine's copy of the project leads in this one."""
        parts = name.split("/")
        for start in range(1, len(parts)):
            tail = parts[start:]
            if not any("${" in part or part in ("", "..") for part in tail):
                for base in self._starts:
                    if len(tail) >= TELLING_PARTS or parts[start - 1] == os.path.basename(base):
                        yield os.path.join(base, *tail)

    def would_be_here(self, name: str) -> bool:
        """Whether a path that was not found points into the project."""
        if (
            not name
            or len(name) > _MAX_PATH
            or re.search(r"^~|://|[*?$<>{}\n\0]|(?i:path[/_]to[/_]|^xxx)", name)
        ):
            return False
        path = os.path.normpath(os.path.join(self._bases[0], name))
        is_here = (self._is_here or os.path.isabs(name)) and _is_inside(path, self.root)
        return is_here and not any(_is_filled_later(base, name) for base in self._bases)

    def near(self, name: str, listings: Listings) -> str | None:
        """A path that is there, and differs from this one by a slip in one of its names."""
        parts = name.split("/")
        for base in ["/"] if os.path.isabs(name) else self._bases:
            for index, part in enumerate(parts):
                folder = os.path.join(base, *parts[:index])
                if os.path.lexists(os.path.join(folder, part)):
                    continue
                for close in nearest(part, listings.like(part, folder)):
                    is_a_script = close.endswith(".sh") and not part.endswith(".sh")
                    if not is_a_script and os.path.exists(os.path.join(folder, close, *parts[index + 1 :])):
                        return "/".join([*parts[:index], close, *parts[index + 1 :]])
                break
        return None


def _is_filled_later(base: str, name: str) -> bool:
    """Return whether a path leads through a submodule that is not checked out, or a broken link."""
    for step in Path(name).parents:
        folder = Path(base, step)
        with contextlib.suppress(OSError):
            if step.name and os.path.lexists(folder):
                return not folder.exists() or (not any(folder.iterdir()) and _is_submodule(folder))
    return os.path.islink(os.path.join(base, name))


def _is_submodule(folder: Path) -> bool:
    root = project_root(str(folder))
    listed = Path(root, ".gitmodules").read_text(errors="replace")
    return os.path.relpath(folder, root) in map(str.strip, _SUBMODULE_PATH.findall(listed))


def _first(paths: Iterable[str]) -> str | None:
    return next((os.path.normpath(path) for path in paths if os.path.exists(os.path.normpath(path))), None)


class Listings:
    """The names in directories, each listed once."""

    def __init__(self) -> None:
        self._by_digits: dict[str, dict[str, list[str]]] = {}

    def like(self, name: str, folder: str) -> list[str]:
        """The names with the same digits: zero3.json is another file than zero2.json, and no slip for it."""
        if folder not in self._by_digits:
            groups = self._by_digits[folder] = {}
            with contextlib.suppress(OSError):
                for other in sorted(os.listdir(folder)):
                    groups.setdefault(_NO_DIGIT.sub("", other), []).append(other)
        return self._by_digits[folder].get(_NO_DIGIT.sub("", name), [])
