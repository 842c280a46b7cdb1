"""Tells whether a launch asks for fp16, whichever program it starts."""

from __future__ import annotations

from ds_guard.config.values import as_bool
from ds_guard.launch.launch import Launch
from ds_guard.launch.recipes import document_keys

_NAMES = ("fp16", "float16", "16", "16-mixed", "16-true")


def asks_for_fp16(launch: Launch, surely: bool = False) -> bool:
    """Return whether a flag or a key may switch fp16 on, as `--fp16` and `mixed_precision: fp16` do.

    With `surely`, a value that is unknown does not count.
    """
    given = [*launch.arguments.given.items(), *launch.launcher_flags.given.items()]
    if launch.accelerate:
        given += document_keys(launch.accelerate).given.items()
    return any(
        (as_bool(one.value) is True if surely else as_bool(one.value) is not False)
        if name.endswith("fp16")
        else name.endswith(("precision", "dtype")) and str(one.value) in _NAMES
        for name, one in given
    )
