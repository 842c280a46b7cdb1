"""Finds, in the output of a command that exited with 0, the failure that a pipe or a wrapper has hidden."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from ds_guard.logs.errors import Error
from ds_guard.logs.reader import LogReader
from ds_guard.ops.supervisor.crashes.aftermath import Aftermath

_MAX_SCRIPT_BYTES = 2**22
_SHELL = re.compile(r"(?:ba|da|z|k|t?c|fi)?sh|.*\.(?:ba)?sh")
_NO_ERRORS = ("KeyboardInterrupt", "SystemExit")


def is_wrapped(command: Sequence[str], leader_name: str) -> bool:
    """Whether the command's status came through a shell."""
    words = list(command)
    with contextlib.suppress(OSError), open(shutil.which(command[0]) or command[0], "rb") as program:
        if program.read(2) == b"#!":
            words += os.fsdecode(program.readline(256)).split()
    return any(_SHELL.fullmatch(os.path.basename(word)) for word in words) and not leader_name.startswith(
        "python"
    )


def shows_failure(log: LogReader, aftermath: Aftermath, is_wrapped: bool) -> bool:
    """Whether the output shows that a rank has failed for good."""
    errors = aftermath.last_errors()
    if any(one.is_final for one in aftermath.last_exits()) or any(error.is_launchers for error in errors):
        return True
    # torchrun has reported these and has not given up, so it started the ranks again.
    restarted = max((one.heard.line for one in log.launchers.exits if not one.is_final), default=0)
    errors = [error for error in errors if error.heard.line > restarted]
    is_wrapped |= log.launchers.drops_statuses
    return any(error.is_fatal or (is_wrapped and _has_ended_its_script(error, log)) for error in errors)


def _has_ended_its_script(error: Error, log: LogReader) -> bool:
    """Whether an unlabelled error was uncaught. A logged traceback begins at the frame that caught it."""
    raised, progress = error.chain[-1], log.progress
    if not raised.name:  # Python or the argument parser refused to start
        return not progress.steps_taken
    function = raised.frames[0].function if raised.frames else None
    if function in ("", "_run_module_as_main"):  # a syntax error in the script, or a module run with -m
        return True
    if function != "<module>":
        return False
    if error.heard.line == log.lines_read:
        return True
    is_caught = _may_be_caught(Path(raised.frames[0].path), int(raised.frames[0].line))
    if is_caught is None:
        return progress.total is not None and not progress.may_be_complete
    return not is_caught


def _may_be_caught(script: Path, line: int) -> bool | None:
    """Whether the script has a handler around this line that can go on. None if it cannot be read."""
    try:
        if not script.is_file() or script.stat().st_size > _MAX_SCRIPT_BYTES:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the script's own have been printed once
            tree = ast.parse(script.read_bytes())
    except (OSError, ValueError, SyntaxError, RecursionError):
        return None
    return any(
        not isinstance(handler.body[-1], ast.Raise) and getattr(handler.type, "id", None) not in _NO_ERRORS
        for handler in _handlers_around(tree, line)
    )


def _handlers_around(tree: ast.Module, line: int) -> Iterator[ast.ExceptHandler]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and node.lineno <= line <= (node.body[-1].end_lineno or line):
            yield from node.handlers
