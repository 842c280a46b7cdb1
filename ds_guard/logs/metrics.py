"""Reads the loss and the gradient norm from a metric line."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ds_guard.logs.lines import match_labels
from ds_guard.logs.prose import is_only_mentioned
from ds_guard.logs.steps import StepLayout, find_step

_MAX_PAIRS = 8
_CHARACTERS_AFTER_A_PAIR = 48
_NAME = re.compile(r"loss|grad[_ ]norm")
_PAIR = re.compile(
    r"(?<![\w-])(?P<name>eval[_/ ]loss|loss|grad[_ ]norm)(?P<quote>\\?[\"'])?"
    r"(?: *[:=] *| +)(?:\\?[\"']|[\w.]+\(\[?)?"
    r"(?P<value>[+-]?(?:nan|inf(?:inity)?|\d+\.?\d*(?:e[+-]?\d+)?|\.\d+))(?![\w/-]|\.\w)"
)
# The best value so far begins as inf.
_EXTREME = re.compile(r"\b(?:best|min|max|lowest)[ _/](?:[a-z]+[ _/])?$")
_START_OF_QUOTED_NAME = re.compile(r"\\?[\"'][\w /.]{0,40}$")
_EPOCH = re.compile(r"epoch(?<![\w-]epoch)[\"']?[ :=\[]+[\"']?([\d.]+(?:e-\d+)?)")
_RANK_WORD = re.compile(r"rank(?<![a-z0-9_]rank)[\"']?[ _:=]*(\d+)")
_POLICY_METRIC = re.compile(
    r"(?:reward|advantage|policy|kl(?<!\wkl))[\w/]*(?: loss)?(?:\\?[\"'])?[ :=]+(?:\\?[\"'])?[+-]?\.?\d"
)
_TIMING = re.compile(r"(?:runtime|_per_second|_time)[\"']?[:=] ?[\"']?[\d.e+-]+")
_TABLE_ROW = re.compile(r"  eval_loss +=  +\S+ *$")


@dataclass(slots=True)
class Metrics:
    """What one metric line reports."""

    loss: float | None
    grad_norm: float | None
    is_policy: bool
    """Its loss of 0 stands beside a finite reward or the like, as in training on rewards or preferences."""
    is_bad: bool
    is_evaluation: bool
    step: int | None
    total: int | None
    epoch: str | None
    rank: str | None
    text: str
    """What another rank would print alike: the line without its prefix and its timings."""
    is_table_row: bool


class MetricsLayout(NamedTuple):
    """Where a metric line's values are."""

    loss: slice | None
    grad_norm: slice | None
    is_bad: bool
    is_evaluation: bool
    step: StepLayout | None
    epoch: slice | None
    rank: slice | None
    text: slice
    has_timings: bool
    is_table_row: bool

    def read(self, line: str) -> Metrics:
        loss_at, norm_at, is_bad, is_evaluation, step_at, epoch, rank, text, has_timings, is_table_row = self
        loss = float(line[loss_at]) if loss_at else None
        step, total = step_at.read(line) if step_at else (None, None)
        return Metrics(
            loss,
            float(line[norm_at]) if norm_at else None,
            loss == 0 and bool(_POLICY_METRIC.search(line.lower())),
            is_bad,
            is_evaluation,
            step,
            total,
            line[epoch] if epoch else None,
            line[rank] if rank else None,
            _TIMING.sub("", line[text]) if has_timings else line[text],
            is_table_row,
        )


def find_metrics(mask: str, is_bar: bool) -> MetricsLayout | None:
    """Find the metrics that a line reports. A bar is the job's own, so nothing in it is a mere mention."""
    if "loss" not in mask and "norm" not in mask:
        return None
    labels = match_labels(mask)
    # A label that does not end in a number may be the line's first word.
    start = labels.end() if (labels["host"] or "0").endswith("0") or labels["rank"] else 0
    pairs = [pair for pair in _pairs(mask) if _is_reported(pair, start, is_bar)]
    if not pairs:
        return None
    values = {pair["name"][0]: slice(*pair.span("value")) for pair in pairs}
    text = mask[pairs[0].start() :].partition("}")[0].rstrip()
    return MetricsLayout(
        loss=values.get("l"),
        grad_norm=values.get("g"),
        is_bad=any(pair["value"][-1].isalpha() for pair in pairs),
        is_evaluation="e" in values and "l" not in values,
        step=find_step(mask),
        epoch=_place_of(_EPOCH.search(mask)),
        rank=_place_of_rank(labels) if start else _place_of(_RANK_WORD.search(mask)),
        text=slice(pairs[0].start(), pairs[0].start() + len(text)),
        has_timings="time" in text or "second" in text,
        is_table_row="  eval_loss " in mask and bool(_TABLE_ROW.search(mask)),
    )


def _pairs(mask: str) -> Iterator[re.Match[str]]:
    starts = (name.start() for name in _NAME.finditer(mask))
    pairs = (_PAIR.match(mask, start - 5 * mask.endswith("eval", 0, max(0, start - 1))) for start in starts)
    return itertools.islice(filter(None, pairs), _MAX_PAIRS)


def _is_reported(pair: re.Match[str], start: int, is_bar: bool) -> bool:
    before = pair.string[start : pair.start()]
    if _EXTREME.search(before[-32:]):
        return False
    if pair["quote"]:
        before = _START_OF_QUOTED_NAME.sub("", before)
    return is_bar or not is_only_mentioned(before, pair.string[pair.end() :][:_CHARACTERS_AFTER_A_PAIR])


def _place_of(match: re.Match[str] | None) -> slice | None:
    return slice(*match.span(1)) if match else None


def _place_of_rank(labels: re.Match[str]) -> slice:
    """Return the place of whichever labels tell the line's process from the others."""
    return slice(*labels.span("rank" if labels["rank"] else "launchers"))
