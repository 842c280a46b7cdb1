"""Runs that earlier releases began, with their real code, are continued by this one."""

import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.small_jobs import notes, script
from tests.support.supervising import Job, supervise

pytestmark = pytest.mark.long

JOB = """
    loop = engine()
    loop.load_checkpoint("saves")
    note("begins", "loop", loop.global_steps)
    train(loop, 10 if ATTEMPT else 7, "saves")
    trainer(dies_at=10).train()
    """


def released_code(commit, directory):
    archive = subprocess.run(["git", "archive", commit, "ds_guard"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    directory.mkdir()
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return f"PYTHONPATH={directory}:{ROOT}"


@pytest.mark.parametrize("commit", ["d25eed2", "b7d4357"])
def test_their_checkpoints_and_run_directories_resume(tmp_path, commit):
    command, path = script(tmp_path, JOB), released_code(commit, tmp_path / "released")
    main = "import sys; from ds_guard.cli.main import main; sys.exit(main())"
    flags = ["--run-dir", "run", "--max-restarts", 0]
    Job(tmp_path, ["env", path, sys.executable, "-c", main, "supervise", *flags, "--", *command]).finish(
        1, 300
    )
    assert not list(tmp_path.glob("**/ds_guard_save.json"))

    job = supervise(tmp_path, command).finish(timeout=300)
    assert [tuple(rest) for _, *rest in notes(tmp_path)] == [("loop", 0), (0, 0), ("loop", 5), (0, 8)]
    assert f"resumed from {tmp_path}/saves/global_step5" in job.output
    assert f"resumed from {tmp_path}/out/checkpoint-8" in job.output
    assert [start.attempt for start in job.events("start")] == [0, 0, 1, 1]
