"""`ds-guard monitor`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from pathlib import Path

from ds_guard.cli.values import at_least, seconds
from ds_guard.errors import UsageError
from ds_guard.events.models import EVENTS_FILE
from ds_guard.files import replace_file
from ds_guard.logs.status import Status
from ds_guard.ops.monitor.run_record import RunRecord
from ds_guard.ops.monitor.text_log import DEFAULT_MAX_NONFINITE, TextLog
from ds_guard.terminal import StatusLine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="a run directory, or the text log of any run")
    add("--once", action="store_true", help="print the status and exit")
    add("--format", choices=["text", "json"], default="text", help="json prints one object a line")
    add(
        "--status-file",
        type=Path,
        metavar="FILE",
        help="keep the status in this JSON file, written atomically",
    )
    add("--interval", type=seconds, default=1.0, metavar="SECONDS", help="between updates (default 1)")
    add(
        "--stall-timeout",
        type=seconds,
        default=600.0,
        metavar="SECONDS",
        help="without progress before the state is stalled (default 600; 0 for never)",
    )
    add(
        "--max-nonfinite",
        type=at_least(1),
        default=DEFAULT_MAX_NONFINITE,
        metavar="N",
        help="bad lines in a row before a text log's state is diverged (default %(default)s)",
    )
    add("--total-steps", type=at_least(1), metavar="N", help="the run's length, where the source lacks it")


def run(arguments: argparse.Namespace) -> int:
    _check_status_file(arguments.status_file, arguments.path)
    line = StatusLine(sys.stdout)
    previous: Status | None = None
    with contextlib.closing(_open(arguments)) as source:
        while True:
            status = source.status(arguments.stall_timeout)
            status.total_steps = arguments.total_steps or status.total_steps
            status.fill_in_eta()
            is_last = arguments.once or source.is_over
            if arguments.status_file:
                _write_status(arguments.status_file, status, must_succeed=previous is None)
            has_news = status.message != (previous.message if previous else None)
            if has_news and status.message and arguments.format == "text":
                line.clear()
                print(*status.explanation(), sep="\n", flush=True)
            if arguments.format == "json":
                if is_last or has_news or previous is None or str(status) != str(previous):
                    print(status.as_json(), flush=True)
            elif is_last:
                line.finish(str(status))
            else:
                line.show(str(status), urgent=previous is None or has_news or previous.state != status.state)
            if is_last:
                return 0
            previous = status
            time.sleep(max(arguments.interval, 0.05))


def _open(arguments: argparse.Namespace) -> RunRecord | TextLog:
    path: Path = arguments.path
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if path.name == EVENTS_FILE:
        return RunRecord(path.parent)
    if path.is_dir():
        if arguments.once and not (path / EVENTS_FILE).exists() and not (path / "supervisor").exists():
            raise UsageError(f"{path} has no {EVENTS_FILE}; for a run without ds_guard, name its log file")
        return RunRecord(path)
    if not path.is_file() and not arguments.once:
        raise UsageError(f"{path} is not a regular file; a pipe can be read with --once")
    return TextLog(path, arguments.max_nonfinite)


def _check_status_file(status_file: Path | None, source: Path) -> None:
    if status_file is None:
        return
    if status_file.resolve() in (source.resolve(), (source / EVENTS_FILE).resolve()):
        raise UsageError("--status-file would overwrite the file being monitored")
    if status_file.exists() and not status_file.is_file():
        raise UsageError(f"--status-file {status_file} is not a regular file")


def _write_status(path: Path, status: Status, must_succeed: bool) -> None:
    """A wrong path should stop the monitor at once; a disk that fills up later should not."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, status.as_json() + "\n")
    except OSError as error:
        if must_succeed:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
