"""Where the launch and the config both give a value, and where "auto" cannot be filled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ds_guard.config.values import ABSENT, UNKNOWN, as_int, is_number, show
from ds_guard.knowledge.frontends import FILLED_FROM_THE_MODEL, HUGGING_FACE, LIGHTNING, TRAINER_ARGUMENTS
from ds_guard.knowledge.models import WITHOUT_HIDDEN_SIZE
from ds_guard.launch.trainer_arguments import Value
from ds_guard.lint import filling
from ds_guard.lint.filling import MICRO, PRECISIONS, STEPS, TOTAL, WARMUP, Derived
from ds_guard.lint.finding import Finding
from ds_guard.lint.job import Job, key_in
from ds_guard.lint.job_inputs import ACCELERATE_OPTIONS
from ds_guard.lint.rules.accelerate_file import BLOCK, INLINE_KEYS
from ds_guard.lint.rules.launch.examples import ZERO_3, as_json, trainer_config, trainer_script
from ds_guard.lint.rules.launch.report import (
    LaunchReports,
    error,
    finding_at,
    launch_rule,
    refusal,
    spelled,
    warning,
)
from ds_guard.lint.run import is_auto

REFUSED = "the Trainer refuses to start"
_SAME_SCHEDULES = {
    "WarmupLR": "constant_with_warmup",
    "WarmupDecayLR": "linear",
    "WarmupCosineLR": "cosine",
}


@launch_rule(
    "error",
    trainer_script("--max_grad_norm 0.5") | trainer_config(gradient_clipping=1.0),
    trainer_config(),
)
def trainer_mismatch(job: Job) -> LaunchReports:
    """The config pins a value, and the launch gives the Trainer another.

    The Trainer compares the batch sizes, accumulation, clipping, both precisions, the optimizer's rate,
    betas, epsilon and weight decay, and the scheduler's peak, warm-up and length.

    A flag that is absent has its default. That is an error where the default is known: under a framework, or
    when the training script parses Transformers' own `TrainingArguments`. Otherwise it is a warning.
    """
    if not job.is_trainer or not job.has_config:
        return
    earlier = {} if job.trainer_reads_config else filling.filled_by_accelerate(job)
    if not job.trainer_reads_config and job.written(STEPS) is ABSENT:
        earlier[STEPS] = Derived(1, ())
    differing = {}
    for key, wanted in job.trainer_values.items():
        pinned = earlier[key].value if key in earlier else job.written(key)
        if (
            _is_comparable(pinned)
            and pinned != wanted.value
            and not (key == WARMUP and _may_warm_up(wanted, pinned))
        ):
            differing[key] = pinned
    if MICRO in differing or STEPS in differing:
        differing.pop(TOTAL, None)
    if _precision_clash(job):
        differing = {key: pinned for key, pinned in differing.items() if not key.endswith(".enabled")}
    for key, pinned in differing.items():
        yield _mismatch(job, key, pinned, earlier.get(key))
    if TOTAL not in job.trainer_values and not {MICRO, STEPS} & differing.keys():
        yield from _total_fits_no_world_size(job)


def _is_comparable(pinned: Any) -> bool:
    """A value of another type is reported by the config's own rules."""
    return is_number(pinned) or (isinstance(pinned, list) and all(map(is_number, pinned)))


def _may_warm_up(wanted: Derived, pinned: Any) -> bool:
    """Without a warm-up, earlier releases of Transformers expect 0 and later ones 1."""
    return wanted.parts[0].value == 0 and pinned in (0, 1)


def _mismatch(job: Job, key: str, pinned: Any, earlier: Derived | None) -> Finding:
    wanted = job.trainer_values[key]
    source = next((part.given for part in earlier.parts if part.given), None) if earlier else None
    source = source or key_in(job.config, *key.split("."))
    parts = list(wanted.parts)
    if isinstance(pinned, list) and isinstance(wanted.value, list) and pinned[:1] == wanted.value[:1]:
        parts.reverse()  # the second beta is the one that differs
    if key == TOTAL:
        factors = " x ".join(str(part.value) for part in parts)
        gives = f"batch size x accumulation x ranks = {factors} = {wanted.value}"
    elif key == "optimizer.params.betas":
        gives = f"adam_beta1 and adam_beta2 as {show(wanted.value)}"
    elif parts[0].given:
        gives = f"{parts[0].given.name} as {show(parts[0].given.value if key == WARMUP else wanted.value)}"
    else:
        gives = f"no {spelled(job, TRAINER_ARGUMENTS[key])}, which means {show(wanted.value)}"
    name = source.name if source else key
    help = f'set {name} to "auto", or give both the same value'
    if earlier and key.endswith(".enabled"):
        pinned, help = source.value if source else pinned, f"pass {spelled(job, key[:4])} to the script too"
    elif source is None:
        name, help = f"the absent {key}", f'add "{key}": "auto" to the config'
    message = f"{name} is {show(pinned)}, and the launch gives {gives}"
    finding = refusal(job, parts, message, help, REFUSED, (source, "pinned here"))
    if source and not any(part.given for part in parts):
        start = (replace(source, place=job.launch.place), "launched here")
        finding = finding_at(finding.severity, source, finding.message, help, REFUSED, start)
    return replace(finding, explains=(MICRO, STEPS, TOTAL) if key in (MICRO, STEPS, TOTAL) else (key,))


def _total_fits_no_world_size(job: Job) -> LaunchReports:
    micro, steps, total = job.trainer["per_device_train_batch_size"], job.trainer[STEPS], job.written(TOTAL)
    help = f'set {TOTAL} and {STEPS} to "auto"'
    if is_number(total) and micro.value and steps.value and total % (micro.value * steps.value):
        message = f"{TOTAL} is {total}, which is no multiple of the launch's {micro.value} x {steps.value}"
    elif is_auto(total) and job.written(STEPS) is ABSENT and job.written(MICRO) and (steps.value or 1) > 1:
        if job.pins_before("transformers", "4.30"):
            return  # only Accelerate takes the absent key for 1
        micro, message = Value(), f"{TOTAL} is filled for {steps.value} steps, and the absent {STEPS} is 1"
    else:
        return
    finding = refusal(job, (micro, steps), message, help, REFUSED, (key_in(job.config, TOTAL), "set here"))
    yield replace(finding, explains=(TOTAL,))


def _precision_clash(job: Job) -> tuple[Value, str] | None:
    """The precision that the launch asks for, and the other one, if the config switches that on."""
    if job.frontends == LIGHTNING:
        asked = filling.lightning_precision(job)
    else:
        asked = filling.mixed_precision(job) if job.frontends <= HUGGING_FACE else Value()
    other = {"fp16": "bf16", "bf16": "fp16"}.get(asked.value)
    if other is None or job.written(f"{other}.enabled") is not True:
        return None
    return None if job.frontends == LIGHTNING and job.written(asked.value) is not ABSENT else (asked, other)


@launch_rule(
    "error",
    trainer_script("--bf16") | trainer_config(fp16={"enabled": True}),
    trainer_config(fp16={"enabled": "auto"}, bf16={"enabled": "auto"}),
)
def precision_mismatch(job: Job) -> LaunchReports:
    """The launch asks for one 16-bit precision, and the config switches the other on.

    It may be the Trainer's `--bf16` or `--fp16`, Accelerate's `mixed_precision`, or Lightning's `precision`.
    What is said of Lightning rests on its source, and is not tested by running it.
    """
    if clash := _precision_clash(job):
        asked, other = clash
        message = f"the launch asks for {asked.value}, and the config enables {other}"
        help = f"delete the {other} block, or ask for {other}"
        also = (key_in(job.config, other, "enabled"), "enabled here")
        finding = refusal(job, (asked,), message, help, "the run fails at its start", also)
        yield replace(finding, explains=tuple(f"{name}.enabled" for name in PRECISIONS))


_WARMUP_ONLY = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}


@launch_rule(
    "warning",
    trainer_script("--lr_scheduler_type cosine --warmup_steps 1") | trainer_config(scheduler=_WARMUP_ONLY),
    trainer_config(),
)
def argument_overridden(job: Job) -> LaunchReports:
    """The launch asks for a schedule, an optimizer or a setting, and the config's own is used instead.

    The config's `scheduler` and `optimizer` replace the Trainer's. A value in the config replaces the flag of
    `accelerate launch` for it, and Lightning's `gradient_clip_val`. What is said of Lightning rests on its
    source.
    """
    asked: list[tuple[Value, str]] = []
    if job.is_trainer:
        schedule, optim = job.trainer["lr_scheduler_type"], job.trainer["optim"]
        kind = job.written("scheduler.type")
        if isinstance(kind, str) and schedule.value and not _is_same_schedule(kind, schedule.value):
            asked.append((schedule, "scheduler.type"))
        kind = job.written("optimizer.type")
        if isinstance(kind, str) and optim.value and not _is_same_optimizer(kind, optim.value):
            asked.append((optim, "optimizer.type"))
    if job.launch.launcher == "accelerate":
        asked += [(job.option(name, convert), key) for key, (name, convert, _) in ACCELERATE_OPTIONS.items()]
    if job.frontends == LIGHTNING:
        asked.append((job.argument("trainer.gradient_clip_val", lambda value: value), "gradient_clipping"))
    for value, key in asked:
        used = key_in(job.launch.config, *key.split("."))
        if value.given and value.is_known and used and used.value not in ("auto", UNKNOWN, value.value):
            message = (
                f"{value.given.name} is {show(value.value)}, and the config's {key} is {show(used.value)}"
            )
            help = (
                f"delete {key.removesuffix('.type')} from the config, or {value.given.name} from the launch"
            )
            finding = warning(value.given, message, help, "it has no effect", (used, "this is used"))
            yield replace(finding, cause=(used.place.document.name, used.place.span, message))


def _is_same_schedule(kind: str, name: str) -> bool:
    return _SAME_SCHEDULES.get(kind, "?").startswith(name)


def _is_same_optimizer(kind: str, name: str) -> bool:
    if name.endswith("bit") or name.startswith("paged_"):
        return False
    return kind.lower() in name.lower() or ("adam" in kind.lower() and name.startswith("adamw"))


_ACCELERATE_FILE = "distributed_type: DEEPSPEED\nnum_processes: 1\ndeepspeed_config:\n  %s\n"


@launch_rule(
    "error",
    trainer_script(launcher="accelerate launch --config_file accelerate.yaml")
    | {"accelerate.yaml": _ACCELERATE_FILE % "zero_stage: 2"}
    | trainer_config(),
    {"accelerate.yaml": _ACCELERATE_FILE % "zero3_init_flag: false"},
)
def config_given_twice(job: Job) -> LaunchReports:
    """The launch names a DeepSpeed config, and its Accelerate file also sets what belongs in that config."""
    launch = job.launch
    kind = key_in(launch.accelerate, "distributed_type")
    named = launch.arguments.given.get("deepspeed") if job.is_trainer else None
    named = named or launch.launcher_flags.given.get("deepspeed_config_file")
    if not (named and named.value and kind and kind.value == "DEEPSPEED") or _skips_accelerate_block(job):
        return
    if key_in(launch.accelerate, BLOCK, "deepspeed_config_file"):
        return  # accelerate-conflict reports it
    keys = [key_in(launch.accelerate, BLOCK, name) for name in INLINE_KEYS]
    if "mixed_precision" not in launch.launcher_flags.given:
        precision = key_in(launch.accelerate, "mixed_precision")
        keys.append(precision if precision and precision.value is not None else None)
    if given := [key for key in keys if key]:
        names = ", ".join(key.name.removeprefix(f"{BLOCK}.") for key in given)
        message = f"{named.name} cannot be given beside the Accelerate file's {names}"
        help = f"delete those from the Accelerate file, or launch without {named.name}"
        yield error(named, message, help, "Accelerate raises when the script starts", (given[0], "set here"))


@launch_rule(
    "error",
    {"launch.sh": trainer_script()["launch.sh"].replace("ds.json", "accelerate.yaml")}
    | {"accelerate.yaml": _ACCELERATE_FILE % "zero_stage: 2"}
    | trainer_config(),
    trainer_script(),
)
def accelerate_file_as_config(job: Job) -> LaunchReports:
    """The Trainer's `deepspeed` argument names an Accelerate file, and takes only a DeepSpeed config."""
    if given := job.launch.accelerate_as_config:
        message = f"{given.name} takes a DeepSpeed config, and this is an Accelerate file"
        help = f"give it to accelerate launch --config_file, and delete {given.name}"
        yield error(given, message, help, REFUSED)


def _skips_accelerate_block(job: Job) -> bool:
    return not job.launch.launcher_flags.given.keys().isdisjoint(("multi_gpu", "use_fsdp", "cpu"))


_TOWERS = {
    "model_type": "encoder-decoder",
    "encoder": {"model_type": "bert"},
    "decoder": {"model_type": "bert"},
}


@launch_rule(
    "error",
    trainer_script("--model_name_or_path ./model")
    | trainer_config(zero_optimization={"stage": 2, "reduce_bucket_size": "auto"})
    | {"model/config.json": as_json(_TOWERS)},
    trainer_config(zero_optimization={"stage": 2, "reduce_bucket_size": 589824}),
)
def auto_without_hidden_size(job: Job) -> LaunchReports:
    """A bucket size is "auto", and the model has no `hidden_size` to work it out from.

    That holds for models made of several others, such as `encoder-decoder` and `t5gemma`, and for some models
    of images and sound. The rule reads the `config.json` of a local model.
    """
    kind = key_in(job.launch.model, "model_type")
    if not (kind and job.frontends <= HUGGING_FACE and kind.value in WITHOUT_HIDDEN_SIZE):
        return
    if any(
        key_in(job.launch.model, name) for name in ("hidden_size", "hidden_sizes", "text_config", "auto_map")
    ):
        return
    script = job.launch.script
    if job.launch.framework == "swift" or (script and "hidden_size" in script.source):
        return  # they set it on the model's config
    for name in FILLED_FROM_THE_MODEL:
        key = key_in(job.config, "zero_optimization", name)
        if key and is_auto(key.value):
            message = f'{name} is "auto", and a model of type {kind.value} has no hidden_size'
            label = "the run fails once the model is loaded"
            yield error(key, message, "write a number", label, (kind, "the model"))


@launch_rule(
    "error",
    trainer_script("--model_name_or_path ./model")
    | trainer_config(zero_optimization=ZERO_3 | {"stage3_prefetch_bucket_size": "auto"})
    | {"model/config.json": as_json({"model_type": "llama", "hidden_size": 4096})}
    | {"requirements.txt": "deepspeed==0.16.9\ntransformers==4.44.2\n"},
    {"requirements.txt": "deepspeed==0.16.9\ntransformers==4.45.0\n"},
)
def fractional_bucket_size(job: Job) -> LaunchReports:
    """Transformers before 4.45 fills `stage3_prefetch_bucket_size` with a fraction, which DeepSpeed refuses.

    It writes 0.9 x hidden_size x hidden_size, and DeepSpeed 0.15 and later want a whole number. The rule
    needs both to be pinned in the project's requirements. It is a warning where the model is not at hand.
    What is said of Transformers rests on the source of those releases.
    """
    key = key_in(job.config, "zero_optimization", "stage3_prefetch_bucket_size")
    if not (job.is_trainer and key and is_auto(key.value) and job.stage.value == 3):
        return
    if job.pins_before("transformers", "4.45") and job.pins_since("deepspeed", "0.15"):
        width = key_in(job.launch.model, "hidden_size")
        size = as_int(width.value) if width else None
        if not size or size > 2**31 or not (0.9 * size * size).is_integer():
            message = f'Transformers {job.pinned("transformers")} fills this "auto" with a fraction'
            help = "write a whole number, or upgrade Transformers to 4.45"
            label = "DeepSpeed refuses the config" + ("" if size else ", unless 10 divides hidden_size")
            yield (error if size else warning)(key, message, help, label, (width, "0.9 x this, squared"))
