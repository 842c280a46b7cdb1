"""What each reader of a run's events says of it."""

import contextlib
import json
import re

from ds_guard.ops.manifest import render_manifest
from ds_guard.ops.monitor.run_record import RunRecord
from ds_guard.ops.report.page import render_report
from ds_guard.ops.supervisor.history import History

# Some events are made when the tests are collected, and must not look stalled in a slow run.
STALL_TIMEOUT = 86_400


def monitor_status(run_dir):
    with contextlib.closing(RunRecord(run_dir)) as record:
        return record.status(STALL_TIMEOUT)


def agreed_account(run_dir):
    """The step, total, skipped steps and restarts, after checking that all four readers give the same."""
    status = monitor_status(run_dir)
    account = (status.step, status.total_steps, status.skipped_steps, status.restarts)

    manifest = json.loads(render_manifest(run_dir, hashes=False))
    steps = manifest["steps"]
    assert (steps["last"], steps["total"], steps["skipped"], manifest["restart_count"]) == account

    header = render_report(run_dir).partition("</header>")[0]
    figures = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", header.replace(",", "")))
    step, _, total = figures["Step"].partition(" / ")
    skipped, restarts = int(figures.get("Skipped steps", 0)), int(figures["Restarts"])
    assert (int(step), int(total) if total else None, skipped, restarts) == account

    with contextlib.closing(History(run_dir)) as history:
        assert (history.config, history.total_steps) == (manifest["config"], status.total_steps)
    return account
