"""Picks the lines worth parsing from a large piece of a log, using searches that run at C speed.

Lines that can add to a count are notable. Of the lines that only update the status, the last ones are picked.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ds_guard.logs.shapes import Shapes

MAX_LINE_BYTES = 2**13
_EDGE_BYTES = 512
_CONTEXT_BYTES = 256
_KIND_BYTES = 8
_LAST_REPORTS = 8

# Each pattern starts with a literal, which the regex engine skips ahead to.
_NOTABLE = {
    word: re.compile(b"(%s%s).*" % (word, rest))
    for word, rest in {
        b"ds_guard:": rb"(?: [a-z]+(?: 0+ [a-z]+)?)?",
        b"overflow": rb"[! ]*[a-z]*",
        b"error:": b"",
        b"nan": rb"(?![a-z0_])",
        b"inf": rb"(?![a-hj-z0_])",
    }.items()
}
_NONFINITE = (b"nan", b"inf")
_NAMES_METRIC = re.compile(rb"loss|norm")
_UNINDENTED = re.compile(rb"\n(?=[^\n])(?!\S* {2})")
_LOSS = re.compile(rb"loss(?<!eval_loss)(?![a-z_]| scale)")
_METRIC = re.compile(rb"loss(?![a-z_]| scale)")
_NONZERO_LOSS = re.compile(rb"loss(?<!eval_loss)\W{1,8}?[0.]*[1-9]")
_ZERO_LOSS = re.compile(rb"loss\W{1,8}(?<!\.)0(?:\.0*)?(?![\d.])")
_NEGATIVE_LOSS = re.compile(rb"loss\W{1,8}(?<=-)0")
_LAST_ONLY = {
    b"scale": (b"loss_scale", b"loss scale"),
    b"exit": (b"exits with return code", b", exiting", b"(exitcode: ", b"exited with", b"exited on signal"),
    b"bf00": (b"bf00 optimizer", b"bf00=", b"--bf00 "),
    b"bfloat00": (b"bfloat00 zero", b"bfloat00_enabled", b"bfloat00_config"),
    b"skipped=": (b"skipped=",),
    b"train_runtime": (b"train_runtime",),
}
_SAVING = b"saving model checkpoint"


def notable_shapes(shapes: Shapes) -> dict[bytes, set[bytes]]:
    """By the name of their kind, which is their notable word and the text just before that."""
    kinds: dict[bytes, set[bytes]] = {}
    for word, pattern in _NOTABLE.items():
        if word not in _NONFINITE and word not in shapes.distinct:
            continue
        by_context = defaultdict(list)
        for shape, before, match in shapes.matching(pattern):
            by_context[before[-_KIND_BYTES:] + match].append(shape)
        earlier = list(kinds.values())
        for context, found in by_context.items():
            if word in _NONFINITE and not _NAMES_METRIC.search(context.rpartition(b"\n")[2]):
                found = list(filter(_NAMES_METRIC.search, found))
            if alike := set(found).difference(*earlier):
                name = context.rpartition(b"\n")[2].translate(None, b"0 ")
                kinds[name] = kinds[name] | alike if name in kinds else alike
    return kinds


def last_healthy_metric(shapes: Shapes, notable: Iterable[set[bytes]]) -> int:
    """Where the last line with a metric and nothing notable begins, or -1."""
    others = set(shapes.counts).difference(*notable)
    healthy = set(filter(_METRIC.search, others))
    return shapes.last_of(healthy) if healthy else -1


def skim(shapes: Shapes, notable_places: Iterable[int], bar_total: int | None) -> list[bytes]:
    block, masked = shapes.block, shapes.masked
    spans = [(0, _EDGE_BYTES), (len(block) - _EDGE_BYTES, len(block))]
    places = [place for group in _LAST_ONLY.items() for place in shapes.last_words(*group)]
    places.append(masked.rfind(_SAVING) if _SAVING in shapes.distinct else -1)
    has_metrics, has_bars = bool(_METRIC.search(shapes.distinct)), b"%|" in shapes.distinct
    picked = 0
    for place in sorted(notable_places):
        end = masked.find(b"\n", place)
        # The guard's report goes on over indented lines, and its end must be seen.
        spans.append((place, _report_end(masked, place) if b"ds_guard:" in masked[place:end] else place))
        # These tell a bad line's step, and whether it starts a new streak.
        places.append(_last(_METRIC, masked, picked, place) if has_metrics else -1)
        places.append(masked.rfind(b"%|", picked, place) if has_bars else -1)
        picked = end
    if has_metrics:
        places.append(_last(_METRIC, masked, 0, len(masked)))
    if _LOSS.search(shapes.distinct):
        place = _last(_LOSS, masked, 0, len(masked))
        spans.append((max(0, place - _CONTEXT_BYTES), place + _CONTEXT_BYTES))
        places += _last_reports(shapes, place)
    if has_bars or b"0/0" in shapes.distinct:
        places.append(block.rfind(b"/%d [" % bar_total if bar_total else b"%|"))
    return _lines(block, spans + [(place, place) for place in places if place >= 0])


def _last_reports(shapes: Shapes, last_loss: int) -> Iterator[int]:
    """What tells whether a metric is stuck: the last few reports with their bars, and what a 0 fell from."""
    block, masked = shapes.block, shapes.masked
    zero = _ZERO_LOSS.match(block[last_loss : last_loss + 64].lower())
    if zero and block.count(block[last_loss : last_loss + zero.end() + 1]) < masked.count(b"loss"):
        yield _last(_NONZERO_LOSS, block.lower(), 0, len(block))
        if _NEGATIVE_LOSS.search(shapes.distinct):  # a policy's, which may well be 0
            yield _last(_NEGATIVE_LOSS, masked, 0, len(masked))
    place = last_loss
    for _ in range(_LAST_REPORTS):
        if (place := _last(_LOSS, masked, 0, place)) < 0:
            return
        yield place
        yield masked.rfind(b"%|", max(0, place - MAX_LINE_BYTES), place)


def _report_end(text: bytes, start: int) -> int:
    match = _UNINDENTED.search(text, start, start + MAX_LINE_BYTES)
    return match.end() if match else start + MAX_LINE_BYTES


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
            lines += [line[:MAX_LINE_BYTES] for line in block[start:done].split(b"\n") if line]
    return lines
