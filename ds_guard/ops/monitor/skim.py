"""Picks the lines worth parsing from a large piece of a log, using searches that run at C speed.

Every line that adds to a count is picked. Of the lines that only update the status, the last ones are.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_WHOLE_BELOW = 2**15
_EDGE_BYTES = 1024
_CONTEXT_BYTES = 512
_MAX_LINE_BYTES = 2**13

# Each pattern starts with a literal, which the regex engine skips ahead to.
_NONFINITE = (re.compile(rb"nan(?![a-z0-9_])"), re.compile(rb"inf(?![a-hj-z0-9_])"))
_EVERY = (b"ds_guard:", b"overflow", b"error:")
_UNINDENTED = re.compile(rb"\n(?=[^\n])(?!\S* {2})")
_LOSS = re.compile(rb"loss(?<!eval_loss)(?![a-z_]| scale)")
_METRIC = re.compile(rb"loss(?![a-z_]| scale)")
_LAST_ONLY = (b"loss_scale", b"loss scale", b"skipped=", b"train_runtime", b"saving model checkpoint")


def skim(block: bytes, bar_total: int | None) -> list[bytes]:
    """`block` holds whole lines, ended by newlines."""
    if len(block) < _WHOLE_BELOW:
        return [line[:_MAX_LINE_BYTES] for line in block.split(b"\n") if line]
    lower = block.lower()
    spans = [(0, _EDGE_BYTES), (len(block) - _EDGE_BYTES, len(block))]
    for pattern in _NONFINITE:
        spans += [(place, place) for place in _bad_metric_lines(pattern, lower)]
    for literal in _EVERY:
        end = len(lower)
        while (end := _last_literal(literal, lower, end)) >= 0:
            # The guard's report goes on over indented lines, and its end must be seen.
            spans.append((end, _report_end(lower, end) if literal == b"ds_guard:" else end))
    if (place := _last(_LOSS, lower, 0, len(lower))) >= 0:
        spans.append((max(0, place - _CONTEXT_BYTES), place + _CONTEXT_BYTES))
    places = [
        _last(_METRIC, lower, 0, len(lower)),
        *(_last_literal(word, lower, len(lower)) for word in _LAST_ONLY),
    ]
    places.append(lower.rfind(b"/%d [" % bar_total if bar_total else b"%|"))
    return _lines(block, spans + [(place, place) for place in places if place >= 0])


def _bad_metric_lines(pattern: re.Pattern[bytes], text: bytes) -> Iterator[int]:
    """Each candidate, with the earlier lines that tell its step and whether it starts a new streak."""
    end = picked = 0
    while match := pattern.search(text, end):
        start, end = text.rfind(b"\n", 0, match.start()) + 1, text.find(b"\n", match.start())
        if b"loss" in text[start:end] or b"norm" in text[start:end]:
            before = _last(_METRIC, text, picked, start), text.rfind(b"%|", picked, start)
            yield from (place for place in (*before, start) if place >= 0)
            picked = end


def _report_end(text: bytes, start: int) -> int:
    match = _UNINDENTED.search(text, start, start + _MAX_LINE_BYTES)
    return match.end() if match else start + _MAX_LINE_BYTES


def _last_literal(literal: bytes, text: bytes, end: int) -> int:
    # Looking for a single byte is many times faster, and a repetitive log lacks many of them.
    if end == len(text) and not all(byte in text for byte in literal):
        return -1
    return text.rfind(literal, 0, end)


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
