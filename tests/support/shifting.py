"""Three small trainings whose data can change and whose weights can be damaged. All runs inside a rank."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.support.training import captured_log, make_config, make_engine
from tests.support.twins import outcome

README_SETTINGS = {"on_divergence": "rollback", "quarantine": True}
RATE = 0.01
_WORDS, _WIDTH = 32, 16


class Case(NamedTuple):
    task: str
    stage: int
    has_own_loss: bool
    event: str
    at: int = 150
    steps: int = 300
    precision: str = "fp32"
    accumulation: int = 1
    rows: int = 16

    def __str__(self):
        return "-".join(map(str, self))


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


def _batch(task, seed, share, rows):
    """`share` of the rows are from a second source, which is noisier and contradicts the first."""
    generator = _seeded(2 * seed + dist.get_rank())
    is_new = torch.rand(rows, 1, generator=generator) < share
    if task == "language":
        old, new = (torch.randperm(_WORDS, generator=_seeded(-rule)) for rule in (1, 2))
        words = torch.randint(_WORDS, (rows, 8), generator=generator)
        is_noise = torch.rand(words.shape, generator=generator) < torch.where(is_new, 0.4, 0.1)
        noise = torch.randint(_WORDS, words.shape, generator=generator)
        return words, torch.where(is_noise, noise, torch.where(is_new, new[words], old[words]))
    x = torch.randn(rows, _WIDTH, generator=generator)
    old, new = (x @ torch.randn(_WIDTH, 4, generator=_seeded(-rule)) / 4 for rule in (1, 2))
    scores = torch.where(is_new, new, old) + torch.where(is_new, 0.6, 0.1) * torch.randn(
        rows, 4, generator=generator
    )
    return x, scores if task == "regression" else scores.argmax(1)


def _loss(outputs, targets):
    if targets.is_floating_point():
        return functional.mse_loss(outputs.float(), targets)
    return functional.cross_entropy(outputs.float().flatten(0, -2), targets.flatten())


class _Model(nn.Module):
    def __init__(self, task):
        super().__init__()
        is_language = task == "language"
        self.first = nn.Embedding(_WORDS, _WORDS) if is_language else nn.Linear(_WIDTH, _WORDS)
        self.rest = nn.Sequential(
            nn.GELU(), nn.Dropout(0.05), nn.Linear(_WORDS, _WORDS if is_language else 4)
        )

    def forward(self, inputs, targets=None):
        outputs = self.rest(self.first(inputs))
        return outputs if targets is None else {"loss": _loss(outputs, targets), "logits": outputs}


# The share of the second source, by steps since the event.
DATA = {
    "curriculum": lambda since: since >= 0,
    "mixture": lambda since: 0.4 * (since >= 0),
    "ramp": lambda since: min(1, since / 60),
    "alternating": lambda since: since >= 0 and since % 20 < 8,
    "slow ramp": lambda since: min(1, since / 140),
    "stretch": lambda since: 0 <= since < 40,
    "continued": lambda since: since >= 0,
}
# What the learning rate is multiplied by.
DAMAGE = {
    "huge update": lambda since: 3000 if since == 0 else 1,
    "two updates": lambda since: 500 if since in (0, 1) else 1,
    "high rate": lambda since: 300 if 0 <= since < 12 else 1,
    "climbing rate": lambda since: 1.5**since if 0 <= since < 17 else 1,
    "bad batch": lambda since: 1000 if since == 0 else 1,
}


class Result(NamedTuple):
    incidents: list
    log: list[str]
    last_loss: float
    outcome: object


def train(case, folder, is_guarded=True, is_disturbed=True, **settings):
    config = make_config(case.precision, case.stage, case.accumulation)
    del config["scheduler"]

    def build():
        return make_engine(config, lambda: _Model(case.task), is_guarded, **settings)

    engine, losses = build(), []
    with captured_log() as log:
        for step in range(1, case.steps + 1):
            since = step - case.at if is_disturbed else -math.inf
            if case.event == "continued" and since == 0:
                engine.save_checkpoint(str(folder))
                (engine := build()).load_checkpoint(str(folder))
            for group in engine.optimizer.param_groups:
                group["lr"] = RATE * DAMAGE.get(case.event, lambda _: 1)(since)
            share = (
                DATA[case.event](since) if case.event in DATA else case.event == "bad batch" and since == 0
            )
            for number in range(case.accumulation):
                inputs, targets = _batch(case.task, step * case.accumulation + number, share, case.rows)
                inputs = inputs.to(
                    engine.device, next(engine.parameters()).dtype if inputs.is_floating_point() else None
                )
                targets = targets.to(engine.device)
                loss = (
                    engine(inputs, targets)["loss"] if case.has_own_loss else _loss(engine(inputs), targets)
                )
                engine.backward(loss)
                engine.step()
                losses.append(loss.item())
    assert not [line for line in log if "the run goes on" in line]
    return Result(
        engine.ds_guard.incidents if is_guarded else [], log, sum(losses[-50:]) / 50, outcome(engine)
    )


def cases(events):
    """Return 20 that go through the events, tasks, stages and both places of the loss."""
    found = []
    for number in range(20):
        task, stage = ("classes", "regression", "language")[number % 3], (0, 2, 3)[(number + number // 3) % 3]
        case = Case(task, stage, number // 2 % 2 == 0, list(events)[(number + number // 6) % len(events)])
        if number in (4, 15):
            case = case._replace(at=2000, steps=2200)
        if number % 5 == 2:
            case = case._replace(precision=("bf16", "fp16")[number % 2], accumulation=2)
        found.append(case._replace(rows=1) if number in (3, 18) else case)
    return found
