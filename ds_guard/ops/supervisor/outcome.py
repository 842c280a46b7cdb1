"""How one attempt ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Ending = Literal["finished", "nonfinite", "diverged", "crash", "stall", "config", "signal"]


@dataclass
class Outcome:
    ending: Ending
    message: str = ""
    """The rank and the cause in the first line, then advice and details."""
    exit_code: int | None = None
    stalled_rank: int | None = None
    stack: str | None = None
    mistake: str | None = None
    """An error in the script or its arguments, without what differs between attempts."""
    warning: int | None = None
    """The warning of pre-emption after which the command left."""
