"""Speed and memory of `ds-guard monitor --once` on a large Trainer log.

The log has a progress bar and a metrics line for every step, which is the densest that Trainer writes.
The counts that the monitor prints are checked, so a fast wrong answer fails.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOTAL_STEPS = 100_000_000
TARGET_MB_PER_SECOND = 100
TARGET_MEMORY_MB = 150


def write_log(path: Path, megabytes: int, bad_every: int) -> int:
    step = 0
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 10**6:
            file.write("".join(one_step(step + ahead, bad_every) for ahead in range(1, 1001)))
            step += 1000
    return step


def one_step(step: int, bad_every: int) -> str:
    bar = f"\r  5%|▌         | {step}/{TOTAL_STEPS} [1:02:03<20:11:42,  1.76it/s]"
    loss = "nan" if step % bad_every == 0 else f"{1 + step % 977 / 1000:.4g}"
    metrics = (
        f"{{'loss': '{loss}', 'grad_norm': '3.61', 'learning_rate': '4.75e-05', 'epoch': '{step / 1e6:.4g}'}}"
    )
    chatter = (
        "[2026-01-01 10:00:00,000] [INFO] [run.py:12] nanoGPT inference info\n" if step % 10 == 0 else ""
    )
    return f"{bar}\r{' ' * 60}\r{metrics}\n{chatter}"


def plain_read_seconds(path: Path) -> float:
    began = time.perf_counter()
    with path.open("rb") as file:
        while file.read(2**20):
            pass
    return time.perf_counter() - began


def run_monitor(path: Path) -> tuple[dict[str, object], float, float]:
    command = [Path(sys.executable).with_name("ds-guard"), "monitor", path, "--once", "--format", "json"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return json.loads(output), time.perf_counter() - began, peak_mb


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--bad-every", type=int, default=1000, help="steps between NaN losses")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.log")
        steps = write_log(path, arguments.megabytes, arguments.bad_every)
        megabytes = path.stat().st_size / 1e6
        baseline = plain_read_seconds(path)
        status, seconds, peak_mb = run_monitor(path)
    if (status["step"], status["nonfinite_events"]) != (steps, steps // arguments.bad_every):
        raise SystemExit(f"wrong status after {steps} steps: {status}")
    print(f"log      {megabytes:.0f} MB, {steps} steps, {status['nonfinite_events']} non-finite events")
    print(f"speed    {megabytes / seconds:.0f} MB/s, {seconds / baseline:.0f} times as long as a plain read")
    print(f"memory   {peak_mb:.0f} MB at most")
    return int(megabytes / seconds < TARGET_MB_PER_SECOND or peak_mb > TARGET_MEMORY_MB)


if __name__ == "__main__":
    sys.exit(main())
