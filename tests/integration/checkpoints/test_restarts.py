"""A run that is killed in a save together with its supervisor, and is started again."""

import sys

from tests.support.supervising import supervise

# It names its directory nowhere that the supervisor could guess, and always saves under one tag.
JOB = """
import os, pathlib, signal
from tests.support.cpu import prepare_deepspeed
from tests.support.faulty_loop import skip_the_compiler
from tests.support.ranks import free_port
from tests.support.training import make_config, make_engine, train_step

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
skip_the_compiler()
prepare_deepspeed()
engine = make_engine(make_config("fp32", 2))
engine.load_checkpoint("elsewhere")
print("resumed at", engine.global_steps, flush=True)

def die(*_):
    pathlib.Path("killed").touch()
    os.kill(int(pathlib.Path("supervisor.pid").read_text()), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)

while engine.global_steps < 2:
    train_step(engine, engine.global_steps)
    if engine.global_steps == 2 and not os.path.exists("killed"):
        engine._save_zero_checkpoint = die
    engine.save_checkpoint("elsewhere", "last")
"""


def test_a_new_supervisor_finds_the_torn_tag(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    first = supervise(tmp_path, [sys.executable, "job.py"], name="first")
    (tmp_path / "supervisor.pid").write_text(str(first.process.pid))
    assert first.process.wait(300) == -9, first.output
    second = supervise(tmp_path, [sys.executable, "job.py"], "--max-restarts", 0).finish(timeout=300)
    assert "resumed at 0" in second.output
    assert len(list(tmp_path.glob("elsewhere/unusable-1-last/*.pt"))) == 2
    assert not list(tmp_path.glob("run/supervisor/saving/*"))
