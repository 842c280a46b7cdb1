"""Stalls before any engine exists, and real op builds that fail or are cut short."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from ds_guard.ops.supervisor.build_locks import BuildLocks
from tests.support.supervising import first_lines, supervise, torchrun

pytestmark = pytest.mark.long

TIMEOUT = 300
STALLS = """
import os, resource, threading, time
resource.setrlimit(resource.RLIMIT_CORE, [resource.getrlimit(resource.RLIMIT_CORE)[1]] * 2)
def wait_for_data():
    time.sleep(600)
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
wait_for_data()
"""
# It prints until it is under way, so that a slow start is not taken for the stall.
PRELUDE = """
import os, threading, time
under_way = threading.Event()
def tick():
    while not under_way.wait(0.3) and not os.path.exists("compiling"):
        print("starting")
threading.Thread(target=tick, daemon=True).start()
import torch
"""
BUILDS = """
from torch.utils.cpp_extension import load_inline
if os.environ.get("RANK") == "1":
    while not os.path.exists("compiling"):
        time.sleep(0.05)
    time.sleep(2)
    raise KeyError("labels")
load_inline("op", "int one() { return 1; }", no_implicit_headers=True)
"""


def compiler(directory, on_compiling):
    """Return the variables for a build whose compiler first runs a shell command."""
    path = directory / "g++"
    path.write_text(f'#!/bin/sh\ncase "$*" in *" -c "*) {on_compiling};; esac\nexec g++ "$@"\n')
    path.chmod(0o755)
    return ["env", f"CXX={path}", f"TORCH_EXTENSIONS_DIR={directory / 'ops'}"]


def slow_build(directory):
    (directory / "job.py").write_text(PRELUDE + BUILDS)
    return compiler(directory, f"touch {directory}/compiling; sleep 600")


def wait_for_the_compiler(job):
    subprocess.run(
        ["sh", "-c", "until [ -e compiling ]; do sleep 0.1; done"], cwd=job.directory, timeout=TIMEOUT
    )
    assert (job.directory / "ops/op/lock").exists()


@pytest.mark.parametrize("line", ["exec JOB", "JOB > log 2>&1; true", "JOB 2>&1 | grep -v Warning"])
def test_a_stall_comes_with_its_stack_and_no_core(tmp_path, line):
    (tmp_path / "job.py").write_text(STALLS)
    command = ["sh", "-c", line.replace("JOB", f"{sys.executable} job.py")]
    job = supervise(tmp_path, command, "--phase-timeout", 2, "--max-restarts", 0).finish(expected=1)
    assert first_lines(job) == ["no progress for 2 s in start-up"]
    assert job.events("stop")[0].message.endswith('job.py", line 5 in wait_for_data\n')
    assert not list(tmp_path.glob("core*"))


def test_the_stack_is_that_of_the_rank_that_the_others_wait_for(tmp_path):
    script = """
if os.environ["DS_GUARD_ATTEMPT"] == "0":
    import ds_guard
    torch.distributed.init_process_group("gloo")
    under_way.set()
    def read_the_data():
        time.sleep(600)
    if os.environ["RANK"] == "1":
        read_the_data()
    torch.distributed.barrier()
"""
    (tmp_path / "job.py").write_text(PRELUDE + script)
    job = supervise(tmp_path, [*torchrun(2), "job.py"], "--phase-timeout", 12).finish(timeout=TIMEOUT)
    (restart,) = job.events("restart")
    assert (restart.cause, restart.stalled_rank) == ("stall", 1)
    assert restart.stack.endswith("in read_the_data\n")


def test_a_build_that_stalls_leaves_no_lock(tmp_path):
    command = [*slow_build(tmp_path), sys.executable, "job.py"]
    job = supervise(tmp_path, command, "--phase-timeout", 3, "--max-restarts", 0)
    wait_for_the_compiler(job)
    assert "_run_ninja_build" in job.finish(expected=1).events("stop")[0].message
    assert not (tmp_path / "ops/op/lock").exists()


def test_a_build_that_stalls_on_another_node_leaves_no_lock(tmp_path, slurm):
    command = ["srun", "--nodelist=127.0.0.2", *slow_build(tmp_path), sys.executable, "job.py"]
    job = supervise(tmp_path, command, "--phase-timeout", 8, "--max-restarts", 0, under=slurm.prefix)
    wait_for_the_compiler(job)
    assert "_run_ninja_build" in job.finish(expected=1).events("stop")[0].message
    assert not (tmp_path / "ops/op/lock").exists()


def test_a_build_that_a_peers_failure_ends_leaves_no_lock(tmp_path):
    job = supervise(tmp_path, [*slow_build(tmp_path), *torchrun(2), "job.py"], "--max-restarts", 0)
    wait_for_the_compiler(job)
    assert first_lines(job.finish(expected=1, timeout=TIMEOUT)) == ["rank 1 failed: KeyError: 'labels'"]
    assert not (tmp_path / "ops/op/lock").exists()


def test_a_signal_removes_the_lock_of_the_job_that_builds_and_not_of_one_that_waits(tmp_path):
    command = [*slow_build(tmp_path), sys.executable, "job.py"]
    builder = supervise(tmp_path, command, "--run-dir", "builder", name="builder")
    try:
        wait_for_the_compiler(builder)
        waits = (
            "from torch.utils.file_baton import FileBaton\nprint('waiting')\nFileBaton('ops/op/lock').wait()"
        )
        waiter = supervise(tmp_path, [sys.executable, "-c", waits])
        waiter.wait_for("waiting", TIMEOUT)
        waiter.process.terminate()
        waiter.finish(expected=143)
        assert (tmp_path / "ops/op/lock").exists()
    finally:
        builder.process.terminate()
        builder.finish(expected=143)
    assert not (tmp_path / "ops/op/lock").exists()


def holding(directory, expression):
    code = f"import os; held = {expression}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", code], cwd=directory, **pipes)
    process.stdout.readline()
    return process


AS_TORCH = "os.open('lock', os.O_CREAT | os.O_EXCL)"


@pytest.mark.parametrize("case", ["abandoned", "survives", "taken anew", "another's", "no build's"])
def test_only_an_abandoned_build_lock_is_removed(tmp_path, case):
    locks, others = BuildLocks(), [holding(tmp_path, AS_TORCH)] if case == "another's" else []
    opening = {"another's": "open('lock')", "no build's": "open('lock', 'w')"}.get(case, AS_TORCH)
    with holding(tmp_path, opening) as holder:
        locks.look(members := [psutil.Process(holder.pid)])
        if case != "survives":
            holder.send_signal(signal.SIGKILL)
            holder.wait()
        if case == "taken anew":
            (tmp_path / "lock").unlink()
            os.close(os.open(tmp_path / "lock", os.O_CREAT | os.O_EXCL))
        locks.remove_abandoned(members if case == "survives" else [])
        holder.kill()
    for other in others:
        other.communicate(b"\n")
    assert (tmp_path / "lock").exists() == (case != "abandoned")


def test_a_failed_build_of_deepspeeds_op(tmp_path):
    script = """
import atexit, time, torch
from deepspeed.ops.op_builder import CPUAdamBuilder
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
atexit.register(time.sleep, 2)  # so that the launcher ends neither before both have spoken
CPUAdamBuilder().load()
"""
    (tmp_path / "job.py").write_text(script)
    variables = compiler(tmp_path, 'sleep 2; set -- -include absent.h "$@"')
    job = supervise(tmp_path, [*variables, *torchrun(2), "job.py"], "--max-restarts", 0)
    (line,) = first_lines(job.finish(expected=1, timeout=TIMEOUT))
    assert "cpu_adam.so: cannot open shared object file" in job.output
    assert " could not build cpu_adam: " in line
    assert line.endswith("fatal error: absent.h: No such file or directory")
