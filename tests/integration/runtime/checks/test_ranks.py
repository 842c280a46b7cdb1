"""`same-data` and `replicas-differ`, and the kinds of parallelism that only look like them."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.planted_faults import clean_batch, tiny_llama
from tests.integration.runtime.adapters.test_models import make_pipeline, mixture_of_experts
from tests.integration.runtime.checks.runs import (
    STEPS,
    notices,
    only_notice,
    shared_batch,
    train,
    with_optimizer,
)
from tests.support.ranks import Ranks
from tests.support.training import WIDTH, Net, make_batch, make_config, make_engine, mean_square


class Dropping(Net):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5)


def read_the_same_batches(run_dir, config, model=Net, own_seeds=False):
    engine = make_engine(config, model, run_dir=run_dir)
    torch.manual_seed(dist.get_rank() * own_seeds)
    train(engine, 12, lambda seed: mean_square(engine(shared_batch(engine, seed))))


@pytest.mark.parametrize(
    ("precision", "stage", "accumulation"), [("fp32", 0, 1), ("bf16", 1, 2), ("fp16", 2, 1), ("bf16", 3, 2)]
)
def test_same_data(two_ranks, tmp_path, precision, stage, accumulation):
    two_ranks.run(read_the_same_batches, tmp_path, make_config(precision, stage, accumulation))
    assert only_notice(tmp_path, "same-data", 10).ranks == [0, 1]


@pytest.mark.parametrize("own_seeds", [False, True])
def test_dropout_does_not_hide_same_data(two_ranks, tmp_path, own_seeds):
    two_ranks.run(read_the_same_batches, tmp_path, make_config(), Dropping, own_seeds)
    only_notice(tmp_path, "same-data", 10)


class SplitsTheSequence(Net):
    """Sequence parallelism that DeepSpeed is not told of."""

    def forward(self, x):
        return nn.functional.dropout(super().forward(x.chunk(2)[dist.get_rank()]), 0.1)


def test_a_model_that_splits_a_shared_input_is_sound(two_ranks, tmp_path):
    two_ranks.run(read_the_same_batches, tmp_path, make_config(), SplitsTheSequence)
    assert notices(tmp_path) == []


def use_own_targets(run_dir):
    engine = make_engine(make_config(), run_dir=run_dir)
    train(
        engine,
        12,
        lambda seed: mean_square(engine(shared_batch(engine, seed)) - make_batch(engine, seed, (4, 4))),
    )


def test_shared_inputs_with_own_targets_are_sound(two_ranks, tmp_path):
    two_ranks.run(use_own_targets, tmp_path)
    assert notices(tmp_path) == []


def change_one_rank(run_dir, stage, at_step, steps, frozen):
    def model():
        net = Net()
        net.middle.requires_grad_(not frozen)
        return net

    engine = train(make_engine(make_config("fp32", stage), model, run_dir=run_dir), at_step)
    if dist.get_rank() == 1:
        engine.module.middle.weight.data[3, 3] += 1e-4
    train(engine, steps - at_step)


@pytest.mark.parametrize(
    ("stage", "changed_after", "frozen", "noticed_at"),
    [(0, 0, False, 1), (2, 0, False, 1), (0, 12, False, 20), (2, 0, True, 10), (0, 101, False, 500)],
)
def test_replicas_differ(two_ranks, tmp_path, stage, changed_after, frozen, noticed_at):
    two_ranks.run(change_one_rank, tmp_path, stage, changed_after, noticed_at + 10, frozen)
    notice = only_notice(tmp_path, "replicas-differ", noticed_at)
    assert notice.message.startswith("the weights on rank 1 differ from rank 0's: ")
    assert "middle.weight" in notice.message or changed_after


class KeepsStatistics(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.center = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, x):
        self.center.data.lerp_(x.mean(0), 0.1)
        return super().forward(self.norm(x))


def train_soundly(run_dir, config, model=Net):
    return sorted(train(make_engine(config, model, run_dir=run_dir)).ds_guard.recorder.checked)


def test_running_statistics_are_each_ranks_own(two_ranks, tmp_path):
    two_ranks.run(train_soundly, tmp_path, make_config("fp32", 1), KeepsStatistics)
    assert notices(tmp_path) == []


@pytest.mark.core
@pytest.mark.parametrize(
    ("precision", "stage", "offload"),
    [
        *((precision, stage, False) for precision in ("fp32", "bf16", "fp16") for stage in range(4)),
        ("bf16-accumulate-fp32", 1, False),
        ("bf16", 2, True),
        ("bf16", 3, True),
    ],
)
def test_a_sound_run_is_checked_and_draws_no_notice(two_ranks, tmp_path, precision, stage, offload):
    checked, _ = two_ranks.run(train_soundly, tmp_path, make_config(precision, stage, offload=offload))
    assert notices(tmp_path) == []
    assert {"same-data", "no-gradient", "outside-optimizer", "weights-unchanged"} <= set(checked)
    assert ("replicas-differ" in checked) == (stage < 3)


@pytest.mark.parametrize("stage", [0, 2])
def test_expert_parallelism_is_sound(two_ranks, tmp_path, stage):
    two_ranks.run(train_soundly, tmp_path, make_config("fp32", stage), mixture_of_experts)
    assert notices(tmp_path) == []


def train_pipeline():
    engine = make_pipeline(make_config("fp32", 1, accumulation=2), True)
    for seed in range(STEPS):
        batches = [[shared_batch(engine, 2 * seed + n), shared_batch(engine, seed, (4, 2))] for n in range(2)]
        engine.train_batch(iter(batches))
    return engine.ds_guard.recorder.told, "no-gradient" in engine.ds_guard.recorder.checked


def train_in_tensor_parallel(run_dir, unsynchronised):
    config = make_config("fp32", 0, tensor_parallel={"autotp_size": 2})
    engine = make_engine(config, tiny_llama, run_dir=run_dir)
    if unsynchronised and dist.get_rank() == 1:
        engine.module.model.norm.weight.register_hook(torch.neg)

    def loss_of(seed):
        tokens = clean_batch(seed, torch.float)["input_ids"].to(engine.device)
        dist.broadcast(tokens, 0)
        return engine(input_ids=tokens, labels=tokens).loss

    train(engine, loss_of=loss_of)


class SequenceParallel:
    """The `mpu` of two ranks that share each sequence."""

    def __init__(self):
        self._alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]

    def __getattr__(self, name):
        kind, _, asked = name.removeprefix("get_").partition("_parallel_")
        if kind not in ("data", "model", "sequence", "sequence_data"):
            raise AttributeError(name)
        group = dist.group.WORLD if kind.startswith("sequence") else self._alone
        return lambda: {"group": group, "rank": dist.get_rank(group), "world_size": group.size()}[asked]


def train_in_sequence_parallel(run_dir):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    engine = with_optimizer(make_config("fp32", 1), model, optimizer, run_dir, mpu=SequenceParallel())
    train(engine, 12, lambda seed: mean_square(engine(shared_batch(engine, seed))))
    return engine.sequence_parallel_size


@pytest.fixture
def own_ranks():
    """Model parallelism leaves global process groups behind, which would spoil other tests."""
    with contextlib.closing(Ranks(2)) as ranks:
        yield ranks


def test_a_pipeline_is_sound(own_ranks):
    assert own_ranks.run(train_pipeline) == [(set(), True)] * 2


def test_sequence_parallelism_is_sound(own_ranks, tmp_path):
    assert own_ranks.run(train_in_sequence_parallel, tmp_path) == [2, 2]
    assert notices(tmp_path) == []


def test_tensor_parallelism_is_sound_until_its_norms_part(own_ranks, tmp_path):
    own_ranks.run(train_in_tensor_parallel, tmp_path / "sound", False)
    assert notices(tmp_path / "sound") == []
    own_ranks.run(train_in_tensor_parallel, tmp_path / "parted", True)
    assert "model.norm.weight" in only_notice(tmp_path / "parted", "replicas-differ", 10).message
