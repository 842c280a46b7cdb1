"""Phases and stalls of real guarded engines, under the real supervisor."""

import faulthandler
import json
import subprocess
import sys
import textwrap
import threading

import pytest

from ds_guard.liveness.stacks import stack_of
from tests.support.hanging import notices, wait_until
from tests.support.ranks import free_port
from tests.support.supervising import Job, supervise
from tests.support.training import make_config

PRELUDE = """
import os, signal, sys, time, torch
import ds_guard
from tests.support.cpu import prepare_deepspeed
from tests.support.training import make_batch, make_config, make_engine, train_step

class SlowToSave:
    def __reduce__(self):
        time.sleep(3.5)
        return int, ()

def start(rank, size):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1] if size > 1 else "0")
    return make_engine(make_config())

prepare_deepspeed()
attempt = int(os.environ["DS_GUARD_ATTEMPT"])
"""


def script(text):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(text), free_port()]


def test_slow_phases_pass_and_a_frozen_rank_is_named_with_its_stack(tmp_path):
    command = script("""
        def freeze_here():
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)

        rank = 0 if os.fork() else 1
        engine = start(rank, 2)
        time.sleep(3.5)
        train_step(engine, 0)
        engine.eval()
        time.sleep(3.5)
        engine.train()
        engine.save_checkpoint("saved", client_state={"slow": SlowToSave()})
        train_step(engine, 1)
        if rank == 1:
            engine(make_batch(engine, 2))
            time.sleep(0.5)
            freeze_here()
        time.sleep(600)
    """)
    job = supervise(tmp_path, command, "--stall-timeout", 3, "--max-restarts", 0).finish(
        expected=1, timeout=120
    )
    message = job.events("stop")[0].message
    assert (
        "rank 1 is stopped by a signal or a debugger; no progress for 3 s in training after step 2" in message
    )
    assert message.splitlines()[-1].endswith("in freeze_here")


def test_a_step_just_before_a_kill_counts_as_progress(tmp_path):
    command = script("""
        engine = start(0, 1)
        for seed in range(attempt + 1):
            train_step(engine, seed)
        if attempt < 2:
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = supervise(tmp_path, command, "--max-fruitless", 1).finish(timeout=120)
    assert [one.step for one in job.events("restart")] == [1, 2]


def test_the_training_stack_is_found_whichever_thread_dumps(tmp_path):
    def dump_from_here():
        with open(tmp_path / "dump", "w") as file:
            faulthandler.dump_traceback(file, all_threads=True)

    other = threading.Thread(target=dump_from_here)
    other.start()
    other.join()
    dump = (tmp_path / "dump").read_text()
    assert "whichever_thread_dumps" in stack_of(threading.get_ident(), dump)
    assert "dump_from_here" not in stack_of(threading.get_ident(), dump)
    assert stack_of(other.ident, dump).endswith("in dump_from_here\n")


def test_a_hang_is_explained_before_the_timeout_ends_the_attempt(tmp_path):
    command = script("""
        def wait_for_data():
            time.sleep(600)

        rank = 0 if os.fork() else 1
        engine = start(rank, 2)
        for seed in range(4):
            if (rank, seed) == (1, 3):
                wait_for_data()
            train_step(engine, seed)
    """)
    job = supervise(tmp_path, command, "--stall-timeout", 8, "--max-restarts", 0).finish(1, timeout=120)
    (notice,), stop = notices(tmp_path / "run", "hang"), job.events("stop")[-1]
    cause = notice.message.partition("; no progress")[0]
    assert cause.startswith("rank 1 has not arrived (in wait_for_data, ")
    assert "rank 0 waits in all_reduce #" in cause
    assert cause in stop.message.splitlines()[0]


def test_an_unwritable_run_directory_is_no_stall_but_a_later_hang_is(tmp_path):
    command = script("""
        import re, resource

        def match_for_ever():
            re.match("(a+)+b", "a" * 100)

        engine = start(0, 1)
        train_step(engine, 0)
        # The supervisor can write and the rank cannot, so only the printed steps tell of it.
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        for step in range(2, 25):
            print(f"step {step}/999 loss {train_step(engine, step)}", flush=True)
            time.sleep(0.2)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        print("printing no more", flush=True)
        while not os.path.exists("hang"):
            train_step(engine, 0)
            time.sleep(0.2)
        time.sleep(0.5)
        match_for_ever()
    """)
    job = supervise(tmp_path, command, "--stall-timeout", 3, "--max-restarts", 0)
    job.wait_for("printing no more", timeout=120)
    # Permissions would not stop root, but a file in the directory's place does.
    (tmp_path / "run").rename(tmp_path / "away")
    (tmp_path / "run").touch()
    job.wait_for("the run directory is full or unwritable")
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(5)
    (tmp_path / "run").unlink()
    (tmp_path / "away").rename(tmp_path / "run")
    (tmp_path / "hang").touch()
    first_line = job.finish(expected=1).events("stop")[-1].message.splitlines()[0]
    assert "rank 0 holds the GIL (in match_for_ever, " in first_line


def test_bare_torchrun_leaves_the_diagnosis_in_the_run_directory(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(make_config(stage=2)))
    variables = ["env", "DS_GUARD_RUN_DIR=run", "DS_GUARD_HANG_SECONDS=2"]
    launcher = ["torchrun", "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2]
    loop = ["-m", "tests.support.faulty_loop", "--out", ".", "--config", "ds.json", "--fault", "hang@8"]
    job = Job(tmp_path, [*variables, *launcher, *loop])
    try:
        job.wait_for("ds_guard: rank 1 has not arrived (in wait_for_data_that_never_comes, ", timeout=120)
        (notice,) = wait_until(lambda: notices(tmp_path / "run", "hang"))
    finally:
        job.process.terminate()
        job.finish(expected=1)
    assert (notice.ranks, notice.step) == ([1], 7)
