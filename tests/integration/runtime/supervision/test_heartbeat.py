"""Phases and stalls of real guarded engines, under the real supervisor."""

import faulthandler
import sys
import textwrap
import threading

from ds_guard.ops.supervisor.stalls import stack_of
from tests.support.ranks import free_port
from tests.support.supervising import supervise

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
    assert "no progress for 3 s in training after step 2; rank 1 stopped first" in message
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
