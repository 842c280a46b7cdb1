"""What the supervisor, or torch's elastic agent, has told this process."""

from __future__ import annotations

import copy
import functools
import os
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.verdicts import Verdicts
from ds_guard.events.variables import PLAN_VARIABLE, read_variable
from ds_guard.events.writer import resolve_run_dir
from ds_guard.liveness.plan import Plan, verdict_dir, with_overlay
from ds_guard.runtime.attempt.last_error import record_uncaught_errors
from ds_guard.runtime.attempt.remote_signals import listen_for_signals
from ds_guard.runtime.failures import never_failing


def current_plan() -> Plan | None:
    text = read_variable(PLAN_VARIABLE)
    return _adopt_plan(text) if text else None


@functools.cache
def _adopt_plan(text: str) -> Plan | None:
    """Every way into the guard asks for the plan before it builds an engine, which may itself fail."""
    plan = None
    with never_failing("following the supervisor's plan"):
        plan = Plan.model_validate_json(text)
        if plan.supervisor:
            record_uncaught_errors(plan)
            listen_for_signals(plan)
    return plan


def may_be_restarted() -> bool:
    # Not the restart count: the agents of one job count only the failures on their own nodes.
    return current_plan() is not None or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def shared_verdicts(run_dir: Path | None = None) -> Verdicts:
    shared = resolve_run_dir() or run_dir
    return Verdicts(verdict_dir(shared) if shared else None)


def learning_rate_factor() -> float:
    """What the optimizer's stated learning rate is multiplied by when it steps."""
    plan = current_plan()
    return plan.learning_rate_factor if plan else 1.0


def with_recovery_overlay(arguments: dict[str, Any], config: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The arguments for `deepspeed.initialize`, with the plan's overlay applied to a copy of the config."""
    changed = {**arguments, "config": with_overlay(config, plan.overlay), "config_params": None}
    # DeepSpeed refuses a config that is also given through `args`.
    given = [
        name for name in ("deepspeed_config", "deepscale_config") if getattr(changed.get("args"), name, None)
    ]
    if given:
        changed["args"] = copy.copy(changed["args"])
        for name in given:
            setattr(changed["args"], name, None)
    return changed
