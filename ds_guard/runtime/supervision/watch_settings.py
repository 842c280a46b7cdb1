"""Where the heartbeats go, and how long a rank may stand still before that is reported."""

from __future__ import annotations

import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path

from ds_guard.liveness.plan import Plan

logger = logging.getLogger("ds_guard")

HANG_VARIABLE = "DS_GUARD_HANG_SECONDS"
_SHORTEST_HANG_SECONDS = 20.0
_LONGEST_PULSE_SECONDS = 2.0


@dataclass(frozen=True)
class WatchSettings:
    directory: Path
    run_dir: Path
    pulse_seconds: float
    shortest_hang: float = _SHORTEST_HANG_SECONDS
    reports: bool = True
    is_supervised: bool = False
    stall_timeout: float = math.inf

    def hang_seconds(self, usual_step: float | None) -> float:
        """Ten steps' time. Long steps get fewer, down to three, or NCCL's own timeout would come first."""
        step = usual_step or 0.0
        in_steps = min(10 * step, max(120.0, 3 * step), self.stall_timeout / 2)
        return max(self.shortest_hang, in_steps)

    def unclear_seconds(self, usual_step: float | None) -> float:
        """For a standstill that may as well be a pause."""
        limit = self.hang_seconds(usual_step)
        return max(limit, min(4 * limit, 0.75 * self.stall_timeout))

    def slow_work_seconds(self, usual_step: float | None) -> float:
        """By default half of NCCL's timeout, which also ends a healthy rank's wait for another's save."""
        return max(15 * self.shortest_hang, self.hang_seconds(usual_step))


def watch_settings(run_dir: Path | None, plan: Plan | None) -> WatchSettings | None:
    """None where nobody would read the heartbeats."""
    given = _given_seconds()
    if plan is not None:
        timeout = plan.stall_timeout or math.inf
        return WatchSettings(
            plan.heartbeat_dir,
            run_dir or plan.heartbeat_dir,
            min(plan.pulse_seconds, _pulse_for(given or math.inf)),
            shortest_hang=given or min(_SHORTEST_HANG_SECONDS, timeout / 3),
            reports=given != 0,
            is_supervised=True,
            stall_timeout=timeout,
        )
    if run_dir is None or given == 0:
        return None
    shortest = given or _SHORTEST_HANG_SECONDS
    return WatchSettings(run_dir / "heartbeats", run_dir, _pulse_for(shortest), shortest)


def _pulse_for(shortest_hang: float) -> float:
    return min(max(shortest_hang / 10, 0.05), _LONGEST_PULSE_SECONDS)


def _given_seconds() -> float | None:
    if not (text := os.environ.get(HANG_VARIABLE)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if seconds >= 0:
        return seconds
    logger.warning("ds_guard: %s=%r is ignored: it must be a number of seconds, or 0", HANG_VARIABLE, text)
    return None
