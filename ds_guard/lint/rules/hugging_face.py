"""What Transformers and Accelerate fill in, require, and read differently."""

from __future__ import annotations

import re

from ds_guard.config import changes
from ds_guard.config.document import KeyPath
from ds_guard.config.raw_values import BATCH_KEYS
from ds_guard.config.values import ABSENT, INVALID, is_number, show, unquoted
from ds_guard.knowledge.frontends import (
    ACCELERATE,
    AUTO,
    FILL_NO_AUTO,
    HUGGING_FACE,
    PLAIN,
    READ_STRICT_JSON,
    TRAINER_ARGUMENTS,
    TRANSFORMERS,
    fillers,
    titles,
)
from ds_guard.knowledge.versions import Versions
from ds_guard.lint.finding import Finding
from ds_guard.lint.key_search import did_you_mean, guess
from ds_guard.lint.reviews import training, usage
from ds_guard.lint.rule import Reports, advice, error, move, remove, rule, set_to, warning
from ds_guard.lint.rules.examples import UNDER_TRAINER, config, trainer
from ds_guard.lint.run import Run, dotted, is_auto

_TRAINER_WITHOUT_ACCELERATE = Versions.parse("<4.30.0")
# From these on, the Trainer divides the loss itself and tells DeepSpeed where each step ends.
_ACCUMULATING_ITSELF = {"accelerate": Versions.parse(">=1.8.0"), "transformers": Versions.parse(">=4.49.0")}
_WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}


def using_accelerate(run: Run) -> frozenset[str]:
    """Return the front ends that hand the config to Accelerate. The Trainer does so from 4.30 on."""
    pinned = run.release.packages.get("transformers", Versions())
    return ACCELERATE if _TRAINER_WITHOUT_ACCELERATE.covers(pinned) else HUGGING_FACE


@rule("error", config(gradient_clipping="auto"), config(gradient_clipping=1.0))
def auto_value(run: Run) -> Reports:
    """An "auto" that nothing fills in.

    Transformers and Accelerate fill "auto" at a fixed set of keys, and raise on one anywhere else. DeepSpeed
    itself drops it in its pydantic blocks, so that the default applies, and elsewhere takes it as text. With
    `--frontend auto`, a file that those front ends can fill is taken to be meant for them.
    """
    autos = [(path, fillers(dotted(path), run.data)) for path, text in run.texts if text == "auto"]
    fillable = [path for path, filling in autos if filling]
    if fillable and run.frontends == AUTO and "zero_optimization" not in run.data:
        help = "write the values, or add the zero_optimization block that the other front ends need"
        yield warning(fillable[0], 'nothing fills "auto"', help, only=PLAIN)
    for path, filling in autos:
        if not filling.isdisjoint(run.frontends):
            continue
        setting = run.setting_at(path)
        default = setting.key.default if setting else None
        if run.is_for_hugging_face and (report := _misspelt(run, path)):
            yield report
        elif default != "auto" or run.is_for_hugging_face:
            help = "write the value" + (
                "" if default is None else f", or delete the key to get {show(default)}"
            )
            if filling:
                help += f"; {titles(filling)} would fill it"
            yield from _unfilled(run, path, help, deepspeed_takes_it=default == "auto")


def _misspelt(run: Run, path: KeyPath) -> Finding | None:
    """Report an "auto" that stays unfilled because its key or its block is misspelt or misplaced."""
    stray = next((stray for stray in run.strays.values() if path[: len(stray.path)] == stray.path), None)
    if stray is None or stray.parent.name == "params" or str(stray.path[-1]).startswith("_"):
        return None
    paths, is_sure = guess(run, stray)
    if not paths:
        return None
    # Plain DeepSpeed ignores the key, and runs unless a batch size is "auto" too.
    always_fails = run.frontends <= HUGGING_FACE or any(is_auto(run.data.get(name)) for name in BATCH_KEYS)
    return error(
        "initialize",
        path,
        f'{show(stray.path[-1])} is not a key here, so nothing fills its "auto"',
        did_you_mean(stray, paths),
        only=using_accelerate(run),
        on_key=True,
        fix=move(stray.path, paths[0], safe=always_fails) if is_sure else None,
        label="Accelerate raises on it",
    )


def _unfilled(run: Run, path: KeyPath, help: str, deepspeed_takes_it: bool) -> Reports:
    message = f'nothing fills the "auto" of {path[-1]}'
    setting = run.setting_at(path)
    is_dropped = setting is not None and setting.value is ABSENT
    if not run.frontends <= FILL_NO_AUTO and (setting or run.is_for_hugging_face):
        fix = remove(path) if is_dropped or deepspeed_takes_it else None
        yield error(
            "initialize",
            path,
            message,
            help,
            only=using_accelerate(run),
            fix=fix,
            label="Accelerate raises on it",
        )
    elif run.frontends <= FILL_NO_AUTO and (setting or path[1:2] == ("params",)):
        label = (
            f"DeepSpeed uses {show(setting.key.default)}" if setting and is_dropped else "it is taken as text"
        )
        yield warning(path, message, help, label=label)


@rule(
    "error",
    trainer(zero_optimization=None),
    trainer(),
    options=UNDER_TRAINER,
    reviews=[training.code_starts_it_itself],
)
def missing_zero_block(run: Run) -> Reports:
    """Transformers and Accelerate require `zero_optimization`, as an object."""
    path = ("zero_optimization",)
    if run.is_for_hugging_face and "zero_optimization" not in run.data:
        help = 'add "zero_optimization": {"stage": 0} to train without ZeRO'
        fix = set_to(path, {"stage": 0}, safe=not run.strays)
        message, label = "zero_optimization is required", "Accelerate refuses the config"
        yield error("config", path, message, help, only=using_accelerate(run), fix=fix, label=label)
    elif isinstance(run.data.get("zero_optimization"), bool):
        message, help = "zero_optimization must be an object", f'use {{"stage": {run.stage}}}'
        fix = set_to(path, {"stage": run.stage}, safe="allgather_size" not in run.data)
        yield error(
            "config", path, message, help, only=HUGGING_FACE, fix=fix, label="Accelerate crashes on it"
        )


@rule("error", trainer(fp16={"enabled": "false"}), trainer(fp16={"enabled": False}), options=UNDER_TRAINER)
def frontend_value(run: Run) -> Reports:
    """A value that DeepSpeed understands, and Transformers or Accelerate misreads.

    They look at the config before DeepSpeed converts anything, and the Trainer refuses a value that differs
    from its own argument. Strict JSON also reads `1e3` as a float where Hjson reads a whole number.
    """
    for name in ("fp16.enabled", "bf16.enabled", "zero_optimization.stage"):
        setting = run.settings.get(name)
        if setting and isinstance(setting.written, str) and setting.written != "auto":
            meant = unquoted(setting.written) if setting.key.raw else setting.value
            if meant is not INVALID:
                yield from _quoted(run, setting.path, setting.written, meant)
    if run.written(("zero_optimization", "offload_optimizer")) is None and "optimizer" not in run.data:
        path = run.at("zero_optimization.offload_optimizer")
        message, label = "offload_optimizer cannot be null", "Accelerate crashes on it"
        yield error(
            "initialize",
            path,
            message,
            "delete the key",
            only=using_accelerate(run),
            fix=remove(path),
            label=label,
        )
    if report := _float_warmup(run):
        yield report
    rate, peak = run.params("optimizer").get("lr"), run.params("scheduler").get("warmup_max_lr")
    if is_number(rate) and is_number(peak) and rate != peak and run.is_for_hugging_face:
        message = (
            f"lr and warmup_max_lr must both equal the Trainer's {TRAINER_ARGUMENTS['optimizer.params.lr']}"
        )
        peak_path, rate_path = ("scheduler", "params", "warmup_max_lr"), ("optimizer", "params", "lr")
        label = "the Trainer refuses the config"
        yield error(
            "initialize",
            peak_path,
            message,
            'set both to "auto"',
            only=TRANSFORMERS,
            also=rate_path,
            label=label,
        )


def _quoted(run: Run, path: KeyPath, written: str, meant: object) -> Reports:
    message = f"the text {show(written)} is not read as {show(meant)}"
    # With the text, a front end runs without its handling of ZeRO, or with "false" taken for true.
    is_safe = path[-1] != "stage" and (meant is True or run.frontends == TRANSFORMERS)
    help, fix = f"write {show(meant)}, without quotes", set_to(path, meant, safe=is_safe)
    if path[-1] == "stage":
        yield warning(
            path, message, help, only=HUGGING_FACE, fix=fix, label="their handling of ZeRO stays off"
        )
    else:
        label = f"it can never match the Trainer's {TRAINER_ARGUMENTS.get(dotted(path), 'argument')}"
        yield error("initialize", path, message, help, only=TRANSFORMERS, fix=fix, label=label)
        if not meant:
            yield warning(path, message, help, only=ACCELERATE, fix=fix, label="Accelerate takes it for true")


def _float_warmup(run: Run) -> Finding | None:
    path = ("scheduler", "params", "warmup_num_steps")
    steps = run.written(path)
    if type(steps) is not int or not run.release.since(changes.WARMUP_STEPS_CHECKED):
        return None
    entry = run.document.entries.get(path)
    token = run.document.text[slice(*entry.value)] if entry else ""
    if run.document.syntax != "hjson" or not re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?[eE][+-]?\d+)", token):
        return None
    message = f"{token} is read as a float, and warmup_num_steps must be a whole number"
    return error(
        "initialize", path, message, f"write {steps}", only=READ_STRICT_JSON, fix=set_to(path, steps)
    )


@rule(
    "warning",
    trainer(gradient_clipping=None),
    trainer(),
    options=UNDER_TRAINER,
    reviews=[usage.named_for_inference, usage.may_be_for_inference],
)
def trainer_argument_ignored(run: Run) -> Reports:
    """The config lacks the key through which a Trainer argument reaches DeepSpeed.

    From Transformers 4.49 and Accelerate 1.8 on, the Trainer accumulates on its own. It then needs
    `gradient_accumulation_steps` only with optimizer offload before DeepSpeed 0.19.
    """
    if not run.is_for_hugging_face:
        return
    fallbacks = {"gradient_clipping": run.value("gradient_clipping"), "gradient_accumulation_steps": 1}
    # Without Accelerate, DeepSpeed works it out from the total.
    is_derived = "transformers" not in using_accelerate(run) and is_auto(run.data.get("train_batch_size"))
    if is_derived or _trainer_accumulates_itself(run):
        del fallbacks["gradient_accumulation_steps"]
    for name, fallback in fallbacks.items():
        if name not in run.data:
            message = f"without {name}, the Trainer's {TRAINER_ARGUMENTS[name]} does not reach DeepSpeed"
            fix, label = set_to((name,), "auto", safe=False), f"DeepSpeed uses {show(fallback)}"
            # Unless the Trainer is known to run it, a fallback that equals its default does no harm.
            report = warning if run.frontends == TRANSFORMERS or not fallback else advice
            yield report((name,), message, f'add "{name}": "auto"', only=TRANSFORMERS, fix=fix, label=label)
    path = ("optimizer", "params", "lr")
    if isinstance(run.optimizer_type, str) and not run.scheduler_type and run.written(path) is ABSENT:
        message = "without lr in the optimizer's params, the Trainer's learning_rate does not reach DeepSpeed"
        label = "the optimizer uses its own default"
        yield warning(path, message, 'add "lr": "auto" to params', only=TRANSFORMERS, label=label)


def _trainer_accumulates_itself(run: Run) -> bool:
    if run.offload("optimizer") in ("cpu", "nvme") and not run.release.since(
        changes.OFFLOAD_KEEPS_EVERY_BACKWARD
    ):
        return False
    pins = run.release.packages
    return all(pins.get(name, Versions()).overlaps(since) for name, since in _ACCUMULATING_ITSELF.items())


@rule("advice", trainer(scheduler=_WARMUP), trainer(), options=UNDER_TRAINER)
def trainer_schedule_replaced(run: Run) -> Reports:
    """The config's scheduler replaces the Trainer's `lr_scheduler_type`."""
    if run.is_for_hugging_face and isinstance(run.scheduler_type, str):
        message = f"{run.scheduler_type} replaces the Trainer's lr_scheduler_type"
        label = "the rate never decays" if run.scheduler_type == "WarmupLR" else ""
        help = "delete the scheduler block to use the Trainer's schedule"
        yield advice(("scheduler", "type"), message, help, only=TRANSFORMERS, label=label)
