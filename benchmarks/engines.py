"""Real DeepSpeed engines for the benchmarks, which torchrun starts."""

import logging
import warnings
from typing import Any

import torch
from torch import nn

import ds_guard
from examples.cpu_setup import prepare_deepspeed

PRECISIONS: dict[str, dict[str, Any]] = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 7}},
}


def start_rank() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    deepspeed = prepare_deepspeed()
    deepspeed.utils.logger.setLevel(logging.ERROR)
    logging.getLogger("ds_guard").setLevel(logging.ERROR)
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo", verbose=False)


def make_engine(
    model: nn.Module, precision: str, stage: int, accumulation: int = 1, guard: dict[str, Any] | None = None
) -> Any:
    """Without `guard`, the engine is DeepSpeed's alone."""
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "torch_adam": True}},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 25_000_000},
        **PRECISIONS[precision],
    }
    engine = prepare_deepspeed().initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]
    if guard is not None:
        ds_guard.attach(engine, guard)
    return engine


def print_once(line: str) -> None:
    if torch.distributed.get_rank() == 0:
        print(line, flush=True)
