"""The releases that a project pins exactly."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ds_guard.config.document import MAX_BYTES
from ds_guard.lint.project.discovery import decode

_FILES = (
    "requirements*.txt",
    "requirements/*.txt",
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "environment*.y*ml",
)
_PACKAGES = "deepspeed|transformers|accelerate|trl|torch|peft|llamafactory|ms[-_]swift|axolotl|lightning"
# One syntax serves pip's, conda's and the quoted lists of pyproject.toml and setup.py.
_REQUIREMENT = re.compile(
    rf"""(?:^[ \t]*(?:-[ \t]+)?|["'])({_PACKAGES})(?:\[[\w, -]*\])?[ \t]*"""
    r"""(?:={1,3}[ \t]*([0-9]{1,4}\.[0-9]{1,4}(?:\.[0-9]{1,4})?)(?=[\s"';+=\\]|\.post|$)|[<>~!@]|==)""",
    re.MULTILINE | re.IGNORECASE,
)
_COMMENT = re.compile(r"(?:^|\s)#.*", re.MULTILINE)


def pins_in(directory: str) -> Mapping[str, str | None]:
    """None for a package that is given a range, or different releases in different files."""
    found: dict[str, set[str]] = {}
    for pattern in _FILES:
        for path in glob.glob(os.path.join(glob.escape(directory), pattern)):
            for package, release in _REQUIREMENT.findall(_COMMENT.sub("", _text(path))):
                found.setdefault(package.lower().replace("_", "-"), set()).add(release)
    exact = {package: releases - {""} for package, releases in found.items()}
    return {package: releases.pop() if len(releases) == 1 else None for package, releases in exact.items()}


def nearest_pins(tables: Iterable[Mapping[str, str | None]]) -> dict[str, str]:
    """For each package, the first table that gives it a release or a range decides."""
    merged: dict[str, str | None] = {}
    for table in tables:
        merged = {**table, **merged}
    return {package: release for package, release in merged.items() if release}


def _text(path: str) -> str:
    try:
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_BYTES:
            return decode(Path(path).read_bytes())
    except OSError:
        pass
    return ""
