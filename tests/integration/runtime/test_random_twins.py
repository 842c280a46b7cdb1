"""Draws a model, a loop, a precision, a stage and a fault, and compares the run with plain DeepSpeed's.

Plain DeepSpeed is the right answer as long as it trains. Where it would apply a bad step, its twin leaves
that step's batches out instead. DS_GUARD_TWINS=N runs N draws.
"""

import collections
import contextlib
import dataclasses
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.training import (
    RELEASE,
    bad_gradient,
    captured_log,
    make_batch,
    make_config,
    make_engine,
    mean_square,
    same_on_all,
)
from tests.support.twins import Block, nan_batch, outcome, poisoned_batch

STEPS = 5
LONG_STEPS = 31
"""Past the steps at which the checks of learning are decided."""


class Tied(Block):
    def __init__(self, phase):
        super().__init__(phase)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad = False


class Checkpointed(Block):
    def forward(self, x):
        return self.last(checkpoint(self.fragile, self.first(x), x, use_reentrant=False))


class Reentrant(Block):
    def forward(self, x):
        return checkpoint(
            lambda hidden: self.last(self.fragile(hidden, x)), self.first(x), use_reentrant=True
        )


class Noisy(Block):
    def __init__(self, phase):
        super().__init__(phase)
        self.generator, self.recent = torch.Generator().manual_seed(0), collections.deque([0.0], 2)

    def forward(self, x):
        self.recent.append(torch.rand((), generator=self.generator).item())
        return nn.functional.dropout(super().forward(x), 0.2) * (1 + self.recent[0])


class Centering(Block):
    def forward(self, x):
        center = x.float().clamp(max=1).nan_to_num().mean(0)
        dist.all_reduce(center)
        return super().forward(x) - center.to(x.dtype)


class Reporting(Block):
    def forward(self, x):
        hidden = super().forward(x)
        return {"loss": mean_square(hidden), "hidden": hidden}


def loss_of(outputs):
    return outputs["loss"] if isinstance(outputs, dict) else mean_square(outputs)


def plain_loop(engine, batch):
    engine.backward(loss_of(engine(batch)))


def direct_backward(engine, batch):
    engine.scale(loss_of(engine(batch))).backward()


def two_calls(engine, batch):
    engine.backward(loss_of(engine(batch)) + loss_of(engine(make_batch(engine, 1))))


def with_a_teacher(engine, batch):
    with torch.no_grad():
        weight = loss_of(engine(make_batch(engine, 2)))
    engine.backward(loss_of(engine(batch)) * weight)


def evaluating_garbage(engine, batch):
    engine.eval()
    with torch.no_grad():
        engine(nan_batch(engine, 3, True))
    engine.train()
    plain_loop(engine, batch)


@dataclasses.dataclass
class Draw:
    model: type
    loop: object
    precision: str
    stage: int
    offload: bool
    contiguous: bool
    bucket: int
    accumulation: int
    fault: str | None
    bad_step: int
    bad_micro_batch: int
    deferred: bool
    steps: int


def draw(seed):
    chance = random.Random(seed)
    stage, accumulation = chance.randrange(4), chance.randint(1, 3)
    loops = [plain_loop, two_calls, with_a_teacher, evaluating_garbage, *[direct_backward] * (stage > 0)]
    model, loop = (
        chance.choice([Block, Tied, Checkpointed, Reentrant, Noisy, Centering, Reporting]),
        chance.choice(loops),
    )
    return Draw(
        model=model,
        # DeepSpeed itself cannot reduce one parameter twice in a backward pass.
        loop=plain_loop if (model, loop) == (Reentrant, two_calls) else loop,
        precision=chance.choice(["fp32", "bf16", "fp16", "fp16-static", "autocast-bf16"]),
        stage=stage,
        offload=stage > 1 and chance.random() < 0.25,
        contiguous=chance.random() < 0.75,
        bucket=chance.choice([16, 80, 4096]),
        accumulation=accumulation,
        fault=chance.choice([None, "input", "forward", "backward", "gradient"]),
        bad_step=chance.randint(1, STEPS - 1),
        bad_micro_batch=chance.randint(1, accumulation),
        deferred=chance.random() < 0.75,
        steps=STEPS if seed % 4 else LONG_STEPS,
    )


def run(case, guarded):
    config = make_config(case.precision, case.stage, case.accumulation, case.offload)
    config["zero_optimization"] |= {
        "reduce_bucket_size": case.bucket,
        "contiguous_gradients": case.contiguous,
    }
    phase = "backward" if case.fault == "backward" else "forward"
    engine = make_engine(config, lambda: case.model(phase), guarded, case.deferred)
    is_left_out = not guarded and case.stage == 0 and case.precision in ("fp32", "autocast-bf16")
    for step in range(1, case.steps + 1):
        for number in range(1, case.accumulation + 1):
            is_bad = case.fault is not None and (step, number) == (case.bad_step, case.bad_micro_batch)
            seed = 10 * step + number
            batch = poisoned_batch(engine, seed, is_bad and case.fault == phase)
            if is_bad and case.fault == "input":
                batch = nan_batch(engine, seed, dist.get_rank() == 1)
            corrupt = (
                bad_gradient(engine, "last.bias") if case.fault == "gradient" else contextlib.nullcontext
            )
            with corrupt() if is_bad else contextlib.nullcontext():
                case.loop(engine, batch)
            if is_left_out and case.fault and (step, number) == (case.bad_step, case.accumulation):
                engine.zero_grad()
                engine.micro_steps += 1
                engine.global_steps, engine.skipped_steps = step, 1
                continue
            with corrupt():
                engine.step()
    return engine


def compare(seed):
    case = draw(seed)
    with captured_log() as log:
        guarded = run(case, True)
    assert not [line for line in log if "the run goes on" in line]
    assert not guarded.ds_guard.recorder.told, case
    assert outcome(guarded) == outcome(run(case, False)), case
    return [(one.step, one.ranks, one.kind, one.origin) for one in guarded.ds_guard.incidents]


@pytest.mark.skipif(RELEASE < (0, 19), reason="plain DeepSpeed applies a bad step there")
@pytest.mark.parametrize("seed", range(int(os.environ.get("DS_GUARD_TWINS", "60"))))
def test_a_guarded_run_is_its_plain_twin(two_ranks, seed):
    case, incidents = draw(seed), same_on_all(two_ranks.run(compare, seed, timeout=60))
    assert [incident[:2] for incident in incidents] == ([(case.bad_step, [1])] if case.fault else []), case
    for _, _, kind, origin in incidents:
        if kind != "overflow":
            expected = {"input": ("input", None), "gradient": ("backward", "last")}.get(
                case.fault, (case.fault, "fragile")
            )
            assert (origin.phase, origin.module, origin.micro_batch) == (*expected, case.bad_micro_batch), (
                case
            )
