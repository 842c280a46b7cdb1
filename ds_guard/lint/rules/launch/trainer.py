"""Arguments that the Trainer, or TRL's, refuses."""

from __future__ import annotations

import math
from dataclasses import replace

from ds_guard.config.conversion import one_of
from ds_guard.config.values import INVALID, UNKNOWN, as_bool, as_float, as_int, is_finite, show
from ds_guard.knowledge.frontends import HUGGING_FACE
from ds_guard.launch.trainer_arguments import ARGUMENTS, Convert, Value, as_text
from ds_guard.lint.derived.tuning import ignores_do_train, may_keep_gpus_for_generation
from ds_guard.lint.job import Job
from ds_guard.lint.rules.launch.examples import ZERO_3, trainer_config, trainer_script
from ds_guard.lint.rules.launch.filled import REFUSED
from ds_guard.lint.rules.launch.report import (
    LaunchReports,
    advice,
    is_placeholder,
    launch_rule,
    refusal,
    spelled,
    stated,
    warning,
)

_TYPE_NAMES: dict[Convert, str] = {as_int: "a whole number", as_float: "a number", as_bool: "true or false"}
_INTERVALS = ("no", "steps", "epoch")
_STRATEGIES = {
    "eval_strategy": _INTERVALS,
    "logging_strategy": _INTERVALS,
    "save_strategy": (*_INTERVALS, "best"),
}
_BEST = "--eval_strategy epoch --save_strategy epoch --load_best_model_at_end"


def _keeps_arguments(job: Job) -> bool:
    """axolotl and ms-swift rework the strategies and the precisions before the Trainer sees them."""
    return job.is_trainer and job.launch.framework not in ("axolotl", "swift")


@launch_rule(
    "error",
    trainer_script("--save_strategy epochs") | trainer_config(),
    trainer_script("--save_strategy epoch"),
)
def trainer_value(job: Job) -> LaunchReports:
    """A value that one of the Trainer's arguments cannot take.

    In a page, a flag without its value is left for the reader to fill in, and is not reported.
    """
    if not _keeps_arguments(job):
        return
    for name, (convert, _) in ARGUMENTS.items():
        value = job.trainer[name]
        if value.given is None or value.given.value is UNKNOWN or is_placeholder(value.given):
            continue
        if value.given.value is True and job.options.is_example:
            continue
        if wanted := _wanted_instead(job, name, value) or (
            _is_mistyped(name, value) and _TYPE_NAMES[convert]
        ):
            written = "without a value" if value.given.value is True else show(value.given.value)
            yield refusal(job, (value,), f"{value.given.name} cannot be {written}", f"use {wanted}", REFUSED)


def _is_mistyped(name: str, value: Value) -> bool:
    """Only a flag's text is converted by type. A recipe's value is passed on as it is."""
    convert = ARGUMENTS[name][0]
    if convert not in _TYPE_NAMES or value.given is None or not value.given.name.startswith("-"):
        return False
    written = value.given.value
    if written is True:
        return convert is not as_bool
    return isinstance(written, str) and (
        convert(written) is INVALID or (convert is as_int and "." in written)
    )


def _wanted_instead(job: Job, name: str, value: Value) -> str | None:
    if name in _STRATEGIES:
        return (
            one_of(_STRATEGIES[name])
            if value.value and value.value.lower() not in _STRATEGIES[name]
            else None
        )
    if not is_finite(value.value):
        return None
    if name == "warmup_steps" and value.value < 0:
        return "0 or more"
    strategy = name.replace("_steps", "_strategy")
    if strategy in _STRATEGIES and job.trainer[strategy].value == "steps":
        if value.value > 1 and value.value % 1:
            return "a whole number, or a share of the run below 1"
        if name == "logging_steps" and value.value == 0:
            return "a number above 0"
    return None


@launch_rule(
    "error",
    trainer_script(f"{_BEST} --save_only_model") | trainer_config(),
    trainer_script(_BEST),
)
def trainer_conflict(job: Job) -> LaunchReports:
    """Arguments that the Trainer refuses together, or refuses with DeepSpeed.

    They are: both 16-bit precisions; `fsdp`; `load_best_model_at_end` with `save_only_model`, or with saves
    that do not fall on evaluations; a schedule that needs evaluations, without any; prefetching without
    workers; and evaluation without training, below ZeRO stage 3.
    """
    if not job.is_trainer:
        return
    trainer = job.trainer
    best, model_only = trainer["load_best_model_at_end"], trainer["save_only_model"]
    if job.uses_deepspeed and best.value and model_only.value:
        message = "load_best_model_at_end needs DeepSpeed's state, which save_only_model leaves out"
        yield refusal(job, (model_only, best), message, "delete one of the two", REFUSED)
    fsdp = job.argument("fsdp", lambda value: bool(value) and as_bool(value) is not False)
    if job.uses_deepspeed and fsdp.value and job.launch.framework != "axolotl":
        causes = (fsdp, job.argument("deepspeed", as_text))
        yield refusal(job, causes, "FSDP and DeepSpeed exclude each other", "delete one of the two", REFUSED)
    if not _keeps_arguments(job):
        return
    for suffix in ("", "_full_eval"):
        both = (trainer[f"fp16{suffix}"], trainer[f"bf16{suffix}"])
        if all(one.value for one in both):
            message = f"fp16{suffix} and bf16{suffix} are both on"
            finding = refusal(job, both, message, "delete one of the two", REFUSED)
            yield replace(finding, explains=("fp16.enabled", "bf16.enabled"))
    if best.value:
        yield from _saves_miss_evaluations(job, best)
    schedule, evaluation = trainer["lr_scheduler_type"], trainer["eval_strategy"]
    if schedule.value in ("reduce_lr_on_plateau", "greedy") and evaluation.value == "no":
        message = f"the schedule {schedule.value} needs evaluations"
        yield refusal(job, (schedule, evaluation), message, f"set {spelled(job, 'eval_strategy')}", REFUSED)
    prefetch, workers = trainer["dataloader_prefetch_factor"], trainer["dataloader_num_workers"]
    if prefetch.value and workers.value == 0:
        message = f"prefetching needs workers, and there is {stated(job, 'dataloader_num_workers', workers)}"
        yield refusal(job, (prefetch, workers), message, "give the loader at least one worker", REFUSED)
    yield from _evaluates_without_training(job)


def _saves_miss_evaluations(job: Job, best: Value) -> LaunchReports:
    trainer = job.trainer
    saving, evaluation = trainer["save_strategy"], trainer["eval_strategy"]
    if saving.value not in _INTERVALS or evaluation.value not in _INTERVALS:
        return
    if saving.value != evaluation.value:
        both = f"{stated(job, 'save_strategy', saving)} and {stated(job, 'eval_strategy', evaluation)}"
        message = f"load_best_model_at_end needs {both} to be the same"
        yield refusal(job, (best, saving, evaluation), message, "give both the same strategy", REFUSED)
        return
    saves, unset = trainer["save_steps"], trainer["eval_steps"]
    name = "logging_steps" if unset.value in (None, 0) else "eval_steps"
    evaluations = trainer[name]
    steps = (saves.value, evaluations.value)
    if saving.value != "steps" or not all(is_finite(count) and count > 0 for count in steps):
        return
    scale = 1_000_000 if max(steps) < 1 else 1  # as the Trainer compares two shares of the run
    if saves.value % evaluations.value and (
        min(steps) < 1 <= max(steps) or saves.value * scale % (evaluations.value * scale)
    ):
        message = (
            f"load_best_model_at_end needs {stated(job, 'save_steps', saves)} "
            f"to be a multiple of {stated(job, name, evaluations)}"
        )
        causes = (saves, evaluations, best) if name == "eval_steps" else (saves, evaluations, unset, best)
        yield refusal(job, causes, message, "make every save fall on an evaluation", REFUSED)


def _evaluates_without_training(job: Job) -> LaunchReports:
    if job.launch.script and job.launch.script.code.uses("deepspeed_init"):
        return  # its own trainer decides how DeepSpeed starts
    training = job.trainer["do_train"]
    asked = [value for value in (job.trainer["do_eval"], job.trainer["do_predict"]) if value.value]
    if asked and training.value is False and job.stage.value in (0, 1, 2) and not ignores_do_train(job):
        # A script that cannot be seen may ignore it too.
        training = training._replace(is_sure=job.launch.framework == "llamafactory")
        message = f"evaluation without training needs ZeRO stage 3, and this is stage {job.stage.value}"
        help = "use stage 3, or evaluate without DeepSpeed"
        yield refusal(job, (asked[0], job.stage, training), message, help, "the Trainer refuses to evaluate")


@launch_rule(
    "error",
    trainer_script("--auto_find_batch_size") | trainer_config(zero_optimization=ZERO_3),
    trainer_config(),
)
def zero3_conflict(job: Job) -> LaunchReports:
    """An argument that Transformers refuses under ZeRO stage 3.

    The Trainer refuses `auto_find_batch_size`. `from_pretrained` refuses a `device_map`, which is a warning,
    since only the script knows whether it passes its flag on. It is advice if the script was read, and
    gives no call a `device_map`.
    """
    if job.stage.value != 3 or not job.frontends <= HUGGING_FACE:
        return
    if job.is_trainer and (search := job.trainer["auto_find_batch_size"]).value:
        message, help = "auto_find_batch_size does not work with ZeRO stage 3", "delete it, or use stage 2"
        yield refusal(job, (search, job.stage), message, help, REFUSED)
    placement = job.argument("device_map", as_text)
    is_dropped = job.launch.framework in ("axolotl", "llamafactory")
    if placement.given and placement.value and placement.value.lower() != "none" and not is_dropped:
        message, help = "a device_map does not work with ZeRO stage 3", "delete it; ZeRO places the weights"
        label = "from_pretrained refuses it"
        script = job.launch.script
        report = warning if script is None or script.code.gives_keyword("device_map") else advice
        yield report(placement.given, message, help, label, (job.stage.given, "stage 3 is set here"))


_GRPO = "--per_device_train_batch_size %d --gradient_accumulation_steps 1 --num_generations 8"


@launch_rule("error", trainer_script(_GRPO % 4) | trainer_config(), trainer_script(_GRPO % 8))
def generation_batch(job: Job) -> LaunchReports:
    """GRPO's batch cannot be split into whole groups of `num_generations`.

    TRL and ms-swift generate for batch size x ranks x `steps_per_generation` samples at once; the last
    defaults to the accumulation steps. TRL checks this in its trainer from 0.15 on, and in `GRPOConfig` from
    0.18 on, so a script with a trainer of its own is held to it only under a pin of such a release.

    The rule rests on their source, and is not tested by running them.
    """
    group = job.argument("num_generations", as_int)
    if not job.is_trainer or not group.is_known or group.value < 2 or job.data_parallel_size is None:
        return
    if not _checks_groups(job):
        return
    if job.variable("NODE_RANK") and may_keep_gpus_for_generation(job):
        return  # the other nodes may have more ranks
    whole, steps = (
        job.argument(name, as_int, None) for name in ("generation_batch_size", "steps_per_generation")
    )
    steps = job.trainer["gradient_accumulation_steps"] if steps.value is None else steps
    factors = (
        [job.trainer["per_device_train_batch_size"], job.world_size, steps]
        if whole.value is None
        else [whole]
    )
    if all(factor.is_known for factor in factors) and math.prod(one.value for one in factors) % group.value:
        size = " x ".join(str(factor.value) for factor in factors)
        message = f"the generation batch ({size}) is no multiple of num_generations ({group.value})"
        help = "change the batch size, the accumulation or num_generations"
        yield refusal(job, (group, *factors), message, help, REFUSED)


def _checks_groups(job: Job) -> bool:
    script = job.launch.script
    if script and "generation_batch_size" in script.arguments.own_defaults:
        return False  # the script's own field, with a meaning of its own
    if job.launch.framework or script is None or script.code.uses_from("trl", "GRPOTrainer"):
        return not job.pins_before("trl", "0.15")
    return job.pins_since("trl", "0.18") and script.code.uses_from("trl", "GRPOConfig")
