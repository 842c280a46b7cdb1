"""Puts a fixed text in its file, or shows it as a patch."""

from __future__ import annotations

import difflib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ds_guard.files import replace_file

_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def write_fixed(path: Path, before: str, after: str) -> None:
    """Raises OSError, and leaves the file as it is, if it cannot be replaced safely."""
    if not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    if path.read_bytes() != before.encode():
        raise OSError(errno.EBUSY, "it changed while it was being checked")
    replace_file(path, after)


def unified_diff(name: str, before: str, after: str) -> Iterator[str]:
    """The lines of a patch that `git apply` and `patch -p1` take."""
    # Neither tool follows a symbolic link, so the patch names the file behind it.
    name = Path(os.path.relpath(os.path.realpath(name))).as_posix()
    ending = "\t" if " " in name else ""
    old, new = f"a/{name}{ending}", f"b/{name}{ending}"
    for line in difflib.unified_diff(_LINE.findall(before), _LINE.findall(after), old, new):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
