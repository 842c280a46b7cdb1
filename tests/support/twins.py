"""Small pieces for tests that compare one run with another, bit for bit. All of it runs inside a rank."""

import math

import torch
import torch.distributed as dist
from torch import nn

from tests.support.training import WIDTH, captured_log, make_batch, mean_square, training_state


class Fragile(nn.Module):
    """NaN for a batch that `poisoned_batch` made, from the operation that `phase` names."""

    def __init__(self, phase="forward"):
        super().__init__()
        self.phase = phase

    def forward(self, hidden, x):
        is_fine = (x[:, :1] < 50).to(hidden.dtype)
        if self.phase == "forward":
            return hidden / is_fine * is_fine
        return hidden + ((hidden * hidden + 1) * is_fine).sqrt()


class Block(nn.Module):
    def __init__(self, phase="forward"):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.fragile = Fragile(phase)
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.last(self.fragile(self.first(x).tanh(), x))


def poisoned_batch(engine, seed, is_bad):
    """The fault is in row 2 on the last rank. The values are finite."""
    batch = make_batch(engine, seed)
    if is_bad and dist.get_rank() == dist.get_world_size() - 1:
        batch[2, 0] = 100
    return batch


def nan_batch(engine, seed, is_bad):
    batch = make_batch(engine, seed)
    batch[2, 3] = math.nan if is_bad else batch[2, 3]
    return batch


def plain_loss(engine, batch):
    return mean_square(engine(batch))


def train(engine, steps, bad_steps=(), loss_of=plain_loss):
    """Steps count from 1. The guard's own code must not fail on the way."""
    with captured_log() as log:
        for step in range(1, steps + 1):
            for number in range(engine.gradient_accumulation_steps()):
                is_last = number == engine.gradient_accumulation_steps() - 1
                engine.backward(
                    loss_of(engine, poisoned_batch(engine, 10 * step + number, is_last and step in bad_steps))
                )
                engine.step()
    assert [line for line in log if "the run goes on" in line] == []
    return engine


def outcome(engine):
    tensors, schedule = training_state(engine)
    bits = [tensor.reshape(-1).view(torch.uint8).tolist() for tensor in tensors]
    return engine.global_steps, engine.skipped_steps, schedule, bits


def origins(engine):
    return [
        one.origin and (one.origin.phase, one.origin.module, one.samples) for one in engine.ds_guard.incidents
    ]
