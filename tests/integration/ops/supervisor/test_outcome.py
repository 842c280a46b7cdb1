"""The exit status, `--on-success`, the monitor, the manifest and the report agree on how a run has ended."""

import json
import sys

import pytest

from tests.support.small_jobs import script
from tests.support.supervising import BIN, Job, supervise

pytestmark = pytest.mark.long

TIMEOUT = 300
START = """
import contextlib, ds_guard
one = engine(max_consecutive=5)
train(one, 20)
def bad_steps(count):
    one.module.weight.register_hook(lambda gradient: gradient * float("nan"))
    for _ in range(count):
        step(one)
"""
CATCHES = "with contextlib.suppress(ds_guard.NonFiniteError): "
BAD_METRIC = CATCHES + "ds_guard.check_metrics({'loss': float('nan')})"


@pytest.mark.parametrize(
    ("ending", "is_success"),
    [
        ("bad_steps(1)", True),
        (f"{BAD_METRIC}\ntrain(one, 22)", True),
        ("bad_steps(3)", False),
        (CATCHES + "bad_steps(5)", False),
        (BAD_METRIC, False),
    ],
)
def test_all_accounts_agree(tmp_path, ending, is_success):
    flags = ["--max-restarts", 0, "--on-success", "touch published"]
    supervise(tmp_path, script(tmp_path, START + ending), *flags).finish(int(not is_success), TIMEOUT)
    monitor = Job(tmp_path, [BIN / "ds-guard", "monitor", "run", "--once", "--format", "json"], "monitor")
    monitor.process.wait(TIMEOUT)

    assert (tmp_path / "published").exists() == is_success
    assert (json.loads(monitor.output)["state"] == "finished") == is_success
    assert (json.loads((tmp_path / "run/manifest.json").read_text())["outcome"] == "finished") == is_success
    assert ("Finished" in (tmp_path / "run/report.html").read_text()) == is_success


def test_bad_lines_at_the_very_end_of_a_run_without_the_guard(tmp_path):
    lines = "step 1 loss 2.0\nstep 2 loss nan\nstep 3 loss nan"
    job = supervise(tmp_path, [sys.executable, "-c", f"print({lines!r})"], "--max-restarts", 0)
    job.finish(1, TIMEOUT)
    assert json.loads((tmp_path / "run/manifest.json").read_text())["outcome"] == "nonfinite"
