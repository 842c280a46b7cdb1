"""Leaves a rank's uncaught exception where the supervisor finds it, wherever the rank's output goes."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType

from ds_guard.events.redaction import redact_text
from ds_guard.liveness.commands import digest_command, without_times
from ds_guard.liveness.plan import Plan, RankError, error_file

running_lineages: set[str] = set()
"""The trainings that an exception would interrupt."""
listeners: list[Callable[[BaseException], None]] = []
"""They are told of an uncaught exception."""


def record_uncaught_errors(plan: Plan) -> None:
    print_error = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        with contextlib.suppress(Exception):  # the error may be a full disk, or a lack of memory
            _record(plan, "".join(traceback.format_exception(kind, error, frames)))
            for listener in listeners:
                listener(error)
        print_error(kind, error, frames)

    sys.excepthook = hook


def forget_errors_of(plan: Plan, lineage: str) -> None:
    """Remove the errors of a process whose work this one has taken over, as after torchrun's restart."""
    for path in plan.heartbeat_dir.glob("*.error"):
        with contextlib.suppress(OSError, ValueError):
            error = RankError.model_validate_json(path.read_bytes())
            is_same_script = error.arguments == own_arguments(plan.run or "")
            if lineage in error.lineages or (is_same_script and not error.lineages):
                path.unlink()


@functools.cache
def own_arguments(run: str) -> str:
    """Return a digest of this process's arguments."""
    return digest_command([without_times(word) for word in sys.argv], run)


def _record(plan: Plan, text: str) -> None:
    rank = os.environ.get("RANK", "")  # DeepSpeed sets it where the launcher has not
    error = RankError(
        rank=int(rank) if rank.isdecimal() else None,
        time=time.time(),
        traceback=redact_text(text),
        lineages=sorted(running_lineages),
        arguments=own_arguments(plan.run or ""),
    )
    plan.heartbeat_dir.mkdir(parents=True, exist_ok=True)
    path = error_file(plan.heartbeat_dir, socket.gethostname(), os.getpid())
    path.write_text(error.model_dump_json(), encoding="utf-8")
