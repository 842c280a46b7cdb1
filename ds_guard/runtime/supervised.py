"""The training process's half of supervision. Outside supervision it does nothing."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ds_guard.events.supervision import PLAN_VARIABLE, Plan
from ds_guard.runtime.supervised_pulse import Pulse


def prepare_process() -> None:
    pass


def prepare_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments


def watch(engine: Any, run_dir: Path | None) -> None:
    if text := os.environ.get(PLAN_VARIABLE):
        pulse = Pulse(Plan.model_validate_json(text), engine.global_rank)
        pulse.start()
        pulse.follow(engine)
