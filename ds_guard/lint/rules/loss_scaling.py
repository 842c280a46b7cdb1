"""fp16 loss scaling. The checks themselves are shared with GuardedFP16Config."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ds_guard.config import changes, fp16
from ds_guard.config.fp16 import ScaleProblem
from ds_guard.config.values import INVALID, UNKNOWN, is_finite, is_number, show
from ds_guard.lint.finding import Finding, Fix, RemoveKey
from ds_guard.lint.reviews import usage
from ds_guard.lint.rule import Phase, Reports, error_or_warning, rule, set_to, warning
from ds_guard.lint.rules import examples
from ds_guard.lint.run import Run

_DYNAMIC_ONLY = [field for field in fp16.DEFAULTS if field not in ("enabled", "loss_scale")]
# torch cannot multiply a tensor by a Python integer of 2 ** this.
_UNCONVERTIBLE_POWER = 64


def _problem(run: Run, field: str) -> tuple[ScaleProblem | None, bool]:
    """The field's problem, and whether the run is sure to meet it."""
    setting = run.settings.get(f"fp16.{field}")
    is_raw = setting is not None and setting.key.raw
    written = None
    if setting and field in fp16.PLAIN_NUMBER_FIELDS and setting.value is not INVALID:
        written = fp16.written_problem(field, setting.written)
        if field != "loss_scale" and "." in str(setting.written) and _is_checked_text(run, setting.written):
            written = ScaleProblem(field, f"{field} must be a whole number", "write it without quotes", True)
    if written and not is_raw:
        return written, True  # pydantic checks it even in a disabled block
    if not run.has("fp16") or run.is_off("fp16.enabled"):
        return None, False
    values: dict[str, Any] = {name: run.value(f"fp16.{name}") for name in fp16.DEFAULTS}
    is_sure = values["enabled"] is not UNKNOWN
    if written and is_number(values[field]):
        return written, is_sure
    problems = fp16.dynamic_problems(values | {"enabled": True})
    return next((problem for problem in problems if problem.field == field), None), is_sure


def _is_checked_text(run: Run, written: Any) -> bool:
    """DeepSpeed's own check hands text to int(), which takes less than pydantic does."""
    return isinstance(written, str) and run.release.since(changes.DYNAMIC_SCALE_CHECKED)


def _report(problem: ScaleProblem, phase: Phase | None, label: str = "") -> Finding:
    path = ("fp16", problem.field)
    fix = set_to(path, fp16.DEFAULTS[problem.field], safe=False)
    return error_or_warning(phase, path, problem.message, problem.help, fix=fix, label=label)


def _refusal(run: Run, field: str, checked_since: str) -> Reports:
    problem, is_sure = _problem(run, field)
    if problem is None:
        return
    if not is_sure:
        yield _report(problem, None, "this matters as soon as fp16 is switched on")
    elif run.release.since(checked_since):
        yield _report(problem, "config")
    elif field == "loss_scale_window" and run.value(f"fp16.{field}") == 0 and _is_dynamic(run):
        yield _report(problem, "training", f"DeepSpeed {run.release.name} divides by this during training")
    else:
        yield _report(problem, None, f"DeepSpeed refuses it from {checked_since} on")


def _is_dynamic(run: Run) -> bool:
    return bool(run.value("fp16.enabled") and run.value("fp16.loss_scale") == 0)


@rule("error", examples.fp16(loss_scale=-1), examples.fp16(loss_scale=0))
def loss_scale(run: Run) -> Reports:
    """`loss_scale` must be 0, for dynamic scaling, or a finite positive number that fp16 can bear."""
    yield from _refusal(run, "loss_scale", changes.LOSS_SCALE_CHECKED)
    scale = run.value("fp16.loss_scale")
    if is_finite(scale) and scale >= 2**fp16.OVERFLOWING_POWER and not run.is_off("fp16.enabled"):
        message = f"a static loss scale of {show(scale)} overflows fp16, and never comes down"
        label = "steps are skipped without end"
        yield warning(("fp16", "loss_scale"), message, "use 0 for dynamic loss scaling", label=label)


@rule("error", examples.fp16(loss_scale_window=0), examples.fp16(loss_scale_window=1000))
def loss_scale_window(run: Run) -> Reports:
    """`loss_scale_window` must be above 0 while dynamic loss scaling is on.

    It is the number of clean steps after which the scale doubles. A static or disabled block may carry 0.
    """
    return _refusal(run, "loss_scale_window", changes.DYNAMIC_SCALE_CHECKED)


@rule("error", examples.fp16(min_loss_scale=0), examples.fp16(min_loss_scale=1))
def min_loss_scale(run: Run) -> Reports:
    """`min_loss_scale` must be above 0 while dynamic loss scaling is on.

    Without a floor, a run whose gradients stay non-finite halves the scale for ever and never stops.
    """
    return _refusal(run, "min_loss_scale", changes.DYNAMIC_SCALE_CHECKED)


@rule(
    "warning",
    examples.fp16(hysteresis=0),
    examples.fp16(hysteresis=2),
    reviews=[usage.fp16_is_unused, usage.named_for_inference],
)
def hysteresis(run: Run) -> Reports:
    """`hysteresis` is below 1.

    DeepSpeed counts it down and lowers the scale when it reaches exactly 1, which it then never does.
    """
    if problem := _problem(run, "hysteresis")[0]:
        yield _report(problem, None, "one overflow can skip every later step")


@rule(
    "error",
    examples.fp16(initial_scale_power=128),
    examples.fp16(initial_scale_power=16),
    reviews=[usage.fp16_is_unused, usage.named_for_inference],
)
def initial_scale_power(run: Run) -> Reports:
    """The first loss scale, 2 to this power, overflows or lies below `min_loss_scale`.

    From 20 on it is a warning: steps are thrown away until the scale has come down. From 64 on the first
    backward pass crashes. Where `upstream-bug` keeps the loss from being scaled at all, it is advice.
    """
    problem, is_sure = _problem(run, "initial_scale_power")
    if problem:
        power = run.value("fp16.initial_scale_power")
        scales_loss = run.stage in (1, 2, 3) or not run.release.since(changes.FP16_UNSCALED_WITHOUT_ZERO)
        crashes = problem.fatal or (power >= _UNCONVERTIBLE_POWER and scales_loss and isinstance(power, int))
        label = "the first steps are thrown away" if power >= fp16.OVERFLOWING_POWER and not crashes else ""
        finding = _report(problem, "training" if crashes and is_sure else None, label)
        if run.stage == 0 and not scales_loss and label:
            finding = replace(finding, severity="advice", label="this matters as soon as the loss is scaled")
        yield finding


@rule(
    "warning",
    examples.fp16(loss_scale=128, hysteresis=2),
    examples.fp16(loss_scale=128),
    reviews=[usage.fp16_is_unused, usage.named_for_inference],
)
def static_loss_scale(run: Run) -> Reports:
    """Keys of dynamic loss scaling beside a static `loss_scale`, which turns them off."""
    scale = run.value("fp16.loss_scale")
    unused = [field for field in _DYNAMIC_ONLY if run.has(f"fp16.{field}")]
    if unused and is_finite(scale) and scale > 0 and not run.is_off("fp16.enabled"):
        message = f"a static loss scale turns off {', '.join(unused)}"
        help = f"use 0 for dynamic scaling, or delete {'those keys' if unused[1:] else 'that key'}"
        fix = Fix(tuple(RemoveKey(("fp16", field)) for field in unused), safe=False)
        yield warning(("fp16", "loss_scale"), message, help, fix=fix)
