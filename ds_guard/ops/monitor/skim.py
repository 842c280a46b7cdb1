"""Picks the lines worth parsing from a large piece of a log, using searches that run at C speed.

Every line that adds to a count is picked. Of the lines that only update the status, the last ones are.
"""

from __future__ import annotations

import re

_WHOLE_BELOW = 2**15
_EDGE_BYTES = 1024
_CONTEXT_BYTES = 512
_MAX_LINE_BYTES = 2**13

# Each starts with a literal, which the regex engine skips ahead to.
_COUNTED = [
    (b"nan", re.compile(rb"nan(?![a-z0-9_])")),
    (b"inf", re.compile(rb"inf(?![a-hj-z0-9_])")),
    (b"ds_guard:", re.compile(rb"ds_guard:")),
    (b"overflow", re.compile(rb"overflow")),
    (b"error", re.compile(rb"error:")),
]
_LOSS = re.compile(rb"loss(?<!eval_loss)(?![a-z_]| scale)")
_METRIC = re.compile(rb"loss(?![a-z_]| scale)")
_LAST_ONLY = (b"loss_scale", b"loss scale", b"skipped=", b"train_runtime", b"saving model checkpoint")


def skim(block: bytes, bar_total: int | None) -> list[bytes]:
    """`block` holds whole lines, ended by newlines."""
    if len(block) < _WHOLE_BELOW:
        return [line[:_MAX_LINE_BYTES] for line in block.split(b"\n") if line]
    lower = block.lower()
    spans = [(0, _EDGE_BYTES), (len(block) - _EDGE_BYTES, len(block))]
    for literal, pattern in _COUNTED:
        first = lower.find(literal)
        searched = 0
        while first >= 0 and (match := pattern.search(lower, max(first, searched))):
            start = lower.rfind(b"\n", 0, match.start()) + 1
            end = lower.find(b"\n", match.start())
            if literal not in (b"nan", b"inf"):
                spans.append((start, end))
            elif b"loss" in lower[start:end] or b"norm" in lower[start:end]:
                # The lines before it tell whether it starts a new streak, and at which step.
                before = [_last(_METRIC, lower, searched, start), lower.rfind(b"%|", searched, start)]
                spans += [(start, end), *((place, place) for place in before if place >= 0)]
            searched = end
    if (place := _last(_LOSS, lower, 0, len(lower))) >= 0:
        spans.append((max(0, place - _CONTEXT_BYTES), place + _CONTEXT_BYTES))
    places = [_last(_METRIC, lower, 0, len(lower)), *map(lower.rfind, _LAST_ONLY)]
    places.append(lower.rfind(b"/%d [" % bar_total if bar_total else b"%|"))
    return _lines(block, spans + [(place, place) for place in places if place >= 0])


def _last(pattern: re.Pattern[bytes], text: bytes, start: int, end: int) -> int:
    window = 256
    while True:
        places = [match.start() for match in pattern.finditer(text, max(start, end - window), end)]
        if places or end - window <= start:
            return places[-1] if places else -1
        window *= 16


def _lines(block: bytes, spans: list[tuple[int, int]]) -> list[bytes]:
    """Each line that a span touches, once and in order."""
    lines = []
    done = 0
    for start, end in sorted(spans):
        if end >= done:
            start = max(done, block.rfind(b"\n", done, start) + 1)
            done = (block.find(b"\n", end) + 1) or len(block)
            lines += [line[:_MAX_LINE_BYTES] for line in block[start:done].split(b"\n") if line]
    return lines
