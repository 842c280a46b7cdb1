"""Compares the time that the supervisor takes to choose a resume point, for 2 GB and for 20 MB.

Each checkpoint is a real guarded ZeRO-2 save of a model with 24 layers. The choice starts with no stored
verdict, as it does after a failure. A full scan of each is timed beside it.

    python benchmarks/resume_choice.py [--rounds 30]
"""

from __future__ import annotations

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from whole_process import judge

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.scan import scan
from ds_guard.liveness.plan import verdict_dir
from ds_guard.ops.supervisor.checkpoints import RunCheckpoints
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.processes import StopRequests
from ds_guard.ops.supervisor.runs import read_run

LAYERS = 24
BYTES_PER_PARAMETER = 2 + 3 * 4
TRAINS = f"""
import sys, torch, ds_guard
from examples.cpu_setup import prepare_deepspeed
prepare_deepspeed()
width = int(sys.argv[1])
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range({LAYERS})))
config = {{"train_batch_size": 1, "bf16": {{"enabled": True}}, "zero_optimization": {{"stage": 2}}}}
engine, *_ = ds_guard.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
engine.backward(engine(torch.ones(1, width, dtype=torch.bfloat16)).sum())
engine.step()
engine.save_checkpoint("saves")
"""


def train(directory: Path, size: float) -> None:
    width = round(math.sqrt(size / BYTES_PER_PARAMETER / LAYERS))
    alone = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    variables = {**os.environ, **alone, "DS_ACCELERATOR": "cpu", "PYTHONPATH": str(Path(__file__).parents[1])}
    supervise = [str(Path(sys.executable).with_name("ds-guard")), "supervise", "--run-dir", "run", "--"]
    directory.mkdir()
    command = [*supervise, sys.executable, "-c", TRAINS, str(width)]
    subprocess.run(command, cwd=directory, env=variables, check=True, capture_output=True)


def time_choice(directory: Path) -> float:
    run_dir = directory / "run"
    shutil.rmtree(verdict_dir(run_dir), ignore_errors=True)
    run = read_run(run_dir)
    assert run is not None
    began = time.perf_counter()
    checkpoints = RunCheckpoints(Options([], run_dir), run, StopRequests())
    checkpoints.prepare_restart(None)
    seconds = time.perf_counter() - began
    if checkpoints.newest is None or checkpoints.newest.step != 1:
        sys.exit("the saved checkpoint was not chosen")
    return seconds


def time_scan(directory: Path) -> float:
    began = time.perf_counter()
    if problems := list(scan(Checkpoint(directory / "saves/global_step1"))):
        sys.exit(f"the checkpoint should be clean, but {problems[0]}")
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        places = {size: Path(scratch, f"{size:.0f}").resolve() for size in (20e6, 2e9)}
        for size, place in places.items():
            train(place, size)
        os.sync()
        times = [[time_choice(place) for place in places.values()] for _ in range(rounds)]
        for place, seconds in zip(places.values(), zip(*times, strict=True), strict=True):
            megabytes = sum(file.stat().st_size for file in (place / "saves").rglob("*")) / 1e6
            choosing, scanning = 1000 * statistics.median(seconds), 1000 * time_scan(place)
            print(f"{megabytes:,.0f} MB: chosen in {choosing:.1f} ms; a full scan takes {scanning:.0f} ms")
    ratio = statistics.median(large / small for small, large in times)
    return judge({f"2 GB takes {ratio:.2f} times as long as 20 MB (at most 1.25)": ratio <= 1.25})


if __name__ == "__main__":
    sys.exit(main())
