"""Poisoned features, and losses across ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ds_guard
from benchmarks.planted_faults import HIDDEN, ROWS, TOKENS, clean_batch, tiny_llama
from ds_guard.events.reader import read_events
from tests.support.ranks import DEVICE
from tests.support.training import (
    assert_same_state,
    captured_log,
    is_finite,
    make_config,
    make_engine,
    same_on_all,
    training_state,
)


class Student(nn.Module):
    """Learns to predict a teacher's last hidden states from earlier ones."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(HIDDEN, HIDDEN)

    def token_losses(self, hidden_states, last_hidden_states):
        return (self.mix(hidden_states.cumsum(1)) - last_hidden_states).square().mean(-1)

    def forward(self, hidden_states, last_hidden_states, loss_mask=None):
        self.seen = hidden_states, last_hidden_states, loss_mask
        losses = self.token_losses(hidden_states, last_hidden_states)
        return losses.mean() if loss_mask is None else ds_guard.token_weighted_loss(losses, loss_mask)


def features(rank):
    generator = torch.Generator().manual_seed(rank)
    context, target = torch.randn(2, ROWS, TOKENS, HIDDEN, generator=generator).to(DEVICE)
    mask = context.new_ones(ROWS, TOKENS)
    return {"hidden_states": context, "last_hidden_states": target, "loss_mask": mask}


def step_on(engine, batch):
    engine.backward(engine(**batch))
    engine.step()


def clean_step():
    engine = make_engine(make_config(), Student, deferred=False)
    batch = features(dist.get_rank())
    step_on(engine, batch)
    return all(
        a is b for a, b in zip(engine.module.seen, batch.values(), strict=True)
    ), engine.ds_guard.incidents


def test_on_a_cpu_clean_features_pass_as_the_same_objects(two_ranks):
    assert two_ranks.run(clean_step) == [(True, [])] * 2


def poisoned_step(name, stage=2, with_mask=True, **settings):
    engine = make_engine(make_config("fp32", stage), Student, **settings)
    batch = features(dist.get_rank())
    if not with_mask:
        del batch["loss_mask"]
    if dist.get_rank() == 1:
        batch[name][2, 3, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    step_on(engine, batch)
    (incident,) = engine.ds_guard.incidents
    return (
        incident,
        is_finite(training_state(engine)),
        [t if t is None else t.tolist() for t in engine.module.seen],
    )


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("name", ["hidden_states", "last_hidden_states"])
def test_bad_token_is_masked_and_the_other_feature_kept(two_ranks, name, deferred):
    _, (incident, finite, seen) = two_ranks.run(poisoned_step, name, deferred=deferred)
    expected = features(1)
    expected[name][2, 3] = expected["loss_mask"][2, 3] = 0
    assert seen == [tensor.tolist() for tensor in expected.values()]
    assert (incident.kind, incident.action, incident.ranks, incident.samples) == ("input", "masked", [1], [2])
    (report,) = incident.tensors
    assert (report.name, report.rank, report.nan, report.inf, report.numel) == (name, 1, 1, 2, 384)
    assert (incident.origin.phase, finite) == ("input", True)
    assert "1 of 48 supervised tokens masked" in incident.summary


@pytest.mark.parametrize(
    ("settings", "kind", "action"),
    [
        ({"sanitize_inputs": False}, "gradient", "skipped"),
        ({"feature_names": ["other"]}, "gradient", "skipped"),
        ({"with_mask": False}, "input", "skipped"),
        ({"with_mask": False, "deferred": False}, "input", "skipped"),
        ({"on_nonfinite": "warn", "stage": 0}, "input", "applied"),
    ],
)
def test_inputs_that_are_not_masked(two_ranks, settings, kind, action):
    _, (incident, finite, seen) = two_ranks.run(poisoned_step, "hidden_states", **settings)
    assert math.isnan(seen[0][2][3][0])
    assert (incident.kind, incident.action, incident.ranks, incident.samples) == (kind, action, [1], [2])
    assert (incident.origin.phase, finite) == ("input", action == "skipped")


def one_rank_fully_poisoned(stage):
    from deepspeed.utils import safe_get_full_grad

    engine = make_engine(make_config("fp32", stage), Student)
    batch = features(dist.get_rank())
    if dist.get_rank() == 1:
        batch["hidden_states"].zero_()[..., 0] = math.nan
    loss = engine(**batch)
    engine.backward(loss)
    gradient = safe_get_full_grad(engine.module.mix.weight).clone()
    engine.step()

    torch.manual_seed(0)
    twin, clean = Student().to(DEVICE), features(0)
    expected = twin.token_losses(clean["hidden_states"], clean["last_hidden_states"]).mean()
    expected.backward()
    torch.testing.assert_close((loss, gradient), (expected, twin.mix.weight.grad))
    return engine.ds_guard.incidents[0]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_fully_poisoned_rank_adds_nothing(two_ranks, stage):
    incident = same_on_all(two_ranks.run(one_rank_fully_poisoned, stage))
    assert (incident.action, incident.tensors[0].finite_absmax) == ("masked", 0)
    assert "never written" in incident.hint


def all_ranks_poisoned():
    engine = make_engine(make_config("fp32", 2), Student)
    batch = features(dist.get_rank())
    batch["hidden_states"].fill_(math.nan)
    with pytest.raises(ds_guard.NonFiniteError, match="no rank has a supervised token") as caught:
        engine(**batch)
    return caught.value.step


def test_all_ranks_poisoned_raise_together(two_ranks):
    assert two_ranks.run(all_ranks_poisoned) == [1, 1]


def mostly_masked():
    engine = make_engine(make_config(), Student, max_consecutive=3)
    batch = features(dist.get_rank())
    batch["hidden_states"][1:] = math.inf
    with pytest.raises(ds_guard.NonFiniteError, match="more than 50% of the supervised tokens") as caught:
        for _ in range(5):
            step_on(engine, batch)
    return caught.value.step


def test_run_cannot_train_on_next_to_nothing(two_ranks):
    assert two_ranks.run(mostly_masked) == [3, 3]


def causal_model_through_bad_embedding(deferred, whole_rank):
    engines = [
        make_engine(make_config("fp32", 2), tiny_llama, guarded, deferred) for guarded in (True, False)
    ]
    for engine, guarded in zip(engines, (True, False), strict=True):
        labels = clean_batch(0, torch.float)["labels"]
        embeddings = features(dist.get_rank())["hidden_states"]
        if dist.get_rank() == 1:
            bad, scored = ((...,), (...,)) if whole_rank else ((2, 3), (2, 4))
            embeddings[bad] = math.nan if guarded else 0
            labels[scored] = labels[scored] if guarded else -100
        torch.manual_seed(1)
        engine.backward(engine(inputs_embeds=embeddings, labels=labels).loss)
        engine.step()
    assert_same_state(*map(training_state, engines))
    return engines[0].ds_guard.incidents[0].action


@pytest.mark.parametrize("whole_rank", [False, True])
@pytest.mark.parametrize("deferred", [False, True])
def test_labels_are_masked_after_the_causal_shift(two_ranks, deferred, whole_rank):
    assert two_ranks.run(causal_model_through_bad_embedding, deferred, whole_rank) == ["masked"] * 2


def means(run_dir):
    make_engine(make_config(), run_dir=run_dir)
    rank = dist.get_rank()
    alone = [dist.new_group([member]) for member in range(2)][rank]
    value = math.nan if rank else 3.0
    with captured_log() as log:
        assert ds_guard.finite_mean(value) == 3.0
    assert ds_guard.finite_mean(float(rank)) == 0.5
    assert math.isnan(ds_guard.finite_mean(value, enabled=False))
    assert math.isnan(ds_guard.finite_mean(math.inf))
    assert ds_guard.finite_mean(float(rank), alone) == rank
    pair = ds_guard.finite_mean(torch.tensor([value, 6e4], dtype=torch.half))
    assert (pair.dtype, pair.tolist()) == (torch.half, [3.0, 6e4])
    return log


def test_finite_mean(two_ranks, tmp_path):
    (said,), silent = two_ranks.run(means, tmp_path)
    assert "left the non-finite value of rank 1 out of a mean" in said
    assert silent == []
    assert [event.ranks for event in read_events(tmp_path) if event.type == "notice"] == [[1], [0, 1], [1]]
