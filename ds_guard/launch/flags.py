"""Splits a command's words into flags and their values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ds_guard.config.document import Span
from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.launchers import Syntax
from ds_guard.launch.command import Place, Word
from ds_guard.launch.flag_names import flag_name
from ds_guard.launch.launch import Arguments, Given

_FLAG = re.compile(r"(--?[A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
# An unknown word after such a flag is its value. After any other, it may be more flags.
_NEEDS_VALUE = re.compile(
    r"(?:^|_)(?:dir|path|file|folder|size|rate|steps|epochs|name|length|len|type|config|port|addr|rank|"
    r"ratio|decay|seed|lr|model|dataset|checkpoint|template|strategy|workers|limit)$"
)
_BETWEEN_WORDS = re.compile(r"""[\s\\"']*""")


def launcher_flags(words: Sequence[Word], syntax: Syntax) -> tuple[Arguments, Sequence[Word]]:
    """A launcher's own options, and the words from its program on."""
    given: dict[str, Given] = {}
    is_complete, index = True, 0
    while index < len(words):
        word = words[index]
        index += 1
        if word.text == "--":
            break
        parts = _option(word, syntax)
        if parts is None:
            if not _may_be_options(word, words[index:]):
                return Arguments(given, is_complete), words[index - 1 :]
            is_complete = False
            continue
        written, name, attached = parts
        if attached is not None:
            given[name] = _given(written, word, [replace(word, text=attached)])
        elif name in syntax.switches or index == len(words) or _FLAG.fullmatch(words[index].text):
            given[name] = _given(written, word, [])
        else:
            given[name] = _given(written, word, [words[index]])
            index += 1
    return Arguments(given, is_complete), words[index:]


def _option(word: Word, syntax: Syntax) -> tuple[str, str, str | None] | None:
    """An option as written, its full name, and the value that is joined to it."""
    text = word.text
    if len(text) > 2 and text[0] == "-" and text[1] in syntax.short:
        return text[:2], syntax.short[text[1]], text[2:].removeprefix("=")
    match = _FLAG.fullmatch(text)
    if match is None:
        return None
    name = flag_name(match[1])
    name = syntax.short.get(name, name)
    if syntax.abbreviable and name not in syntax.switches:
        longer = [full for full in syntax.abbreviable | syntax.switches if full.startswith(name)]
        name = longer[0] if len(longer) == 1 else name
    return match[1], name, match[2]


def _may_be_options(word: Word, following: Sequence[Word]) -> bool:
    """An unknown word stands for options if a program comes after it, and is the program otherwise."""
    if word.is_known or word.text.endswith(".py"):
        return False
    previous = ""
    for later in following:
        takes_a_script = previous.endswith(("file", "path", "script", "config", "func", "plugins"))
        if later.text in ("-m", "--module", "torchrun", "deepspeed", "accelerate", "python", "python3"):
            return True
        if later.text.endswith(".py") and not later.text.startswith("-") and not takes_a_script:
            return True
        previous = later.text
    return False


def program_flags(words: Sequence[Word], overrides: bool = False) -> tuple[Arguments, list[Word]]:
    """A training program's flags, and the words before the first. `overrides` also reads `key=value`."""
    groups: list[tuple[str, Word, list[Word]]] = []
    positional: list[Word] = []
    values, is_complete = positional, True
    for word in words:
        if flag := _FLAG.fullmatch(word.text):
            values = [] if flag[2] is None else [replace(word, text=flag[2])]
            groups.append((flag[1], word, values))
        elif overrides and (values or not groups) and (pair := _OVERRIDE.fullmatch(word.text)):
            values = [replace(word, text=pair[2])]
            groups.append((pair[1], word, values))
        elif word.is_known:
            values.append(word)
        else:
            is_bare = word.text.startswith("${") and word.text.endswith("}") and "/" not in word.text
            is_value = bool(groups) and not values and bool(_NEEDS_VALUE.search(flag_name(groups[-1][0])))
            may_be_flags = word.text.startswith("-") or (is_bare and not is_value)
            is_complete = is_complete and not may_be_flags
            if not (may_be_flags and values):
                values.append(word)
    given = {flag_name(written): _given(written, word, values) for written, word, values in groups}
    return Arguments(given, is_complete), positional


def _given(written: str, flag: Word, values: Sequence[Word]) -> Given:
    if not values:
        return Given(written, True, flag.place)
    texts = [word.text for word in values]
    value = texts if len(texts) > 1 else texts[0]
    is_known = all(word.is_known for word in values)
    return Given(written, value if is_known else UNKNOWN, _joined(flag.place, values[0].place), values[0])


def _joined(flag: Place, value: Place) -> Place:
    """The flag with its value where they stand side by side, and else the flag alone."""
    if flag.document is not value.document or value.span.start < flag.span.end:
        return flag
    if not _BETWEEN_WORDS.fullmatch(flag.document.text, flag.span.end, value.span.start):
        return flag
    return Place(flag.document, Span(flag.span.start, value.span.end))
