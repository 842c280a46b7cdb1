"""Compares a full scan of a checkpoint, and its hashing, on two cores and on one.

The checkpoint has the layout of a bf16 ZeRO-2 save by Trainer on two ranks: the weights as safetensors and
in the model file, and each rank's flat fp32 weights and Adam moments. It is read from the page cache, so
the figures show the processor's part, and slower storage sets a limit of its own.

    python benchmarks/scan_speed.py [--gigabytes 2] [--rounds 5]
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from whole_process import judge

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.scan import scan
from ds_guard.ops.hashes import list_files

WIDTH = 1024
RANKS = 2
BYTES_PER_PARAMETER = 2 + 2 + 3 * 4
LAYER = {"attention.qkv": (3 * WIDTH, WIDTH), "attention.out": (WIDTH, WIDTH), "norm": (WIDTH,)}
LAYER |= {"mlp.up": (4 * WIDTH, WIDTH), "mlp.down": (WIDTH, 4 * WIDTH)}


def write_checkpoint(folder: Path, gigabytes: float) -> None:
    layers = max(1, round(gigabytes * 1e9 / BYTES_PER_PARAMETER / (12 * WIDTH**2)))
    weights = {
        f"layers.{layer}.{name}.weight": (0.02 * torch.randn(shape)).bfloat16()
        for layer in range(layers)
        for name, shape in LAYER.items()
    }
    (tag := folder / "global_step1").mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "trainer_state.json").write_text('{"global_step": 1}')
    (folder / "latest").write_text(tag.name)
    model = {"module": weights, "global_steps": 1, "dp_world_size": RANKS, "mp_world_size": 1}
    torch.save(model, tag / "mp_rank_00_model_states.pt")
    for rank, part in enumerate(torch.cat([one.flatten() for one in weights.values()]).chunk(RANKS)):
        gradient = 1e-3 * torch.randn(len(part))
        state = {
            "single_partition_of_fp32_groups": [part.float()],
            "base_optimizer_state": {"state": {0: {"exp_avg": gradient, "exp_avg_sq": gradient**2}}},
        }
        torch.save(
            {"optimizer_state_dict": state}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        )


def scan_fully(folder: Path) -> None:
    if problems := list(scan(Checkpoint(folder))):
        sys.exit(f"the checkpoint should be clean, but {problems[0]}")


def speed_up(name: str, work: Callable[[], object], gigabytes: float, rounds: int) -> float:
    """Return the median ratio of rounds that each run on one core and then on two."""
    cores = sorted(os.sched_getaffinity(0))
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(rounds):
        for count, times in seconds.items():
            os.sched_setaffinity(0, cores[:count])
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    os.sched_setaffinity(0, cores)
    ratios = [one / two for one, two in zip(*seconds.values(), strict=True)]
    one, two = (gigabytes / statistics.median(times) for times in seconds.values())
    print(
        f"{name}: {one:.2f} GB/s on one core, {two:.2f} on two; ratios {min(ratios):.2f} to {max(ratios):.2f}"
    )
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("this benchmark needs two cores")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoint-1")
        write_checkpoint(folder, arguments.gigabytes)
        os.sync()  # writing back would take a core
        size = sum(file.stat().st_size for file in folder.rglob("*")) / 1e9
        print(f"a checkpoint of {size:.2f} GB; load average {os.getloadavg()[0]:.2f}")
        scanning = speed_up("scan", lambda: scan_fully(folder), size, arguments.rounds)
        hashing = speed_up("hash", lambda: list_files(folder, hashes=True), size, arguments.rounds)
    print(f"hashing on two cores is {hashing:.2f} times as fast as on one")
    return judge(
        {f"a scan on two cores is {scanning:.2f} times as fast as on one (at least 1.6)": scanning >= 1.6}
    )


if __name__ == "__main__":
    sys.exit(main())
