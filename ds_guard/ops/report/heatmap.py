"""Gradient absmax by layer and step."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from ds_guard.ops.report.axes import LEFT, RIGHT, StepAxis
from ds_guard.ops.report.charts import Timeline, figure
from ds_guard.ops.report.markup import Markup, clip, join, number, tag
from ds_guard.ops.report.series import MAX_LAYERS, LayerGrid

MAX_ROWS = 64
LEVELS = 24
_TOP = 12
_LABEL_LENGTH = 22
# A vanishing gradient must not use up the colours.
_MOST_DECADES = 12
_RAMP = ((24, 32, 84), (30, 96, 150), (38, 160, 152), (140, 208, 110), (252, 236, 110))


class _Row(NamedTuple):
    names: list[str]
    values: dict[int, float]
    """By column."""


def heat_map(timeline: Timeline) -> Markup:
    grid = timeline.series.grid
    if not grid.layers:
        return tag("p", "Gradient absmax by layer: not recorded.", class_="absent")
    rows = _rows(grid)
    finite = [value for row in rows for value in row.values.values() if 0 < value < math.inf] or [1.0]
    high = max(finite)
    low = max(min(finite), high / 10**_MOST_DECADES)
    height = 16 if len(rows) <= 16 else 12
    bottom = _TOP + height * len(rows)
    extents = _column_extents(grid, timeline.axis)
    shapes: dict[int | None, str] = defaultdict(str)
    for index, row in enumerate(rows):
        for column, value in row.values.items():
            left, right = extents[column]
            shapes[_level(value, low, high)] += (
                f"M{left} {_TOP + index * height}H{right}v{height - 1}H{left}z"
            )
    cells = (
        tag("path", d=shape, class_="overflowed")
        if level is None
        else tag("path", d=shape, fill=_colour(level))
        for level, shape in shapes.items()
    )
    remarks = ["largest value in each cell, on the rank that wrote the events"]
    remarks += [f"{len(rows[0].names)} layers a row"] if len(rows[0].names) > 1 else []
    remarks += [f"the first {MAX_LAYERS:,} layers"] if grid.is_cut else []
    return figure(
        "Gradient absmax by layer",
        " \u00b7 ".join(remarks),
        bottom + 46,
        tag("g", *cells, shape_rendering="crispEdges"),
        join(_row_label(row, _TOP + index * height, height, grid) for index, row in enumerate(rows)),
        timeline.markers(_TOP - 2),
        timeline.axis.labels(bottom + 15),
        _legend(low, high, bottom + 30, has_nonfinite=None in shapes),
    )


def _rows(grid: LayerGrid) -> list[_Row]:
    names = _in_model_order(list(grid.layers))
    size = math.ceil(len(names) / MAX_ROWS)
    rows = []
    for first in range(0, len(names), size):
        group = names[first : first + size]
        indices = [grid.layers[name] for name in group]
        found = {at: [column[i] for i in indices if i in column] for at, column in grid.columns.items()}
        rows.append(_Row(group, {at: max(values) for at, values in found.items() if values}))
    return rows


def _in_model_order(names: list[str]) -> list[str]:
    """As first seen, except that numbered layers stand together, and layer 2 before layer 10."""
    families: dict[str, list[str]] = defaultdict(list)
    for name in names:
        families[re.split(r"[0-9]", name)[0]].append(name)

    def numbers(name: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"[0-9]{1,9}", name)]

    return [name for family in families.values() for name in sorted(family, key=numbers)]


def _column_extents(grid: LayerGrid, axis: StepAxis) -> dict[int, tuple[float, float]]:
    """A sample stands for the steps since the one before, but a long silence stays empty."""
    columns = sorted(grid.columns)
    usual = median_low([later - earlier for earlier, later in pairwise(columns)] or [1])
    extents = {}
    for earlier, column in pairwise([columns[0] - usual, *columns]):
        reach = column - earlier if column - earlier <= 3 * usual else usual
        last_step = (column + 1) * grid.width - 1
        left, right = axis.x(last_step - reach * grid.width), axis.x(last_step)
        extents[column] = (left, max(right, left + 1))
    return extents


def _level(value: float, low: float, high: float) -> int | None:
    if value == math.inf:
        return None
    if value <= low:
        return 0
    return round(math.log(value / low) / math.log(high / low) * (LEVELS - 1))


def _colour(level: int) -> str:
    place = level / (LEVELS - 1) * (len(_RAMP) - 1)
    index = min(int(place), len(_RAMP) - 2)
    pairs = zip(_RAMP[index], _RAMP[index + 1], strict=True)
    return "#" + "".join(f"{round(start + (end - start) * (place - index)):02x}" for start, end in pairs)


def _row_label(row: _Row, y: float, height: float, grid: LayerGrid) -> Markup:
    first, last = row.names[0], row.names[-1]
    shared = first.rpartition(".")[0]
    name = first if first == last else f"{first}\u2013{last.removeprefix(f'{shared}.')}"
    short = name if len(name) <= _LABEL_LENGTH else f"\u2026{name[1 - _LABEL_LENGTH :]}"
    column, peak = max(row.values.items(), key=lambda cell: cell[1])
    return tag(
        "g",
        tag("title", f"{clip(name, 200)}: at most {number(peak)}, near step {column * grid.width:,}"),
        tag("text", short, x=LEFT - 8, y=y + height / 2 + 3, text_anchor="end", class_="layer"),
        tag("rect", x=LEFT, y=y, width=RIGHT - LEFT, height=height, fill="transparent"),
    )


def _legend(low: float, high: float, y: float, has_nonfinite: bool) -> Markup:
    left = LEFT + 60
    right = left + 8 * LEVELS
    swatches = (tag("rect", x=left + 8 * n, y=y, width=8, height=9, fill=_colour(n)) for n in range(LEVELS))
    nonfinite = [
        tag("rect", x=right + 70, y=y, width=16, height=9, class_="overflowed"),
        tag("text", "NaN or inf", x=right + 92, y=y + 9),
    ]
    return join(
        [
            tag("text", f"{low:.2g}", x=left - 6, y=y + 9, text_anchor="end"),
            tag("g", *swatches, shape_rendering="crispEdges"),
            tag("text", f"{high:.2g}", x=right + 6, y=y + 9),
            *(nonfinite if has_nonfinite else []),
        ]
    )
