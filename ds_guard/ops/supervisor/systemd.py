"""A systemd user unit that runs the supervisor."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ds_guard.errors import UsageError

_PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_SHUTDOWN_MARGIN_SECONDS = 90


def user_unit(words: Sequence[str], working_directory: Path, search_path: str, grace: float) -> str:
    directory = str(working_directory)
    if not directory.isprintable() or directory != directory.strip() or directory.endswith("\\"):
        raise UsageError(f"a systemd unit cannot name {directory!r} as its working directory")
    # Variables are expanded in the arguments, but not in the program's own path.
    command = [_quote(words[0]), *(_quote(word).replace("$", "$$") for word in words[1:])]
    return f"""\
[Unit]
Description=Training supervised by ds_guard

[Service]
Type=exec
WorkingDirectory={directory.replace("%", "%%")}
Environment={_quote(f"PATH={search_path}")}
ExecStart={" ".join(command)}
# The supervisor restarts the command, passes SIGTERM on to it, and outlives a rank that runs out of memory.
Restart=no
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec={math.ceil(grace) + _SHUTDOWN_MARGIN_SECONDS}
SuccessExitStatus=143

[Install]
WantedBy=default.target
"""


def _quote(word: str) -> str:
    word = word.replace("%", "%%")
    return word if _PLAIN_WORD.fullmatch(word) else '"' + "".join(map(_escape, word)) + '"'


def _escape(char: str) -> str:
    if char in '"\\':
        return f"\\{char}"
    return char if char.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
