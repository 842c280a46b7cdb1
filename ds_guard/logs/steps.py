"""Reads step numbers, epochs and times from a line."""

from __future__ import annotations

import re
from datetime import datetime
from typing import NamedTuple

_STEP = re.compile(
    r"(?<![\w-])(?<!per )(?<!max )(?<!total )(?<!warmup )(?:global[_ ])?(?:steps?|iter(?:ation)?)"
    r"[\"']?[ :=\[]+[\"']?(\d{1,12})(?![\d]|\.\d)(?: */ *(\d{1,12}))?"
)
_STEP_MESSAGE = re.compile(
    r"(?:\[[^\]]*\]|[^a-z\[]|rank|epoch|training|train|info|root|__main__|finished|completed){0,80}?"
    r"(?:global_)?(?:step|iter(?:ation)?)\b"
)
# As in "Step 1/3: preparing the dataset".
_STAGE_TITLE = re.compile(r"\d[:.)\]] +[a-z]{3,}ing\b\D*$|\d: +[a-z]+ +[a-z]+\D*$")
_NUMBERED_EPOCH = re.compile(r"epoch(?<![\w-]epoch)[ :\[]*(\d{1,9})(?![\d.])(?: */ *(\d{1,9}))?")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{3})?")


class StepLayout(NamedTuple):
    """Where a line's step and the run's length are."""

    step: slice
    total: slice | None

    def read(self, line: str) -> tuple[int, int | None]:
        return int(line[self.step]), int(line[self.total]) if self.total else None


def find_step(mask: str) -> StepLayout | None:
    """Find the first step number anywhere in a line's mask."""
    match = _STEP.search(mask) if "step" in mask or "iter" in mask else None
    if match is None:
        return None
    return StepLayout(slice(*match.span(1)), slice(*match.span(2)) if match[2] else None)


def find_announced_step(mask: str) -> StepLayout | None:
    """Find a step that has no metric beside it. It counts at the head of the message, not in a sentence."""
    is_numbered = ("step" in mask or "iter" in mask) and _STEP_MESSAGE.match(mask)
    return find_step(mask) if is_numbered and not _STAGE_TITLE.search(mask[:300]) else None


def epochs_left(line: str, if_unknown: float) -> float:
    """Return how many epochs follow the one that a line names, as in "epoch 2/5", or 0 if it names none."""
    match = _NUMBERED_EPOCH.search(line.lower())
    if match is None:
        return 0
    return max(0, int(match[2]) - int(match[1])) if match[2] else if_unknown


def find_time(line: str) -> float | None:
    """Return the timestamp near the start of a line, in seconds."""
    match = _TIMESTAMP.search(line[:80])
    try:
        return datetime.fromisoformat(match[0].replace(",", ".")).timestamp() if match else None
    except (ValueError, OverflowError):
        return None
