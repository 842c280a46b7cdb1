"""Fills in a Makefile's variables, so that its commands can be read as shell."""

from __future__ import annotations

import re
from collections import Counter

from ds_guard.launch.excerpt import Excerpt

_ASSIGNMENT = re.compile(r"^ *(?:export +)?(\w+)[ \t]*(:{0,2}|[?+!])=[ \t]*([^#\r\n]*)", re.MULTILINE)
_REFERENCE = re.compile(r"\$\$|\$[({](\w+)[)}]")
_PLAIN_VALUE = re.compile(r"[\w./:,= -]{1,200}")


def with_variables(makefile: Excerpt) -> Excerpt:
    """Replace each variable that is set once to plain text. Any other becomes unknown to the shell."""
    assignments = _ASSIGNMENT.findall(makefile.text)
    counts = Counter(name for name, _, _ in assignments)
    values = {
        name: value.strip()
        for name, operator, value in assignments
        if counts[name] == 1 and operator not in ("+", "!") and _PLAIN_VALUE.fullmatch(value.strip())
    }

    def value_of(reference: re.Match[str]) -> str:
        name = reference[1]
        return values.get(name, f"${{{name}}}") if name else "$"

    return makefile.sub(_REFERENCE, value_of)
