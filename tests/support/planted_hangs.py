"""Two guarded ZeRO-3 ranks, of which rank 1 suffers the hang that `sys.argv` names for this attempt."""

import ctypes
import os
import signal
import sys
import time

import torch

from tests.support.cpu import prepare_deepspeed


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
        self.used = [0, 1, 2]

    def forward(self, x):
        return sum(self.experts[index](x) for index in self.used)


def load_batch(engine):
    time.sleep(3600)


def tokenize(engine):
    ctypes.PyDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)


def stop(engine):
    os.kill(os.getpid(), signal.SIGSTOP)


def skip_expert(engine):
    engine.module.used = [0, 2]


def main():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # nothing is compiled, and loading the compiler takes seconds
    prepare_deepspeed()
    from ds_guard import initialize

    model = Experts()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000, "param_persistence_threshold": 0},
    }
    engine, *_ = initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    for step in range(8):
        if step == 4 and engine.global_rank == 1:
            globals()[sys.argv[1 + int(os.environ["DS_GUARD_ATTEMPT"])]](engine)
        engine.backward(engine(torch.ones(1, 8)).square().mean())
        engine.step()


if __name__ == "__main__":
    main()
