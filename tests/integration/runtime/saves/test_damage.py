"""Saves are refused only for damage done by training, and the scanner agrees."""

import math

import pytest
import torch
from torch import nn

import ds_guard
from ds_guard.checkpoints.layout import find_checkpoints
from ds_guard.checkpoints.scan import scan
from tests.support.training import WIDTH, Net, make_config, make_engine, same_on_all, train_step


def frozen(values):
    return nn.Parameter(values, requires_grad=False)


def any_bits(*shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16).view(torch.bfloat16)


class Packed(Net):
    def __init__(self):
        super().__init__()
        self.window = frozen(torch.full((4, 4), -math.inf).triu(3))
        self.packed = frozen(any_bits(4096, 1))


class Unusual(Packed):
    def __init__(self):
        super().__init__()
        self.codes = frozen(any_bits(64, 64))
        self.teacher = frozen(torch.ones(4))
        self.transitions = nn.Parameter(torch.tensor([0, 0, 0, -math.inf]))
        self.register_buffer("best_loss", torch.tensor(math.nan))
        self.register_buffer("center", torch.zeros(2))
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, x):
        return (super().forward(x) + self.transitions).softmax(-1)


def problems(directory):
    return {problem.tensor for checkpoint in find_checkpoints(directory) for problem in scan(checkpoint)}


def train_and_save(directory, stage, model=Unusual, damaged=None, **settings):
    engine = make_engine(make_config("bf16", stage), model, **settings)
    train_step(engine, 0)
    if damaged is not None:
        tensor = engine.module.state_dict(keep_vars=True)[damaged]
        getattr(tensor, "ds_tensor", tensor).data.view(-1)[0] = math.nan
    try:
        return engine.save_checkpoint(directory)
    except ds_guard.NonFiniteError as error:
        return str(error)


@pytest.mark.core
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_what_was_non_finite_from_the_start_is_saved_and_clean(two_ranks, tmp_path, stage):
    assert two_ranks.run(train_and_save, str(tmp_path), stage) == [True, True]
    assert problems(tmp_path) <= {None}
    assert len(find_checkpoints(tmp_path)) == 1


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_scanner_knows_masks_and_packed_weights_without_a_guard(two_ranks, tmp_path, stage):
    two_ranks.run(train_and_save, str(tmp_path), stage, Packed, guarded=False)
    assert [list(scan(checkpoint)) for checkpoint in find_checkpoints(tmp_path)] == [[]]


@pytest.mark.parametrize("damaged", ["middle.weight", "transitions", "teacher", "center", "norm.running_var"])
@pytest.mark.parametrize("stage", [0, 2])
def test_damage_is_still_refused_and_found(two_ranks, tmp_path, stage, damaged):
    assert f": {damaged} (1 NaN" in same_on_all(
        two_ranks.run(train_and_save, str(tmp_path), stage, damaged=damaged)
    )
    assert find_checkpoints(tmp_path) == []
    two_ranks.run(train_and_save, str(tmp_path), stage, damaged=damaged, check_checkpoints=False)
    assert problems(tmp_path) == {damaged}


def load_into_an_empty_model(directory):
    train_and_save(directory, 2)

    def empty():
        model = Unusual()
        model.codes.zero_()
        return model

    engine = make_engine(make_config("bf16", 2), empty)
    engine.load_checkpoint(directory, load_module_only=True)
    return engine.save_checkpoint(directory, "again"), bool(engine.module.codes.isnan().any())


def test_frozen_weights_that_are_loaded_later(two_ranks, tmp_path):
    assert two_ranks.run(load_into_an_empty_model, str(tmp_path)) == [(True, True)] * 2
    assert problems(tmp_path) == set()


class Late(Net):
    def __init__(self):
        super().__init__()
        self.teacher = frozen(torch.ones(4))
        self.register_buffer("loaded", torch.zeros(1))

    def forward(self, x):
        if not hasattr(self, "best"):
            self.register_buffer("best", torch.tensor(math.nan))
        return super().forward(x)


class KeepsAMinimum(torch.optim.SGD):
    def step(self):
        for weights in self.param_groups[0]["params"]:
            self.state[weights].setdefault("lowest_rate", torch.tensor(math.inf))
        return super().step()


def save_late_values(directory, damage):
    model = Late()
    config = make_config(stage=2, optimizer={}, scheduler={})
    engine = ds_guard.initialize(
        model=model, optimizer=KeepsAMinimum(model.parameters(), 0.1), config=config
    )[0]
    model.load_state_dict({"loaded": torch.tensor([math.nan])}, strict=False)
    train_step(engine, 0)
    if damage is not None:
        model.teacher.data[0] = damage
        model.load_state_dict(model.state_dict())
    try:
        return engine.save_checkpoint(directory)
    except ds_guard.NonFiniteError as error:
        return str(error)


def test_what_is_loaded_or_first_made_non_finite_is_saved(one_rank, tmp_path):
    assert one_rank.run(save_late_values, str(tmp_path), None) == [True]
    assert problems(tmp_path) == set()


@pytest.mark.parametrize("damage", [math.nan, math.inf])
def test_a_load_in_the_middle_of_a_run_excuses_no_damage(one_rank, tmp_path, damage):
    assert "on rank 0: teacher" in one_rank.run(save_late_values, str(tmp_path), damage)[0]
