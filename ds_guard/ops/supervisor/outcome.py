"""How one attempt ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ds_guard.ops.supervisor.crashes.crash import Crash

Ending = Literal["finished", "nonfinite", "diverged", "crash", "stall", "config", "signal"]


@dataclass
class Outcome:
    ending: Ending
    message: str = ""
    """The rank and the cause in the first line, then advice and details."""
    exit_code: int | None = None
    crash: Crash | None = None
    """Set for every crash, and for a stall in which the ranks waited for one that had crashed."""
    hint: str = ""
    """A further line for the terminal. It holds the command line, so it must never be stored."""
    stalled_rank: int | None = None
    stack: str | None = None
    mistake: str | None = None
    """An error in the script or its arguments, without what differs between attempts."""
    warning: int | None = None
    """The warning of pre-emption after which the command left."""
