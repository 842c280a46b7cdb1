"""The file that `accelerate launch --config_file` takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ds_guard.config.conversion import one_of
from ds_guard.config.document import KeyPath
from ds_guard.config.placeholders import has_placeholder
from ds_guard.config.values import INVALID, as_bool, as_float, as_int, show, show_path
from ds_guard.knowledge.frontends import ACCELERATE
from ds_guard.launch import accelerate_file as accelerate
from ds_guard.lint.derived.built import built_by_accelerate
from ds_guard.lint.derived.purpose import names_a_setting_of_training
from ds_guard.lint.finding import Finding, Fix, Location, RemoveKey, Severity
from ds_guard.lint.key_search import happens_anyway, key_at
from ds_guard.lint.options import LintOptions
from ds_guard.lint.review import Review, apply_reviews
from ds_guard.lint.reviews import saving, training, usage
from ds_guard.lint.rule import Check, Reports, advice, error, move, remove, rule, set_to, warning
from ds_guard.lint.rules.zero_effect import ZERO, stages_using
from ds_guard.lint.run import Run
from ds_guard.lint.spelling import nearest

BLOCK = "deepspeed_config"
TOP_LEVEL_KEYS = (
    *("compute_environment", "distributed_type", "mixed_precision", "use_cpu", "debug", "num_processes"),
    *("machine_rank", "num_machines", "gpu_ids", "main_process_ip", "main_process_port", "rdzv_backend"),
    *("same_network", "main_training_function", "enable_cpu_affinity", "fp8_config", "deepspeed_config"),
    *("fsdp_config", "parallelism_config", "megatron_lm_config", "mpirun_config", "downcast_bf16"),
    *("tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo", "command_file", "commands", "tpu_vm"),
    *("tpu_env", "dynamo_config", "dynamo_backend", "fp16"),
)
# Accelerate builds a DeepSpeed config from these, and refuses them beside a file of your own.
INLINE_KEYS = (
    *("zero_stage", "gradient_accumulation_steps", "gradient_clipping", "zero3_save_16bit_model"),
    *("offload_optimizer_device", "offload_param_device"),
    *("offload_optimizer_nvme_path", "offload_param_nvme_path"),
)
BLOCK_KEYS = (
    *INLINE_KEYS,
    *("deepspeed_config_file", "zero3_init_flag", "deepspeed_hostfile", "deepspeed_multinode_launcher"),
    *("deepspeed_exclusion_filter", "deepspeed_inclusion_filter", "deepspeed_moe_layer_cls_names"),
)
_DISTRIBUTED_TYPES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA", "NO")
_DELETE = "delete it"
# The batch sizes come from the data loader.
_SET_BY_ACCELERATE = (
    "zero_allow_untested_optimizer",
    "steps_per_print",
    "train_micro_batch_size_per_gpu",
    "train_batch_size",
)
_TO_A_CONFIG = "put %s in a DeepSpeed config, and name that in deepspeed_config_file"
SAVES_WHOLE = (BLOCK, "zero3_save_16bit_model")
_REFUSED = "accelerate launch fails"
_FILE = "distributed_type: DEEPSPEED\nnum_processes: 2\n%sdeepspeed_config:\n  %s\n"
_STAGE_2 = _FILE % ("", "zero_stage: 2")


def _launch_rule(
    severity: Severity, failing: str, passing: str, *reviews: Review
) -> Callable[[Check], Check]:
    options = LintOptions(frontend="accelerate")
    return rule(severity, failing, passing, subject="accelerate", options=options, reviews=reviews)


def _is_local(run: Run) -> bool:
    return bool(run.data.get("compute_environment") != "AMAZON_SAGEMAKER")


@_launch_rule("error", _FILE % ("mixed_precison: bf16\n", "zero_stage: 2"), _STAGE_2)
def accelerate_key(run: Run) -> Reports:
    """An unknown, misplaced or missing key in an Accelerate file.

    Accelerate refuses unknown keys at the top level, and ignores those under `deepspeed_config`. There, the
    keys of DeepSpeed's own share a warning, and are advice if they ask for what happens anyway. A key that
    neither knows is advice too, unless it is a slip for one that would take effect, or names something that a
    DeepSpeed config can set.
    """
    if not _is_local(run):
        return
    if "distributed_type" not in run.data:
        help = "add distributed_type: DEEPSPEED"
        yield error("config", ("distributed_type",), "distributed_type is required", help, label=_REFUSED)
    for name in run.data:
        if name not in TOP_LEVEL_KEYS:
            meant, fix = _meant((name,), TOP_LEVEL_KEYS)
            help = meant or _DELETE
            if name in BLOCK_KEYS:
                help, fix = f"move it under {BLOCK}", move((name,), (BLOCK, name))
            yield error(
                "config", (name,), f"unknown key {show(name)}", help, on_key=True, fix=fix, label=_REFUSED
            )
    yield from _ignored_keys(run)


def _ignored_keys(run: Run) -> Reports:
    """Report each slip in the block, and in one finding the keys that belong in a DeepSpeed config."""
    label, misplaced = "Accelerate silently ignores it", list[KeyPath]()
    for name, value in accelerate.deepspeed_block(run.document).items():
        # The block's keys become arguments of the launcher, so the top level's work here too.
        if name in BLOCK_KEYS or name in TOP_LEVEL_KEYS:
            continue
        path, message = (BLOCK, name), f"unknown key {show(name)} in {BLOCK}"
        meant, fix = _meant(path, BLOCK_KEYS, safe=False)
        own = next((home for home in ((name,), (ZERO, name)) if key_at(run, home)), None)
        if value is None and str(name).endswith(".json"):
            yield warning(path, message, f"write deepspeed_config_file: {name}", on_key=True, label=label)
        elif not own:
            asks_for_more = names_a_setting_of_training(str(name)) and value not in (None, 0, 1)
            report = warning if (_would_take_effect(run, name, value) if meant else asks_for_more) else advice
            yield report(path, message, meant or _DELETE, on_key=True, fix=fix, label=label)
        elif accelerate.named_file(run.document) is None and _is_set_anyway(run, own, value):
            yield advice(path, message, _TO_A_CONFIG % "it", on_key=True, label=label)
        else:
            misplaced.append(path)
    if misplaced:
        first, *others = misplaced
        message = f"unknown key {show(first[-1])} in {BLOCK}" + (
            f", and {len(others)} more" if others else ""
        )
        finding = warning(
            first, message, _TO_A_CONFIG % ("them" if others else "it"), on_key=True, label=label
        )
        yield _with_keys(finding, others)


def _with_keys(finding: Finding, others: Sequence[KeyPath]) -> Finding:
    also = (Location(label="and this", path=path, on_key=True) for path in others)
    return replace(finding, places=(*finding.places, *also))


def _would_take_effect(run: Run, slip: Any, value: Any) -> bool:
    """Return whether the config that Accelerate builds would differ if a key were spelt right."""
    block = run.data[BLOCK]
    meant = next(iter(nearest(str(slip), INLINE_KEYS)), None)
    if meant not in ("offload_optimizer_device", "offload_param_device"):
        return True
    stage = built_by_accelerate(block, run.release).stage
    return str(value).lower() != "none" and (meant == "offload_optimizer_device" or stage not in (0, 1, 2))


def _is_set_anyway(run: Run, home: KeyPath, value: Any) -> bool:
    """Return whether a key of DeepSpeed's would change nothing in the config that Accelerate builds."""
    settings = {"mixed_precision": run.data.get("mixed_precision"), **run.data[BLOCK]}
    key, name = key_at(run, home), home[-1]
    if key is None or value == "auto" or name in _SET_BY_ACCELERATE:
        return True
    if home == (ZERO,) and isinstance(value, dict):
        return all(_is_set_anyway(run, (ZERO, inner), member) for inner, member in value.items())
    built = built_by_accelerate(settings, run.release)
    if built.stage not in (stages_using(key) or [built.stage]):
        return True
    if name in ("offload_optimizer", "offload_param") and isinstance(value, dict):
        return bool(value.get("device") == (settings.get(f"{name}_device") or "none"))
    if name in ("bf16", "fp16") and isinstance(value, dict):
        return bool(value.get("enabled") in ("auto", settings["mixed_precision"] == name))
    usual = {"overlap_comm": built.stage == 3, "data_parallel_size": run.data.get("num_processes")}
    return bool(value == usual[name]) if name in usual else happens_anyway(built, value, [home])


def _meant(path: KeyPath, names: Sequence[str], *, safe: bool = True) -> tuple[str | None, Fix | None]:
    """Return the hint and the fix for a key that is a slip for one of these names."""
    close = nearest(str(path[-1]), names)
    if not close:
        longer = [name for name in names if name.startswith(str(path[-1]))]
        return f"did you mean {show(longer[0])}?" if len(longer) == 1 else None, None
    fix = move(path, (*path[:-1], close[0]), safe=safe) if len(close) == 1 else None
    return f"did you mean {show(close[0])}?", fix


@_launch_rule(
    "error",
    _FILE % ("mixed_precision: no\n", "zero_stage: 2"),
    _FILE % ("mixed_precision: 'no'\n", "zero_stage: 2"),
    training.is_for_the_trainer,
)
def accelerate_value(run: Run) -> Reports:
    """A value in an Accelerate file that the launch fails on. YAML reads an unquoted `no` as false."""
    if not _is_local(run):
        return
    kind = run.data.get("distributed_type", "NO")
    if isinstance(kind, str) and kind not in _DISTRIBUTED_TYPES and not kind.startswith("MULTI_"):
        close = nearest(kind, _DISTRIBUTED_TYPES)
        fix = set_to(("distributed_type",), close[0]) if close else None
        message = f"distributed_type cannot be {show(kind)}"
        yield error("config", ("distributed_type",), message, "use DEEPSPEED", fix=fix, label=_REFUSED)
    if not isinstance(run.data.get(BLOCK) or {}, dict):
        help = "to name a file, put deepspeed_config_file: PATH under it"
        yield error("config", (BLOCK,), f"{BLOCK} must be a mapping", help, label=_REFUSED)
    precision = run.data.get("mixed_precision")
    if precision is not None and str(precision).lower() not in ("no", "fp16", "bf16", "fp8"):
        fix = set_to(("mixed_precision",), "no") if precision is False else None
        message, help = (
            f"mixed_precision cannot be {show(precision)}",
            "use 'no' in quotes, bf16, fp16 or fp8",
        )
        yield error("config", ("mixed_precision",), message, help, fix=fix, label=_REFUSED)
    for name, value in accelerate.deepspeed_block(run.document).items():
        if value is not None and (wanted := _wanted_instead(name, str(value))):
            message = f"{name} cannot be {show(value)}"
            yield error("initialize", (BLOCK, name), message, f"use {wanted}", label=_REFUSED)
        elif (name, value) == ("gradient_accumulation_steps", "auto"):
            message, label = f'{name} can be "auto" only for the Trainer', "Accelerator() fails on it"
            yield error("initialize", (BLOCK, name), message, "use a number", only=ACCELERATE, label=label)


def _wanted_instead(name: Any, text: str) -> str | None:
    """Accelerate hands these values on as text, in environment variables."""
    devices = ("none", "cpu", "nvme")
    match name:
        case "zero_stage" if text not in ("0", "1", "2", "3"):
            return "0, 1, 2 or 3"
        case "offload_optimizer_device" | "offload_param_device" if text.lower() not in devices:
            return one_of(devices)
        case "gradient_accumulation_steps" if text != "auto" and not (text.isdigit() and as_int(text)):
            return 'a positive whole number, or "auto"'
        case "gradient_clipping" if text.lower() != "auto" and as_float(text) is INVALID:
            return 'a number, or "auto"'
        case "zero3_init_flag" if as_bool(text) is INVALID:
            return "true or false"
    return None


@_launch_rule(
    "error",
    _FILE % ("", "deepspeed_config_file: ds.json\n  zero_stage: 2"),
    _FILE % ("", "deepspeed_config_file: ds.json"),
)
def accelerate_conflict(run: Run) -> Reports:
    """An Accelerate file names a DeepSpeed config, and also sets what belongs in that config."""
    if accelerate.named_file(run.document) is None:
        return
    block = accelerate.deepspeed_block(run.document)
    paths: list[KeyPath] = [(BLOCK, name) for name in block if name in (*INLINE_KEYS, "mixed_precision")]
    if run.data.get("mixed_precision") is not None:
        paths.append(("mixed_precision",))
    if not paths:
        return
    first, *others = paths
    names = ", ".join(dict.fromkeys(str(path[-1]) for path in paths))
    them = "them" if others else "it"
    finding = error(
        "initialize",
        first,
        f"{names} cannot be set beside deepspeed_config_file",
        f"delete {them} here, and set {them} in the DeepSpeed config",
        on_key=True,
        also=(BLOCK, "deepspeed_config_file"),
        fix=Fix(tuple(map(RemoveKey, paths)), safe=False),
        label="Accelerate raises when the script starts",
    )
    yield _with_keys(finding, others)


@_launch_rule(
    "warning",
    _FILE % ("", "deepspeed_config_file: gone.json"),
    _FILE % ("", "deepspeed_config_file: ds.json"),
)
def missing_config_file(run: Run) -> Reports:
    """The `deepspeed_config_file` of an Accelerate file was not found, so it was not linted.

    Accelerate resolves the path from the directory of the launch. The linter tries the working directory,
    then the Accelerate file's directory and those above it. An absolute path is advice, since it may be
    another machine's, and so is one with a placeholder.
    """
    name = accelerate.named_file(run.document)
    if name is not None and accelerate.find_deepspeed_file(run.document) is None:
        help = "correct the path, or lint from the directory of the launch"
        label = "the launch fails unless it is there by then"
        report = advice if os.path.isabs(name) or has_placeholder(name) else warning
        yield report((BLOCK, "deepspeed_config_file"), f"cannot find {show_path(name)}", help, label=label)


def _review_saving(options: LintOptions, finding: Finding, run: Run) -> Finding | None:
    reviews = [
        usage.named_for_inference,
        saving.saves_only_checkpoints,
        saving.gathers_the_weights,
        saving.saves_an_adapter,
    ]
    return apply_reviews(reviews, options, finding, run) if finding.path == SAVES_WHOLE else finding


@_launch_rule("warning", _FILE % ("", "zero_stage: 2\n  offload_param_device: cpu"), _STAGE_2, _review_saving)
def accelerate_effect(run: Run) -> Reports:
    """A DeepSpeed setting in an Accelerate file that does not do what it says.

    Parameter offload beside a working optimizer offload is advice, as in a DeepSpeed config.
    """
    if run.data.get(BLOCK) and run.data.get("distributed_type", "DEEPSPEED") != "DEEPSPEED":
        message = f"{BLOCK} is ignored unless distributed_type is DEEPSPEED"
        # Beside the settings of another backend, the block is a leftover.
        yield (advice if run.data.get("fsdp_config") else warning)(
            (BLOCK,), message, "set distributed_type: DEEPSPEED", on_key=True, also=("distributed_type",)
        )
    block = accelerate.deepspeed_block(run.document)
    if not block or accelerate.named_file(run.document) is not None:
        return
    stage = as_int(block.get("zero_stage", 2))
    offloads = stage in (1, 2) and str(block.get("offload_optimizer_device")).lower() == "cpu"
    for what, first_stage in (("optimizer", 1), ("param", 3)):
        path = (BLOCK, f"offload_{what}_device")
        device = str(block.get(path[1])).lower()
        if device in ("cpu", "nvme") and stage in range(3 if device == "nvme" else first_stage):
            message = f"{path[1]}: {device} does not take effect at ZeRO stage {stage}"
            report = advice if offloads else warning
            yield report(path, message, "use zero_stage: 3, or delete the key", also=(BLOCK, "zero_stage"))
        elif device == "nvme" and not block.get(f"offload_{what}_nvme_path"):
            label = 'Accelerate swaps to a directory called "none"'
            yield warning(path, "NVMe offload has no path", f"add offload_{what}_nvme_path", label=label)
    if stage == 3 and str(block.get("zero3_save_16bit_model")).lower() != "true":
        message = "at ZeRO stage 3 without zero3_save_16bit_model, saving the model writes no whole weights"
        help = "set zero3_save_16bit_model: true, or rebuild the weights with zero_to_fp32.py"
        yield warning(SAVES_WHOLE, message, help)
    if stage in range(3) and block.get("zero3_init_flag") is True:
        path = (BLOCK, "zero3_init_flag")
        yield advice(path, f"zero3_init_flag does nothing at stage {stage}", "delete it", fix=remove(path))
