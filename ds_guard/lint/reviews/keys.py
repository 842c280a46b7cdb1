"""Reviews of the warnings about keys that DeepSpeed ignores, or knows by an old name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_guard.config.values import ABSENT
from ds_guard.knowledge.frontends import HUGGING_FACE
from ds_guard.lint.derived.purpose import names_a_setting_of_training
from ds_guard.lint.finding import Finding
from ds_guard.lint.key_search import guess
from ds_guard.lint.review import drops, frontends_in, lowers
from ds_guard.lint.run import Run

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode


@drops
def code_reads_it(code: OwnCode, finding: Finding, run: Run) -> bool:
    return bool(finding.severity == "warning" and finding.path and code.reads(finding.path))


@drops
def launched_code_reads_it(code: OwnCode, finding: Finding, run: Run) -> bool:
    """Somewhere in a whole project, a real key's name is read from the block where it belongs."""
    return bool(
        code.is_launched and finding.severity == "warning" and finding.path and code.reads(finding.path)
    )


@lowers
def is_in_an_unused_pipeline(code: OwnCode, finding: Finding, run: Run) -> bool:
    return str(finding.key).startswith("pipeline.") and not code.uses("PipelineModule")


@lowers
def changes_no_training(code: OwnCode, finding: Finding, run: Run) -> bool:
    """Return whether an ignored key stands for none of DeepSpeed's, nor names a setting of training."""
    if finding.key == "gradient_checkpointing":
        return code.enables_checkpointing
    stray = next((stray for stray in run.strays if stray.path == finding.path), None)
    if stray is None or finding.fix:
        return False
    meant = [path for path in guess(run, stray).paths if run.written(path) is ABSENT]
    return not (meant or names_a_setting_of_training(str(stray.path[-1])))


@lowers
def old_name_is_read(code: OwnCode, finding: Finding, run: Run) -> bool:
    """DeepSpeed reads an old name. Transformers and Accelerate look only for the new one."""
    if "offload" in str(finding.key) and "optimizer" in run.data:
        return True  # Accelerate looks for offload only to replace an optimizer that the script built
    if finding.key == "bfloat16" and "bf16" in run.data:
        return False
    frontends = frontends_in(code, run)
    return not (frontends <= HUGGING_FACE or (run.is_for_hugging_face and frontends & HUGGING_FACE))
