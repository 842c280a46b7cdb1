"""The least memory on which jobs really train, against what `ds-guard fit` says that they need. Needs a GPU.

torch's allocator is given a limit, at which it frees its cache and tries again, as it does on a full card.
The limit is found by bisection.
"""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.measured_memory import measure_each, share_of_gpu
from benchmarks.memory_setups import REAL_SIZES
from ds_guard.fit.estimator import Estimator
from ds_guard.memory.sizes import GIB

JOBS = ("logits-1b-z2", "cut-3b-z3", "liger-loss-1.5b-z2", "trl-dpo-0.5b-z2", "trl-kto-0.5b-z3")
_SEARCHED = (0.84, 1.16)
"""As multiples of the estimate."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help="names from memory_setups.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gpu-memory", type=int, default=76, metavar="GIB", help="for jobs side by side")
    arguments = parser.parse_args()
    setups = [setup for setup in REAL_SIZES if setup.name in arguments.jobs]
    with tempfile.TemporaryDirectory() as folder:
        workloads = [setup.workload(Path(folder)) for setup in setups]
        with Estimator() as estimator:
            needs = [estimator.estimate(workload).needed for workload in workloads]
        bounds = [list(_SEARCHED) for _ in setups]
        for _ in range(arguments.rounds):
            middles = [sum(pair) / 2 for pair in bounds]
            limits = [int(middle * need) for middle, need in zip(middles, needs, strict=True)]
            limited = [replace(one, gpu_bytes=limit) for one, limit in zip(workloads, limits, strict=True)]
            shares = [share_of_gpu(limit / GIB, arguments.gpu_memory) for limit in limits]
            for index, result in measure_each(limited, shares):
                has_failed = isinstance(result, str)
                if isinstance(result, str) and "OutOfMemoryError" not in result:
                    raise SystemExit(result)
                bounds[index][not has_failed] = middles[index]
                print(
                    f"{setups[index].name:24}{'runs out of' if has_failed else 'trains on':12}"
                    f"{limits[index] / GIB:6.2f} GiB, {middles[index]:.2f} times the estimate",
                    flush=True,
                )


if __name__ == "__main__":
    main()
