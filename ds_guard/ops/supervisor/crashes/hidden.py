"""Finds, in the output of a command that exited with 0, the failure that a pipe or a wrapper has hidden."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ds_guard.logs.errors import Error
from ds_guard.logs.reader import LogReader
from ds_guard.ops.supervisor.crashes.aftermath import Aftermath
from ds_guard.ops.supervisor.crashes.scripts import fails_on, imports_a_training_library, parse_script

_SHELL = re.compile(r"(?:ba|da|z|k|t?c|fi)?sh|.*\.(?:ba)?sh|g?make")


def is_wrapped(command: Sequence[str], leader_name: str) -> bool:
    """Whether the command's status came through a shell."""
    words = list(command)
    with contextlib.suppress(OSError), open(shutil.which(command[0]) or command[0], "rb") as program:
        if program.read(2) == b"#!":
            words += os.fsdecode(program.readline(256)).split()
    return any(_SHELL.fullmatch(os.path.basename(word)) for word in words) and not leader_name.startswith(
        "python"
    )


def shows_failure(log: LogReader, aftermath: Aftermath, is_wrapped: bool, is_cut_short: bool) -> bool:
    """Whether the output shows that a rank has failed for good.

    `is_cut_short` says that the training is known not to have reached its last step.
    """
    errors = aftermath.last_errors()
    if any(one.is_final for one in aftermath.last_exits()) or any(error.is_launchers for error in errors):
        return True
    if is_cut_short and aftermath.ends_in_a_dump():
        return True
    # torchrun has reported these and has not given up, so it started the ranks again.
    restarted = max((one.heard.line for one in log.launchers.exits if not one.is_final), default=0)
    errors = [error for error in errors if error.heard.line > restarted]
    may_be_hidden = is_wrapped or is_cut_short or log.launchers.drops_statuses
    return any(
        error.is_fatal or (may_be_hidden and _has_ended_a_rank(error, log, aftermath, is_cut_short))
        for error in errors
    )


def _has_ended_a_rank(error: Error, log: LogReader, aftermath: Aftermath, is_cut_short: bool) -> bool:
    """Whether an unlabelled error made a rank fail. A logged traceback begins at the frame that caught it."""
    raised = error.chain[-1]
    if not raised.name:  # Python or the argument parser refused to start
        return not log.progress.steps_taken
    if not raised.frames:
        return False
    path, line, function = raised.frames[0]
    if function in ("", "_run_module_as_main"):  # a syntax error in the script, or a module run with -m
        return True
    script, is_outermost = parse_script(Path(path)), function == "<module>"
    is_bystander = aftermath.trainers and os.path.basename(path) not in aftermath.trainers
    if script and is_bystander and not (is_cut_short or imports_a_training_library(script)):
        return False
    has_failed = fails_on(script, int(line), raised.name, is_outermost) if script else None
    if has_failed is None:
        return is_outermost and (is_cut_short or error.heard.line == log.lines_read)
    return has_failed
