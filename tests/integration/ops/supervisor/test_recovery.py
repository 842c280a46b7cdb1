"""The supervisor's remedy fits the cause, and a mere warning costs no training."""

import json
import shutil

import pytest

from tests.support import ROOT
from tests.support.supervising import supervise, torchrun

pytestmark = pytest.mark.long
LOOP = ROOT / "tests/support/troubled_loop.py"


def run(directory, trouble, *flags, expected=0):
    job = supervise(directory, [*torchrun(1), LOOP, *trouble], *flags, "--on-success", "touch succeeded")
    job.finish(expected, timeout=240)
    assert (directory / "succeeded").exists() == (expected == 0)
    starts = list(map(int, (directory / "starts").read_text().split()))
    return job, starts, json.loads((directory / "run/manifest.json").read_text())


@pytest.mark.parametrize(
    ("allowed", "used"),
    [("all", "quarantine"), ("lower-lr,skip-data", "skip-data")],
)
def test_a_whole_bad_shard_is_got_past(tmp_path, allowed, used):
    job, starts, manifest = run(tmp_path, ["--bad-shard"], "--recover", allowed)
    assert (starts, manifest["profiles"], manifest["steps"]["last"]) == ([0, 30], [used], 120)
    assert "of 120 steps were skipped" in job.output
    assert "because these examples fail where others do not" in job.output


def test_a_warning_keeps_the_newest_checkpoint_and_the_run_is_no_success(tmp_path):
    _, starts, manifest = run(tmp_path, ["--damage", 65, "--kill", 95], "--recover", "quarantine", expected=1)
    assert (starts, manifest["outcome"]) == ([0, 90], "diverged")
    assert not list(tmp_path.glob("checkpoints/unusable*"))
    assert "global_step60" in (tmp_path / "run/report.html").read_text().partition("</header>")[0]


@pytest.mark.parametrize(
    ("guard", "flags", "profiles"),
    [
        ({"on_divergence": "raise"}, [], []),
        ({}, ["--recover", "bf16,clip,lower-lr"], ["lower-lr"]),
    ],
)
def test_divergence_goes_back_to_the_last_good_checkpoint(tmp_path, guard, flags, profiles):
    job, starts, manifest = run(tmp_path, ["--damage", 65, "--guard", json.dumps(guard)], *flags)
    assert "is missing" not in job.output
    assert (starts, manifest["profiles"], manifest["outcome"]) == ([0, 60], profiles, "finished")
    assert (tmp_path / "checkpoints/unusable-1-global_step70").is_dir()


def test_divergence_in_the_last_steps_is_no_success_and_a_rerun_may_fix_it(tmp_path):
    assert run(tmp_path, ["--damage", 113], expected=1)[2]["outcome"] == "diverged"
    (tmp_path / "run").rename(tmp_path / "first")
    job, starts, manifest = run(tmp_path, [], "--recover", "all", expected=1)
    assert (starts, manifest["profiles"]) == (
        [0, 120],
        [],
    ) and "began from another run's checkpoint" in job.output
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "first").rename(tmp_path / "run")
    job, starts, manifest = run(tmp_path, ["--damage", 113], "--recover", "all")
    assert (starts[2:], manifest["profiles"]) == ([110], ["lower-lr"]) and "is missing" not in job.output


def test_a_run_that_skipped_most_of_its_steps_is_no_success(tmp_path):
    job, _, manifest = run(tmp_path, ["--bad-shard", 120], "--recover", "skip-data", expected=1)
    assert manifest["outcome"] == "gave-up" and "of 120 steps were skipped" in job.output


def test_a_restart_passes_over_what_was_saved_before_a_rollback(tmp_path):
    guard = json.dumps({"on_divergence": "rollback"})
    assert run(tmp_path, ["--damage", 65, "--kill", 89, "--guard", guard])[1] == [0, 60]
