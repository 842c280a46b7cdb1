"""The supervisor under a real Slurm of two nodes: signals, time limits, pre-emption and requeueing."""

import json
import re

import pytest

from ds_guard.events.reader import read_events
from tests.support import ROOT, small_jobs, steady_job
from tests.support.slurm import wait_until
from tests.support.supervising import job_environment

pytestmark = pytest.mark.long

SAVES_ON_A_SIGNAL = """
import os, signal, sys, time
task = os.environ["SLURM_PROCID"]
def save(number, _frame):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(2)
    if not os.path.exists("bystander-ended"):
        open(f"saved-{task}", "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGINT, save)
open(f"ready-{task}", "w").close()
for step in range(1, 6000):
    print(f"step {step}/6000 loss 1.0")
    time.sleep(0.1)
"""
LEAVES_ON_A_WARNING = """
import signal, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
one = engine()
one.load_checkpoint("saves")
train(one, 5, "saves")
Path("ready-0").touch()
time.sleep(600)
"""


def batch_script(command, header="--nodes=2 --requeue", flags=""):
    return f"#!/bin/bash\n#SBATCH {header}\nexec ds-guard supervise --run-dir run {flags} -- {command}\n"


def wait_until_ready(directory, tasks=2):
    wait_until(lambda: len(list(directory.glob("ready-*"))) == tasks)
    for path in directory.glob("ready-*"):
        path.unlink()


def saved(directory):
    return sorted(path.name for path in directory.glob("saved-*"))


def documented_recipe():
    """Return the recipe of the docs, for two nodes without GPUs."""
    section = (ROOT / "docs/slurm.md").read_text()
    recipe = re.search(r"```bash\n(.*?)```", section, re.DOTALL)[1]
    for theirs, ours in {
        "--nodes=4": "--nodes=2",
        " --gpus-per-node=8": "",
        "--nproc-per-node 8": "--nproc-per-node 1",
        "train.py": f"--module {steady_job.__name__} trainer fp32 2",
    }.items():
        assert theirs in recipe
        recipe = recipe.replace(theirs, ours)
    return recipe


def test_the_recipe_carries_a_run_through_time_limits_a_preemption_and_a_new_submission(tmp_path, slurm):
    expected = steady_job.undisturbed_weights(tmp_path / "twin", "trainer", "fp32", 2)

    def train_until(step):
        (tmp_path / "last-step").write_text(str(step))
        wait_until(lambda: ("saved", step) in {mark[:2] for mark in steady_job.read_marks(tmp_path)})

    (tmp_path / "last-step").write_text("0")
    job = slurm.submit(tmp_path, documented_recipe())
    for step in (8, 16):
        train_until(step)
        slurm.end_time_limit(job)
        assert slurm.wait_until_over(job) == "PENDING", (tmp_path / "job.log").read_text()
        slurm.start_again(job)
    train_until(24)
    slurm.preempt()
    wait_until(lambda: slurm.show(job)["Restarts"] == "3")
    assert slurm.wait_until_over(job) == "PENDING"
    slurm.start_again(job)
    train_until(32)
    slurm.run("scancel", job)
    assert slurm.wait_until_over(job) == "CANCELLED"

    (tmp_path / "last-step").unlink()
    (tmp_path / "may-finish").touch()
    job = slurm.submit(tmp_path, documented_recipe())
    wait_until(lambda: slurm.show(job)["JobState"] != "PENDING")
    assert slurm.wait_until_over(job) == "COMPLETED", (tmp_path / "job.log").read_text()

    log = (tmp_path / "job.log").read_text()
    assert log.count("DUE TO TIME LIMIT") >= 2
    assert re.findall(r"ds_guard: resumed from \S+ at step (\d+)", log) == ["8", "16", "24", "32"]
    assert [(tmp_path / f"weights-{rank}").read_text() for rank in (0, 1)] == expected
    (manifest,) = tmp_path.glob("runs/*/manifest.json")
    assert json.loads(manifest.read_text())["outcome"] == "finished"


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("TERM", "srun python job.py"),
        ("INT", "srun python job.py"),
        ("TERM", "sh -c 'srun python job.py; echo done'"),
        ("TERM", "sh -c 'srun python job.py | tee log'"),
    ],
)
def test_tasks_under_srun_get_their_grace_time_and_other_steps_no_signal(tmp_path, slurm, name, command):
    (tmp_path / "job.py").write_text(SAVES_ON_A_SIGNAL)
    script = batch_script(command).replace(
        "exec ", "(srun --overlap sleep 600; touch bystander-ended) &\nexec "
    )
    job = slurm.submit(tmp_path, script.replace("srun python", "srun --overlap python"))
    wait_until_ready(tmp_path)
    slurm.run("scancel", "--batch", f"--signal={name}", job)
    wait_until(lambda: len(saved(tmp_path)) == 2 or slurm.show(job)["JobState"] != "RUNNING")
    assert saved(tmp_path) == ["saved-0", "saved-1"]
    assert slurm.wait_until_over(job) == "FAILED"


def test_a_job_that_leaves_with_0_in_a_preemptions_grace_time_is_requeued(tmp_path, slurm):
    (tmp_path / "job.py").write_text(SAVES_ON_A_SIGNAL)
    script = batch_script("srun python job.py", flags="--on-success 'touch published'")
    job = slurm.submit(tmp_path, script, "--partition=grace")
    wait_until_ready(tmp_path)
    slurm.preempt()
    assert slurm.wait_until_over(job) == "PENDING"
    assert saved(tmp_path) == ["saved-0", "saved-1"]
    assert not (tmp_path / "published").exists()
    assert [event.reason for event in read_events(tmp_path / "run") if event.type == "stop"] == ["signal"]

    slurm.start_again(job)
    wait_until_ready(tmp_path)
    slurm.run("scancel", job)
    assert slurm.wait_until_over(job) == "CANCELLED"


def test_a_warning_requeues_one_task_of_an_array_for_as_long_as_it_gets_further(tmp_path, slurm):
    small_jobs.script(tmp_path, LEAVES_ON_A_WARNING)
    script = batch_script("srun python job.py", "--requeue --array=0-1").replace(
        "exec ", '[ "$SLURM_ARRAY_TASK_ID" = 1 ] || exec sleep 600\nexec '
    )
    array = slurm.submit(tmp_path, script)
    for state in ("PENDING", "FAILED"):
        wait_until_ready(tmp_path, tasks=1)
        slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_1")
        assert slurm.wait_until_over(f"{array}_1") == state, (tmp_path / "job.log").read_text()
        if state == "PENDING":
            slurm.start_again(f"{array}_1")
    assert "not requeued, because no further checkpoint was seen" in (tmp_path / "job.log").read_text()
    assert slurm.show(f"{array}_0")["Restarts"] == "0"


def test_a_job_whose_tasks_alone_were_warned_has_not_finished(tmp_path, slurm):
    small_jobs.script(tmp_path, LEAVES_ON_A_WARNING)
    header, flags = "--requeue --time=60 --signal=USR1@300", "--on-success 'touch published'"
    job = slurm.submit(tmp_path, batch_script("srun python job.py", header, flags))
    wait_until_ready(tmp_path, tasks=1)
    slurm.run("scontrol", "update", f"job={job}", "EndTime=now+300")
    assert slurm.wait_until_over(job) == "PENDING", (tmp_path / "job.log").read_text()
    assert not (tmp_path / "published").exists()


def test_a_job_that_ends_long_before_that_warning_has_finished(tmp_path, slurm):
    job = slurm.submit(tmp_path, batch_script("srun echo step 3/9", "--requeue --time=60 --signal=USR1@300"))
    wait_until(lambda: slurm.show(job)["JobState"] != "PENDING")
    assert slurm.wait_until_over(job) == "COMPLETED"


def test_srun_takes_a_warning_to_tasks_without_the_guard(tmp_path, slurm):
    (tmp_path / "job.py").write_text(SAVES_ON_A_SIGNAL.replace("SIGINT", "SIGUSR1"))
    job = slurm.submit(tmp_path, batch_script("srun python job.py"))
    wait_until_ready(tmp_path)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait_until_over(job) == "FAILED"
    assert (saved(tmp_path), slurm.show(job)["ExitCode"]) == (["saved-0", "saved-1"], "138:0")


@pytest.mark.parametrize(
    ("ending", "status", "attempts"),
    [("scancel $SLURM_JOB_ID", 143, 1), ("kill -9 $$", 1, 2), ("exit 1", 1, 2)],
)
def test_a_job_that_srun_allocated_is_restarted_unless_it_was_cancelled(
    tmp_path, slurm, ending, status, attempts
):
    task = f"if [ $SLURM_PROCID = 0 ]; then echo attempt >> attempts; sleep 1; {ending}; fi; sleep 600"
    (tmp_path / "task.sh").write_text(task)
    slurm.set_epilog_seconds(3)
    # With --output, the supervisor never sees Slurm's line about the cancellation.
    srun = "srun --nodes=2 --kill-on-bad-exit=1 --output=task.log"
    line = f"ds-guard supervise --max-restarts 1 -- {srun} sh task.sh; echo $?"
    output = slurm.run("sh", "-c", line, cwd=tmp_path, env=job_environment())
    assert int(output.split()[-1]) == status
    assert len((tmp_path / "attempts").read_text().split()) == attempts


def test_a_crash_just_past_the_time_limit_is_not_given_up_on(tmp_path, slurm):
    text = """
    train(engine(), 5, "saves")
    os.system("scontrol update job=$SLURM_JOB_ID EndTime=now+1; touch ready-0; sleep 2")
    os._exit(1)
    """
    small_jobs.script(tmp_path, text)
    job = slurm.submit(tmp_path, batch_script("srun python job.py", "--requeue"), "--time=60")
    wait_until_ready(tmp_path, tasks=1)
    assert slurm.wait_until_over(job) == "PENDING", (tmp_path / "job.log").read_text()


def test_a_script_that_does_not_ask_for_it_is_not_requeued(tmp_path, slurm):
    small_jobs.script(tmp_path, LEAVES_ON_A_WARNING)
    job = slurm.submit(tmp_path, batch_script("srun python job.py", "--nodes=1 # --requeue"))
    wait_until_ready(tmp_path, tasks=1)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait_until_over(job) == "FAILED"
    assert slurm.show(job)["ExitCode"] == "138:0"
