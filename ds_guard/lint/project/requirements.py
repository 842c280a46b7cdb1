"""The releases that a project's requirements allow."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ds_guard.config.document import MAX_BYTES
from ds_guard.knowledge.versions import TITLES, Versions, release_number, show_number
from ds_guard.lint.options import LintOptions
from ds_guard.lint.project.discovery import SCRIPT_SUFFIXES, decode, head_of
from ds_guard.lint.project.installs import (
    SETUP_FOLDERS,
    Install,
    installed_before_launch,
    installed_by_setup,
    setup_commands,
    with_tags_as_pins,
)
from ds_guard.lint.project.paths import directories_above, project_root

_FILE = r"requirements.*\.txt|pyproject\.toml|setup\.(?:py|cfg)|environment.*\.ya?ml"
# Under these looser names, a file counts only if it names DeepSpeed.
_OTHER_FILE = re.compile(r"(?!requirements)(?:[\w.-]*[-_.])?req(?:s|uirements?)(?:[-_.][\w.-]*)?\.txt")
_CONDA_FILE = re.compile(r"^dependencies:(?s:.*?)^[ \t]*- +(?:[\w-]+::)?deepspeed\b", re.MULTILINE)
_SIDE_FILE = re.compile(r"(?:requirements.+|requirements/.+)\.txt")
_INCLUDE = re.compile(r"^[ \t]*(?:-[rc]|--requirement|--constraint)[ \t=]*(\S+)", re.MULTILINE)
_NAMES_DEEPSPEED = re.compile(r"""(?:^[ \t-]*|["'])deepspeed(?![\w-])""", re.MULTILINE | re.IGNORECASE)
_OTHER_NAMES = {"pytorch-lightning": "lightning", "pytorch_lightning": "lightning", "pytorch": "torch"}
_PACKAGES = "|".join([*TITLES, *_OTHER_NAMES, "lightning"])
_CLAUSE = r"(={1,3}|[<>~!]=|[<>^~]|)[ \t]*(\d{1,4}(?:\.\d{1,4}){0,2})(\.\*|[\w.+]*)"
# One syntax serves pip's, conda's and the quoted lists of pyproject.toml and setup.py.
# The other is Poetry's table.
_REQUIREMENT = (
    rf"""(?:^[ \t]*(?:-[ \t]+(?:[\w-]+::)?)?|["'])({_PACKAGES})(?:\[[\w, -]*\])?[ \t(]*"""
    r"""(?:=[ \t]*(?:\{[^}\n]*version[ \t]*=[ \t]*)?["']([^"'\n]*)|"""
    r"""((?:[<>~!@]|={1,3}[ \t]*\d)[^"';\n\\]*))"""
)
# Comments, and requirements for machines on which DeepSpeed jobs do not run.
_IGNORED = r"""(?:^|\s)#.*|^[^;\n]*;[ \t]*\w*platform\w*[ \t]*==[ \t\\]*["'](?i:darwin|win)\w*.{0,4}$"""
_LOCK_FILES = ("uv.lock", "poetry.lock")
_LOCKED = re.compile(rf'^name = "({_PACKAGES})"\r?\nversion = "([^"]+)"', re.MULTILINE)
_REVISION = re.compile(r"git\+\S{1,200}/deepspeed(?:\.git)?@(?!ma(?:in|ster)\b)\w", re.IGNORECASE)
_MAX_FILES = 32
Table = Mapping[str, Versions]


class _Directory(NamedTuple):
    """What one directory's own files say of the releases."""

    requires: Table
    installs: Table
    names_deepspeed: bool
    names_a_revision: bool


class Pins:
    """Reads each directory's requirements once. `walked` are the directories that the user named."""

    def __init__(self, walked: Iterable[str] = ()) -> None:
        self._walked = list(walked)
        self._read = cache(_read_directory)
        self._above_directory: dict[str, tuple[Table, bool]] = {}
        self._below = cache(_pinned_below)

    def _nearest(self, directories: Sequence[str]) -> Table:
        """For each package, the first directory that gives it a release or a range decides.

        What a Dockerfile or a set-up script installs narrows the requirements, and never contradicts them.
        A directory further up that pins another DeepSpeed describes another environment.
        The last directory is the project's root.
        """
        required: dict[str, Versions] = {}
        installed: dict[str, Versions] = {}
        for requires, installs, _, _ in map(self._read, directories):
            ours = required.get("deepspeed") or installed.get("deepspeed") or Versions()
            if ours.overlaps(requires.get("deepspeed") or installs.get("deepspeed") or Versions()):
                required, installed = {**requires, **required}, {**installs, **installed}
        root = directories[-1]
        if "deepspeed" not in required | installed and not self._read(root).names_deepspeed:
            installed |= self._below(root)
        return required | {
            name: pin for name, pin in installed.items() if required.get(name, pin).covers(pin)
        }

    def options_for(self, path: str, options: LintOptions) -> LintOptions:
        """Add the pins of the project that holds a file. Requirements already in `options` outrank them."""
        directory = os.path.dirname(os.path.abspath(path))
        if directory not in self._above_directory:
            above = directories_above(path, project_root(path, self._walked))
            has_revision = any(self._read(one).names_a_revision for one in above)
            self._above_directory[directory] = self._nearest(above), has_revision
        of_project, has_revision = self._above_directory[directory]
        own = _table(installed_before_launch(path)) if path.lower().endswith(SCRIPT_SUFFIXES) else {}
        if not (of_project or own or has_revision):
            return options
        pins = {**of_project, **own, **dict(options.requirements)}
        is_open = options.deepspeed_version is None and not pins.get("deepspeed", Versions()).has_end
        return replace(options, requirements=tuple(pins.items()), pins_a_revision=has_revision and is_open)


def _read_directory(directory: str) -> _Directory:
    texts = _requirement_texts(directory)
    return _Directory(
        _required_by(texts),
        _installed_in(directory),
        names_deepspeed=any(map(_NAMES_DEEPSPEED.search, texts)),
        names_a_revision=any(map(_REVISION.search, (*texts, *setup_commands(directory)))),
    )


def _required_by(texts: Iterable[str]) -> Table:
    """Return each package's releases. Where files disagree, any release between may be used."""
    found: dict[str, list[Versions]] = {}
    for text in texts:
        for name, poetry, plain in re.findall(_REQUIREMENT, text, re.MULTILINE | re.IGNORECASE):
            package = _OTHER_NAMES.get(name.lower(), name.lower())
            found.setdefault(package, []).append(allowed_by(poetry or plain))
    return {name: _span(_deciding(pins)) for name, pins in found.items()}


def _deciding(pins: list[Versions]) -> list[Versions]:
    """An exact pin outranks a range that allows it."""
    exact = [pin for pin in pins if pin.is_exact]
    return [pin for pin in pins if pin.is_exact or not any(map(pin.covers, exact))]


def _installed_in(directory: str) -> Table:
    """Return what a directory's set-up scripts and set-up folders install with DeepSpeed."""
    texts = (text for folder in SETUP_FOLDERS for text in _requirement_texts(os.path.join(directory, folder)))
    listed = _required_by(filter(_NAMES_DEEPSPEED.search, texts))
    installed = _table(installed_by_setup(directory))
    both = {
        name: _span([table[name] for table in (listed, installed) if name in table])
        for name in {*listed, *installed}
    }
    return {name: pin for name, pin in sorted(both.items()) if pin != Versions()}


def _pinned_below(root: str) -> Table:
    """Return the DeepSpeed that is pinned in `src` or below a set-up folder."""
    folders = ("src", *(f"{folder}/*" for folder in SETUP_FOLDERS))
    paths = (path for folder in folders for path in Path(root).glob(f"{folder}/requirements.txt"))
    found = _required_by("\n".join(_with_included(path, set())) for path in paths)
    return {name: pin for name, pin in found.items() if name == "deepspeed"}


def _table(installs: Iterable[Install]) -> Table:
    """Any of a package's installations may be the one that counts, as in the branches of an `if`."""
    found: dict[str, list[Versions]] = {}
    for name, specifier in installs:
        found.setdefault(name, []).append(allowed_by(specifier))
    return {name: _span(pins) for name, pins in found.items()}


def _span(pins: list[Versions]) -> Versions:
    return Versions(min(pin.first for pin in pins), max(pin.end for pin in pins))


def _requirement_texts(directory: str) -> list[str]:
    """Return the text of each file, with those that it includes.

    Beside a file that names DeepSpeed, one such as `requirements-vllm.txt` may be for another environment.
    """
    if not os.path.isdir(directory):
        return []
    paths = []
    for folder, pattern in (
        (directory, f"{_FILE}|{_OTHER_FILE.pattern}"),
        (os.path.join(directory, "requirements"), r".*\.txt"),
    ):
        with contextlib.suppress(OSError):
            paths += [Path(folder, name) for name in os.listdir(folder) if re.fullmatch(pattern, name)]
    for path in Path(directory).glob("*.y*ml"):  # conda takes its file under any name
        with contextlib.suppress(OSError):
            if path not in paths and path.is_file() and _CONDA_FILE.search(head_of(str(path)) or ""):
                paths.append(path)
    texts = {os.path.relpath(path, directory): "\n".join(_with_included(path, set())) for path in paths}
    locks = {name: _locked(Path(directory, name)) for name in _LOCK_FILES if Path(directory, name).is_file()}
    texts |= {name: text for name, text in locks.items() if "deepspeed" in text}
    if Path(directory, "deepspeed", "runtime").is_dir():  # a fork of DeepSpeed itself
        texts["version.txt"] = "deepspeed==" + "".join(_with_included(Path(directory, "version.txt"), set()))
    for_training = {name for name, text in texts.items() if _NAMES_DEEPSPEED.search(text)}
    texts = {
        name: text for name, text in texts.items() if name in for_training or not _OTHER_FILE.fullmatch(name)
    }
    for_training = for_training or set(texts)
    return [text for name, text in texts.items() if name in for_training or not _SIDE_FILE.fullmatch(name)]


def _locked(path: Path) -> str:
    """Return the releases in a lock file of uv or Poetry as requirements."""
    return "\n".join(map("==".join, _LOCKED.findall("\n".join(_with_included(path, set())))))


def _with_included(path: Path, seen: set[str]) -> Iterator[str]:
    """Yield a file's text without its comments, and that of the files that `-r` and `-c` name."""
    with contextlib.suppress(OSError, ValueError):
        real = os.path.realpath(path)
        if (
            real not in seen
            and len(seen) < _MAX_FILES
            and path.is_file()
            and path.stat().st_size <= MAX_BYTES
        ):
            seen.add(real)
            text = re.sub(_IGNORED, "", decode(path.read_bytes()), flags=re.MULTILINE)
            yield with_tags_as_pins(text)
            for name in _INCLUDE.findall(text):
                yield from _with_included(path.parent / name, seen)


def allowed_by(specifier: str) -> Versions:
    """Return the smallest range that holds all that pip's, conda's or Poetry's specifier allows.

    A URL, or anything else that cannot be read, allows every release.
    """
    first, end = Versions()
    # Hashes and conda's build string follow the version.
    for text in re.sub(r"\s--.*|(?<=\w)=\w.*|\)", "", specifier).split(","):
        clause = re.fullmatch(_CLAUSE, text.strip())
        if clause is None:
            return Versions()
        allowed = _allowed_by_clause(*clause.groups())
        first, end = max(first, allowed.first), min(end, allowed.end)
    return Versions(first, end) if first < end else Versions()


def _allowed_by_clause(operator: str, version: str, suffix: str) -> Versions:
    exact, parts = Versions.exactly(version), [int(part) for part in version.split(".")]

    def until_change_of(index: int) -> Versions:
        end = release_number(show_number((*parts[:index], parts[index] + 1)))
        return Versions(exact.first, end or exact.end)

    is_series = suffix == ".*" or operator == "="
    if re.match(r"\.?(?:a|b|rc|dev)", suffix) or operator == "!=":
        return Versions()  # a build between two releases may behave like either
    match operator:
        case ">=" | ">":
            return Versions(exact.first if operator == ">=" or suffix else exact.end)
        case "<" | "<=":
            return Versions(end=exact.first if operator == "<" and not suffix else exact.end)
        case "~=":
            return until_change_of(max(0, len(parts) - 2))
        case "~":
            return until_change_of(min(1, len(parts) - 1))
        case "^":
            return until_change_of(next((i for i, part in enumerate(parts) if part), len(parts) - 1))
    return until_change_of(len(parts) - 1) if is_series else exact
