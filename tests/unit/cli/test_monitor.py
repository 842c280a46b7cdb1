import json
import math
import threading
import time

import pytest

from ds_guard.cli.main import main
from ds_guard.events.incident import Incident
from ds_guard.events.models import IncidentEvent, ProgressEvent, RestartEvent, StartEvent, StopEvent
from ds_guard.events.writer import EventWriter


def record(run_dir, *events):
    for event in events:
        EventWriter(run_dir).write(event)


def incident(step, kind, consecutive):
    return IncidentEvent(
        step=step, incident=Incident(step=step, kind=kind, action="skipped", consecutive=consecutive)
    )


def once(capsys, path, *flags):
    assert main(["monitor", str(path), "--once", "--format", "json", *flags]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_a_run_directory(tmp_path, capsys):
    now = time.time()
    record(
        tmp_path,
        StartEvent(world_size=2, total_steps=100),
        incident(1, "overflow", 0),
        ProgressEvent(step=10, time=now - 20, skipped_steps=1),
        ProgressEvent(step=20, time=now, loss=math.nan, loss_scale=512, skipped_steps=1),
        ProgressEvent(step=3, engine=1),
        incident(21, "gradient", 1),
        incident(22, "gradient", 2),
    )
    status = once(capsys, tmp_path)
    assert status.pop("idle_seconds") < 600
    assert status == {
        "version": 1,
        "state": "running",
        "step": 22,
        "total_steps": 100,
        "steps_per_second": 0.5,
        "eta_seconds": 156,
        "loss": "NaN",
        "loss_scale": 512,
        "skipped_steps": 3,
        "nonfinite_events": 2,
        "consecutive_nonfinite": 2,
        "restarts": 0,
    }


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ([ProgressEvent(step=1, time=0)], "stalled"),
        ([StopEvent(reason="finished", time=0)], "finished"),
        ([StopEvent(reason="error")], "stopped"),
        ([StopEvent(reason="nonfinite"), StopEvent(reason="finished")], "diverged"),
        ([StopEvent(reason="nonfinite"), StopEvent(reason="gave-up", source="supervisor")], "diverged"),
        ([StopEvent(reason="nonfinite"), RestartEvent(cause="nonfinite", time=4e9)], "running"),
        ([StopEvent(reason="finished"), StopEvent(reason="gave-up", source="supervisor")], "stopped"),
    ],
)
def test_states(tmp_path, capsys, events, state):
    record(tmp_path, *events)
    assert once(capsys, tmp_path)["state"] == state


def test_the_cause_of_a_stop_is_shown_as_text_without_secrets(tmp_path, capsys):
    message = "rank 1 ran out of memory\x1b[2J\nLower the batch size.\ntrain.py --token s3cret"
    record(tmp_path, StopEvent(reason="gave-up", source="supervisor", message=message))
    assert main(["monitor", str(tmp_path)]) == 0
    *explanation, status = capsys.readouterr().out.splitlines()
    assert status.startswith("stopped")
    assert explanation == [
        "stopped   rank 1 ran out of memory\\x1b[2J",
        "  Lower the batch size.",
        "  train.py --token [redacted]",
    ]
    assert once(capsys, tmp_path)["message"] == message.replace("s3cret", "[redacted]")


def test_following_until_the_run_finishes(tmp_path, capsys):
    status_file = tmp_path / "status" / "now.json"
    record(tmp_path, ProgressEvent(step=5, total_steps=10, loss=0.25))

    def finish_once_seen():
        deadline = time.monotonic() + 60
        while not status_file.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        record(tmp_path, ProgressEvent(step=10, time=0), StopEvent(reason="finished"))

    threading.Thread(target=finish_once_seen).start()
    assert main(["monitor", str(tmp_path), "--interval", "0.05", "--status-file", str(status_file)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "running   [#####-----] 50% 5/10  loss 0.25  skips 0  non-finite 0"
    assert lines[-1].startswith("finished  [##########] 100% 10/10")
    assert json.loads(status_file.read_text())["state"] == "finished"
    assert list(status_file.parent.iterdir()) == [status_file]


def test_an_empty_log_has_unknown_values(tmp_path, capsys):
    (tmp_path / "log").touch()
    status = once(capsys, tmp_path / "log")
    assert [status[key] for key in ("step", "total_steps", "eta_seconds")] == [None] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "does not exist"),
        (["."], "has no events.jsonl"),
        (["log", "--status-file", "log"], "would overwrite"),
        (["log", "--status-file", "log/status"], "cannot write"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_text("kept")
    assert main(["monitor", "--once", *words]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "log").read_text() == "kept"
