"""The files that launches name, each read once and known by one name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from ds_guard.config.document import MAX_BYTES, Document, Problem, Span
from ds_guard.config.reading import Syntax, parse_document, read_document
from ds_guard.launch.launch import TrainingScript
from ds_guard.launch.training_script import TrainingScripts
from ds_guard.lint.project.discovery import accelerate_files_in, speaks_of_deepspeed
from ds_guard.lint.project.paths import Listings
from ds_guard.lint.project.project_code import ProjectCode


class ProjectFiles:
    """`names` are the paths as the user or the walk spelt them. Findings keep that spelling.

    `edited` holds texts that are read in place of files, by name. `code` spares a second reading of the
    project's Python files.
    """

    def __init__(
        self,
        names: Iterable[str] = (),
        edited: Mapping[str, str] | None = None,
        code: ProjectCode | None = None,
    ) -> None:
        self._edited = edited or {}
        self._names: dict[str, str] = {}
        for name in names:
            self._names.setdefault(os.path.realpath(name), name)
        self._documents: dict[tuple[str, str | None], Document] = {}
        self._scripts = TrainingScripts(self.text)
        self._spellings: dict[str, str] = {}
        self.listings = Listings()
        code = code or ProjectCode([])
        self._tree = code.files_under
        self.starts_deepspeed_program = code.starts_deepspeed_program
        self._accelerate_files = cache(accelerate_files_in)
        self.speaks_of_deepspeed = cache(speaks_of_deepspeed)

    def name(self, path: str) -> str:
        if path not in self._spellings:
            inside = os.path.abspath(path).removeprefix(os.path.join(os.getcwd(), ""))
            self._spellings[path] = self._names.setdefault(os.path.realpath(path), inside)
        return self._spellings[path]

    def document(self, path: str, syntax: Syntax | None) -> Document:
        key = (self.name(path), syntax)
        if key not in self._documents:
            text = self._edited.get(key[0])
            self._documents[key] = (
                read_document(path, key[0], syntax) if text is None else parse_document(text, key[0], syntax)
            )
        return self._documents[key]

    def is_whole_file(self, document: Document) -> bool:
        """False for a config that stands inside a script or a recipe."""
        return any(
            self._documents.get((document.name, syntax)) is document for syntax in (None, "hjson", "yaml")
        )

    def text(self, path: str) -> Document:
        """A file that is not parsed as data. Bash and Python's comments accept any bytes."""
        if self._edited and self.name(path) in self._edited:
            return Document(self.name(path), None, self._edited[self.name(path)])
        try:
            with open(path, "rb") as file:
                data = file.read(min(os.fstat(file.fileno()).st_size or MAX_BYTES, MAX_BYTES) + 1)
        except OSError as error:
            message = f"the file cannot be read: {error.strerror}"
            return Document(
                self.name(path), None, unreadable=Problem(message, "check its permissions", Span(0, 0))
            )
        return text_document(data, self.name(path))

    def is_in_source(self, name: str, root: str) -> bool:
        """Whether a Python file of the project holds this name."""
        return self._tree(root).hold(name)

    def named(self, name: str, root: str) -> list[str]:
        """Return the project's files that have the last name in this path."""
        return self._tree(root).named(os.path.basename(name))

    def namesake(self, name: str, root: str) -> str | None:
        """Return a file of the project that ends in this path, or else its only file of that name."""
        found = self.named(name, root)
        ending = [path for path in found if path.endswith(os.sep + os.path.normpath(name))]
        best = ending or (found if len(found) == 1 else [])
        return os.path.relpath(best[0], root) if best else None

    def accelerate_files(self, root: str) -> list[str]:
        """Return the project's Accelerate files that use DeepSpeed."""
        return self._accelerate_files(root)

    def training_script(self, path: str, starts: Sequence[str]) -> TrainingScript | None:
        return self._scripts.at(path, starts[-1])


def text_document(data: bytes, name: str) -> Document:
    if len(data) > MAX_BYTES:
        message = f"the file is larger than {MAX_BYTES // 2**20} MiB, which is ds_guard's limit"
        return Document(
            name, None, unreadable=Problem(message, "check that it is a script", Span(0, 0), True)
        )
    return Document(name, None, data.decode("utf-8", "replace"))
