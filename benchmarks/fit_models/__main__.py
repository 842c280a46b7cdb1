"""Measures set-ups into a JSON-lines file, and compares `ds-guard fit` with such a file.

python -m benchmarks.fit_models measure peaks.jsonl --cases 40     small random ones, on the CPU
python -m benchmarks.fit_models measure peaks.jsonl --device cuda  real sizes; needs liger-kernel
python -m benchmarks.fit_models compare peaks.jsonl                needs no GPU
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks import peak_records
from benchmarks.fit_models.cases import TRAINING, gpu_cases, random_case, workload_of
from benchmarks.measured_memory import measure_each, share_of_gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "compare"))
    parser.add_argument("file", type=Path, help="a case that is measured there is not measured again")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--cases", type=int, default=40, help="how many, on the CPU")
    parser.add_argument("--seed", type=int, default=2000, help="the first one")
    parser.add_argument("--room", type=float, default=76, help="the GiB of the GPU to fill")
    parser.add_argument("--only", nargs="+", help="the names of cases")
    arguments = parser.parse_args()
    known = (
        {case["name"]: case for case in peak_records.read(arguments.file)} if arguments.file.exists() else {}
    )
    if arguments.action == "compare":
        cases = list(known.values())
    else:
        seeds = range(arguments.seed, arguments.seed + arguments.cases)
        cases = gpu_cases() if arguments.device == "cuda" else list(map(random_case, seeds))
        cases = [case for case in cases if "measured" not in known.get(case["name"], {})]
    cases = [case for case in cases if not arguments.only or case["name"] in arguments.only]
    with tempfile.TemporaryDirectory() as folder:
        workloads = [workload_of(case, Path(folder)) for case in cases]
        if arguments.action == "compare":
            peak_records.compare(zip((case["name"] for case in cases), workloads, cases, strict=True))
        elif cases:
            shares = [share_of_gpu(case.get("gib", 0), arguments.room) for case in cases]
            for index, result in measure_each(workloads, shares, TRAINING):
                case = cases[index]
                peak_records.append(arguments.file, case["name"], case | peak_records.outcome(result))


if __name__ == "__main__":
    main()
