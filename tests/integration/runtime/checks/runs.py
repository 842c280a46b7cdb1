"""Small runs for the tests of the checks, and the notices that they recorded."""

import torch

import ds_guard
from ds_guard.events.models import LEARNING_TOPICS, NoticeEvent
from ds_guard.events.reader import read_events
from tests.support.training import RELEASE, captured_log, make_batch, mean_square

STEPS = 32


def train(engine, steps=STEPS, loss_of=None):
    """`loss_of` takes a seed, which follows from the engine's step. No check may fail on the way."""
    loss_of = loss_of or (lambda seed: mean_square(engine(make_batch(engine, seed))))
    with captured_log() as log:
        for _ in range(steps):
            for number in range(engine.gradient_accumulation_steps()):
                engine.backward(loss_of(10 * engine.global_steps + number))
                engine.step()
    assert [line for line in log if "the run goes on" in line] == []
    return engine


def with_optimizer(config, model, optimizer, run_dir, **arguments):
    import deepspeed

    config = {key: value for key, value in config.items() if key not in ("optimizer", "scheduler")}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, **arguments)[0]
    if RELEASE < (0, 19):
        engine.optimizer.step = torch.no_grad()(engine.optimizer.step)
    ds_guard.attach(engine, ds_guard.GuardConfig(run_dir=run_dir))
    return engine


def shared_batch(engine, seed, shape=(4, 8)):
    """The same on every rank."""
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return rows.to(make_batch(engine, 0))


def notices(run_dir):
    events = read_events(run_dir)
    return [one for one in events if isinstance(one, NoticeEvent) and one.topic in LEARNING_TOPICS]


def only_notice(run_dir, topic, step):
    found = notices(run_dir)
    assert [(one.topic, one.step) for one in found] == [(topic, step)]
    return found[0]
