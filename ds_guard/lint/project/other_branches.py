"""Tells when a script must be read again, since its defaults lead past a launch."""

from __future__ import annotations

import re

from ds_guard.launch.command import Script

_HAS_DEFAULT = re.compile(r"\$\{\w+:?[-=]")
_LAUNCH = re.compile(r"^[^#\n]*(?:--deepspeed[ =]|accelerate launch)|^[ \t]*deepspeed ", re.MULTILINE)
_SPEAKS_OF_DEEPSPEED = re.compile(r"(?i:deepspeed)|zero[_-]?[0-3s]|ds_config|accelerate launch|openrlhf\.cli")
_TEST = re.compile(r"(?:\[ |\(\(|\btest |\bcase |\bif ).*")


def variables_to_open(script: Script, text: str, found: int) -> frozenset[str]:
    """Return the names in the script's tests, if it may hold more launches than the `found` ones.

    With nothing set, a script may only exit, or take a branch without DeepSpeed.
    """
    if not (script.has_skipped and _HAS_DEFAULT.search(text)):
        return frozenset()
    has_more = len(_LAUNCH.findall(text)) > found if found else _SPEAKS_OF_DEEPSPEED.search(text)
    return frozenset(re.findall(r"\w+", " ".join(_TEST.findall(text))) if has_more else ())
