"""What a healthy step costs with ds_guard and with its peers, against bare DeepSpeed.

python -m benchmarks.step_overhead [--ranks N] [--rounds N] [--cuda]

All engines live in the same processes and take one step each a round, in shuffled order. A figure is the
median over the rounds of that round's time divided by the mean of two bare engines. The difference between
those two shows the noise.
"""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tests.support.ranks import Ranks
from tests.support.training import make_config, make_engine

CONTENDERS = ("bare", "bare again", "ds_guard", "detect_anomaly", "DebugUnderflowOverflow")
WARM_UP = 3
# The peers are slow, and far enough above the noise to need fewer rounds.
PEERS_EVERY = 8


def large_model() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=5,
        num_attention_heads=8,
        use_cache=False,
    )
    return LlamaForCausalLM(config).train()


def large_loss(engine: nn.Module) -> Tensor:
    tokens = torch.randint(4096, (4, 128), device=engine.device)
    return engine(input_ids=tokens, labels=tokens).loss


def tiny_model() -> nn.Module:
    layers = [nn.Linear(16, 16) for _ in range(150)]
    for layer in layers:
        # Keeps the gradients from vanishing over 150 layers.
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(*layers)


def tiny_loss(engine: nn.Module) -> Tensor:
    return engine(torch.randn(4, 16, device=engine.device)).square().mean()


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[nn.Module], Tensor], int]] = {
    "20M parameters, 512 tokens": (large_model, large_loss, 1),
    "300 tiny tensors": (tiny_model, tiny_loss, 2),
}


def keep_freed_memory() -> None:
    """For the ranks started from here on, as on a GPU. Page faults would slow every step, and at random."""
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**40))


def make_timed_engine(model: str, stage: int, guarded: bool, run_dir: str) -> nn.Module:
    # Denormal numbers would slow every contender, and so flatter the ratios.
    torch.set_flush_denormal(True)
    config = make_config("fp32", stage)
    config["scheduler"]["params"] |= {"warmup_min_lr": 1e-5, "warmup_max_lr": 1e-5}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 25_000_000}
    return make_engine(config, MODELS[model][0], guarded, run_dir=run_dir)


def time_steps(model: str, stage: int, rounds: int, run_dir: str) -> dict[str, dict[int, float]]:
    from transformers.debug_utils import DebugUnderflowOverflow

    _, loss_of, more_rounds = MODELS[model]
    # DebugUnderflowOverflow crashes on the empty parameters of ZeRO-3.
    names = CONTENDERS[:-1] if stage == 3 else CONTENDERS
    engines = {name: make_timed_engine(model, stage, name == "ds_guard", run_dir) for name in names}
    if "DebugUnderflowOverflow" in engines:
        DebugUnderflowOverflow(engines["DebugUnderflowOverflow"].module)
    times: dict[str, dict[int, float]] = {name: {} for name in names}
    shuffler = random.Random(0)
    for number in range(-WARM_UP, rounds * more_rounds):
        running = names if number % PEERS_EVERY == 0 or number == -WARM_UP else names[:3]
        for name in shuffler.sample(running, len(running)):
            engine = engines[name]
            with torch.autograd.set_detect_anomaly(name == "detect_anomaly"):
                start = synchronized_clock(engine.device)
                engine.backward(loss_of(engine))
                engine.step()
                times[name][number] = synchronized_clock(engine.device) - start
    assert not engines["ds_guard"].ds_guard.incidents
    for engine in engines.values():
        engine.destroy()
    return {name: {n: seconds for n, seconds in rows.items() if n >= 0} for name, rows in times.items()}


def synchronized_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter()


def overhead(times: dict[int, float], bare: dict[int, float]) -> str:
    """The median, with half the width of its 95% bootstrap interval."""
    ratios = [seconds / bare[number] for number, seconds in times.items()]
    chance = random.Random(0)
    medians = sorted(statistics.median(chance.choices(ratios, k=len(ratios))) for _ in range(1000))
    return f"{statistics.median(ratios) - 1:+.1%} ± {(medians[975] - medians[25]) * 50:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 2, 3])
    parser.add_argument("--only", default="", help="run the models whose name holds this")
    parser.add_argument("--cuda", action="store_true")
    options = parser.parse_args()
    keep_freed_memory()
    print(f"| Model | ZeRO | Bare step | Noise | {' | '.join(CONTENDERS[2:])} |\n|{'---|' * 7}")
    for model in (name for name in MODELS if options.only in name):
        for stage in options.stages:
            ranks = Ranks(options.ranks, "cuda" if options.cuda else "cpu", quiet=True)
            with contextlib.closing(ranks), tempfile.TemporaryDirectory() as run_dir:
                times = ranks.run(time_steps, model, stage, options.rounds, run_dir, timeout=3600)[0]
            bare = {n: (seconds + times["bare again"][n]) / 2 for n, seconds in times["bare"].items()}
            cells = [model, str(stage), f"{statistics.median(bare.values()) * 1e3:.0f} ms"]
            cells.append(overhead(times["bare again"], times["bare"]))
            cells += [overhead(times[name], bare) if name in times else "crashes" for name in CONTENDERS[2:]]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
