"""Reviews of the warning that ZeRO stage 3 saves no whole weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_guard.knowledge.frontends import PLAIN
from ds_guard.knowledge.versions import Versions
from ds_guard.lint.finding import Finding
from ds_guard.lint.review import drops, frontends_in, lowers
from ds_guard.lint.run import Run

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode

_TRAINER_WITHOUT_ADAPTERS = Versions.parse("<5.0.0")
_WHOLE_STATE_DICT = "_zero3_consolidated_16bit_state_dict"
_READS_SHARDS = ("load_state_dict_from_zero_checkpoint", "get_fp32_state_dict_from_zero_checkpoint")
_OWN_GATHERING = ("GatheredParameters", "zero_to_fp32", _WHOLE_STATE_DICT)
# The calls that need whole weights from DeepSpeed. A Trainer always makes one, and Lightning never.
_GATHERING_CALLS = {
    "deepspeed": ("save_16bit_model", "save_fp16_model"),
    "accelerate": ("save_16bit_model", "get_state_dict", "save_model"),
}


@drops
def saves_only_checkpoints(code: OwnCode, finding: Finding, run: Run) -> bool:
    frontends = frontends_in(code, run)
    if "deepspeed" in frontends and not run.is_for_hugging_face:
        frontends = PLAIN  # of a project's several front ends, this is the one for a config without "auto"
    if frontends.isdisjoint(code.frontends) or "transformers" in frontends:
        return False
    if "accelerate" in frontends and code.saves_a_pretrained_model:
        return False
    return not any(code.uses(call) for name in frontends for call in _GATHERING_CALLS.get(name, ()))


@lowers
def gathers_the_weights(code: OwnCode, finding: Finding, run: Run) -> bool:
    """Return whether the code gets whole weights whatever the setting says, or looks at the setting."""
    if (code.is_launched and code.uses(_WHOLE_STATE_DICT)) or any(map(code.uses, _READS_SHARDS)):
        return True
    if code.uses("zero3_save_16bit_model") or code.mentions("ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"):
        return True
    # Any other trainer than Transformers' saves as its script says.
    return "transformers" not in frontends_in(code, run) and any(map(code.uses, _OWN_GATHERING))


def trainer_gathers_adapters(run: Run) -> bool:
    """Return whether the Trainer's release may save a PEFT adapter whatever the setting says."""
    return not _TRAINER_WITHOUT_ADAPTERS.covers(run.release.packages.get("transformers", Versions()))


@lowers
def saves_an_adapter(code: OwnCode, finding: Finding, run: Run) -> bool:
    return trainer_gathers_adapters(run) and code.always_makes_an_adapter


@lowers
def is_not_the_trainers(code: OwnCode, finding: Finding, run: Run) -> bool:
    """The project's Trainer says nothing of a config that no launch names, and that has no "auto"."""
    return not (code.is_launched or run.is_for_hugging_face or "deepspeed" in code.frontends)
