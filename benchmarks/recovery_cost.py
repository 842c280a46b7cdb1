"""What divergence detection and snapshots cost. Start it with torchrun."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ds_guard
from benchmarks.engines import make_engine, print_once, start_rank
from ds_guard.runtime.recovery.rollback import Rollback

SYNCS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
STEPS = 12


def llama(hidden: int, layers: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_attention_heads=8, use_cache=False, **sizes))


def step(engine: Any) -> None:
    tokens = torch.randint(8192, (4, 128), device=engine.device)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def count(stage: int, on_divergence: Any) -> Counter[str]:
    """In a step on the accelerator's path, once the detector has a level to compare with."""
    engine = make_engine(llama(32, 1), "bf16", stage)
    ds_guard.Guard(engine, ds_guard.GuardConfig(on_divergence=on_divergence), deferred=True)
    for _ in range(STEPS):
        step(engine)
    with torch.profiler.profile() as trace:
        step(engine)
    names = [event.name for event in trace.events()]
    return Counter(
        collectives=sum(name.startswith("c10d::") for name in names),
        syncs=sum(name in SYNCS for name in names),
        operations=sum(name.startswith("aten::") for name in names),
    )


def snapshot_share(stage: int) -> tuple[float, float]:
    """The seconds of a snapshot and of a step. A snapshot is taken in each step, and timed apart."""
    engine = make_engine(
        llama(448, 5), "bf16", stage, guard={"on_divergence": "rollback", "snapshot_every": 1}
    )
    take, snapshots, steps = Rollback.after_update, [], []

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        take(*arguments)
        snapshots.append(time.perf_counter() - began)

    Rollback.after_update = timed  # type: ignore[method-assign]
    for _ in range(STEPS):
        began = time.perf_counter()
        step(engine)
        steps.append(time.perf_counter() - began - snapshots[-1])
    Rollback.after_update = take  # type: ignore[method-assign]
    return statistics.median(snapshots[2:]), statistics.median(steps[2:])


def main() -> None:
    start_rank()
    interval = ds_guard.GuardConfig().snapshot_every
    for stage in (0, 2, 3):
        on, off = count(stage, "warn"), count(stage, "off")
        added = ", ".join(f"{on[name] - off[name]} {name}" for name in on)
        snapshot, whole = snapshot_share(stage)
        print_once(
            f"ZeRO-{stage}: detection adds {added}; a snapshot takes {snapshot * 1e3:.0f} ms and a step "
            f"{whole * 1e3:.0f} ms, or {snapshot / whole / interval:.3%} of a run"
        )


if __name__ == "__main__":
    main()
