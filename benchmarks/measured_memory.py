"""Trains workloads for real, as rank 0 of a job whose collectives do nothing, and measures their peaks.

It shares no code with the tracer.
"""

from __future__ import annotations

import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ds_guard.fit.workload import Lora, Workload

KINDS = ("llama", "qwen3", "phi3", "gemma2", "gpt2", "gpt_neox", "mixtral", "qwen3_moe")
MOST_SECONDS = 300
_TRAINING = "benchmarks.real_training"


class Measured(NamedTuple):
    peak: int
    between_steps: int
    deepspeed_estimate: int | None
    """What DeepSpeed's own estimator gives. It has one for ZeRO-2 and ZeRO-3."""
    sections: dict[str, dict[str, int]]
    """The peaks of start-up, training and generation: allocated and, on a GPU, reserved."""


def write_model(folder: Path, kind: str, hidden: int = 128, layers: int = 2, **more: Any) -> str:
    config = {"model_type": kind, "vocab_size": 4096, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "gpt2":
        config |= {"n_embd": hidden, "n_layer": layers, "n_head": hidden // 64}
    else:
        config |= {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": hidden // 64}
        config |= {"intermediate_size": 3 * hidden}
    if kind not in ("gpt2", "gpt_neox"):
        config |= {"num_key_value_heads": 2, "head_dim": 64}
    if kind in ("mixtral", "qwen3_moe"):
        config |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": hidden}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | more))
    return str(folder)


def random_workload(seed: int, folder: Path) -> Workload:
    """The stage follows the seed, so that any four in a row cover all."""
    pick = random.Random(seed).choice
    kind, stage, precision = pick(KINDS), seed % 4, pick(["bf16", "bf16", "fp16", "fp32"])
    sizes = {"vocab_size": pick([4096, 16384]), "tie_word_embeddings": pick([True, False])}
    zero = {"stage": stage, "overlap_comm": pick([True, False]), "reduce_bucket_size": pick([10**5, 10**7])}
    config = {
        "train_micro_batch_size_per_gpu": pick([1, 2]),
        "gradient_accumulation_steps": pick([1, 2, 3]),
        "gradient_clipping": pick([0.0, 1.0]),
        "zero_optimization": zero,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 4},
    }
    return Workload(
        write_model(folder / str(seed), kind, pick([128, 256]), pick([2, 3]), **sizes),
        config,
        world_size=(ranks := pick([1, 2, 4, 8])),
        ranks_per_node=ranks,
        sequence_length=pick([64, 128, 256]),
        gradient_checkpointing=pick([True, False]),
        lora=pick([None, None, Lora(16)]),
        attention="eager" if kind == "gemma2" else pick(["sdpa", "eager"]),
        optimizer=pick(["adamw", "adamw", "adafactor", "sgd"]),
        device="cpu",
    )


def measure(workloads: Sequence[Workload], module: str = _TRAINING) -> list[Measured]:
    """As `measure_each`, from a fresh process. Raises if one fails."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "workloads")
        file.write_bytes(pickle.dumps(list(workloads)))
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.measured_memory", file, module],
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(done.stderr[-4000:])
        return [Measured(*result) for result in json.loads(file.read_text())]


def measure_each(
    workloads: Sequence[Workload], shares: Sequence[float] | None = None, module: str = _TRAINING
) -> Iterator[tuple[int, Measured | str]]:
    """Yields each one's index and its peaks, or why it failed, as it ends. The `train` of `module` trains it.

    Workloads run side by side while their `shares` of the machine add up to at most 1. DeepSpeed keeps its
    process groups for good, so each gets a fork.
    """
    _import_before_forking(workloads)
    shares = shares or [1.0] * len(workloads)
    context = multiprocessing.get_context("fork")
    waiting, running = list(range(len(workloads))), dict[Any, tuple[int, Any]]()
    while waiting or running:
        for index in list(waiting):
            if not running or shares[index] + sum(shares[other] for other, _ in running.values()) <= 1:
                reading, writing = context.Pipe(duplex=False)
                child = context.Process(target=_send_result, args=(workloads[index], module, writing))
                child.start()
                writing.close()
                waiting.remove(index)
                running[reading] = index, child
        for reading in multiprocessing.connection.wait(list(running)):
            index, child = running.pop(reading)
            try:
                result = reading.recv()
            except EOFError:
                result = None
            child.join()
            yield index, result or f"it ended with status {child.exitcode}"


def share_of_gpu(gib: float, room: float) -> float:
    """The share of `room` GiB that a job of that size takes, with 1 GiB for CUDA. All, if it has no size."""
    return (gib + 1) / room if gib else 1.0


def _import_before_forking(workloads: Sequence[Workload]) -> None:
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules["kernels"] = None  # type: ignore[assignment]
    if workloads[0].device == "cpu":  # CUDA does not survive a fork
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        from benchmarks import real_training

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        for workload in workloads:
            real_training.trainer_class(workload)


def _send_result(workload: Workload, module: str, pipe: Any) -> None:
    signal.alarm(MOST_SECONDS)
    os.dup2(2, 1)
    if workload.has_expandable_segments:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    try:
        pipe.send(importlib.import_module(module).train(workload))
    except Exception:
        pipe.send(traceback.format_exc())
    os._exit(0)


def _measure_file(file: Path, module: str) -> None:
    workloads, results = pickle.loads(file.read_bytes()), []
    for index, result in measure_each(workloads, module=module):
        if isinstance(result, str):
            sys.exit(f"{result}\n{workloads[index]}")
        results.append(result)
    file.write_text(json.dumps(results))


if __name__ == "__main__":
    _measure_file(Path(sys.argv[1]), sys.argv[2])
