"""Visible work between steps gets the phase timeout, and a hang that only looks busy does not."""

import sys

import pytest

from tests.support.supervising import first_lines, supervise, torchrun

pytestmark = pytest.mark.long

PAUSES = """
import os, socket, subprocess, sys, threading, time
from pathlib import Path

def repeat(work, seconds, rest=0.1):
    deadline, number = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        work(number := number + 1)
        time.sleep(rest)

def connection():
    server = socket.create_server(("127.0.0.1", 0))
    client, (peer, _) = socket.create_connection(server.getsockname()), server.accept()
    threading.Thread(target=repeat, args=(lambda _: peer.recv(2**20), 600, 0), daemon=True).start()
    return client

def writes(seconds):
    repeat(lambda _: Path("part").write_bytes(bytes(2**20)), seconds)

def sends(seconds):
    client = connection()
    repeat(lambda _: client.sendall(bytes(2**20)), seconds)

def has_a_child_write(seconds):
    copy = "while :; do dd if=/dev/zero of=part bs=1M count=1 2> /dev/null; sleep 0.1; done"
    subprocess.run(["timeout", str(seconds), "sh", "-c", copy])

def prints_progress(seconds):
    repeat(lambda number: print(f"Uploading: {number} of 9999 MB"), seconds)

def draws_a_bar(seconds):
    from tqdm import tqdm
    bar = tqdm(total=10**10, desc="model.safetensors", unit="B", unit_scale=True)
    repeat(lambda _: bar.update(10**9), seconds, rest=0.5)

def looks_busy(seconds):
    '''It polls a file and a server as fast as it can, while a thread logs and writes a little.'''
    def chatter(number):
        print(f"{time.ctime()} still alive, beat {number}")
        Path("metrics").write_bytes(bytes(4096))
    threading.Thread(target=repeat, args=(chatter, seconds), daemon=True).start()
    client = connection()
    Path("status").write_bytes(bytes(50_000))
    repeat(lambda _: (Path("status").read_bytes(), client.send(b"ready?" * 20)), seconds, 0.0005)
"""
UNGUARDED = """
print("step 1 loss 1.0")
globals()[sys.argv[1]](float(sys.argv[2]))
print("step 2 loss 1.0")
"""
GUARDED = """
os.environ["TORCHDYNAMO_DISABLE"] = "1"
socket.gethostname = lambda: "far-away"
from tests.support.cpu import prepare_deepspeed
from tests.support.training import make_config, make_engine, train_step
prepare_deepspeed()
engine = make_engine(make_config())
for pause, seconds in [(sends, 6), (has_a_child_write, 6), (prints_progress, 6), (looks_busy, 600)]:
    train_step(engine, 0)
    if engine.global_rank == 1:
        pause(seconds)
train_step(engine, 0)
"""


def run(directory, pause, seconds, *flags):
    command = [sys.executable, "-c", PAUSES + UNGUARDED, pause, seconds]
    return supervise(directory, command, "--stall-timeout", 2, "--max-restarts", 0, *flags)


@pytest.mark.parametrize("pause", ["writes", "sends", "prints_progress", "draws_a_bar"])
def test_work_without_the_guard(tmp_path, pause):
    run(tmp_path, pause, 4).finish()


def test_a_busy_looking_hang_without_the_guard(tmp_path):
    job = run(tmp_path, "looks_busy", 600).finish(expected=1)
    assert first_lines(job) == ["no progress for 2 s in training after step 1"]


def test_the_phase_timeout_bounds_the_work(tmp_path):
    job = run(tmp_path, "writes", 600, "--phase-timeout", 4).finish(expected=1)
    assert first_lines(job) == ["no progress for 4 s in work between steps after step 1"]


def test_a_guarded_rank_works_and_then_hangs_while_its_peer_waits(tmp_path):
    (tmp_path / "job.py").write_text(PAUSES + GUARDED)
    flags = ("--stall-timeout", 4, "--max-restarts", 0, "--grace", 0.5)
    (line,) = first_lines(
        supervise(tmp_path, [*torchrun(2), "job.py"], *flags).finish(expected=1, timeout=300)
    )
    assert line.startswith("rank 1 has not arrived")
    assert line.endswith("no progress for 4 s in training after step 4")
