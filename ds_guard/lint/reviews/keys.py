"""Reviews of the warnings about keys that DeepSpeed ignores, or knows by an old name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ds_guard.config.values import ABSENT
from ds_guard.knowledge.frontends import HUGGING_FACE
from ds_guard.lint.derived.purpose import names_a_setting_of_training
from ds_guard.lint.finding import Finding
from ds_guard.lint.key_search import guess, happens_anyway
from ds_guard.lint.review import drops, frontends_in, lowers
from ds_guard.lint.run import Run, is_auto

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode

# DeepSpeed's engine reads these blocks, and leaves it to the script to call what they set up.
_IS_USED: dict[object, Callable[[OwnCode], bool]] = {
    "pipeline": lambda code: code.uses("PipelineModule"),
    "activation_checkpointing": lambda code: code.uses_from("deepspeed", "checkpointing"),
    "data_efficiency": lambda code: code.passes("training_data") or code.uses("deepspeed_io"),
}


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
def is_for_an_unused_block(code: OwnCode, finding: Finding, run: Run) -> bool:
    """Return whether the key stands in a block that only some code uses, or is meant for one."""
    stray = run.strays.get(finding.path or ())
    if stray is None:
        return False
    blocks = {path[0] for path in guess(run, stray).paths or [stray.path]}
    return all(block in _IS_USED and not _IS_USED[block](code) for block in blocks)


@lowers
def changes_no_training(code: OwnCode, finding: Finding, run: Run) -> bool:
    """Return whether an ignored key is no typo, and stands for no setting of training that the run lacks."""
    if finding.key == "gradient_checkpointing":
        return code.enables_checkpointing
    stray = run.strays.get(finding.path or ())
    if stray is None or finding.fix:
        return False
    if stray.written in ("fp16", "bf16") and run.value(f"{stray.written}.enabled") is not False:
        return True  # as with Accelerate's "mixed_precision"
    meant = [path for path in guess(run, stray).paths if _differs(run.written(path), stray.written)]
    meant = [path for path in meant if not happens_anyway(run, stray.written, [path])]
    asks_by_name = names_a_setting_of_training(str(stray.path[-1])) and stray.written != "no"
    return not (meant or asks_by_name)


def _differs(counted: object, ignored: object) -> bool:
    """Return whether the key that counts is absent, or has another value than the ignored one."""
    return counted is ABSENT or not (is_auto(counted) or is_auto(ignored) or str(counted) == str(ignored))


@lowers
def old_name_is_read(code: OwnCode, finding: Finding, run: Run) -> bool:
    """DeepSpeed reads an old name. Transformers and Accelerate look only for the new one."""
    if "offload" in str(finding.key) and "optimizer" in run.data:
        return True  # Accelerate looks for offload only to replace an optimizer that the script built
    if finding.key == "bfloat16" and "bf16" in run.data:
        return False
    frontends = frontends_in(code, run)
    return not (frontends <= HUGGING_FACE or (run.is_for_hugging_face and frontends & HUGGING_FACE))
