"""The error of `ds-guard fit` against real training, beside that of DeepSpeed's own estimator.

Without options, it trains small seeded set-ups on the CPU: by a plain loop, and by TRL's trainers. On a GPU,
`--device cuda --write FILE` trains models of 0.5 to 8 billion parameters, and `--read FILE` compares the
estimates with those peaks on any machine. `--framework NAME` needs PYTHONPATH=.releases/NAME, which
scripts/fetch_framework.sh fills; `--split-rows` needs that of `swift`.
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks import peak_records
from benchmarks.measured_memory import measure, measure_each, random_workload, share_of_gpu
from benchmarks.memory_setups import REAL_SIZES, Setup, random_setup, random_split_setup
from benchmarks.peak_records import Record
from ds_guard.fit.estimator import Estimator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=40, help="of each kind, on the CPU")
    parser.add_argument("--seed", type=int, default=1000, help="of the first")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--framework", choices=("llamafactory", "swift"), help="trains in place of TRL")
    parser.add_argument("--task", help="in place of the usual ones, such as grpo")
    parser.add_argument("--split-rows", action="store_true", help="with ms-swift's sequence parallelism")
    parser.add_argument("--only", default="", metavar="REGEX", help="set-ups with such a name")
    parser.add_argument("--gpu-memory", type=int, default=76, metavar="GIB", help="for set-ups side by side")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--write", type=Path, metavar="FILE", help="only measure, and append JSON lines")
    files.add_argument("--read", type=Path, metavar="FILE", help="only estimate, and compare with these")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.cases)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.read:
            lines = peak_records.read(arguments.read)
            _compare([line for line in lines if re.search(arguments.only, line["setup"]["name"])], folder)
            return
        small = [
            random_split_setup(seed, folder)
            if arguments.split_rows
            else random_setup(seed, folder, arguments.framework, arguments.task)
            for seed in seeds
        ]
        setups = REAL_SIZES if arguments.device == "cuda" else small
        setups = [setup for setup in setups if re.search(arguments.only, setup.name)]
        records = _records(setups, folder, arguments.gpu_memory)
        if arguments.write:
            for record in records:
                peak_records.append(arguments.write, record["setup"]["name"], record)
            return
        is_chosen = arguments.only or arguments.task or arguments.framework or arguments.split_rows
        if arguments.device == "cpu" and not is_chosen:
            _compare_plain_loops(seeds, folder)
        _compare(records, folder)


def _records(setups: Sequence[Setup], folder: Path, gpu_memory: int) -> Iterator[Record]:
    shares = [share_of_gpu(setup.gib, gpu_memory) for setup in setups]
    for index, result in measure_each([setup.workload(folder) for setup in setups], shares):
        yield {"setup": dataclasses.asdict(setups[index])} | peak_records.outcome(result)


def _compare(records: Iterable[Record], folder: Path) -> None:
    setups = [(Setup(**record["setup"]), record) for record in records]
    # A framework maps its weights from a file, unseen by the profiler.
    has_start_up = not any(setup.framework for setup, _ in setups)
    peak_records.compare(((setup.name, setup.workload(folder), one) for setup, one in setups), has_start_up)


def _compare_plain_loops(seeds: range, folder: Path) -> None:
    workloads = [random_workload(seed, folder / "plain") for seed in seeds]
    with Estimator() as estimator:
        rows = list(zip(measure(workloads), map(estimator.estimate, workloads), strict=True))
    shared = [(real, ours) for real, ours in rows if real.deepspeed_estimate]
    errors = {
        "ds-guard fit": [ours.peak.size / real.peak - 1 for real, ours in rows],
        "ds-guard fit, ZeRO-2 and 3": [ours.peak.size / real.peak - 1 for real, ours in shared],
        "DeepSpeed, ZeRO-2 and 3": [(real.deepspeed_estimate or 0) / real.peak - 1 for real, _ in shared],
    }
    peak_records.print_errors(errors)


if __name__ == "__main__":
    main()
