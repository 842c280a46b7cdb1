"""Tells output that shows work from output that says the same thing again and again."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable

from ds_guard.logs.guard_lines import GUARD_PREFIX

_LINES_AT_A_LOOK = 64
_MAX_LINE_CHARACTERS = 500
_MAX_WORDINGS = 4096
# One burst of new lines may be a warning about the very standstill.
_LOOKS_WITH_NEW_WORDS = 3
_NEARLY_DONE = 0.9
_WORD = re.compile(r"(?<![\w-])[^\W\d]+(?![\w-]*\d)")
_PERCENTAGE = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d+)?) ?%")
_FRACTION = re.compile(r"(?<![\d.])(\d{1,15}(?:\.\d+)?) ?[a-z]{0,3} ?(?:/|of) ?(\d{1,15}(?:\.\d+)?)")
_WAITING = re.compile(r"wait|retr[yi]|attempt|poll|sleep|elapsed|timeout|timed out")


class Novelty:
    """Follows the lines of one standstill.

    Work shows as a count that rises towards its total, or as lines in ever new words. A line that differs
    only in other numbers, such as its time, is the same line repeated.
    """

    def __init__(self) -> None:
        self._unread: deque[str] = deque(maxlen=_LINES_AT_A_LOOK)
        self._shares: dict[str, float | None] = {}
        """For each wording, how far its count has got. None if it has none, or one that goes up and down."""
        self._looks_with_new_words = 0

    def add(self, lines: Iterable[str]) -> None:
        self._unread.extend(filter(None, lines))

    def reset(self) -> None:
        self._unread.clear()
        self._shares.clear()
        self._looks_with_new_words = 0

    def shows_work(self) -> bool:
        """Look at the lines that have come since the last call."""
        has_risen = has_new_words = False
        while self._unread:
            line = self._unread.popleft()[:_MAX_LINE_CHARACTERS].lower()
            if GUARD_PREFIX in line or _WAITING.search(line):
                continue
            wording, share = " ".join(_WORD.findall(line)), _share_done(line)
            if wording in self._shares:
                has_risen |= self._has_risen(wording, share)
            elif len(self._shares) < _MAX_WORDINGS:
                self._shares[wording], has_new_words = share, True
        self._looks_with_new_words += has_new_words
        if has_risen or self._looks_with_new_words >= _LOOKS_WITH_NEW_WORDS:
            self._looks_with_new_words = 0
            return True
        return False

    def _has_risen(self, wording: str, share: float | None) -> bool:
        before = self._shares[wording]
        if before is None or share is None:
            return False
        # A count that was nearly full starts over for the next file. Any other that falls is a gauge.
        self._shares[wording] = None if share < before < _NEARLY_DONE else share
        return share > before


def _share_done(line: str) -> float | None:
    if match := _PERCENTAGE.search(line):
        return float(match[1]) / 100
    fractions = ((float(done), float(total)) for done, total in _FRACTION.findall(line))
    return next((done / total for done, total in fractions if total and done <= total), None)
