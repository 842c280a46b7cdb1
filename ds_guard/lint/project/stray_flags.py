"""Finds the commands that are meant to use DeepSpeed, although its flags do not surely reach them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

from ds_guard.launch.command import Command

_ASKS = re.compile(
    r"--(?:use[_-])?deepspeed(?:_config)?\b|(?:deepspeed|zero[_-]?[0-3])[\w./-]{0,200}\.(?:json|ya?ml)"
)
_COMMENT = re.compile(r"#.*")
# In shell or Python, with the rest of its line or of its brackets.
_ASSIGNED = re.compile(
    r"(?<![\w-])(\w+)(?=(?:\+?=| \+= |\.extend|\.append)([(\[]{1,2}\s*\n[^)\]]{0,2000}|.{0,2000}))"
)


def lost_its_flag(following: Sequence[Command]) -> bool:
    """Return whether the lines that were cut off from the command before these ask for DeepSpeed."""
    cut_off = takewhile(lambda command: command.words[0].text.lstrip().startswith("--"), following)
    return any(_ASKS.search(word.text) for command in cut_off for word in command.words)


def may_get_its_flag(command: Command) -> bool:
    """Return whether a variable that is unknown here is somewhere given a flag or a file for DeepSpeed."""
    names = {
        name for word in command.words if not word.is_known for name in re.findall(r"\$\{(\w+)", word.text)
    }
    return bool(names) and not names.isdisjoint(_variables_that_ask(command.place.document.text))


@lru_cache(maxsize=8)
def _variables_that_ask(text: str) -> frozenset[str]:
    assigned = _ASSIGNED.findall(_COMMENT.sub("", text)) if _ASKS.search(text) else ()
    return frozenset(name for name, value in assigned if _ASKS.search(value))
