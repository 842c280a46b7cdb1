"""Crashes that need a GPU, Slurm or many nodes, in the words that those print."""

import contextlib
import os
import random
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.logs.deepspeed_runner import RunnerLog
from ds_guard.logs.printed import read_printed
from ds_guard.ops.supervisor.crashes import evidence
from ds_guard.ops.supervisor.crashes.blame import Evidence, explain, is_same_mistake
from ds_guard.ops.supervisor.ranks import Death, LocalRanks

SITE = "/venv/lib/python3.11/site-packages"
ENGINE = f"{SITE}/deepspeed/runtime/engine.py"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB."
WATCHDOG = (
    "[rank0]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=412, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for "
    "600021 milliseconds before timing out.\n"
)
ECHO = "torch.distributed.DistBackendError: NCCL error: ncclRemoteError: remote process exited"


def traceback(error, *frames, label=""):
    lines = ["Traceback (most recent call last):"]
    for file, function in [("train.py", "<module>"), *frames]:
        lines += [f'  File "{file}", line 7, in {function}', "    work()"]
    return "".join(f"{label}{line}\n" for line in [*lines, *error.splitlines()])


def first_line(text, exit_code=1, **known):
    return explain(Evidence(read_printed(text), exit_code, **known)).message.partition("\n")[0]


@pytest.mark.parametrize(
    ("frames", "phase"),
    [
        ([(ENGINE, "forward")], "in the forward pass"),
        ([(ENGINE, "backward"), ("model.py", "forward")], "in the backward pass"),
        ([(f"{SITE}/accelerate/accelerator.py", "backward"), (ENGINE, "step")], "in the optimizer step"),
        ([(f"{SITE}/deepspeed/__init__.py", "initialize")], "during start-up"),
        ([("train.py", "evaluate"), (ENGINE, "forward")], "in evaluation"),
        ([(ENGINE, "save_checkpoint")], "while saving"),
    ],
)
def test_the_phase_of_running_out_of_gpu_memory(frames, phase):
    text = traceback(OUT_OF_MEMORY, *frames, label="[rank5]: ")
    assert first_line(text) == f"rank 5 ran out of GPU memory {phase}: 20.00 MiB requested"


@pytest.mark.parametrize(
    ("text", "code", "line"),
    [
        (WATCHDOG, 1, "rank 0 timed out in a collective: ALLREDUCE number 412, after 600 s"),
        (WATCHDOG + traceback("KeyError: 3", label="b: [rank9]: "), 1, "rank 9 failed: KeyError: 3"),
        (
            traceback(ECHO, label="[rank0]: ")
            + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
            + "srun: error: gpu-2: task 11: Out Of Memory\n",
            1,
            "task 11 on gpu-2 was killed by signal 9 (SIGKILL) because host memory ran out",
        ),
        (traceback(ECHO, label="[rank2]: "), 1, "rank 2 lost its connection to another rank: DistB"),
        (" 50%|#####| 5/10 [00:01" + traceback("KeyError: 3", label="[rank1]: "), 1, "rank 1 failed: KeyE"),
        (traceback("ValueError: only logged"), -11, "the command was killed by signal 11 (SIGSEGV)"),
        (
            traceback("ImportError: \nIt needs peft") + "bye\n",
            1,
            "the command failed: ImportError: It needs peft",
        ),
        ("srun: error: n1: task 0: User defined signal 1", 138, "task 0 on n1 was killed by signal 10"),
        ("srun: error: Unable to create step", 1, "the command exited with status 1"),
        (
            "usage: a.py [-h]\na.py: error: lr is too high",
            2,
            "the command failed: a.py: error: lr is too high",
        ),
        (
            traceback("ConnectionError: no route")
            + "\nDuring handling of the above exception, another exception occurred:\n\n"
            + traceback("ImportError: cannot fetch the kernel"),
            1,
            "the command met a network error: ConnectionError: no route",
        ),
    ],
)
def test_first_lines(text, code, line):
    assert first_line(text, code).startswith(line)


def test_a_killed_rank_comes_before_the_errors_of_those_that_outlived_it():
    text = traceback(
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated.", label="[rank0]: "
    )
    text += "[ERROR] [launch.py:341:sigkill_handler] ['python'] exits with return code = -9"
    deaths = [Death(2, 102, 0), Death(0, 100, 0)]
    assert first_line(text, 247, deaths=deaths).startswith("rank 2 was killed by signal 9")
    assert first_line(text, 247, deaths=deaths[::-1]).startswith("rank 0 lost a data-loader worker")


def test_a_kill_is_known_when_the_launcher_reports_only_the_peers_status():
    variables = {"RANK": "1", "CROSS_RANK": "0", "PATH": os.environ["PATH"]}
    rank = subprocess.Popen(
        ["sh", "-c", "echo; read x"], env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    with rank, contextlib.closing(LocalRanks()) as ranks:
        rank.stdout.readline()
        ranks.refresh([psutil.Process(rank.pid)])
        rank.kill()
        os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOWAIT)
        ranks.note_deaths()
    text = traceback(ECHO, label="[rank0]: ") + "['python'] exits with return code = 1"
    assert first_line(text, deaths=ranks.deaths).startswith("rank 1 was killed by signal 9")


def test_a_rank_that_leaves_early_with_success_is_the_cause():
    text = "Process 101 exits successfully.\n" + traceback(ECHO, label="[rank0]: ")
    line = first_line(text, deaths=[Death(1, 101, 0, code=0), Death(0, 100, 0, code=1)])
    assert line == "rank 1 exited with status 0 while others waited for it"


def test_a_kill_is_put_down_to_host_memory_when_the_kernel_counts_one(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_VMSTAT", counters := tmp_path / "vmstat")
    counters.write_text("pgfault 9\noom_kill 3\n")
    keeper = evidence.EvidenceKeeper(tmp_path, ranks := LocalRanks())
    assert "perhaps for host memory" in explain(keeper.gather(-9)).message
    counters.write_text("pgfault 9\noom_kill 4\n")
    assert "because host memory ran out" in explain(keeper.gather(-9)).message
    ranks.close()


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_mistake_is_recognised_when_ranks_print_into_each_others_lines(ranks):
    writes = ["Traceback (most recent call last):\n", '  File "train.py", line 1, in <module>\n', "    "]
    writes += ["import flash_atn", "\n", "ModuleNotFoundError", ": ", "No module named 'flash_atn'", "\n"]
    for seed in range(100):
        turns, left = list(range(ranks)) * len(writes), [iter(writes) for _ in range(ranks)]
        random.Random(seed).shuffle(turns)
        text = "".join(next(left[rank]) for rank in turns)
        crash = explain(Evidence(read_printed(text), 1))
        assert "failed: ModuleNotFoundError" in crash.message, text
        assert is_same_mistake(crash.mistake, "ModuleNotFoundError: No module named 'flash_atn'"), text


@pytest.mark.parametrize("piece", [1, 7, 4096])
@pytest.mark.parametrize(
    ("last_line", "is_open"),
    [
        ("step 9", True),
        ("a: [INFO] [launch.py:285:main] Process 7 exits successfully.", False),
        ("[ERROR] [launch.py:259:sigkill_handler] ['python'] exits with return code = 1", False),
    ],
)
def test_a_launch_is_open_until_a_launcher_reports_its_end(piece, last_line, is_open):
    text = "[INFO] [runner.py:618:main] cmd = pdsh -w a python -u -m deepspeed.launcher.launch train.py\n"
    data, log = f"{text}step 8\r{last_line}\n".encode(), RunnerLog()
    for start in range(0, len(data), piece):
        log.hear(data[start : start + piece])
    assert log.has_open_launch == is_open


LINES = [
    *traceback("TypeError: x", (ENGINE, "step"), label="[rank1]: ").splitlines(),
    *traceback("RuntimeError: Caught KeyError in DataLoader worker process 0.\nOriginal ").splitlines(),
    *traceback(ECHO, label="node-1: ").splitlines(),
    WATCHDOG,
    "The above exception was the direct cause of the following exception:",
    "failed (exitcode: -9) local_rank: 1 (pid: 12)",
    "exitcode  : -64 (pid: 12)",
    "exits with return code = 0",
    "process 1 terminated with signal SIG_IGN",
    "srun: error: a: tasks 0-3: Exited with exit code 255",
]


@given(st.lists(st.sampled_from(LINES) | st.text(max_size=8), max_size=30), st.integers(-64, 255) | st.none())
def test_any_output_gets_a_cause_and_advice(lines, code):
    assert len(explain(Evidence(read_printed("\n".join(lines)), code, {0, 1})).message.splitlines()) >= 2


def test_a_peers_echo_is_not_quoted_when_the_cause_was_ended_before_it_spoke():
    line = first_line(traceback(ECHO, label="[rank0]: "), ranks={0, 1})
    assert line == "rank 1 printed no error, but its peers lost their connection"


def test_an_error_that_was_logged_before_an_exit_is_quoted():
    text = traceback("KeyError: 'labels'") + traceback(ECHO, label="[rank0]: ")
    text += "failed (exitcode: 1) local_rank: 1 (pid: 7)\nrank : 1 (local_rank: 1)\nexitcode : 1 (pid: 7)\n"
    assert first_line(text) == "rank 1 exited with status 1, after this was logged: KeyError: 'labels'"


def test_the_cause_is_found_inside_an_exception_group():
    lines = [
        "  + Exception Group Traceback (most recent call last):",
        '  |   File "train.py", line 7, in <module>',
        "  | ExceptionGroup: loaders (1 sub-exception)",
        "  +-+---------------- 1 ----------------",
        "    | OSError: [Errno 28] No space left on device",
    ]
    assert first_line("".join(f"[rank1]: {line}\n" for line in lines)).startswith(
        "rank 1 found the disk full"
    )
