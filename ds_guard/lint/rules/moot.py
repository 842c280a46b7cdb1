"""Drops or lowers the findings in a config that the project's launches or its own code make moot."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ds_guard.config.document import KeyPath
from ds_guard.config.raw_values import BATCH_KEYS
from ds_guard.config.values import ABSENT, UNKNOWN
from ds_guard.knowledge.frontends import AUTO, HUGGING_FACE, PLAIN, TRANSFORMERS
from ds_guard.lint.derived.purpose import is_named_for_inference, names_a_setting_of_training
from ds_guard.lint.finding import Finding, Severity
from ds_guard.lint.key_search import guess
from ds_guard.lint.options import LintOptions
from ds_guard.lint.run import Run

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode

_BATCH_PATHS: list[KeyPath] = [(key,) for key in BATCH_KEYS]
_LOSS_SCALING_RULES = ("initial-scale-power", "static-loss-scale", "hysteresis")
_ONLY_FOR_TRAINING = ("zero3-save", "trainer-argument-ignored")
_OF_TRAINING = (
    *_ONLY_FOR_TRAINING,
    *_LOSS_SCALING_RULES,
    "upstream-bug",
    "overflow-check",
    "offload-needs-cpu-optimizer",
)
_TRAINING_KEYS = ("optimizer", "scheduler", "gradient_accumulation_steps", "gradient_clipping")
_REPLACED_BY = {"optimizer": "optimizer", "scheduler": "lr_scheduler"}
_GATHER_KEYS = ("gather_16bit_weights_on_model_save", "zero3_save_16bit_model")
_WHOLE_STATE_DICT = "_zero3_consolidated_16bit_state_dict"
_READS_SHARDS = ("load_state_dict_from_zero_checkpoint", "get_fp32_state_dict_from_zero_checkpoint")
_OWN_GATHERING = ("GatheredParameters", "zero_to_fp32", _WHOLE_STATE_DICT)
# The calls that need whole weights from DeepSpeed. A Trainer always makes one, and Lightning never.
_GATHERING_CALLS = {
    "deepspeed": ("save_16bit_model", "save_fp16_model"),
    "accelerate": ("save_16bit_model", "get_state_dict", "save_model", "save_pretrained"),
}


def in_view_of(options: LintOptions, finding: Finding, run: Run) -> Finding | None:
    """Return the finding as it holds in this project, or None."""
    if _needs_fp16(finding, run) and _is_fp16_unused(options):
        return replace(finding, severity="advice", label="this matters as soon as fp16 is switched on")
    if (
        finding.severity == "warning"
        and (finding.rule in _OF_TRAINING or _is_about_gathering(finding))
        and _is_named_for_inference(run)
    ):
        return replace(finding, severity="advice", label="this matters only in training")
    if options.own_code is None or finding.severity == "advice":
        return finding
    return _in_view_of_code(options.own_code, finding, run)


def _needs_fp16(finding: Finding, run: Run) -> bool:
    """Return whether it is a warning about loss scaling, in a config that leaves fp16 to the launch."""
    is_about_scaling = finding.severity == "warning" and finding.rule in _LOSS_SCALING_RULES
    return is_about_scaling and run.value("fp16.enabled") is UNKNOWN


def _is_fp16_unused(options: LintOptions) -> bool:
    code = options.own_code
    if options.asks_for_fp16 is None:
        return code is not None and bool(code.frontends) and not code.gives_keyword("fp16")
    return not options.asks_for_fp16


def _is_named_for_inference(run: Run) -> bool:
    """The file's name raises the doubt, and a config that has no optimizer bears it out.

    In `initialize` it is known whether the run trains.
    """
    return run.caller is None and is_named_for_inference(run.document.name) and "optimizer" not in run.data


def _in_view_of_code(code: OwnCode, finding: Finding, run: Run) -> Finding | None:
    if _is_for_another_frontend(code, finding, run) or _is_provided_for(code, finding, run):
        return None
    if finding.severity == "warning" and code.frontends and _rests_on_an_assumption(code, finding, run):
        return replace(finding, severity="advice")
    if any(code.sets(path) for path in _values_at_fault(finding)):
        # Only a launch shows that this code gets this file. A value that is left open shows it too.
        is_left_open = finding.path is not None and run.written(finding.path) in (ABSENT, "auto")
        is_moot = code.is_launched or is_left_open or finding.severity == "warning"
        return _lowered(finding, "advice" if is_moot else "warning", "the project's code sets it")
    parameter = _REPLACED_BY.get(str(finding.path[0])) if finding.path else None
    if parameter and finding.phase != "config":
        unless = f"the script passes its own {parameter}"
        if code.passes(parameter):
            return _lowered(finding, "advice", unless)
        if code.passes("**"):
            return _lowered(finding, "warning" if finding.severity == "error" else "advice", unless)
    return finding


def _rests_on_an_assumption(code: OwnCode, finding: Finding, run: Run) -> bool:
    """Return whether a warning needs the code to do something that it is not seen to do."""
    if finding.rule in _ONLY_FOR_TRAINING and not code.is_launched and _may_be_for_inference(run):
        return True
    if finding.rule == "unknown-key" and finding.key == "gradient_checkpointing":
        return code.uses("gradient_checkpointing_enable") or code.gives_keyword("gradient_checkpointing")
    if finding.rule == "unknown-key":
        return finding.fix is None and not _may_change_training(finding, run)
    if finding.rule == "activation-checkpointing" and finding.only == TRANSFORMERS:
        return not code.is_launched or code.uses("gradient_checkpointing_enable")
    if finding.rule == "activation-checkpointing":
        return not code.uses_from("deepspeed", "checkpointing")
    if finding.rule == "deprecated-key":
        return not _old_name_is_overlooked(code, finding, run)
    if _is_about_gathering(finding):
        if code.is_launched and code.uses(_WHOLE_STATE_DICT):
            return True  # it gathers the whole model, whatever the setting says
        # The project's Trainer says nothing of a config that no launch names, and that has no "auto".
        is_unclaimed = not code.is_launched and finding.rule == "zero3-save" and not run.is_for_hugging_face
        if any(map(code.uses, _READS_SHARDS)) or (is_unclaimed and "deepspeed" not in code.frontends):
            return True
        if code.uses("zero3_save_16bit_model") or code.mentions(
            "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"
        ):
            return True  # it looks at the setting, to save in another way
        # Any other trainer than Transformers' saves as its script says, which may gather the weights itself.
        return "transformers" not in _frontends(code, run) and any(map(code.uses, _OWN_GATHERING))
    return False


def _may_change_training(finding: Finding, run: Run) -> bool:
    """Return whether an ignored key stands for one of DeepSpeed's, or is named for a setting of training."""
    stray = next((stray for stray in run.strays if stray.path == finding.path), None)
    if stray is None:
        return True
    meant = [path for path in guess(run, stray).paths if run.written(path) is ABSENT]
    return bool(meant or names_a_setting_of_training(str(stray.path[-1])))


def _may_be_for_inference(run: Run) -> bool:
    """Stage 3 also shards a model that only predicts. Such a config has no key of training."""
    return run.stage == 3 and run.is_for_hugging_face and run.data.keys().isdisjoint(_TRAINING_KEYS)


def _old_name_is_overlooked(code: OwnCode, finding: Finding, run: Run) -> bool:
    """DeepSpeed reads an old name. Transformers and Accelerate look only for the new one."""
    if "offload" in str(finding.key) and "optimizer" in run.data:
        return False  # Accelerate looks for offload only to replace an optimizer that the script built
    is_shadowed = finding.key == "bfloat16" and "bf16" in run.data
    frontends = _frontends(code, run)
    return (
        is_shadowed
        or frontends <= HUGGING_FACE
        or (run.is_for_hugging_face and bool(frontends & HUGGING_FACE))
    )


def _is_about_gathering(finding: Finding) -> bool:
    return finding.rule in ("zero3-save", "accelerate-effect") and str(finding.key).endswith(_GATHER_KEYS)


def _lowered(finding: Finding, severity: Severity, unless: str) -> Finding:
    """The run may work as it is, so a fix is no longer safe."""
    fix = replace(finding.fix, safe=False) if finding.fix else None
    return replace(finding, severity=severity, message=f"{finding.message}, unless {unless}", fix=fix)


def _frontends(code: OwnCode, run: Run) -> frozenset[str]:
    """Return those that the run allows and the code uses. Lightning counts where nothing is known."""
    if len(run.frontends) == 1:
        return run.frontends
    return (code.frontends if run.frontends == AUTO else run.frontends & code.frontends) or run.frontends


def _is_for_another_frontend(code: OwnCode, finding: Finding, run: Run) -> bool:
    return not finding.only >= run.frontends and finding.only.isdisjoint(_frontends(code, run))


def _is_provided_for(code: OwnCode, finding: Finding, run: Run) -> bool:
    path = finding.path
    if not path:
        return False
    if finding.places[0].on_key and code.removes(path):
        return True
    # Somewhere in a project, a real key's name is read from the block where it belongs.
    if finding.rule == "unknown-key" or (finding.rule == "misplaced-key" and code.is_launched):
        return finding.severity == "warning" and code.reads(path)
    if finding.rule == "batch-size" and path[0] not in run.data:
        # The file may be one part of a config that the code puts together.
        return "lightning" in _frontends(code, run) or (
            "deepspeed" in _frontends(code, run) and any(map(code.merges_with, BATCH_KEYS[:2]))
        )
    if finding.rule == "optimizer-type" and str(run.optimizer_type).startswith("sat."):
        return code.uses_from("sat", "training_main")  # SwissArmyTransformer imports that class itself
    if finding.rule == "offload-needs-cpu-optimizer":
        return code.uses("DeepSpeedCPUAdam") or code.uses("DeepSpeedCPULion")
    return (
        finding.severity == "warning" and _is_about_gathering(finding) and _saves_only_checkpoints(code, run)
    )


def _saves_only_checkpoints(code: OwnCode, run: Run) -> bool:
    frontends = _frontends(code, run)
    if "deepspeed" in frontends and not run.is_for_hugging_face:
        frontends = PLAIN  # of a project's several front ends, this is the one for a config without "auto"
    if frontends.isdisjoint(code.frontends) or "transformers" in frontends:
        return False
    return not any(code.uses(call) for name in frontends for call in _GATHERING_CALLS.get(name, ()))


def _values_at_fault(finding: Finding) -> list[KeyPath]:
    """A key that is wrong by its name stays wrong under any value."""
    if not finding.path:
        return []
    own = [] if finding.places[0].on_key else [finding.path]
    paths = own + [place.path for place in finding.places if place.path]
    return paths + _BATCH_PATHS if finding.path in _BATCH_PATHS else paths
