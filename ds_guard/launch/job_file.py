"""The shell commands in a job's YAML file, as Kubernetes, SkyPilot and other schedulers take them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ds_guard.config.document import Document, KeyPath
from ds_guard.config.reading import parse_document
from ds_guard.knowledge.launchers import JOB_COMMAND_KEYS
from ds_guard.launch.excerpt import Excerpt


def job_commands(text: str) -> Iterator[Excerpt]:
    """Yield the text under each key that holds commands. A file that is no valid YAML has none."""
    document = parse_document(text, "", "yaml")
    for path, value in _commands(document.data, ()):
        if isinstance(value, str):
            yield _located(document, path, value)
        elif value and all(isinstance(item, str | int | float) for item in value):
            # A list holds either the words of one command, or whole commands.
            end = "\n" if any(re.search(r"\s-", str(item)) for item in value) else " "
            items = (_located(document, (*path, index), str(item)) for index, item in enumerate(value))
            yield Excerpt.join(item.between("", end) for item in items)


def _commands(block: Any, at: KeyPath) -> Iterator[tuple[KeyPath, str | list[Any]]]:
    members = (
        block.items() if isinstance(block, dict) else enumerate(block) if isinstance(block, list) else ()
    )
    for key, value in members:
        if key in JOB_COMMAND_KEYS and isinstance(value, str | list):
            yield (*at, key), value
        yield from _commands(value, (*at, key))


def _located(document: Document, path: KeyPath, value: str) -> Excerpt:
    """YAML folds lines and drops quotes, so each character is placed at the next one like it."""
    entry = document.entries.get(path) or document.entries[()]
    position, origins = entry.value.start, []
    for character in value:
        found = -1 if character.isspace() else document.text.find(character, position, entry.value.end)
        origins.append(max(found, position - 1, entry.value.start))
        position = max(position, found + 1)
    return Excerpt(value, origins)
