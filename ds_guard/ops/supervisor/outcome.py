"""How one attempt ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Ending = Literal["finished", "nonfinite", "crash", "stall", "config", "signal"]


@dataclass
class Outcome:
    ending: Ending
    message: str = ""
    exit_code: int | None = None
    stalled_rank: int | None = None
    stack: str | None = None
