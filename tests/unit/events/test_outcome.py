"""A run that leaves in good order may still have failed, and all its readers say the same."""

import json

import pytest

from ds_guard.events.incident import Origin
from ds_guard.events.models import ProgressEvent, StopEvent
from ds_guard.ops.manifest import render_manifest
from ds_guard.ops.report.page import render_report
from tests.support.accounts import monitor_status
from tests.support.records import incident, record, start

CAUGHT = StopEvent(step=9, reason="nonfinite", message="ten in a row")
FINISHED = StopEvent(step=10, reason="finished")
EXITED = StopEvent(step=10, reason="finished", source="supervisor")


def streak(length, **fields):
    bad = [incident(10 - length + number, consecutive=number, **fields) for number in range(1, length + 1)]
    return [*bad, ProgressEvent(step=10, consecutive=length), FINISHED]


RUNS = {
    "a caught error": ([CAUGHT, EXITED], "nonfinite"),
    "a caught error, and an engine for the export": (
        [CAUGHT, start(engine=1), StopEvent(engine=1, reason="finished"), EXITED],
        "nonfinite",
    ),
    "a caught error, and more training": ([CAUGHT, ProgressEvent(step=8), FINISHED, EXITED], "finished"),
    "a caught error, and the next trial": (
        [CAUGHT, start(engine=1), ProgressEvent(engine=1, step=1), StopEvent(engine=1, reason="finished")],
        "finished",
    ),
    "one bad last batch": (streak(1), "finished"),
    "a streak of unknown cause": (streak(3), "nonfinite"),
    "a streak that healthy batches share": (streak(3, is_data_fault=False), "nonfinite"),
    "a streak of bad examples": (streak(3, is_data_fault=True), "finished"),
    "a streak of bad inputs": (streak(3, origin=Origin(phase="input")), "finished"),
    "a streak that is over": ([*streak(3)[:3], ProgressEvent(step=11), FINISHED], "finished"),
    "an exception on another rank": (
        [StopEvent(step=10, reason="error", message="rank 1"), FINISHED],
        "error",
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_manifest_the_monitor_and_the_report_agree(tmp_path, name):
    events, outcome = RUNS[name]
    record(tmp_path, start(), ProgressEvent(step=1), *events)
    assert json.loads(render_manifest(tmp_path))["outcome"] == outcome
    assert (monitor_status(tmp_path).state == "finished") == (outcome == "finished")
    assert ('class="verdict bad"' in render_report(tmp_path)) == (outcome != "finished")
