"""Opens what one launch names: its recipe, its configs, its script and its model."""

from __future__ import annotations

import fnmatch
import glob
import os
import re

from ds_guard.config.document import Document
from ds_guard.config.reading import Syntax
from ds_guard.config.values import UNKNOWN
from ds_guard.launch.command import Command
from ds_guard.launch.embedded import written_document
from ds_guard.launch.launch import Given, NamedPath, Role
from ds_guard.lint.project.earlier_commands import EarlierCommands
from ds_guard.lint.project.files import ProjectFiles
from ds_guard.lint.project.paths import TELLING_PARTS, Locator

# What is downloaded or trained is seldom committed, so its absence alone says nothing.
_LARGE_ROLES = ("model", "dataset", "checkpoint")


def written_text(given: Given) -> str | None:
    """A value that may be a path, with its unknown parts."""
    if given.word:
        return given.word.text
    return given.value if isinstance(given.value, str) else None


class LaunchFiles:
    """`earlier` holds the commands that the script runs before `command`."""

    def __init__(
        self, files: ProjectFiles, locator: Locator, command: Command | None, earlier: EarlierCommands
    ) -> None:
        self.project = files
        self.locator = locator
        self.paths: list[NamedPath] = []
        self._written = command.written if command else {}
        self._earlier = earlier

    def document(self, role: Role, given: Given, syntax: Syntax | None) -> Document | None:
        """The file as it will be when the launch starts."""
        written = self._written.get(os.path.normpath(written_text(given) or os.curdir))
        if written:
            return written_document(written, syntax or "hjson")
        path = self.locate(role, given)
        return self.project.document(path, syntax) if path and os.path.isfile(path) else None

    def own_settings(self, name: str, is_known: bool) -> Document | None:
        """Return a file that the program reads in its own way, if it speaks of DeepSpeed."""
        path = self.locator.find(name, is_known)
        if not (path and self.project.speaks_of_deepspeed(path)):
            return None
        settings = self.project.document(path, "hjson" if name.endswith(".json") else "yaml")
        return settings if isinstance(settings.data, dict) else None

    def locate(self, role: Role, given: Given, name: str | None = None) -> str | None:
        """Finds a path, and records it. `name` stands for the value, where that holds more than one."""
        name = name or written_text(given)
        if name is None or os.path.normpath(name) in self._written:
            return None
        if role not in ("script", "model") and self._earlier.may_rewrite(name):
            return None
        is_known = given.value is not UNKNOWN
        path = self.locator.find(name, is_known) or self._moved_copy(role, name)
        if path or not is_known or not self.locator.would_be_here(name) or self._may_be_made(name):
            elsewhere = None if path or role != "script" else self.project.namesake(name, self.locator.root)
            self.paths.append(NamedPath(role, given, path and self.project.name(path), elsewhere=elsewhere))
            return path
        near = self.locator.near(name, self.project.listings)
        if role in _LARGE_ROLES:
            is_local = name.startswith((".", "/")) or bool(re.search(r"\.(jsonl?|csv|parquet|txt)$", name))
            is_missing = bool(near) and (is_local or role == "checkpoint" or self._has_parent(name))
            is_missing = is_missing or (is_local and os.path.dirname(name) in ("", "."))
            self.paths.append(NamedPath(role, given, None, is_missing, near if is_missing else None))
            return None
        elsewhere = self.project.namesake(name, self.locator.root)
        self.paths.append(NamedPath(role, given, None, True, near, elsewhere, self._lacks_folder(name)))
        return None

    def locate_last_checkpoint(self, switch: Given, output: Given) -> None:
        """Records the checkpoint that Trainer takes from its output directory."""
        name = written_text(output)
        directory = self.locator.find(name) if name and output.value is not UNKNOWN else None
        found = glob.glob(os.path.join(glob.escape(directory), "checkpoint-[0-9]*")) if directory else []
        numbered = {int(number): path for path in found if (number := path.rpartition("-")[2]).isdecimal()}
        if numbered:
            self.paths.append(NamedPath("checkpoint", switch, self.project.name(numbered[max(numbered)])))

    def may_name_deepspeed_file(self, given: Given) -> bool:
        """Return whether a path with unknown parts fits an Accelerate file here that uses DeepSpeed."""
        if given.value is not UNKNOWN:
            return False
        written = re.sub(r"^(?:\$\{[^}]*\}/|\.{1,2}/)+", "", written_text(given) or "")
        pattern = "*" + "*".join(map(glob.escape, re.split(r"\$\{[^}]*\}", written)))
        return bool(fnmatch.filter(self.project.accelerate_files(self.locator.root), pattern))

    def is_in_source(self, name: str) -> bool:
        return self.project.is_in_source(name, self.locator.root)

    def _moved_copy(self, role: Role, name: str) -> str | None:
        """Return the project's only file whose path ends as this one on another machine does."""
        ending = name.split("/")[-TELLING_PARTS:]
        if role in _LARGE_ROLES or not name.startswith(("/", "~", "${")) or self.locator.would_be_here(name):
            return None
        found = [
            one
            for one in self.project.named(name, self.locator.root)
            if one.split(os.sep)[-TELLING_PARTS:] == ending
        ]
        return found[0] if len(found) == 1 else None

    def _lacks_folder(self, name: str) -> bool:
        """Return whether the path starts with a folder that is neither here nor the project itself."""
        folder, slash, _ = os.path.normpath(name).partition("/")
        if not slash or folder == os.path.basename(self.locator.root):
            return False
        return not self.locator.find(folder or "/")

    def _has_parent(self, name: str) -> bool:
        return "/" in name and self.locator.find(os.path.dirname(name)) is not None

    def _may_be_made(self, name: str) -> bool:
        """An earlier command that names the path, or the directory that it starts with, may create it."""
        parts = os.path.normpath(name).split("/")
        absent = next(
            (n for n in range(1, len(parts)) if not self.locator.find("/".join(parts[:n]) or "/")), len(parts)
        )
        return self._earlier.mention(parts[absent - 1])
