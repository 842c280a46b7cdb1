"""The scheduler's name and parameters, which DeepSpeed looks at only when it builds the scheduler."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ds_guard.config import changes
from ds_guard.config.raw_values import BATCH_KEYS
from ds_guard.config.signatures import Signature
from ds_guard.config.values import ABSENT, INVALID, UNKNOWN, as_float, is_finite, is_number, show
from ds_guard.lint.derived.parameters import not_a_bool, not_a_number, unknown_parameter, unless_newer
from ds_guard.lint.finding import Finding, Fix
from ds_guard.lint.rule import Phase, Reports, advice, error, error_or_warning, rule, set_to, warning
from ds_guard.lint.rules.examples import adamw, scheduler
from ds_guard.lint.run import Run
from ds_guard.lint.spelling import is_typo, nearest

TYPE = ("scheduler", "type")
PARAMS = ("scheduler", "params")
_OWN, _TORCH = "lr_schedules.", "torch.optim.lr_scheduler."
_TRAINER_NAMES = {"cosine": "WarmupCosineLR", "linear": "WarmupDecayLR", "constant_with_warmup": "WarmupLR"}
_OTHER_NAMES = {
    "warmup_steps": "warmup_num_steps",
    "num_warmup_steps": "warmup_num_steps",
    "total_steps": "total_num_steps",
    "num_training_steps": "total_num_steps",
    "warmup_min_lr": "warmup_min_ratio",
}
_NEEDS_CODE = (
    "LambdaLR",
    "MultiplicativeLR",
    "SequentialLR",
    "ChainedScheduler",
    "LRScheduler",
    "_LRScheduler",
)
_NUMBERS_WITHOUT_DEFAULT = {
    *("total_num_steps", "warmup_max_lr", "cycle_min_lr", "cycle_max_lr", "cycle_second_step_size"),
    *("cycle_second_stair_count", "step_size", "T_max", "T_0", "gamma", "base_lr", "max_lr", "total_steps"),
}
_PER_GROUP = ("_lr", "_mom", "_momentum")
_SEEN_BY_FLOAT = ("cycle_first_step_size", "cycle_second_step_size")
_DIVISORS = ("step_size", "T_max", "T_0")
_DECAYING = ("WarmupDecayLR", "WarmupCosineLR")


def _signature(run: Run) -> Signature | None:
    name, signatures = run.scheduler_type, run.release.signatures
    return (signatures.get(_OWN + name) or signatures.get(_TORCH + name)) if isinstance(name, str) else None


def _settings(run: Run) -> dict[str, Any]:
    """The scheduler's parameters over its defaults."""
    signature = _signature(run)
    if signature is None:
        return {}
    given = run.params("scheduler")
    return signature.defaults | {name: given[name] for name in signature.names if name in given}


@rule("error", scheduler("linear"), scheduler("WarmupLR"))
def scheduler_type(run: Run) -> Reports:
    """DeepSpeed cannot build the scheduler of this name.

    It knows its own five and those in `torch.optim.lr_scheduler`, by their exact names. Before 0.20.4,
    torch's work from a config only in fp32 without ZeRO, since they refuse DeepSpeed's optimizer wrappers.
    """
    name = run.scheduler_type
    if run.has("scheduler") and isinstance(run.data["scheduler"], dict) and not run.has("scheduler.type"):
        message, help = "the scheduler block has no type", 'add "type", or delete the block'
        yield warning(TYPE, message, help, label="the learning rate stays constant")
    if name is None or name is UNKNOWN:
        return
    own = [known.removeprefix(_OWN) for known in run.release.signatures if known.startswith(_OWN)]
    if _signature(run) is None:
        in_torch = (
            known.removeprefix(_TORCH) for known in run.release.signatures if known.startswith(_TORCH)
        )
        close = nearest(name, [*own, *in_torch]) if isinstance(name, str) else []
        fix = set_to(TYPE, close[0]) if len(close) == 1 else None
        close = close or ([_TRAINER_NAMES[name]] if isinstance(name, str) and name in _TRAINER_NAMES else [])
        help = f"did you mean {show(close[0])}?" if close else f"use one of {', '.join(own)}"
        message = f"DeepSpeed knows no scheduler {show(name)}"
        phase = "initialize" if is_typo(str(name), own) else unless_newer(run, "initialize")
        yield error_or_warning(phase, TYPE, message, help, fix=fix)
    elif name not in own:
        given = list(run.params("scheduler").values())
        help = "build it in code and pass it as lr_scheduler, or use one of DeepSpeed's"
        is_wrapped = run.stage in (1, 2, 3) or run.dtype in ("fp16", "bf16")
        if is_wrapped and not run.release.since(changes.TORCH_SCHEDULERS_UNWRAP):
            help += f", or upgrade to {changes.TORCH_SCHEDULERS_UNWRAP}"
            yield error("initialize", TYPE, f"torch's {name} refuses a ZeRO, fp16 or bf16 optimizer", help)
        elif name in _NEEDS_CODE and UNKNOWN not in given and not any(isinstance(one, list) for one in given):
            yield error("initialize", TYPE, f"{name} needs Python objects, which a file cannot hold", help)


@rule("error", scheduler("WarmupDecayLR"), scheduler("WarmupDecayLR", total_num_steps=10000))
def scheduler_parameter(run: Run) -> Reports:
    """A parameter that the scheduler does not take, or a required one that is missing."""
    signature, name = _signature(run), run.scheduler_type
    if signature is None:
        return
    written, given = run.written(PARAMS), run.params("scheduler")
    if not isinstance(written, dict) and run.value("scheduler.params") is not UNKNOWN:
        fix = set_to(PARAMS, {}) if written is ABSENT or written is None else None
        help = f"give {', '.join(signature.required)} in it" if signature.required else 'write "params": {}'
        yield error("initialize", PARAMS, "the scheduler needs params, as an object", help, fix=fix)
        return
    for parameter in given:
        if parameter not in signature.names and not signature.takes_any:
            phase = "initialize" if is_typo(parameter, signature.names) else unless_newer(run, "initialize")
            yield unknown_parameter(run, (*PARAMS, parameter), name, signature.names, _OTHER_NAMES, phase)
    for parameter in signature.required:
        if parameter not in given and isinstance(written, dict):
            help = f'add "{parameter}"' + (
                ', as "auto"' if run.is_for_hugging_face and name in _DECAYING else ""
            )
            yield error("initialize", (*PARAMS, parameter), f"{name} needs {parameter}", help)


@rule("error", scheduler("WarmupLR", warmup_num_steps=0), scheduler("WarmupLR", warmup_num_steps=100))
def scheduler_value(run: Run) -> Reports:
    """A scheduler parameter has the wrong type or range. Nothing converts these values."""
    signature = _signature(run)
    if signature is None:
        return
    for name, value in run.params("scheduler").items():
        if value is UNKNOWN or name not in signature.names:
            continue
        default, path = signature.defaults.get(name, ABSENT), (*PARAMS, name)
        if isinstance(default, bool):
            if isinstance(value, str):
                yield not_a_bool(path, value)
        elif name == "warmup_type":
            yield from _warmup_type(run, value)
        elif (is_number(default) or name in _NUMBERS_WITHOUT_DEFAULT) and (
            report := _number(run, name, value, default)
        ):
            yield report


def _warmup_type(run: Run, value: Any) -> Reports:
    if value not in ("log", "linear"):
        falls_back = run.scheduler_type != "WarmupCosineLR" or run.release.since(
            changes.COSINE_WARMUP_TYPE_FALLS_BACK
        )
        phase: Phase | None = None if falls_back and not isinstance(value, (list, dict)) else "training"
        path, close = (*PARAMS, "warmup_type"), nearest(str(value), ("log", "linear"))
        fix, label = set_to(path, close[0]) if close else None, "" if phase else 'DeepSpeed uses "log"'
        message = f"warmup_type cannot be {show(value)}"
        yield error_or_warning(phase, path, message, 'use "log" or "linear"', fix=fix, label=label)


def _number(run: Run, name: str, value: Any, default: Any) -> Finding | None:
    path = (*PARAMS, name)
    may_be_null = default is None or (
        name == "warmup_max_lr" and run.release.since(changes.WARMUP_PEAK_OPTIONAL)
    )
    is_per_group = name.endswith(_PER_GROUP) and isinstance(value, list)
    if (value is None and may_be_null) or (is_per_group and value and all(map(is_number, value))):
        return None
    if name in _SEEN_BY_FLOAT and as_float(value) is not INVALID:
        value = as_float(value)
    if not is_number(value):
        return not_a_number(path, value, "training" if _is_used(run, name) else None)
    if name in ("warmup_num_steps", "lr_range_test_step_size") and (not isinstance(value, int) or value <= 0):
        since = changes.WARMUP_STEPS_CHECKED if name == "warmup_num_steps" else changes.CYCLE_STEPS_CHECKED
        crashes = name == "lr_range_test_step_size" and value == 0
        fix = (
            set_to(path, max(1, math.ceil(value)), safe=value > 0 and value == int(value))
            if is_finite(value)
            else None
        )
        finding = _checked_since(run, since, crashes, name, "a positive whole number", fix)
        # The releases that take 0 or 100.0 warm up as it is meant.
        is_harmless = not finding.phase and value >= 0 and is_finite(value) and value == int(value)
        return replace(finding, severity="advice") if is_harmless else finding
    if name == "cycle_first_step_size" and value <= 0:
        crashes = value == 0 and _settings(run)["cycle_second_step_size"] in (None, 0)
        return _checked_since(run, changes.CYCLE_STEPS_CHECKED, crashes, name, "above 0", None)
    if name == "cycle_second_step_size" and value < 0:
        return _checked_since(run, changes.CYCLE_STEPS_CHECKED, False, name, "0 or more", None)
    if name in _DIVISORS and value == 0:
        return error("training", path, f"{name} must not be 0", "use a positive whole number")
    if name.endswith("_lr") and value < 0:
        return warning(path, f"{name} is negative", "use 0 or more", label="the run climbs the loss")
    return None


def _is_used(run: Run, name: str) -> bool:
    settings = _settings(run)
    if name == "last_batch_iteration":
        return False
    if name == "warmup_min_ratio":
        # On a TypeError the engine steps again, to train_batch_size, which may be past the warm-up.
        sizes = [run.value(key) for key in BATCH_KEYS]
        batch = (
            sizes[0] if is_number(sizes[0]) else math.prod(filter(is_number, [*sizes[1:], run.world_size]))
        )
        return is_number(settings["warmup_num_steps"]) and batch < settings["warmup_num_steps"]
    if name.endswith("_stair_count"):
        return run.release.since(changes.CYCLE_STEPS_CHECKED)
    if "_mom" in name:
        has_betas = str(run.optimizer_type).lower() not in ("sgd", "adagrad", "rmsprop", "adadelta")
        return bool(settings.get("cycle_momentum")) and has_betas
    return True


def _checked_since(
    run: Run, since: str, crashes_before: bool, name: str, wanted: str, fix: Fix | None
) -> Finding:
    phase: Phase | None = "initialize" if run.release.since(since) else "training" if crashes_before else None
    message = f"{name} must be {wanted}, not {show(run.params('scheduler')[name])}"
    label = "" if phase else f"DeepSpeed refuses it from {since} on"
    return error_or_warning(
        phase, (*PARAMS, name), message, f"use a value that is {wanted}", fix=fix, label=label
    )


@rule(
    "warning",
    scheduler("WarmupCosineLR", total_num_steps=500),
    scheduler("WarmupCosineLR", total_num_steps=500, warmup_num_steps=50),
)
def warmup_too_long(run: Run) -> Reports:
    """The warm-up, 1000 steps unless given, is as long as the whole run.

    Before 0.19.3, WarmupCosineLR divides by zero when the two are equal, which is an error.
    """
    settings = _settings(run)
    warmup, total = settings.get("warmup_num_steps"), settings.get("total_num_steps")
    if run.scheduler_type in _DECAYING and is_number(warmup) and is_number(total) and max(2, warmup) >= total:
        divides = run.scheduler_type == "WarmupCosineLR" and not run.release.since(
            changes.WARMUP_STEPS_CHECKED
        )
        origin = "" if "warmup_num_steps" in run.params("scheduler") else ", the default"
        message = (
            f"the warm-up ({show(max(2, warmup))} steps{origin}) takes all of total_num_steps ({show(total)})"
        )
        phase: Phase | None = "training" if divides and max(2, warmup) == total else None
        label, also = "" if phase else "the rate never decays", (*PARAMS, "total_num_steps")
        path = (*PARAMS, "warmup_num_steps")
        help = "set a smaller warmup_num_steps" if total > 2 else "set a larger total_num_steps"
        yield error_or_warning(phase, path, message, help, also=also, label=label)


@rule(
    "warning",
    adamw(lr=1e-5) | scheduler("WarmupLR", warmup_max_lr=0.01),
    adamw(lr=1e-5) | scheduler("WarmupLR", warmup_max_lr=1e-5),
)
def scheduler_overrides_lr(run: Run) -> Reports:
    """The scheduler sets a learning rate of its own, and the optimizer's `lr` is never used.

    `warmup_max_lr` defaults to 0.001 in WarmupDecayLR, as it did in WarmupLR before 0.17.2. An `lr` of 0, or
    one at which the warm-up starts, is not meant as the peak, and is only advice.
    """
    settings, rate_path = _settings(run), ("optimizer", "params", "lr")
    rate = run.params("optimizer").get("lr") if run.optimizer_type is not None else UNKNOWN
    peak, path = settings.get("warmup_max_lr"), (*PARAMS, "warmup_max_lr")
    is_given = "warmup_max_lr" in run.params("scheduler")
    if is_number(peak) and is_number(rate) and peak != rate:
        message = (
            f"warmup_max_lr ({show(peak)}{'' if is_given else ', the default'}) replaces lr ({show(rate)})"
        )
        fix = set_to(path, rate, safe=False)
        report = advice if rate in (0, settings.get("warmup_min_lr")) else warning
        yield report(path, message, "give both the same value", also=rate_path, fix=fix)
    elif is_number(peak) and rate is UNKNOWN and not is_given:
        help = 'add "warmup_max_lr"' + (': "auto"' if run.is_for_hugging_face else "")
        yield warning(path, f"the default warmup_max_lr ({show(peak)}) replaces the optimizer's rate", help)
    low, high = settings.get("cycle_min_lr"), settings.get("cycle_max_lr")
    if is_number(low) and is_number(high) and is_number(rate) and not low <= rate <= high:
        message = f"the cycle from {show(low)} to {show(high)} replaces lr ({show(rate)})"
        yield warning(
            (*PARAMS, "cycle_max_lr"), message, "make the cycle cover the rate you mean", also=rate_path
        )
    start = settings.get("warmup_min_lr")
    if is_number(start) and is_number(peak) and start > peak:
        message = "warmup_min_lr is above warmup_max_lr, so the warm-up goes down"
        yield warning((*PARAMS, "warmup_min_lr"), message, "use 0", also=path)
