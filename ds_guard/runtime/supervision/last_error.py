"""Leaves a rank's uncaught exception where the supervisor finds it, wherever the rank's output goes."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
import traceback
from types import TracebackType

from ds_guard.events.redaction import redact_text
from ds_guard.liveness.plan import Plan, RankError, error_file


def record_uncaught_errors(plan: Plan) -> None:
    print_error = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        with contextlib.suppress(Exception):  # the error may be a full disk, or a lack of memory
            _record(plan, "".join(traceback.format_exception(kind, error, frames)))
        print_error(kind, error, frames)

    sys.excepthook = hook


def _record(plan: Plan, text: str) -> None:
    rank = os.environ.get("RANK", "")  # DeepSpeed sets it where the launcher has not
    error = RankError(
        rank=int(rank) if rank.isdecimal() else None, time=time.time(), traceback=redact_text(text)
    )
    plan.heartbeat_dir.mkdir(parents=True, exist_ok=True)
    path = error_file(plan.heartbeat_dir, socket.gethostname(), os.getpid())
    path.write_text(error.model_dump_json(), encoding="utf-8")
