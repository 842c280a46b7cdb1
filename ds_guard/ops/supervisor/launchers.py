"""Tells which launcher a command line starts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

FORWARDERS = ("srun", "mpirun", "mpiexec", "orterun", "prterun")
"""They start processes on other nodes, and pass signals on to them."""
REMOTE_SHELLS = ("pdsh", "ssh")
_LAUNCHER = re.compile(r"torchrun|(accelerate|deepspeed)(\.(?!py$).*)?|torch\.distributed\.(run|launch)")


def launcher_of(command: Sequence[str]) -> str | None:
    """The program or module, if the command is a Python launcher itself and not a script around one."""
    for word in map(os.path.basename, command):
        if _LAUNCHER.fullmatch(word):
            return word
        if not re.fullmatch(r"python[\d.]*|-u|-m", word):
            break
    return None


def names_a_launcher(words: Sequence[str]) -> bool:
    return any(_LAUNCHER.fullmatch(os.path.basename(word)) for word in words)
