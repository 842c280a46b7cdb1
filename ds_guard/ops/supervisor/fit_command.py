"""The `ds-guard fit` command for a job that ran out of memory."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from ds_guard.events.summary import RunSummary

_OUT_OF_MEMORY = re.compile(r"out of GPU memory|host memory")


def with_fit_command(message: str, command: Sequence[str], summary: RunSummary) -> str:
    """Any other message stays as it is."""
    if not _OUT_OF_MEMORY.search("\n".join(message.splitlines()[:2])):
        return message
    words = ["ds-guard", "fit", "--command", shlex.join(command)]
    if start := summary.main.start:
        words += ["--world-size", str(start.world_size)]
    card = re.search(r"([\d.]+) GiB in all", message)
    words += ["--gpu-memory", card[1]] if card else ["--gpu", "local"]
    return f"{message}\nto see what would fit: {shlex.join(words)}"
