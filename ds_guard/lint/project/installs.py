"""Reads the `pip install` commands that build the environment in which DeepSpeed runs."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ds_guard.knowledge.launchers import LAUNCH_LINE
from ds_guard.knowledge.versions import TITLES
from ds_guard.lint.project.discovery import SCRIPT_SUFFIXES, head_of

SETUP_FOLDERS = ("docker", "scripts", "setup", "install", "env", "envs", "environments")
"""Their files describe the environment of the directory above."""
_PAGES = ("README.md", "readme.md", "INSTALL.md")
# At the start of a command, and so not in the text of an `echo` or an `ssh`.
_PIP = (
    r"(?:^|\$ |\"[!%]|&&|\|\||;|\b(?:then|else|do) )[ \t]*(?:RUN +(?:--\S+ +)*)?"
    r"(?:\w+=\S{0,200} +|sudo +|uv +|\S{0,200}(?:conda|mamba) +run +(?:-[np] +\S+ +|--\S+ +)*"
    r"|\S{0,200}python[\d.]* +-m +){0,20}"
    r"(?:\S{0,200}/)?pip3? +install +([^\n;&|]*)"
)
_BY_VARIABLE = re.compile(
    rf"""["']?(?P<package>{"|".join(TITLES)})==["']?\$\{{?(?P<variable>\w+)[^\s"']*["']?"""
)
# A README's list of what the project was tested with. A table, or ">=", may give the least release.
_LISTED = re.compile(
    r"^[ \t*+`-]*deepspeed[*`]*(?:[ \t]*(?:={1,2}|[:(])[ \t`]*| +)v?(0\.\d+\.\d+)[`*) \t\r]*$",
    re.MULTILINE | re.IGNORECASE,
)
_TAG = re.compile(
    r"(?:deepspeed ?@ ?)?git\+\S{1,40}/(?:deepspeedai|microsoft)/deepspeed(?:\.git)?"
    r"@v(\d+\.\d+\.\d+)(?:#\S*)?",
    re.IGNORECASE,
)
_OTHER_ENVIRONMENT = r"^FROM .*|\bactivate\b"
_LAUNCH = rf"^(?![ \t]*python){LAUNCH_LINE}|--deepspeed|torch\.distributed\.|python[\d.]* +\S+\.py +-"


class Install(NamedTuple):
    package: str
    specifier: str
    """Empty for an upgrade, a URL or a folder, which may bring any release."""


def installed_before_launch(script: str) -> list[Install]:
    """Return what a script installs before it starts a job, into the environment that is active then."""
    before, *after = re.split(_LAUNCH, _commands(script), maxsplit=1, flags=re.MULTILINE)
    return list(_installs(_environments(before)[-1])) if after else []


def installed_by_setup(directory: str) -> Iterator[Install]:
    """Yield what the Dockerfiles and scripts that start no job install, where they install DeepSpeed too.

    Also yield the DeepSpeed that the directory's README and notebooks install, or that the README lists.
    """
    for path in _setup_files(directory):
        text = _commands(path)
        if "deepspeed" in text.lower() and not re.search(_LAUNCH, text, re.MULTILINE):
            for part in _environments(text):
                if any(package == "deepspeed" for package, _, _ in _requirements(part)):
                    yield from _installs(part)
    for page in [*_PAGES, *glob.glob("*.ipynb", root_dir=directory)]:
        # A page may build several environments, and only DeepSpeed is sure to be in the one that trains.
        path = os.path.join(directory, page)
        found = [one[1] for one in _requirements(_commands(path)) if one[0] == "deepspeed"]
        if page in _PAGES and not found:
            found = [f"=={version}" for version in _LISTED.findall(_head(path))]
        yield from (Install("deepspeed", specifier) for specifier in found)


def setup_commands(directory: str) -> Iterator[str]:
    """Yield the text of each Dockerfile, script and README there that installs something."""
    return map(_commands, [*_setup_files(directory), *(os.path.join(directory, page) for page in _PAGES)])


def _setup_files(directory: str) -> Iterator[str]:
    for folder in (os.path.join(directory, name) for name in ("", *SETUP_FOLDERS)):
        with contextlib.suppress(OSError):
            names = os.listdir(folder)
            yield from (
                os.path.join(folder, name)
                for name in names
                if name.lower().endswith(SCRIPT_SUFFIXES) or "dockerfile" in name.lower()
            )


def _commands(path: str) -> str:
    """Return a file's text with one command a line and no comments. Empty if it installs nothing."""
    text = _head(path)
    if not re.search(r"pip3? +install", text):
        return ""
    text = re.sub(r'\\n"|"$', "\n", text, flags=re.MULTILINE) if path.endswith(".ipynb") else text
    text = re.sub(r"^[ \t]*#.*\n|[ \t]#.*", "", text.replace("\r\n", "\n"), flags=re.MULTILINE)
    return _with_versions(with_tags_as_pins(text).replace("\\\n", " "))


def with_tags_as_pins(text: str) -> str:
    """Write a release's tag in DeepSpeed's own repository as a pin of that release."""
    return _TAG.sub(r"deepspeed==\1", text) if "git+" in text else text


def _head(path: str) -> str:
    with contextlib.suppress(OSError):
        return (head_of(path) or "") if os.path.isfile(path) else ""
    return ""


def _with_versions(text: str) -> str:
    """Write `name==$VERSION` out, once for each release that the text gives the variable."""

    def written_out(match: re.Match[str]) -> str:
        versions = re.findall(rf"""\b{match["variable"]}(?::?[-=]| +)["']?(\d+\.[\w.+]+)""", text)
        return " ".join(f"{match['package']}=={version}" for version in versions) or match[0]

    return _BY_VARIABLE.sub(written_out, text) if "==" in text else text


def _environments(text: str) -> list[str]:
    return re.split(_OTHER_ENVIRONMENT, text, flags=re.MULTILINE)


def _installs(text: str) -> Iterator[Install]:
    """A bare name leaves an installed release as it is. DeepSpeed brings the pydantic that it requires."""
    found = list(_requirements(text))
    last = max((index for index, one in enumerate(found) if one[0] == "deepspeed"), default=0)
    for index, (package, specifier, decides) in enumerate(found):
        if decides and not (package == "pydantic" and index < last):
            yield Install(package, specifier)


def _requirements(text: str) -> Iterator[tuple[str, str, bool]]:
    """Yield each package that pip is given, its specifier, and whether the command chooses a release."""
    packages = "|".join(TITLES)
    lines = "\n".join(line for line in text.split("\n") if "pip" in line)
    for arguments in re.findall(_PIP, lines, re.MULTILINE):
        upgrades = bool(re.search(r"(?<!\S)(?:-\w*U\w*|--upgrade|--force-reinstall)(?!\S)", arguments))
        for quoted, bare in re.findall(r"""["']([^"']*)["']|([^\s>]+)""", arguments):
            word = (quoted or bare).lower()
            if named := re.fullmatch(rf"({packages})(?:\[[\w, -]*\])? *([=<>~!@].*)?", word):
                yield named[1], named[2] or "", upgrades or bool(named[2])
            elif wheel := re.search(rf"(?:^|/)({packages})-(\d+\.\d+\.\d+)[+-][^/]*\.whl$", word):
                yield wheel[1], f"=={wheel[2]}", True
            elif source := re.search(rf"/({packages})(?:\.git|-\d.*\.whl)?/?(?:[@#].*)?$", word):
                yield source[1], "", True
