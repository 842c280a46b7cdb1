"""Git's ignore rules. Git itself is asked only which of the ignored files it tracks."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_GIT_SECONDS = 30
_NAMED_GROUP = re.compile(r"\(\?P<\w+>")
_ANY_DEPTH = "^(?:.+/)?"
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


@lru_cache(maxsize=256)
def _compiled(lines: tuple[str, ...]) -> tuple[GitIgnoreSpec, re.Pattern[str]]:
    """Return the patterns, and one expression that tells quickly that a path matches none of them."""
    from pathspec import GitIgnoreSpec  # slow to import, and a run on named files rarely needs it

    patterns: list[Any] = []
    for line in lines:
        with contextlib.suppress(ValueError):  # git passes over a malformed pattern too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    expressions = [_NAMED_GROUP.sub("(?:", one.regex.pattern) for one in patterns if one.regex]
    # Most patterns hold at any depth. Sharing that part spares each of them a walk along the path.
    names = [one.removeprefix(_ANY_DEPTH) for one in expressions if one.startswith(_ANY_DEPTH)]
    others = [one for one in expressions if not one.startswith(_ANY_DEPTH)]
    anchored = [one if one.startswith("^") else f"(?s:.*?)(?:{one})" for one in others]
    shared = [f"{_ANY_DEPTH}(?:{'|'.join(names)})"] if names else []
    return GitIgnoreSpec(patterns), re.compile("|".join(shared + anchored))


class Patterns:
    """Patterns in .gitignore syntax, relative to a directory."""

    def __init__(self, directory: str, lines: Iterable[str]) -> None:
        self._spec, self._any = _compiled(tuple(lines))
        self._prefix = os.path.join(os.path.abspath(directory), "")

    def verdict(self, absolute_path: str, is_directory: bool = False) -> bool | None:
        """True if the path is matched, False if a `!` pattern takes it back, and None if unmentioned."""
        if not absolute_path.startswith(self._prefix):
            return None
        relative = absolute_path[len(self._prefix) :] + ("/" if is_directory else "")
        return self._spec.check_file(relative).include if self._any.match(relative) else None


class Repository:
    """A work tree, for the files that git tracks although they match an ignore rule."""

    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(root)

    @cached_property
    def tracked_though_ignored(self) -> set[str]:
        """The absolute paths of those files and of their directories. Empty where git cannot answer."""
        import subprocess

        # A repository's fsmonitor setting names a program, and a hook's variables name another work tree.
        command = [
            "git",
            "-c",
            "core.fsmonitor=",
            "ls-files",
            "-z",
            "--cached",
            "--ignored",
            "--exclude-standard",
        ]
        environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        try:
            listed = subprocess.run(
                command,
                cwd=self._root,
                env=environment,
                capture_output=True,
                check=True,
                timeout=_GIT_SECONDS,
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return set()
        found: set[str] = set()
        for path in os.fsdecode(listed).split("\0"):
            while path and path not in found:
                found.add(path)
                path = path.rpartition("/")[0]
        return {os.path.join(self._root, path) for path in found}


class IgnoreRules(NamedTuple):
    """The ignore files in force in one directory, outermost first."""

    layers: tuple[Patterns, ...] = ()
    repository: Repository | None = None
    is_ignored: bool = False
    """The directory itself is ignored, so that no pattern can take a file in it back."""

    @classmethod
    def above(cls, directory: str) -> IgnoreRules:
        """The rules of the enclosing repository, unless they ignore the very directory asked for."""
        start = Path(os.path.abspath(directory))
        root = next((path for path in (start, *start.parents) if os.path.exists(path / ".git")), None)
        rules = cls()
        for parent in reversed(start.parents):
            if root and parent.is_relative_to(root):
                rules = rules.entering(str(parent))
        return cls() if rules._matches(str(start), is_directory=True) else rules

    def entering(self, directory: str) -> IgnoreRules:
        names = [".gitignore"]
        if os.path.exists(os.path.join(directory, ".git")):
            names.insert(0, ".git/info/exclude")
            rules = IgnoreRules(repository=Repository(directory))  # it answers to its own rules alone
        else:
            rules = self._replace(is_ignored=self._matches(os.path.abspath(directory), is_directory=True))
        layers = list(rules.layers)
        for path in filter(os.path.isfile, (os.path.join(directory, name) for name in names)):
            with contextlib.suppress(OSError):
                lines = Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
                layers.append(Patterns(directory, lines))
        return rules._replace(layers=tuple(layers))

    def ignores(self, absolute_path: str, is_directory: bool) -> bool:
        """As in git, the rules do not apply to a tracked file, or to a directory that holds one."""
        if not self._matches(absolute_path, is_directory):
            return False
        return self.repository is None or absolute_path not in self.repository.tracked_though_ignored

    def _matches(self, absolute_path: str, is_directory: bool) -> bool:
        if self.is_ignored:
            return True
        for layer in reversed(self.layers):
            verdict = layer.verdict(absolute_path, is_directory)
            if verdict is not None:
                return verdict
        return False
