"""Follows names from one Python file through the project's own modules."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ds_guard.config.document import Document
from ds_guard.knowledge.frontends import LIBRARIES
from ds_guard.launch.python_module import ON_IMPORT, Module, Uses

# The code that starts the training lies a few calls from the script. The models behind it are far larger.
_MAX_MODULES = 80
# Parsing is most of the cost, so a long module without one of these words is taken to have no part in it.
_SHORT_MODULE = 4000
_OF_TRAINING = re.compile(
    r"Trainer|deepspeed|DeepSpeed|Accelerator|Argument|megatron|hydra|ds_conf|zero_opt|def (?:train|main)"
)


class Definition(NamedTuple):
    module: Module
    name: str


Target = Definition | str
"""A definition in the project, or the full name of something outside it."""


class Piece(NamedTuple):
    """Code that a script reaches."""

    module: Module
    uses: Uses
    outside: frozenset[str]
    """The full names of what it uses from outside the project."""


class Modules:
    """The project's Python files, each parsed once."""

    def __init__(self, read: Callable[[str], Document]) -> None:
        self._read = read
        self._modules: dict[str, Module | None] = {}
        self._imported: dict[str, Module | None] = {}

    def at(self, path: str) -> Module | None:
        path = os.path.abspath(path)
        if path not in self._modules:
            document = self._read(path) if os.path.isfile(path) else None
            self._modules[path] = Module.parse(document) if document and not document.unreadable else None
        return self._modules[path]

    def imported(self, path: str) -> Module | None:
        """As `at`, but a module that has no part in starting the training is taken to be empty."""
        if path not in self._imported:
            text = self._read(path).text if os.path.isfile(path) else ""
            is_idle = len(text) > _SHORT_MODULE and "__init__" not in path and not _OF_TRAINING.search(text)
            self._imported[path] = Module.parse(Document(path, None)) if is_idle else self.at(path)
        return self._imported[path]


class Resolver:
    """Resolves names as Python would with `roots` on its path."""

    def __init__(self, modules: Modules, roots: Sequence[str]) -> None:
        self._modules = modules
        self._roots = roots
        self._pieces: dict[Uses, tuple[Piece, list[Definition]]] = {}
        self._packages: dict[str, list[str]] = {}

    def reach(self, script: Module) -> list[Piece]:
        """Return the script and the definitions that it uses, directly or not, the nearest first."""
        pieces, seen, modules = [], set[Definition](), {script}
        pending = deque([(script, script.whole)])
        while pending:
            piece, used = self._piece(*pending.popleft())
            pieces.append(piece)
            for target in used:
                if target.module is not script and target not in seen:
                    seen.add(target)
                    modules.add(target.module)
                    if len(modules) <= _MAX_MODULES:
                        pending.append((target.module, target.module.uses_of(target.name)))
        return pieces

    def _piece(self, module: Module, uses: Uses) -> tuple[Piece, list[Definition]]:
        """Return the code with the definitions that it uses. A project's scripts share most of theirs."""
        if uses not in self._pieces:
            targets = [target for name in sorted(uses.names) for target in self.resolve(module, name)]
            piece = Piece(module, uses, frozenset(one for one in targets if isinstance(one, str)))
            self._pieces[uses] = piece, [one for one in targets if isinstance(one, Definition)]
        return self._pieces[uses]

    def resolve(self, module: Module, name: str) -> list[Target]:
        """Return what a dotted name may stand for in a module."""
        return list(self._in_module(module, name, set())) if name else []

    def _in_module(self, module: Module, name: str, seen: set[Definition]) -> Iterator[Target]:
        head = Definition(module, name.partition(".")[0])
        if head in seen:
            return
        seen.add(head)
        if head.name in module.definitions:
            yield head
        origins = module.qualified(name)
        if not origins and head.name not in module.definitions:
            origins = [star + "." * (not star.endswith(".")) + name for star in module.stars]
        for origin in origins:
            yield from self._imported(module, origin, seen)

    def _imported(self, module: Module, origin: str, seen: set[Definition]) -> Iterator[Target]:
        parts = origin.lstrip(".").split(".")
        if level := len(origin) - len(origin.lstrip(".")):
            folders = [os.path.normpath(os.path.join(module.document.name, *[os.pardir] * level))]
        elif not (folders := self._folders_with(parts[0])):
            yield origin
        for folder in folders:
            for length in range(len(parts) - 1, -1 if level else 0, -1):  # the longest name of a module first
                stem = os.path.join(folder, *parts[:length])
                found = self._modules.imported(os.path.join(stem, "__init__.py"))
                if found := found or (self._modules.imported(stem + ".py") if length else None):
                    if ON_IMPORT in found.definitions:
                        yield Definition(found, ON_IMPORT)
                    yield from self._in_module(found, ".".join(parts[length:]), seen)
                    return

    def _folders_with(self, package: str) -> list[str]:
        """A project's copy of a library, or a folder of configs with its name, counts as the library."""
        if package not in self._packages:
            stems = (
                {} if package in LIBRARIES else {root: os.path.join(root, package) for root in self._roots}
            )
            self._packages[package] = [
                root for root, stem in stems.items() if os.path.isdir(stem) or os.path.isfile(stem + ".py")
            ]
        return self._packages[package]
