"""Shows that the report of a million-step run is small, and is written in flat memory.

The record is synthetic: a progress event for every step, 80 layers on every hundredth, an fp16
overflow every 2,000 steps, 500 incidents and 9 restarts.

    python benchmarks/report_size.py [--keep DIRECTORY]
"""

from __future__ import annotations

import argparse
import json
import math
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from whole_process import SCRIPTS, judge, measure

LAYERS = [f"model.layers.{index}" for index in range(80)]


def incident(step: int, kind: str) -> dict[str, Any]:
    counts = {"rank": 3, "nan": 512, "inf": 0, "numel": 2**22, "finite_absmax": 31000.0}
    details = {
        "step": step,
        "kind": kind,
        "action": "skipped",
        "ranks": [3],
        "tensors": [{"name": f"{layer}.mlp.down_proj.weight", **counts} for layer in LAYERS[:16]],
        "origin": {"phase": "forward", "module": "model.layers.7.mlp.down_proj"},
        "summary": "non-finite gradients from rank 3",
        "hint": "the loss was already NaN, so a lower loss scale will not help",
    }
    return {"type": "incident", "step": step, "incident": details}


def events(steps: int) -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    faults = set(chance.sample(range(1, steps), 500))
    for attempt in range(10):
        first, last = max(0, attempt * steps // 10 - steps // 1000), (attempt + 1) * steps // 10
        yield {"type": "start", "attempt": attempt, "step": first, "world_size": 64, "total_steps": steps}
        for step in range(first + 1, last + 1):
            if step in faults or step % 2000 == 0:
                yield incident(step, "gradient" if step in faults else "overflow") | {"attempt": attempt}
            norm = chance.lognormvariate(0, 0.3)
            loss = 2 + 9 / math.sqrt(1 + step / 500) + chance.gauss(0, 0.1)
            values = {"loss": loss, "grad_norm": norm, "loss_scale": 2.0 ** (15 + step // 1000 % 2)}
            layers = {name: norm * chance.random() for name in LAYERS} if step % 100 == 0 else None
            yield {"type": "progress", "attempt": attempt, "step": step, "layers": layers, **values}
        if last < steps:
            yield {"type": "restart", "attempt": attempt, "step": last, "cause": "crash"}
    yield {"type": "stop", "attempt": 9, "step": steps, "reason": "finished"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="leave the runs and reports here")
    keep = parser.parse_args().keep
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for steps in (100_000, 1_000_000):
            run_dir = Path(keep or scratch, f"steps{steps}")
            run_dir.mkdir(parents=True, exist_ok=True)
            with open(run_dir / "events.jsonl", "w") as file:
                for seconds, event in enumerate(events(steps), start=1_700_000_000):
                    print(json.dumps({"version": 1, "time": seconds, **event}), file=file)
            cost = measure(SCRIPTS / "ds-guard", "report", run_dir)
            read, size = ((run_dir / name).stat().st_size / 1e6 for name in ("events.jsonl", "report.html"))
            print(f"{steps:>9,} steps: {read:.0f} MB of events, a page of {size:.2f} MB", end=", ")
            print(f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB of memory")
            results.append((size, cost.megabytes))
    size, swelling = results[1][0], results[1][1] / results[0][1]
    return judge(
        {
            f"the page of a million steps is {size:.2f} MB (below 5)": size < 5,
            f"ten times the steps take {swelling:.2f} times the memory (at most 1.2)": swelling <= 1.2,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
