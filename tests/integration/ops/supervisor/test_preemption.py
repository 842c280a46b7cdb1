"""SIGUSR1 and SIGUSR2, with real processes."""

import contextlib
import signal
import sys

import psutil
import pytest

from tests.support.ranks import free_port
from tests.support.supervising import deepspeed_launcher, first_lines, supervise, torchrun

# It counts its warnings, and leaves with the status in sys.argv once the file "leave" exists.
JOB = """
import os, signal, sys, time
name, warnings = os.environ.get("RANK", "job"), []
for number in (signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: warnings.append(number))
if (worker := os.fork()) == 0:
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: open("worker-warned", "w"))
    time.sleep(600)
os.write(1, f"{name} is ready\\n".encode())
while not warnings:
    time.sleep(0.02)
os.write(1, f"{name} is saving\\n".encode())
while not os.path.exists("leave"):
    time.sleep(0.02)
os.write(1, f"{name} saved after {warnings}\\n".encode())
os.kill(worker, signal.SIGKILL)
sys.exit(int(sys.argv[-1]))
"""
# It takes steps until the file "leave" exists, and then runs sys.argv[2].
TRAINS_ON = """
import itertools, os, signal, sys, time
if os.environ["DS_GUARD_ATTEMPT"] != "0":
    sys.exit()
warned = []
if sys.argv[1] == "handles":
    signal.signal(signal.SIGUSR1, lambda *_: warned.append(time.monotonic()))
for step in itertools.count(1):
    print(f"step {step}/1000000 loss 1.0")
    if warned and time.monotonic() > warned[0] + 2:
        print("trained on")
    if os.path.exists("leave"):
        exec(sys.argv[2])
        break
    time.sleep(0.05)
"""


def start(directory, *words):
    (directory / "job.py").write_text(JOB)
    return supervise(directory, words, "--on-success", "touch followed")


def see_out(job, number, names):
    for name in names:
        job.wait_for(f"{name} is saving")
    (job.directory / "leave").touch()
    job.finish(expected=128 + number)
    assert [stop.reason for stop in job.events("stop")] == ["signal"]
    assert not job.events("restart")
    assert not (job.directory / "followed").exists()
    assert (job.directory / "run/report.html").exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 0), (signal.SIGUSR2, 1)])
def test_a_job_under_a_script_gets_the_warning_once_and_is_not_finished(tmp_path, number, status):
    wrapper = f"trap 'echo cleaned up' EXIT; {sys.executable} job.py {status}; s=$?; echo survived; exit $s"
    job = start(tmp_path, "bash", "-c", wrapper)
    job.wait_for("job is ready")
    job.process.send_signal(number)
    see_out(job, number, ["job"])
    assert f"job saved after [{int(number)}]\nsurvived" in job.output
    assert not (tmp_path / "worker-warned").exists()


def accelerate(ranks):
    return [
        "accelerate",
        "launch",
        "--use_deepspeed",
        "--num_processes",
        ranks,
        "--main_process_port",
        free_port(),
    ]


@pytest.mark.parametrize("launcher", [torchrun, deepspeed_launcher, accelerate])
def test_a_launcher_survives_a_warning_to_the_supervisor_and_one_to_every_process(tmp_path, launcher):
    job = start(tmp_path, *launcher(2), "job.py", 0)
    for text in ("0 is ready", "1 is ready"):
        job.wait_for(text, timeout=300)
    job.process.send_signal(signal.SIGUSR1)
    for text in ("0 is saving", "1 is saving"):
        job.wait_for(text)
    was_a_worker_warned = (tmp_path / "worker-warned").exists()
    for process in psutil.Process(job.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGUSR2)
    see_out(job, signal.SIGUSR1, "01")
    assert job.output.count(f"saved after [{int(signal.SIGUSR1)}, {int(signal.SIGUSR2)}]") == 2
    assert not was_a_worker_warned


def test_a_job_may_save_after_the_scheduler_has_killed_the_script_around_it(tmp_path):
    job = start(tmp_path, "sh", "-c", f"{sys.executable} job.py 0; true")
    job.wait_for("job is ready")
    (script,) = psutil.Process(job.process.pid).children()
    job.process.send_signal(signal.SIGUSR1)
    script.send_signal(signal.SIGUSR1)
    script.wait(60)
    see_out(job, signal.SIGUSR1, ["job"])
    assert "job saved after" in job.output


def test_a_warning_waits_for_the_handler_of_a_job_that_is_starting(tmp_path):
    wrapper = f"echo starting; until [ -e go ]; do sleep 0.05; done; {sys.executable} job.py 0"
    job = start(tmp_path, "sh", "-c", wrapper)
    job.wait_for("starting")
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("SIGUSR1 goes to")
    (tmp_path / "go").touch()
    see_out(job, signal.SIGUSR1, ["job"])


def test_a_scripts_trap_gets_the_warning(tmp_path):
    job = start(tmp_path, "bash", "-c", "trap 'echo job is saving; exit' USR1; echo ready; sleep 600 & wait")
    job.wait_for("ready")
    job.process.send_signal(signal.SIGUSR1)
    see_out(job, signal.SIGUSR1, ["job"])


@pytest.mark.parametrize(
    ("handling", "sign", "ending", "status", "crashes"),
    [
        ("ignores", "no process handles SIGUSR1", "pass", 0, 0),
        ("handles", "trained on", "print('step 1000000/1000000 loss 1.0')", 0, 0),
        ("handles", "trained on", "1 / 0", 0, 1),
        ("handles", "trained on", "pass", 128 + signal.SIGUSR1, 0),
    ],
)
def test_a_job_that_trains_on(tmp_path, handling, sign, ending, status, crashes):
    job = supervise(tmp_path, [sys.executable, "-c", TRAINS_ON, handling, ending], "--grace", 0.1)
    job.wait_for("step 1/")
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("SIGUSR1 goes to")
    job.wait_for(sign)
    (tmp_path / "leave").touch()
    assert len(first_lines(job.finish(expected=status))) == crashes


@pytest.mark.parametrize(("epochs", "status"), [(5, 128 + signal.SIGUSR1), (1, 0)])
def test_a_job_that_leaves_after_an_epoch_is_finished_only_if_that_was_its_last(tmp_path, epochs, status):
    script = f"""
import signal, time
warned = []
signal.signal(signal.SIGUSR1, lambda *_: warned.append(1))
print("Epoch 1/{epochs} step 1/9 loss 2.0")
while not warned:
    time.sleep(0.02)
for step in range(2, 10):
    print(f"Epoch 1/{epochs} step {{step}}/9 loss {{2 / step}}")
"""
    job = supervise(tmp_path, [sys.executable, "-c", script])
    job.wait_for("step 1/9")
    job.process.send_signal(signal.SIGUSR1)
    job.finish(expected=status)
