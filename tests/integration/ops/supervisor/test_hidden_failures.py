"""A rank's failure behind a pipe or a wrapper, and the tracebacks that are no failure."""

import sys
import textwrap

import pytest

from tests.support import small_jobs
from tests.support.supervising import deepspeed_launcher, first_lines, supervise, torchrun

pytestmark = pytest.mark.long

PRELUDE = """
import atexit, os, sys, threading, time, traceback
def steps(first, last):
    for step in range(first, last + 1):
        print(f"step {step}/9 loss {2 / step}")
def fail():
    raise KeyError("labels")
"""
GUARDED = """
from ds_guard.runtime.attempt.plan import current_plan
os.environ["RANK"] = "0"
current_plan()
"""
LOGS = "try:\n    fail()\nexcept Exception:\n    traceback.print_exc()\n"


def run(directory, script, line, expected):
    """`line` is a shell command in which JOB stands for the script."""
    (directory / "job.py").write_text(PRELUDE + script)
    command = ["bash", "-c", line.replace("JOB", f"{sys.executable} job.py")]
    job = supervise(directory, command, "--max-restarts", 0, "--on-success", "touch published")
    job.finish(expected=expected, timeout=300)
    assert (directory / "published").exists() == (expected == 0)
    return job


def words(command):
    return " ".join(map(str, command))


@pytest.mark.parametrize(
    ("last_step", "line"),
    [
        (2, "JOB 2>&1 | tee log"),
        (9, "JOB 2>&1 | grep -v Warning"),
        (9, "JOB | grep -v Warning"),  # grep prints the steps only after the traceback
        (9, "JOB | cat"),
        (9, "JOB; true"),
        (9, "JOB 2>&1 | cat; echo done"),
        (9, "JOB 2>&1 | sed 's/^/[12:00:01] /'"),
        (9, "JOB 2>&1 | sed 's/^/Jan 02 12:00:01 /'"),
        (9, "JOB 2>&1 | sed 's/^/[node1] /'"),
        (4, f"exec {sys.executable} -c 'import os; os.system(\"JOB\")'"),
    ],
)
def test_a_traceback_of_the_main_module(tmp_path, last_step, line):
    job = run(tmp_path, f"steps(1, {last_step})\nfail()", line, expected=1)
    assert first_lines(job) == ["the command failed: KeyError: 'labels'"]


@pytest.mark.parametrize(
    "script",
    [
        f"{LOGS}    sys.exit(1)",
        "def main():\n" + textwrap.indent(f"{LOGS}    sys.exit(1)\n", "    ") + "main()",
        "try:\n    fail()\nexcept (OSError, KeyboardInterrupt):\n    pass",
        "import json\ntry:\n    fail()\nexcept json.JSONDecodeError:\n    pass",
    ],
)
def test_a_handler_that_does_not_go_on(tmp_path, script):
    assert "KeyError" in first_lines(run(tmp_path, f"steps(1, 9)\n{script}", "JOB 2>&1 | cat", expected=1))[0]


@pytest.mark.parametrize(("imports", "expected"), [("json", 0), ("json\nif 0: import torch", 1)])
def test_another_script_after_the_training_counts_if_it_trains(tmp_path, imports, expected):
    (tmp_path / "next.py").write_text(f"import {imports}\n{{}}['axis']")
    script = "time.sleep(1); steps(1, 9); time.sleep(1)"
    run(tmp_path, script, f"JOB; {sys.executable} next.py || echo never mind", expected)


@pytest.mark.parametrize(("last_step", "expected"), [(4, 1), (9, 0)])
def test_a_segmentation_fault_counts_before_the_last_step(tmp_path, last_step, expected):
    run(tmp_path, f"steps(1, {last_step}); os.kill(os.getpid(), 11)", "JOB 2>&1 | cat", expected)


@pytest.mark.parametrize(
    ("last_step", "ending", "expected"),
    [(4, "os.kill(os.getpid(), 9)", 1), (4, "sys.exit()", 0), (9, "os._exit(0)", 0)],
)
def test_a_guarded_rank_that_vanishes_before_the_last_step(tmp_path, last_step, ending, expected):
    text = f"one = engine()\ntrain(one, 2, 'saves')\nprint('step {last_step}/9 loss 1')\n{ending}"
    small_jobs.script(tmp_path, text)
    run(tmp_path, (tmp_path / "job.py").read_text(), "JOB 2>&1 | cat", expected)


def test_a_bar_that_tqdm_redraws_as_the_job_dies_is_no_further_step(tmp_path):
    script = "from tqdm import tqdm\nbar = tqdm(total=9, mininterval=60)\nbar.update(5)\n"
    script += "atexit.register(bar.close)\nfail()"
    job = run(tmp_path, script, "JOB 2>&1 | cat", expected=1)
    assert job.output.rindex("5/9") > job.output.index("KeyError")


def test_a_script_that_never_started(tmp_path):
    job = run(tmp_path, "", f"{sys.executable} absent.py | cat", expected=1)
    assert "can't open file" in first_lines(job)[0]


@pytest.mark.parametrize("line", ["JOB > log 2>&1; echo done", "JOB 2> log; echo step 9/9 loss 1"])
def test_a_guarded_rank_needs_no_output(tmp_path, line):
    job = run(tmp_path, GUARDED + "steps(1, 8)\nfail()", line, expected=1)
    assert first_lines(job) == ["rank 0 failed: KeyError: 'labels'"]


def test_a_record_that_a_full_disk_left_empty_counts_too(tmp_path):
    line = "mkdir -p run/supervisor/attempt-0; touch run/supervisor/attempt-0/host-1.error"
    assert "status hides" in first_lines(run(tmp_path, "", line, expected=1))[0]


def test_a_config_error_behind_a_pipe_is_still_not_retried(tmp_path):
    job = run(tmp_path, "import ds_guard\nraise ds_guard.ConfigError('no such key')", "JOB | cat", expected=1)
    assert job.events("stop")[0].reason == "config"


@pytest.mark.parametrize(
    ("script", "line"),
    [
        (f"steps(1, 2)\n{LOGS}steps(3, 9)", "JOB 2>&1 | cat"),
        (f"steps(1, 2)\n{LOGS}steps(3, 4)", "JOB | grep -v Warning"),
        (f"steps(1, 9)\n{LOGS}print('saved')", "JOB 2>&1 | cat"),
        (f"steps(1, 9)\n{LOGS}", "exec JOB"),
        (f"steps(1, 9)\n{LOGS}", "JOB 2>&1 | cat"),
        (f"steps(1, 4)\n{LOGS}    sys.exit(0)", "JOB 2>&1 | cat"),
        ("def main():\n" + "".join(f"    {line}\n" for line in LOGS.splitlines()) + "main()", "JOB; true"),
        ("steps(1, 9)\nthreading.Thread(target=fail).start()", "JOB 2>&1 | cat"),
        ("steps(1, 9)\natexit.register(fail)", "JOB 2>&1 | cat"),
        ("steps(1, 9)\ntype('Doomed', (), {'__del__': lambda _: fail()})()", "JOB 2>&1 | cat"),
        ("if sys.argv[1:]: fail()\ntime.sleep(1.5); steps(1, 9); time.sleep(1)", "JOB first || JOB"),
    ],
)
def test_tracebacks_that_are_no_failure(tmp_path, script, line):
    assert "KeyError" in run(tmp_path, script, line, expected=0).output


RANKS = """
import torch
rank, restarts = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
store = torch.distributed.FileStore(f"store-{restarts}", 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
torch.distributed.barrier()
if (rank, restarts) == (1, "0"):
    fail()
"""


def test_a_rank_under_torchrun_after_the_last_step(tmp_path):
    job = run(tmp_path, f"steps(1, 9)\n{RANKS}", f"{words(torchrun(2))} job.py | grep loss", expected=1)
    assert first_lines(job) == ["rank 1 failed: KeyError: 'labels'"]


def test_a_killed_rank_of_which_only_the_launcher_tells(tmp_path):
    line = f"{words(deepspeed_launcher(1))} job.py 2>&1 | cat"
    job = run(tmp_path, "steps(1, 9); time.sleep(1); os.kill(os.getpid(), 9)", line, expected=1)
    assert first_lines(job)[0].startswith("rank 0 was killed by signal 9")


def test_a_failure_that_torchrun_restarted_from_is_none_even_if_no_step_is_printed(tmp_path):
    line = f"{words(torchrun(2))} --max-restarts 1 job.py | cat"
    assert "[rank1]: KeyError" in run(tmp_path, RANKS, line, expected=0).output
