"""Reviews by what the project's training code provides itself: a batch size, an optimizer, checkpointing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_guard.config.raw_values import BATCH_KEYS
from ds_guard.knowledge.frontends import ACCELERATE, TRANSFORMERS
from ds_guard.knowledge.versions import Versions
from ds_guard.lint.derived.purpose import is_named_for_inference
from ds_guard.lint.finding import Finding
from ds_guard.lint.review import drops, frontends_in, lowers
from ds_guard.lint.run import Run

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode

_TRAINER_WITHOUT_AUTO = Versions.parse("<4.6.0")


@drops
def code_adds_a_batch_size(code: OwnCode, finding: Finding, run: Run) -> bool:
    """The file may be one part of a config that the code puts together."""
    if not finding.path or finding.path[0] in run.data:
        return False
    frontends = frontends_in(code, run)
    return "lightning" in frontends or (
        "deepspeed" in frontends and any(map(code.merges_with, BATCH_KEYS[:2]))
    )


@drops
def needs_no_batch_size(code: OwnCode, finding: Finding, run: Run) -> bool:
    """`init_inference` takes none, and the first Trainers refused one."""
    if not finding.path or finding.path[0] in run.data:
        return False
    if _TRAINER_WITHOUT_AUTO.covers(run.release.packages.get("transformers", Versions())):
        return "transformers" in frontends_in(code, run)
    return is_named_for_inference(run.document.name) and code.uses("init_inference")


@drops
def library_builds_the_optimizer(code: OwnCode, finding: Finding, run: Run) -> bool:
    """SwissArmyTransformer imports a class of its own by the name in the config."""
    return str(run.optimizer_type).startswith("sat.") and code.uses_from("sat", "training_main")


@drops
def code_has_a_cpu_optimizer(code: OwnCode, finding: Finding, run: Run) -> bool:
    return code.uses("DeepSpeedCPUAdam") or code.uses("DeepSpeedCPULion") or code.sets(("optimizer",))


@lowers
def code_builds_no_pipeline(code: OwnCode, finding: Finding, run: Run) -> bool:
    return not code.uses("PipelineModule")


@drops
def code_starts_it_itself(code: OwnCode, finding: Finding, run: Run) -> bool:
    """A copy of an old Trainer calls Transformers' `deepspeed_init`, and does without Accelerate."""
    return code.uses("deepspeed_init") and not code.uses("Accelerator") and not code.uses("accelerator")


@lowers
def is_for_the_trainer(code: OwnCode, finding: Finding, run: Run) -> bool:
    """A value that only the Trainer takes is meant for it, if the project has one."""
    return finding.only == ACCELERATE and "transformers" in frontends_in(code, run)


@lowers
def checkpoints_in_another_way(code: OwnCode, finding: Finding, run: Run) -> bool:
    if finding.only == TRANSFORMERS:
        return not code.is_launched or code.enables_checkpointing
    return not code.uses_from("deepspeed", "checkpointing")
