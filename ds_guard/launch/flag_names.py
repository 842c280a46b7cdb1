"""The names under which training programs take DeepSpeed and its config."""

from __future__ import annotations

import re

CONFIG_FLAG = re.compile(r"(?:(?!_)\w+\.)?(?:deepspeed|deepscale|ds)_(?:config|cfg)(?:_file|_path|_json)?")
SWITCH = re.compile(
    r"(?:\w+\.)*(?:(?:use|enable|with)_deepspeed|(?:deepspeed|ds)_(?:(?:zero_)?stage|plugin))"
)
"""A program's own ways to ask for DeepSpeed, which name no config."""
_CHOICE = re.compile(r".*(?:strategy|engine|backend|launcher|plugin)")
_FOR_TRAINING = re.compile(r"deepspeed(?![-_ ]?(?:mii|inference))", re.IGNORECASE)
NOT_A_NAME = ("", "true", "false", "none", "null")


def flag_name(written: str) -> str:
    return written.lstrip("-").replace("-", "_")


def is_switch(name: str) -> bool:
    """Return whether an option of this name, as a boolean, turns DeepSpeed on."""
    return name == "deepspeed" or SWITCH.fullmatch(name) is not None


def chooses_deepspeed(name: str, value: object) -> bool:
    """Return whether an option picks DeepSpeed among others, as `strategy: deepspeed_stage_2` does."""
    return isinstance(value, str) and bool(_FOR_TRAINING.match(value) and _CHOICE.fullmatch(name))


def is_off(value: object) -> bool:
    return str(value).lower() in ("", "0", "false", "none", "null")
