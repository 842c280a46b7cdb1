"""A systemd user unit that runs the supervisor."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ds_guard.errors import UsageError
from ds_guard.events.secret_search import find_secret_words, find_secrets

_PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_SHUTDOWN_MARGIN_SECONDS = 90
# systemd turns the "$$" that we write back into "$", and so leaves the expansion to the shell.
_HOW_TO_PASS_A_SECRET = """\
  1. Put a line such as MY_SECRET=... in a file that only you can read.
  2. Print the unit with a shell that expands the variable:  -- sh -c 'exec COMMAND --flag "$MY_SECRET"'
     --on-success runs in a shell already. A variable that the program reads itself needs no shell.
  3. Run `systemctl --user edit UNIT`, and add EnvironmentFile=/path/to/the/file under [Service]."""


def user_unit(words: Sequence[str], working_directory: Path, search_path: str, grace: float) -> str:
    """Return a unit that runs `words`. Raises UsageError if it would hold a secret."""
    directory = str(working_directory)
    if names := _secret_names([directory, search_path, *words]):
        raise UsageError(
            f"the unit would hold a secret ({', '.join(names)}), which other users could read. "
            f"Pass it through the environment:\n{_HOW_TO_PASS_A_SECRET}"
        )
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


def _secret_names(words: Sequence[str]) -> list[str]:
    """Return the flag, variable or kind of each secret in a command."""
    inside = [secret.name for word in words for secret in find_secrets(word)]  # such as a shell's line
    return list(dict.fromkeys([*find_secret_words(words).values(), *inside]))


def _quote(word: str) -> str:
    word = word.replace("%", "%%")
    return word if _PLAIN_WORD.fullmatch(word) else '"' + "".join(map(_escape, word)) + '"'


def _escape(char: str) -> str:
    if char in '"\\':
        return f"\\{char}"
    return char if char.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
