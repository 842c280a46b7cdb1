import hashlib
import json
import shutil

import pytest

from ds_guard.cli.main import main
from ds_guard.events.models import CheckpointEvent, ProgressEvent, RestartEvent, StopEvent
from ds_guard.ops.manifest import render_manifest, write_manifest
from tests.support.records import incident, record, start


def manifest_of(run_dir, *events):
    return json.loads(render_manifest(record(run_dir, *events)), parse_constant=pytest.fail)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_the_account_of_a_restarted_run(tmp_path):
    saved = tmp_path / "checkpoints" / "step4"
    (saved / "shards").mkdir(parents=True)
    (saved / "model.pt").write_bytes(b"weights")
    (saved / "shards" / "0.pt").write_bytes(b"moments")
    bf16 = {"bf16": {"enabled": True}}
    manifest = manifest_of(
        tmp_path,
        start(config={"fp16": {"enabled": True}}),
        CheckpointEvent(step=2, action="saved", directory=str(saved.parent), tag="rotated-away"),
        CheckpointEvent(step=4, action="saved", directory=str(saved.parent), tag="step4"),
        incident(5, loss=float("nan")),
        incident(6, kind="overflow"),
        StopEvent(step=6, reason="nonfinite"),
        RestartEvent(step=6, cause="nonfinite", profiles=["bf16"], overlay=bf16, resume_from=str(saved)),
        start(attempt=1, config=bf16, git_commit="abc123", total_steps=10),
        ProgressEvent(attempt=1, step=10),
        StopEvent(reason="finished", source="supervisor"),
    )
    assert (manifest["outcome"], manifest["world_size"], manifest["git_commit"]) == ("finished", 2, "abc123")
    assert manifest["steps"] == {"last": 10, "total": 10, "skipped": 2}
    assert (manifest["config"], manifest["starts"][0]["config"]) == (bf16, {"fp16": {"enabled": True}})
    assert manifest["config_sha256"] == sha256(b'{"bf16":{"enabled":true}}')
    assert manifest["incident_counts"] == {"gradient": 1, "overflow": 1}
    assert manifest["incidents"][0]["loss"] == "NaN"
    assert (manifest["restart_count"], manifest["profiles"]) == (1, ["bf16"])
    assert manifest["restarts"][0]["resume_from"] == "checkpoints/step4"
    gone, kept = manifest["checkpoints"]
    assert (gone["exists"], gone["sha256"]) == (False, None)
    assert kept["files"][0] == {"path": "model.pt", "bytes": 7, "sha256": sha256(b"weights")}
    listing = f"{sha256(b'weights')}  model.pt\n{sha256(b'moments')}  shards/0.pt\n"
    assert kept["sha256"] == sha256(listing.encode())


def test_the_same_record_gives_the_same_bytes_anywhere(tmp_path, monkeypatch):
    first = record(tmp_path / "a", start(config={"b": 1, "a": 2}), incident(3))
    written = write_manifest(first).read_bytes()
    shutil.copytree(first, tmp_path / "b")
    monkeypatch.chdir(tmp_path)
    assert main(["manifest", "b"]) == 0
    assert (tmp_path / "b" / "manifest.json").read_bytes() == written


def test_no_secret_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    manifest = manifest_of(
        tmp_path,
        start(config={"comet": {"api_key": "s3cret"}}),
        RestartEvent(cause="stall", message="train.py --hub_token s3cret hung", stack='login("s3cret")'),
        StopEvent(reason="error", message="cannot reach https://me:s3cret@host"),
    )
    assert "s3cret" not in json.dumps(manifest)


def test_a_run_without_the_guard_has_unknown_settings(tmp_path):
    manifest = manifest_of(tmp_path, StopEvent(reason="gave-up", source="supervisor"))
    assert (manifest["outcome"], manifest["config"], manifest["config_sha256"]) == ("gave-up", None, None)


def test_a_second_engine_is_no_restart_but_a_second_launch_is(tmp_path):
    launch = [start(), start(engine=1, config={"n": 1}), ProgressEvent(engine=1, step=7)]
    ending = [StopEvent(engine=1, step=7, reason="nonfinite"), StopEvent(reason="finished")]
    once = manifest_of(tmp_path / "once", *launch, *ending)
    assert (once["restart_count"], once["outcome"], once["config"]) == (0, "nonfinite", {"n": 1})
    twice = manifest_of(tmp_path / "twice", *launch, *ending, *launch)
    assert (twice["restart_count"], twice["outcome"]) == (1, "unfinished")


def test_a_storm_is_counted_whole_and_listed_by_its_ends(tmp_path):
    manifest = manifest_of(tmp_path, *(incident(step) for step in range(1, 501)))
    assert (manifest["incident_counts"], manifest["incidents_omitted"]) == ({"gradient": 500}, 300)
    assert [listed["step"] for listed in manifest["incidents"]] == [*range(1, 101), *range(401, 501)]


@pytest.mark.parametrize("command", ["manifest", "report"])
def test_bad_paths_are_usage_errors(command, tmp_path, capsys):
    assert main([command, str(tmp_path)]) == 2
    assert "no events.jsonl" in capsys.readouterr().err
    assert main([command, str(record(tmp_path, start())), "-o", str(tmp_path / "absent" / "out")]) == 2
    assert "absent/out" in capsys.readouterr().err
