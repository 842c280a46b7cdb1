"""Reads tqdm's progress bars."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from ds_guard.logs.lines import CURSOR_UP

_BAR = re.compile(
    r"(?:\d%\|[^|]{0,512}\| *|(?<![\w.,/]))(?P<step>\d{1,12})/(?P<total>\d{1,12}) "
    r"\[[\d:]+<(?P<remaining>[\d:]+|\?)(?:, *(?P<rate>[\d.]+|\?) ?(?P<inverted>s/)?(?P<unit>[^,\]]*))?"
    rf"[^\]]*\] *(?P<nested>{CURSOR_UP})?"
)
_OTHER_WORK = re.compile(
    r"eval|valid|\bval\b|test|predict|infer|generat|load|fetch|writ|sav|token|\bmap\b|filter|process|pack"
    r"|convert|extract|resolv|shard|sanity|build|comput|format|cast|truncat|apply|captur|dataset"
)


class BarLayout(NamedTuple):
    """Where a bar's numbers are in its line, and what its label says."""

    step: slice
    total: slice
    end: int
    is_other_work: bool
    """It is labelled as something else, or nested under another bar as Trainer's evaluation is."""
    is_labelled_training: bool


@dataclass(slots=True)
class Bar:
    step: int
    total: int
    layout: BarLayout
    line: str

    @property
    def remaining_seconds(self) -> float | None:
        clock = self._part("remaining")
        parts = clock.split(":")
        if len(clock) > 16 or not all(map(str.isdecimal, parts)):
            return None
        return float(sum(int(part) * 60**place for place, part in enumerate(reversed(parts))))

    @property
    def steps_per_second(self) -> float | None:
        try:
            rate = float(self._part("rate"))
        except ValueError:
            return None
        rate = 1 / rate if rate and self._part("inverted") else rate
        return rate if math.isfinite(rate) else None

    def _part(self, name: str) -> str:
        match = _BAR.search(self.line)
        return (match and match[name]) or ""


def find_bar(mask: str) -> BarLayout | None:
    """Find the first bar in a line's mask."""
    match = _BAR.search(mask) if "<" in mask and "0 [0" in mask else None
    if match is None:
        return None
    label = mask[: match.start()].strip("0 ")
    if label.startswith("train") and "dataset" not in label:
        is_other_work, is_training = False, True
    else:
        counts_data = (match["unit"] or "").strip().startswith(("examples", "file"))
        is_other_work = counts_data or bool(_OTHER_WORK.search(label))
        is_training = not is_other_work and ("train" in label or "step" in label)
    return BarLayout(
        step=slice(*match.span("step")),
        total=slice(*match.span("total")),
        end=match.end(),
        is_other_work=is_other_work or (bool(match["nested"]) and not is_training),
        is_labelled_training=is_training,
    )
