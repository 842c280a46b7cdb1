"""Measures a command as a user meets it: from start to exit."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(sys.executable).parent


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory. It is never below the caller's own, so keep the caller small."""


def measure(*command: str | Path, status: int = 0, env: dict[str, str] | None = None) -> Cost:
    with tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=env)
        _, ending, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(ending)
        errors.seek(0)
        complaint = errors.read().decode(errors="replace")
    if process.returncode != status or "Traceback" in complaint:
        sys.exit(f"{command[0]} exited with {process.returncode}:\n{complaint}")
    return Cost(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def judge(targets: dict[str, bool]) -> int:
    for target, is_met in targets.items():
        print(f"{'met   ' if is_met else 'MISSED'} {target}")
    return 0 if all(targets.values()) else 1
