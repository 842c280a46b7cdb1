"""What follows the last attempt: the ending in the record, the manifest, the report and `--on-success`."""

from __future__ import annotations

import os
import time
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.events.models import REPORT_FILE, StopEvent
from ds_guard.events.variables import RUN_DIR_VARIABLE
from ds_guard.files import replace_file
from ds_guard.ops.manifest import write_manifest
from ds_guard.ops.report.page import render_report
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.messages import say
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.processes import ProcessTree, StopRequests

_HEADLINES = {"finished": "finished", "diverged": "ended diverged", "gave-up": "gave up"}


def write_ending(
    stop: StopEvent, history: History, run_dir: Path, restarts: int, newest: Checkpoint | None
) -> None:
    """Record how the run has ended, write its manifest and report, and say so."""
    history.attempt, stop.time = max(history.attempt, 0), time.time()
    history.write(stop)
    details = [stop.message] if stop.message else []
    if stop.reason == "gave-up" and newest:
        details.append(f"newest usable checkpoint: {newest.path}")
    try:
        # Hashing checkpoints takes longer than a scheduler waits after its signal.
        manifest = write_manifest(run_dir, hashes=stop.reason != "signal")
        replace_file(run_dir / REPORT_FILE, render_report(run_dir))
        details += [str(run_dir / REPORT_FILE), str(manifest)]
    except Exception as error:  # the exit status is the run's, whatever becomes of these
        details.append(f"cannot write the manifest and the report: {error}")
    say(f"{_HEADLINES.get(stop.reason, 'stopped')} after {restarts} restart{'s' * (restarts != 1)}", *details)


def run_on_success(options: Options, stops: StopRequests) -> int:
    """Run the `--on-success` command, if there is one, and return the exit status."""
    if options.on_success is None:
        return 0
    environment, received = {**os.environ, RUN_DIR_VARIABLE: str(options.run_dir)}, stops.received
    tree = ProcessTree(["/bin/sh", "-c", options.on_success], environment, lambda *_: None)
    try:
        while tree.exit_code is None and not received:
            tree.relay()
        if received:
            tree.pass_on(received[0], options.grace, lambda: len(received) > 1)
    finally:
        if tree.exit_code == 0 and not received:
            tree.leave()
        else:
            tree.end(options.grace, lambda: len(received) > 1)
    code = -received[0] if received else tree.exit_code or 0
    if code:
        say(f"training finished, but the --on-success command ended with status {code}")
    return 128 - code if code < 0 else code
