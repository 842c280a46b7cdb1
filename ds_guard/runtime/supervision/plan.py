"""The training process's half of supervision. Outside supervision and elastic restarts it does nothing."""

from __future__ import annotations

import copy
import functools
import logging
import os
from pathlib import Path
from typing import Any

from ds_guard.events.supervision import PLAN_VARIABLE, Plan, verdict_dir, with_overlay
from ds_guard.events.writer import resolve_run_dir
from ds_guard.runtime.collectives import never_failing
from ds_guard.runtime.supervision.heartbeat import Pulse
from ds_guard.runtime.supervision.profiles import recover
from ds_guard.runtime.supervision.resume import resume_from_clean
from ds_guard.runtime.supervision.trainer import supervise_trainers

logger = logging.getLogger("ds_guard")

_pulse: Pulse | None = None


def prepare_process() -> None:
    """Must run before `Trainer.train`, which picks its checkpoint before there is an engine."""
    with never_failing("setting up supervision"):
        if _may_be_restarted():
            plan = _plan()
            supervise_trainers(_scan_cache(None), plan.run_began if plan else None, lambda: _pulse)


def prepare_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `deepspeed.initialize`, with the recovery overlay applied to a copy of the config."""
    from ds_guard.runtime import preflight  # it imports DeepSpeed, which GuardCallback can do without

    plan = _plan()
    config = preflight.load_config(arguments) if plan and plan.overlay else None
    if plan is None or config is None:
        return arguments
    return _with_config(arguments, with_overlay(config, plan.overlay))


def watch(engine: Any, run_dir: Path | None) -> None:
    """Wrap a guarded engine's public methods for recovery, safe resuming and heartbeats."""
    global _pulse
    if not _may_be_restarted():
        return
    plan = _plan()
    if plan and run_dir != resolve_run_dir() and engine.global_rank == 0:
        logger.warning(
            "ds_guard: events go to %s, where the supervisor does not look; leave run_dir unset", run_dir
        )
    if plan:
        with never_failing("setting up supervision"):
            recover(engine, plan)
    with never_failing("setting up supervision"):
        resume_from_clean(engine, _scan_cache(run_dir))
    if plan:
        with never_failing("setting up supervision"):
            if _pulse is None:
                pulse = Pulse(plan, engine.global_rank)
                pulse.start()
                _pulse = pulse
            _pulse.follow(engine)


def learning_rate_factor() -> float:
    """What the optimizer's stated learning rate is multiplied by when it steps."""
    plan = _plan()
    return plan.learning_rate_factor if plan else 1.0


def _with_config(arguments: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    changed = {**arguments, "config": config, "config_params": None}
    # DeepSpeed refuses a config that is also given through `args`.
    given = [
        name for name in ("deepspeed_config", "deepscale_config") if getattr(changed.get("args"), name, None)
    ]
    if given:
        changed["args"] = copy.copy(changed["args"])
        for name in given:
            setattr(changed["args"], name, None)
    return changed


def _may_be_restarted() -> bool:
    # Not the restart count: the agents of one job count only the failures on their own nodes.
    return _plan() is not None or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def _scan_cache(run_dir: Path | None) -> Path | None:
    shared = resolve_run_dir() or run_dir
    return verdict_dir(shared) if shared else None


def _plan() -> Plan | None:
    text = os.environ.get(PLAN_VARIABLE)
    return _parse_plan(text) if text else None


@functools.cache
def _parse_plan(text: str) -> Plan | None:
    with never_failing("setting up supervision"):
        return Plan.model_validate_json(text)
    return None
