"""Recognises what pasting and merging leave in a config, where a parser sees only a stray character."""

from __future__ import annotations

import re

from ds_guard.config.document import Problem, Span

_MARKS = {
    r"```": ("this Markdown code fence is not part of a config", "remove the ``` lines"),
    r"<{7}|={7}|>{7}": ("this is a merge conflict marker", "resolve the conflict"),
    r"[\u2018\u2019\u201c\u201d]": ("this is a typographic quote", 'use plain " quotes'),
    r"[\u00a0\u2000-\u200b\u202f\u3000]": ("this is not a plain space", "retype the white space here"),
}


def paste_mark(text: str, offset: int) -> Problem | None:
    """The cause of a syntax error at `offset`, if it is one of these."""
    for pattern, (message, help) in _MARKS.items():
        if mark := re.compile(pattern).match(text, offset):
            return Problem(message, help, Span(*mark.span()))
    return None
