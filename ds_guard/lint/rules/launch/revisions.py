"""What a launch changes about the findings in its config and its Accelerate file."""

from __future__ import annotations

from dataclasses import replace

from ds_guard.knowledge.frontends import HUGGING_FACE, TRAINER_ARGUMENTS, TRANSFORMERS
from ds_guard.lint.derived import tuning
from ds_guard.lint.filling import STEPS
from ds_guard.lint.finding import Finding
from ds_guard.lint.job import Job
from ds_guard.lint.reviews.saving import trainer_gathers_adapters
from ds_guard.lint.rule import revises
from ds_guard.lint.rules.accelerate_file import SAVES_WHOLE
from ds_guard.lint.rules.launch.report import locations


@revises("built", "upstream-bug")
def _holds_for_any_config(job: Job, finding: Finding) -> Finding:
    return finding


@revises("accelerate", "missing-config-file", "upstream-bug")
def _known_better_from_the_launch(job: Job, finding: Finding) -> None:
    """The launch knows better than the file alone where the config is, and what its values are."""


@revises("accelerate", "accelerate-effect")
def _unless_the_launch_asks_for_deepspeed(job: Job, finding: Finding) -> Finding | None:
    if finding.path == SAVES_WHOLE:
        return _if_it_needs_whole_weights(job, finding)
    asks = "use_deepspeed" in job.launch.launcher_flags.given or job.variable("ACCELERATE_USE_DEEPSPEED")
    return None if asks and finding.key == "deepspeed_config" else finding


def _if_it_needs_whole_weights(job: Job, finding: Finding) -> Finding:
    """Lower the warning for a launch that saves an adapter or nothing."""
    saves_an_adapter = job.is_trainer and trainer_gathers_adapters(job.run) and tuning.surely_uses_lora(job)
    is_moot = saves_an_adapter or _saves_nothing(job)
    return replace(finding, severity="advice") if is_moot else finding


def _saves_nothing(job: Job) -> bool:
    script = job.launch.script
    if not (job.is_trainer and script and script.frontends) or job.trainer["save_strategy"].value != "no":
        return False
    if "push_to_hub" in job.launch.arguments.given:
        return False
    return not any(map(script.code.mentions, ("save", "push_to_hub", "state_dict")))


@revises("config", "offload-needs-cpu-optimizer")
def _unless_the_script_has_one(job: Job, finding: Finding) -> Finding | None:
    imports = job.launch.script.imports if job.launch.script else ()
    return None if any(".DeepSpeedCPU" in name for name in imports) else _if_the_code_is_known(job, finding)


@revises("config", "deprecated-key")
def _unless_the_trainer_adds_the_new_name(job: Job, finding: Finding) -> Finding:
    if finding.key == "bfloat16" and job.is_trainer and job.trainer["bf16"].value is True:
        return replace(finding, severity="advice")
    return _if_the_code_is_known(job, finding)


def _if_the_code_is_known(job: Job, finding: Finding) -> Finding:
    """Lower a warning that depends on what the script does, if neither it nor its front end shows that."""
    script = job.launch.script
    is_known = job.frontends <= HUGGING_FACE or (script and script.frontends)
    return finding if is_known or finding.severity == "error" else replace(finding, severity="advice")


@revises("config", "parallel-size")
def _unless_the_launch_forms_groups(job: Job, finding: Finding) -> Finding | None:
    return finding if job.run.world_size in (None, job.world_size.value) else None


@revises("config", "trainer-argument-ignored")
def _if_the_argument_differs(job: Job, finding: Finding) -> Finding | None:
    key = finding.key or ""
    wanted = job.trainer_values.get(key) if job.is_trainer else None
    if tuning.only_evaluates(job):
        return None
    if wanted is None:
        is_asked_for = TRAINER_ARGUMENTS[key] in job.launch.arguments.given
        return (
            finding
            if is_asked_for or (key != STEPS and not job.run.value(key))
            else replace(finding, severity="advice")
        )
    if wanted.value == (job.run.value(key) or (1 if key == STEPS else 0)):
        return None
    flags = locations(*((part.given, "with this") for part in wanted.parts))
    return replace(finding, places=(*finding.places, *flags))


@revises("config", "activation-checkpointing")
def _unless_the_launch_checkpoints(job: Job, finding: Finding) -> Finding:
    is_moot = finding.only == TRANSFORMERS and tuning.gradient_checkpointing(job).value is True
    return replace(finding, severity="advice") if is_moot else finding


@revises("config", "zero3-save")
def _if_it_trains(job: Job, finding: Finding) -> Finding | None:
    finding = _if_it_needs_whole_weights(job, finding)
    return None if job.is_trainer and tuning.only_evaluates(job) else _if_the_code_is_known(job, finding)
