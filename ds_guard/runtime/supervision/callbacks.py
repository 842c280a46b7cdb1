"""Picks the callbacks that a run needs under the supervisor or torch's elastic agent."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from ds_guard.events.writer import resolve_run_dir
from ds_guard.runtime.callbacks import Callback
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.supervision.heartbeat import EngineHeartbeat, start_heartbeat
from ds_guard.runtime.supervision.plan import current_plan, may_be_restarted, scan_cache
from ds_guard.runtime.supervision.profiles import profile_callbacks
from ds_guard.runtime.supervision.resume import CleanResume

logger = logging.getLogger("ds_guard")


def supervision_callbacks(engine: Any, run_dir: Path | None) -> list[Callback]:
    if not may_be_restarted():
        return []
    callbacks: list[Callback] = [CleanResume(engine, scan_cache(run_dir))]
    if (plan := current_plan()) is None:
        return callbacks
    if run_dir != resolve_run_dir() and engine.global_rank == 0:
        logger.warning(
            "ds_guard: events go to %s, where the supervisor does not look; leave run_dir unset", run_dir
        )
    with never_failing("setting up recovery profiles"):
        callbacks += profile_callbacks(engine, plan)
    with never_failing("starting the heartbeat"):
        # First, so that it announces a load before the checkpoints are scanned.
        callbacks.insert(0, EngineHeartbeat(engine, start_heartbeat(plan, engine.global_rank)))
    return callbacks
