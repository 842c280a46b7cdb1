"""Picks the callbacks that a run needs to be watched and restarted."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.module_order import follow_module_order
from ds_guard.runtime.attempt.plan import current_plan, may_be_restarted, shared_verdicts
from ds_guard.runtime.callbacks import Callback
from ds_guard.runtime.collectives import group_size
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.saves.training import TrainingOfEngine
from ds_guard.runtime.supervision.heartbeat import EngineHeartbeat, heartbeat_for
from ds_guard.runtime.supervision.pace import PaceTimer
from ds_guard.runtime.supervision.profiles import profile_callbacks
from ds_guard.runtime.supervision.resume import CleanResume
from ds_guard.runtime.supervision.watch_settings import watch_settings


def supervision_callbacks(
    adapter: EngineAdapter, training: TrainingOfEngine, run_dir: Path | None
) -> list[Callback]:
    callbacks = _restart_callbacks(adapter, training, run_dir)
    with never_failing("starting the heartbeat"):
        # First, so that a load is announced before the checkpoints are scanned.
        callbacks[:0] = _watching_callbacks(adapter.engine, run_dir)
    return callbacks


def _watching_callbacks(engine: Any, run_dir: Path | None) -> list[Callback]:
    if (settings := watch_settings(run_dir, current_plan())) is None:
        return []
    writer, has_peers, module_order = heartbeat_for(settings), group_size() > 1, None
    with never_failing("following ZeRO-3's order of modules"):
        module_order = follow_module_order(engine) if has_peers and settings.reports else None
    callbacks: list[Callback] = [EngineHeartbeat(engine, writer, module_order)]
    # A pipeline's stages do different work, so their times cannot be compared.
    if has_peers and settings.reports and not hasattr(type(engine), "train_batch"):
        callbacks.append(PaceTimer(engine.device, writer.position.pace_samples, module_order))
    return callbacks


def _restart_callbacks(
    adapter: EngineAdapter, training: TrainingOfEngine, run_dir: Path | None
) -> list[Callback]:
    if not may_be_restarted():
        return []
    callbacks: list[Callback] = [CleanResume(adapter, training, shared_verdicts(run_dir))]
    if plan := current_plan():
        with never_failing("setting up recovery profiles"):
            callbacks += profile_callbacks(adapter.engine, plan)
    return callbacks
