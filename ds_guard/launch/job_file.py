"""The shell commands in a job's YAML file, as Kubernetes, SkyPilot and other schedulers take them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ds_guard.config.document import Document, KeyPath
from ds_guard.config.reading import parse_document
from ds_guard.knowledge.launchers import JOB_COMMAND_KEYS, LAUNCH_LINE
from ds_guard.launch.excerpt import Excerpt

_DOCUMENT_START = re.compile(r"^(?=---)", re.MULTILINE)
_ONE_COMMAND = ("entrypoint", "command", "args", "arguments")
_WHOLE_COMMAND = re.compile(f"(?:ba)?sh |{LAUNCH_LINE}")
_QUOTE = re.compile("'")
_VARIABLE = re.compile(r"\$[({](\w+)[)}]")


class JobFileError(Exception):
    """The text is no valid YAML, as a template is not."""


def job_commands(text: str) -> Iterator[Excerpt]:
    """Yield the commands of each document in the file. Raises JobFileError."""
    start = 0
    for part in _DOCUMENT_START.split(text):
        if any(f"{key}:" in part for key in JOB_COMMAND_KEYS):
            document = parse_document(part, "", "yaml")
            if document.unreadable:
                raise JobFileError(document.unreadable.message)
            for found in _commands(document, document.data, ()):
                yield Excerpt(found.text, [start + offset for offset in found.origins])
        start += len(part)


def _commands(document: Document, block: Any, at: KeyPath) -> Iterator[Excerpt]:
    if isinstance(block, dict):
        words = [item for key in _ONE_COMMAND for item in _items(document, block.get(key), (*at, key))]
        if words and _are_one_command(words):
            yield Excerpt.join(_quoted(word) for word in words)
        elif words:
            is_split = sum(key in block for key in _ONE_COMMAND) > 1
            yield Excerpt.join(word.between("", " " if is_split else "\n") for word in words)
        for key in (key for key in JOB_COMMAND_KEYS if key not in _ONE_COMMAND):
            yield Excerpt.join(
                line.between("", "\n") for line in _items(document, block.get(key), (*at, key))
            )
    members = (
        block.items() if isinstance(block, dict) else enumerate(block) if isinstance(block, list) else ()
    )
    for name, value in members:
        yield from _commands(document, value, (*at, name))


def _are_one_command(items: list[Excerpt]) -> bool:
    """Return whether a list holds one command's words, as a container takes them, and not whole commands."""
    before_flags = takewhile(lambda item: not item.text.startswith("-"), items)
    return " " not in items[0].text and not any(_WHOLE_COMMAND.match(item.text) for item in before_flags)


def _items(document: Document, value: Any, at: KeyPath) -> list[Excerpt]:
    items = (
        {(*at, index): item for index, item in enumerate(value)} if isinstance(value, list) else {at: value}
    )
    return [
        _located(document, path, str(item))
        for path, item in items.items()
        if isinstance(item, str | int | float) and item != ""
    ]


def _quoted(word: Excerpt) -> Excerpt:
    return word.sub(_QUOTE, r"'\\''").sub(_VARIABLE, r"""'"${\1}"'""").between("'", "' ")


def _located(document: Document, path: KeyPath, value: str) -> Excerpt:
    """YAML folds lines and drops quotes, so each character is placed at the next one like it."""
    start, end = (document.entries.get(path) or document.entries[()]).value
    if document.text.startswith(("|", ">"), start):
        start = max(start, document.text.find("\n", start, end))
    position, origins = start, []
    for character in value:
        found = -1 if character.isspace() else document.text.find(character, position, end)
        origins.append(max(found, position - 1, start))
        position = max(position, found + 1)
    return Excerpt(value, origins)
