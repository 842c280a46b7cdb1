"""The checks on loss scaling, shared by GuardedFP16Config and the linter."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ds_guard.config.values import as_float, is_number, show

DEFAULTS: dict[str, Any] = {
    "enabled": False,
    "loss_scale": 0,
    "initial_scale_power": 16,
    "loss_scale_window": 1000,
    "hysteresis": 2,
    "consecutive_hysteresis": False,
    "min_loss_scale": 1,
}
PLAIN_NUMBER_FIELDS = ("loss_scale", "loss_scale_window", "min_loss_scale")
# From here on the first steps are all but sure to overflow, and each is thrown away.
OVERFLOWING_POWER = 20
# 2 ** this is no float any more.
IMPOSSIBLE_POWER = 1024


class ScaleProblem(NamedTuple):
    field: str
    message: str
    help: str
    fatal: bool


def written_problem(field: str, value: Any) -> ScaleProblem | None:
    """What pydantic's conversion would hide: true becomes 1, and "inf" becomes a float."""
    number = as_float(value)
    help = f"use {DEFAULTS[field]} (the default)"
    if isinstance(value, bool) or (is_number(number) and not math.isfinite(number)):
        return ScaleProblem(field, f"{field} must be a finite number, not {show(value)}", help, True)
    if field == "loss_scale" and is_number(number) and number < 0:
        help = "use 0 for dynamic loss scaling, or a static scale such as 128"
        return ScaleProblem(field, "loss_scale must not be negative", help, True)
    return None


def dynamic_problems(settings: Mapping[str, Any]) -> Iterator[ScaleProblem]:
    """The problems of converted settings while dynamic scaling is on. Other types are passed over."""
    if not settings["enabled"] or settings["loss_scale"] != 0:
        return
    for field in ("loss_scale_window", "min_loss_scale"):
        if is_number(settings[field]) and settings[field] <= 0:
            message = f"{field} must be above 0 while dynamic loss scaling is on"
            help = f'use {DEFAULTS[field]} (the default), or set a static "loss_scale"'
            yield ScaleProblem(field, message, help, True)
    if is_number(settings["hysteresis"]) and settings["hysteresis"] < 1:
        message = "with hysteresis below 1 the loss scale never comes down after an overflow"
        yield ScaleProblem("hysteresis", message, "use 2 (the default), or 1 to back off at once", False)
    if is_number(settings["initial_scale_power"]):
        yield from _first_scale_problems(settings["initial_scale_power"], settings["min_loss_scale"])


def _first_scale_problems(power: float, minimum: Any) -> Iterator[ScaleProblem]:
    field = "initial_scale_power"
    help = "use 16 (the default); this is the exponent, not the scale"
    if power >= OVERFLOWING_POWER:
        message = f"{field} {show(power)} gives a first loss scale of 2^{show(power)}, which overflows fp16"
        yield ScaleProblem(field, message, help, power >= IMPOSSIBLE_POWER)
    elif is_number(minimum) and minimum > 0 and power < math.log2(minimum):
        message = f"{field} {show(power)} gives a first loss scale below min_loss_scale ({show(minimum)})"
        yield ScaleProblem(field, message, "raise initial_scale_power, or lower min_loss_scale", False)
