"""Phases and stalls, with real processes whose stand-in engine spares each one DeepSpeed's start-up."""

import faulthandler
import sys
import textwrap
import threading

from ds_guard.ops.supervisor.stalls import stack_of
from tests.support.supervising import supervise

PRELUDE = """
import os, signal, time, torch
from ds_guard.events.supervision import Plan
from ds_guard.runtime.supervision.heartbeat import Pulse

class Engine(torch.nn.Module):
    global_steps = 0
    def __init__(self):
        super().__init__()
        self.module = torch.nn.Identity()
    def forward(self):
        pass
    def step(self):
        self.global_steps += 1
    def save_checkpoint(self, seconds):
        time.sleep(seconds)

def start(rank):
    engine, pulse = Engine(), Pulse(Plan.model_validate_json(os.environ["DS_GUARD_PLAN"]), rank)
    pulse.start()
    pulse.follow(engine)
    return engine

attempt = int(os.environ["DS_GUARD_ATTEMPT"])
"""


def script(text):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(text)]


def test_slow_phases_pass_and_a_frozen_rank_is_named_with_its_stack(tmp_path):
    command = script("""
        def freeze_here():
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)

        rank = 0 if os.fork() else 1
        engine = start(rank)
        time.sleep(2.5)
        engine.step()
        engine.eval()
        time.sleep(2.5)
        engine.train()
        engine.save_checkpoint(2.5)
        engine.step()
        if rank == 1:
            engine()
            time.sleep(0.5)
            freeze_here()
        time.sleep(600)
    """)
    job = supervise(tmp_path, command, "--stall-timeout", 2, "--max-restarts", 0).finish(
        expected=1, timeout=120
    )
    message = job.events("stop")[0].message
    assert "no progress for 2 s in training after step 2; rank 1 stopped first" in message
    assert message.splitlines()[-1].endswith("in freeze_here")


def test_a_step_just_before_a_kill_counts_as_progress(tmp_path):
    command = script("""
        engine = start(0)
        for _ in range(attempt + 1):
            engine.step()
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
