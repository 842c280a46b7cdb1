"""All the Python code of a project, for a config whose training script is not known."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import islice, pairwise

from ds_guard.config.document import MAX_BYTES, Document
from ds_guard.launch.own_code import OwnCode
from ds_guard.launch.python_module import Module
from ds_guard.launch.python_project import Piece
from ds_guard.lint.project.discovery import NOT_ITS_OWN, mentions, walk
from ds_guard.lint.project.paths import project_root

# A folder with more files is no single project. Nothing is then concluded from its code.
MAX_FILES = 20_000
_STARTERS = ("python", "torchrun", "accelerate launch")
_WORD_BREAK = re.compile(r"""["'\\`;&|()]""")
_MAY_START_DEEPSPEED = re.compile(
    rb"""deepspeed(?:=|\.init|\.launcher|_training)|["']deepspeed|DeepSpeed[SP]"""
)

Word = str | re.Pattern[bytes]


class ProjectCode:
    """`walked` holds the directories that the user named, which bound a project that is not in git."""

    def __init__(self, walked: Sequence[str]) -> None:
        self._walked = walked
        self._roots: dict[str, str] = {}
        self._code: dict[str, OwnCode] = {}
        self.files_under = cache(ProjectTree)

    def around(self, directory: str) -> OwnCode:
        """Return the code of a directory's project. A file is read, and parsed, only once it is needed."""
        root = self._root_of(directory)
        if root not in self._code:
            self._code[root] = OwnCode(self.files_under(root).pieces_with)
        return self._code[root]

    def starts_deepspeed_program(self, path: str, text: str) -> bool:
        """Return whether a file's text starts a program of its project that may start DeepSpeed."""
        directory = os.path.dirname(os.path.abspath(path))
        return self.files_under(self._root_of(directory)).has_deepspeed_program_named_in(text, directory)

    def _root_of(self, directory: str) -> str:
        if directory not in self._roots:
            self._roots[directory] = project_root(os.path.join(directory, "file"), self._walked)
        return self._roots[directory]


class _AnySuffix:
    def __contains__(self, suffix: object) -> bool:
        return True


class ProjectTree:
    def __init__(self, root: str) -> None:
        self._root = root
        self._pieces: dict[str, Piece | None] = {}
        self._may_start_deepspeed = cache(self._has_start)
        self._holding: dict[tuple[Word, ...], list[str]] = {}

    @cached_property
    def _all_paths(self) -> list[str]:
        paths = list(islice(walk(self._root, lambda error: None, _AnySuffix()), MAX_FILES + 1))
        return paths if len(paths) <= MAX_FILES else []

    @cached_property
    def _paths(self) -> list[str]:
        return [path for path in self._all_paths if path.endswith(".py")]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._all_paths:
            found.setdefault(os.path.basename(path), []).append(path)
        return found

    def named(self, name: str) -> list[str]:
        """Return the paths of the files of this name, whatever their kind."""
        return self._by_name.get(name, [])

    @cached_property
    def _texts(self) -> dict[str, bytes]:
        """Those that say how the project trains."""
        return {
            path: _read(path) for path in self._paths if not NOT_ITS_OWN.search(path.removeprefix(self._root))
        }

    @cached_property
    def _other_texts(self) -> list[bytes]:
        return [_read(path) for path in self._paths if path not in self._texts]

    def hold(self, name: str) -> bool:
        """Whether any of them holds this name as a whole word."""
        part = name.encode(errors="replace")

        def holds(text: bytes) -> bool:
            return part in text and re.search(rb"\b%b\b" % re.escape(part), text) is not None

        return any(map(holds, self._texts.values())) or any(map(holds, self._other_texts))

    def has_deepspeed_program_named_in(self, text: str, directory: str) -> bool:
        """Return whether commands in this directory name a program or its JSON settings, with DeepSpeed."""
        if not any(word in text for word in _STARTERS):
            return False
        words = _WORD_BREAK.sub(" ", text).split() if ".py" in text or " -m " in text else []
        names = {word for word in words if word.endswith(".py")}
        names |= {word.rpartition("=")[2] for word in words if word.endswith(".json")}
        names |= {word.replace(".", "/") + ".py" for flag, word in pairwise(words) if flag == "-m"}
        return any(
            self._may_start_deepspeed(path) and _is_reached(path, os.path.normpath(name), directory)
            for name in names
            for path in self.named(name.rpartition("/")[2])
        )

    def _has_start(self, path: str) -> bool:
        if path.endswith(".json"):
            with contextlib.suppress(OSError):
                return mentions(path, '"deepspeed"')
        text = _read(path)
        has_group = b"hydra.main" in text and bool(self.named("deepspeed.yaml"))
        return has_group or (b"peed" in text and bool(_MAY_START_DEEPSPEED.search(text)))

    def _paths_with(self, words: tuple[Word, ...]) -> list[str]:
        """Questions that begin with the same words share the search for those."""
        if words not in self._holding:
            paths = self._paths_with(words[:-1]) if words[1:] else self._texts
            word, texts = words[-1], self._texts
            if isinstance(word, str):
                wanted = word.encode(errors="replace")
                self._holding[words] = [path for path in paths if wanted in texts[path]]
            else:
                self._holding[words] = [path for path in paths if word.search(texts[path])]
        return self._holding[words]

    def pieces_with(self, *words: Word) -> Iterator[Piece]:
        for path in self._paths_with(words):
            if path not in self._pieces:
                self._pieces[path] = _piece(Document(path, None, self._texts[path].decode(errors="replace")))
            if piece := self._pieces[path]:
                yield piece


def _is_reached(path: str, name: str, directory: str) -> bool:
    """Return whether a name may mean this file, if it is written in that directory, or above or below it."""
    ending = re.sub(r".*(?:\$[^/]*|\.\.)/", "", name).lstrip("/")
    if not path.endswith(os.sep + ending):
        return name.startswith("/")
    base = path.removesuffix(ending)
    return os.path.join(directory, "").startswith(base) or base.startswith(os.path.join(directory, ""))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read() if os.fstat(file.fileno()).st_size <= MAX_BYTES else b""
    except OSError:
        return b""


def _piece(document: Document) -> Piece | None:
    module = Module.parse(document)
    if module is None:
        return None
    outside = frozenset(full for name in module.whole.names for full in module.qualified(name))
    return Piece(module, module.whole, outside)
