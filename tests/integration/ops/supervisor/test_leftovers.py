"""No two trainers share a run, whatever is killed and whatever becomes of the run directory."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support import ROOT
from tests.support.supervising import first_lines, supervise, torchrun

# It holds a lock while it lives, so a second trainer can tell that it is one.
TRAINER = """
import fcntl, os, signal, time
lock = open("trainer-" + os.environ.get("RANK", ""), "w")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
if not os.path.exists(lock.name + ".began"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open(lock.name + ".began", "w")
    os.write(1, f"{lock.name} is process {os.getpid()} of {os.getppid()}\\n".encode())
    time.sleep(600)
"""
# A rank on another node, whose process the supervisor cannot recognise. It has the runtime's own listener.
DISTANT_RANK = """
import itertools, json, os, signal, socket, sys, time
socket.gethostname = lambda: "far-away"
os.environ.update(json.load(open("variables.json")))
from ds_guard.liveness.heartbeats import Heartbeat, heartbeat_file
from ds_guard.files import replace_file
from ds_guard.runtime.attempt.plan import current_plan
signal.signal(signal.SIGUSR1, lambda *_: open("warned", "w"))
directory = current_plan().heartbeat_dir
directory.mkdir(parents=True, exist_ok=True)
for pulse in itertools.count():
    beat = Heartbeat(rank=3, host="far-away", pid=os.getpid(), pulse=pulse)
    replace_file(heartbeat_file(directory, 3), beat.model_dump_json())
    open("beating", "w")
    time.sleep(0.1)
"""
SENDS_VARIABLES = """
import json, os, sys, time
if os.environ["DS_GUARD_ATTEMPT"] == "0":
    json.dump({"PYTHON_DS_GUARD": os.environ["PYTHON_DS_GUARD"]}, open("variables.json", "w"))
    print("sent")
    while not os.path.exists("crash"):
        time.sleep(0.05)
    sys.exit(1)
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def trainer_of(job):
    job.wait_for(" is process ")
    pid, _, parent = job.output.partition(" is process ")[2].split()[:3]
    return int(pid), int(parent)


@pytest.mark.parametrize("proof", ["variables", "list"])
def test_a_new_supervisor_ends_the_old_trainer_and_nothing_else(tmp_path, proof):
    (tmp_path / "trainer.py").write_text(TRAINER)
    clearing = "env -i" if proof == "list" else ""
    command = ["sh", "-c", f"{clearing} setsid {sys.executable} trainer.py || exit 1"]
    first = supervise(tmp_path, command, name="first")
    pid, _ = trainer_of(first)
    roll = tmp_path / "run/supervisor/processes.json"
    wait_until(lambda: roll.exists() and f'"pid":{pid},' in roll.read_text())
    first.process.kill()
    first.process.wait()
    with subprocess.Popen(["sleep", "600"], env={"DS_GUARD_RUN_DIR": str(tmp_path / "run")}) as bystander:
        try:
            listed = json.loads(roll.read_text())
            # As if the bystander had been given the pid of a process that has ended.
            listed["processes"].append({**listed["processes"][0], "pid": bystander.pid, "created": 1.0})
            roll.write_text(json.dumps(listed) if proof == "list" else "")
            shutil.copytree(tmp_path / "run", tmp_path / "copy")
            supervise(tmp_path, ["true"], "--run-dir", "copy", "--grace", 0, name="copy").finish()
            assert "ending what" not in (tmp_path / "copy.log").read_text()
            second = supervise(tmp_path, command, "--grace", 0.2, "--max-restarts", 0).finish()
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert str(pid) in second.output.partition("left running:")[2]
    first.finish(expected=-signal.SIGKILL)


def test_a_live_supervisor_is_respected_without_its_lock(tmp_path):
    first = supervise(tmp_path, ["sh", "-c", "echo ready; sleep 600"], name="first")
    first.wait_for("ready")
    (tmp_path / "run/supervisor/lock").unlink()
    assert "another supervisor" in supervise(tmp_path, ["true"]).finish(expected=2).output
    first.process.terminate()
    assert not first_lines(first.finish(expected=143))


def test_the_ranks_of_a_killed_launcher_are_gone_before_the_next_attempt(tmp_path):
    (tmp_path / "trainer.py").write_text(TRAINER)
    job = supervise(tmp_path, [*torchrun(2), "trainer.py"], "--grace", 0.2, "--max-restarts", 1)
    for rank in range(2):
        job.wait_for(f"trainer-{rank} is process")
    os.kill(trainer_of(job)[1], signal.SIGKILL)
    (line,) = first_lines(job.finish(timeout=300))
    assert line.startswith("the launcher was killed by signal 9")


def test_what_was_started_through_ssh_is_ended_but_not_another_slurm_job(tmp_path):
    job = supervise(tmp_path, [sys.executable, "-c", SENDS_VARIABLES])
    job.wait_for("sent")
    sent = json.loads((tmp_path / "variables.json").read_text())
    rank, evaluation = (
        subprocess.Popen(["sleep", "600"], env=variables, start_new_session=True)
        for variables in (sent, {**sent, "SLURM_JOB_ID": "another"})
    )
    try:
        (tmp_path / "crash").touch()
        job.finish()
        assert (rank.poll(), evaluation.poll()) == (-signal.SIGTERM, None)
    finally:
        for process in (rank, evaluation):
            process.kill()
            process.wait()


@pytest.mark.parametrize("old_supervisor", ["here", "elsewhere"])
def test_a_rank_on_another_node_is_warned_and_ended_through_the_run_directory(tmp_path, old_supervisor):
    first = supervise(tmp_path, [sys.executable, "-c", SENDS_VARIABLES], "--stall-timeout", 60, name="first")
    first.wait_for("sent")
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", DISTANT_RANK], cwd=tmp_path, env=variables) as rank:
        try:
            wait_until((tmp_path / "beating").exists)
            first.process.send_signal(signal.SIGUSR1)
            wait_until((tmp_path / "warned").exists)
            first.process.kill()
            first.process.wait()
            if old_supervisor == "here":
                supervise(tmp_path, ["true"]).finish()
                assert rank.poll() == -signal.SIGTERM
            else:
                roll = json.loads((path := tmp_path / "run/supervisor/processes.json").read_text())
                path.write_text(json.dumps({**roll, "supervisor": {**roll["supervisor"], "host": "other"}}))
                second = supervise(tmp_path, ["touch", "started"], "--grace", 0).finish(expected=2)
                assert f"still runs, as process {rank.pid} on far-away" in second.output
                assert (rank.poll(), (tmp_path / "started").exists()) == (None, False)
        finally:
            rank.kill()
    first.finish(expected=-signal.SIGKILL)


CRASHES_ONCE = 'echo "step 1 loss 1.0"; [ "$DS_GUARD_ATTEMPT" = 1 ]'


@pytest.mark.parametrize("damage", ["rm -r run", "rm -r run; touch run"])
def test_the_supervisor_outlives_its_run_directory(tmp_path, damage):
    job = supervise(tmp_path, ["sh", "-c", f"{damage}; {CRASHES_ONCE}"], "--on-success", "touch followed")
    assert "finished after 1 restart" in job.finish().output
    assert "Traceback" not in job.output
    assert (tmp_path / "followed").exists()


@pytest.mark.parametrize("limit", ["size=64k", "nr_inodes=1"])
def test_the_supervisor_starts_and_restarts_on_a_full_disk(tmp_path, limit):
    (tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=64k,{limit} tmpfs disk || exit; cat /dev/zero > disk/filler; exec "$@"'
    on_full_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*on_full_disk, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    job = supervise(
        tmp_path, ["sh", "-c", CRASHES_ONCE], "--run-dir", "disk/run", under=on_full_disk
    ).finish()
    assert "finished after 1 restart" in job.output
    assert "cannot write the manifest" in job.output
    assert "Traceback" not in job.output
