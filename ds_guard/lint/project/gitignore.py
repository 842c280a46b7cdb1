"""Git's ignore rules, for a walk that does not need git."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple


class Patterns:
    """Patterns in .gitignore syntax, relative to a directory."""

    def __init__(self, directory: str, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec  # slow to import, and a run on named files rarely needs it

        patterns: list[Any] = []
        for line in lines:
            with contextlib.suppress(ValueError):  # git passes over a malformed pattern too
                patterns += GitIgnoreSpec.from_lines([line]).patterns
        self._spec = GitIgnoreSpec(patterns)
        self._prefix = os.path.join(os.path.abspath(directory), "")

    def verdict(self, absolute_path: str, is_directory: bool = False) -> bool | None:
        """True if the path is matched, False if a `!` pattern takes it back, and None if unmentioned."""
        if not absolute_path.startswith(self._prefix):
            return None
        relative = absolute_path[len(self._prefix) :] + ("/" if is_directory else "")
        return self._spec.check_file(relative).include


class IgnoreRules(NamedTuple):
    """The ignore files in force in one directory, outermost first."""

    layers: tuple[Patterns, ...] = ()

    @classmethod
    def above(cls, directory: str) -> IgnoreRules:
        """The rules of the enclosing repository, unless they ignore the very directory asked for."""
        start = Path(os.path.abspath(directory))
        root = next((path for path in (start, *start.parents) if os.path.exists(path / ".git")), None)
        rules = cls()
        for parent in reversed(start.parents):
            if root and parent.is_relative_to(root):
                rules = rules.entering(str(parent))
        return cls() if rules.ignores(str(start), is_directory=True) else rules

    def entering(self, directory: str) -> IgnoreRules:
        # A nested repository answers to its own rules alone.
        layers = [] if os.path.exists(os.path.join(directory, ".git")) else list(self.layers)
        for name in (".git/info/exclude", ".gitignore"):
            path = Path(directory, name)
            with contextlib.suppress(OSError):
                if path.is_file():
                    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
                    layers.append(Patterns(directory, lines))
        return IgnoreRules(tuple(layers))

    def ignores(self, absolute_path: str, is_directory: bool) -> bool:
        for layer in reversed(self.layers):
            verdict = layer.verdict(absolute_path, is_directory)
            if verdict is not None:
                return verdict
        return False
