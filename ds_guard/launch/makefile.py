"""Fills in a Makefile's variables, so that its commands can be read as shell."""

from __future__ import annotations

import re
from collections import Counter

from ds_guard.launch.excerpt import Excerpt

_DEFINITION = re.compile(r"^ *(?:export +)?(\w+)[ \t]*(?::{0,2}|\?)=[ \t]*([^#\r\n]*)", re.MULTILINE)
_ANY_ASSIGNMENT = re.compile(r"(?<![\w-])(\w+)[ \t]*[:?+!]{0,2}=(?!\$[({]\1[)}])")
_BLOCK = re.compile(r"\bdefine +(\w+)")
_CONDITIONAL = re.compile(r"^ *if(?:n?def|n?eq)\b(?s:.*?)(?:^endif|\Z)", re.MULTILINE)
_INCLUDE = re.compile(r"^ *[-s]?include ", re.MULTILINE)
_REFERENCE = re.compile(r"\$\$|\$[({](\w+)[)}]")
_PLAIN_VALUE = re.compile(r"[\w./:,= -]{1,200}")


def with_variables(makefile: Excerpt) -> Excerpt:
    """Replace each variable that is set once, outside any branch, to plain text. The others become unknown.

    So do all of them if the Makefile includes another, which may set any.
    """
    text = makefile.text
    counts = Counter(_ANY_ASSIGNMENT.findall(text) + _BLOCK.findall(text))
    values = {
        name: value.strip()
        for name, value in ([] if _INCLUDE.search(text) else _DEFINITION.findall(_CONDITIONAL.sub("", text)))
        if counts[name] == 1 and _PLAIN_VALUE.fullmatch(value.strip())
    }

    def value_of(reference: re.Match[str]) -> str:
        name = reference[1]
        return values.get(name, f"${{{name}}}") if name else "$"

    return makefile.sub(_REFERENCE, value_of)
