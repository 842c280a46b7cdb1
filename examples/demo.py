"""Trains a small model under DeepSpeed, with one bad gradient on rank 1.

torchrun --standalone --nproc-per-node 2 examples/demo.py
"""

import time

import torch
from cpu_setup import prepare_deepspeed
from torch import Tensor, nn
from torch.optim.lr_scheduler import LinearLR

import ds_guard

STEPS, BAD_STEP, BATCH, WIDTH = 50, 12, 16, 32
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.06, "betas": [0.5, 0.9], "torch_adam": True}},
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
}


class Magnitude(nn.Module):
    """The square root has an infinite slope at 0: the loss stays finite, and the gradient does not."""

    def forward(self, x: Tensor) -> Tensor:
        return x.square().sum(-1, keepdim=True).sqrt()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        self.magnitude = Magnitude()
        self.head = nn.Linear(1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.magnitude(self.project(x)))


def main() -> None:
    prepare_deepspeed()
    torch.manual_seed(0)
    model = Model()
    engine, *_ = ds_guard.initialize(
        model=model,
        model_parameters=model.parameters(),
        config=CONFIG,
        lr_scheduler=lambda optimizer: LinearLR(optimizer, 1.0, 0.0, STEPS),
    )
    rank = engine.global_rank
    torch.manual_seed(rank)
    for step in range(1, STEPS + 1):
        batch = torch.randn(BATCH, WIDTH, device=engine.device, dtype=torch.bfloat16)
        if step == BAD_STEP and rank == 1:
            batch[5] = 0  # a row of padding
        loss = (engine(batch) - batch.norm(dim=-1, keepdim=True)).float().square().mean()
        engine.backward(loss)
        engine.step()
        mean = ds_guard.finite_mean(loss.item())
        if rank == 0 and (step % 10 == 0 or step == 1):
            print(f"step {step:2}  loss {mean:.3f}", flush=True)
    finite = all(weights.isfinite().all() for weights in model.parameters())
    if rank == 0:
        print(f"done: {engine.skipped_steps} of {STEPS} steps skipped, weights finite: {finite}")
    engine.destroy()
    torch.distributed.destroy_process_group()
    time.sleep(0.2)  # gloo aborts a process that ends while its thread is freeing the last tensor
    if not mean < 0.5:
        raise SystemExit("the model did not learn")


if __name__ == "__main__":
    main()
