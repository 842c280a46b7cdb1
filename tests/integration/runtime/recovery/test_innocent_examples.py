"""Quarantine takes the example at fault, and leaves its neighbours, its twins and other loaders alone."""

import functools
import math
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import ds_guard
from ds_guard.events.quarantine_file import read_quarantines
from tests.integration.runtime.recovery.test_examples import (
    BAD,
    SIZE,
    Reader,
    dataset,
    indices_in,
    named,
    run_epochs,
    shuffled,
)
from tests.support.training import captured_log, make_config, make_engine, same_on_all


def listed(engine, run_dir):
    engine.destroy()
    dist.barrier()
    return {rank: indices_in(one) for rank, one in read_quarantines(run_dir).items()}


def longest_first(rows):
    return pad_sequence(sorted(rows, key=len, reverse=True), batch_first=True)


def in_columns(rows):
    return longest_first(rows).t().contiguous()


def longest_first_and_masked(rows):
    batch = longest_first(rows)
    batch[:, 1] = torch.randint(BAD, (len(batch),))
    return batch


def in_order_and_scrambled(rows):
    batch = pad_sequence(rows, batch_first=True)
    return batch.where(batch == BAD, torch.randint_like(batch, BAD))


def twice(rows):
    return longest_first(rows + rows)


def collating(run_dir, collate, batch_size, workers):
    multiprocessing.current_process().daemon = False  # workers are its children
    data = [row[: 5 + (index != 13)] for index, row in enumerate(dataset([13]))]
    engine = make_engine(make_config(), Reader, quarantine=True, run_dir=run_dir)
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = DataLoader(
        data, batch_size, sampler=DistributedSampler(data, shuffle=False), collate_fn=collate, **options
    )
    run_epochs(engine, ds_guard.track(loader), 2)
    return named(engine), listed(engine, run_dir)


@pytest.mark.parametrize(
    "case",
    [
        (longest_first, 4, 0),
        (longest_first, 4, 1),
        (in_columns, 4, 0),
        (in_columns, 6, 0),
        (in_order_and_scrambled, 4, 0),
        (twice, 4, 0),
    ],
)
def test_a_collator_may_reorder_or_transpose(two_ranks, tmp_path, case):
    assert same_on_all(two_ranks.run(collating, tmp_path, *case)) == ([[(13, 4)]], {None: [13]})


def test_a_likeness_names_the_example_and_does_not_quarantine_it(two_ranks, tmp_path):
    found = two_ranks.run(collating, tmp_path, longest_first_and_masked, 4, 0)
    assert same_on_all(found) == ([[(13, 4)]] * 2, {})


class Scrambled(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row.where(row == BAD, torch.randint_like(row, BAD))


class FailsOnPadding(Reader):
    def forward(self, input_ids, attention_mask=None):
        return super().forward(input_ids.where(input_ids >= 0, BAD))


def padded(rows):
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def with_a_mask(rows):
    return {"input_ids": padded(rows), "attention_mask": (padded(rows) >= 0).long()}


with_a_mask.__module__ = "transformers.stock"  # so that only the mask can tell


def in_doubt(run_dir, case):
    rows = [row[: 5 + (index != 13)] for index, row in enumerate(dataset([13] * (case == "unrecognisable")))]
    data, model, collate = {
        "unrecognisable": (Scrambled(rows), Reader, longest_first),
        "padding": (rows, FailsOnPadding, padded),
        "masked padding": (rows, FailsOnPadding, with_a_mask),
    }[case]
    engine = make_engine(make_config(), model, quarantine=True, run_dir=run_dir)
    sampler = DistributedSampler(data, shuffle=False)
    for batch in ds_guard.track(DataLoader(data, 4, sampler=sampler, collate_fn=collate)):
        inputs = batch if isinstance(batch, dict) else {"input_ids": batch}
        engine.backward(engine(**{name: one.to(engine.device) for name, one in inputs.items()}).mean())
        engine.step()
    return named(engine), listed(engine, run_dir)


@pytest.mark.parametrize(
    ("case", "example"), [("unrecognisable", (None, 4)), ("padding", (13, 5)), ("masked padding", (13, 5))]
)
def test_none_is_left_out_on_a_guess_or_for_its_padding(two_ranks, tmp_path, case, example):
    assert same_on_all(two_ranks.run(in_doubt, tmp_path, case)) == ([[example]], {})


def sorted_and_masked_by_the_loop(run_dir):
    engine = make_engine(make_config(), Reader, quarantine=True, run_dir=run_dir)
    loader = ds_guard.track(shuffled(dataset([13])))
    run_epochs(engine, loader, 2, lambda batch: batch.roll(1, 0) * (torch.arange(6) != 1))
    return named(engine), listed(engine, run_dir)


def test_so_it_is_where_a_loop_moves_a_row_and_masks_some_of_it(two_ranks, tmp_path):
    assert same_on_all(two_ranks.run(sorted_and_masked_by_the_loop, tmp_path)) == ([[(13, 4)]] * 2, {})


class Centred(nn.Linear):
    """A huge value overflows in every row of its batch."""

    def forward(self, features):
        return super().forward((features - features.mean(0)).square())


class Squaring(nn.Linear):
    def forward(self, features):
        return super().forward(features.square())


def centred(features):
    return features - features.mean(0)


def mixed(features):
    return 0.7 * features + 0.3 * features.roll(1, 0)


def flipped_and_halved(features):
    return features.flip(0) / 2


def collated(change, rows):
    features, targets = default_collate(rows)
    return change(features), targets


def root_mean_square(output, target):
    return mse_loss(output, target).sqrt()


REGRESSIONS = {
    "the loop spreads a NaN": {"feature": math.nan, "prepare": centred},
    "the model spreads an overflow": {"feature": 1e30, "model": Centred},
    "the same under ZeRO-3": {"feature": 1e30, "model": Centred, "stage": 3},
    "both spread it": {"feature": 1e30, "prepare": centred, "model": Centred},
    "mixup in the loop": {"feature": math.nan, "prepare": mixed},
    "mixup in the collator": {"feature": math.nan, "collate": functools.partial(collated, mixed)},
    "the collator spreads a NaN": {"feature": math.nan, "collate": functools.partial(collated, centred)},
    "the loop moves and scales rows": {"feature": math.nan, "prepare": flipped_and_halved},
    "a NaN target": {"target": math.nan},
    "the loss spreads a NaN target": {"target": math.nan, "loss": root_mean_square},
    "all inputs are alike": {"target": math.nan, "spread": 0},
}


def regression(
    run_dir,
    feature=1.0,
    target=1.0,
    prepare=torch.clone,
    model=nn.Linear,
    loss=mse_loss,
    spread=1,
    stage=2,
    collate=None,
):
    features, targets = torch.randn(2, SIZE, 8, generator=torch.Generator().manual_seed(0))
    features = features * spread
    features[29, 2], targets[29, 2] = feature * spread, target
    engine = make_engine(make_config(stage=stage), lambda: model(8, 8), quarantine=True, run_dir=run_dir)
    data = TensorDataset(features, targets)
    loader = ds_guard.track(
        DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False), collate_fn=collate)
    )
    with captured_log() as log:
        for inputs, wanted in (batch for _ in range(2) for batch in loader):
            engine.backward(loss(engine(prepare(inputs).to(engine.device)), wanted.to(engine.device)))
            engine.step()
    assert not [line for line in log if "the run goes on" in line]
    return [[index for index, _ in one] for one in named(engine)], listed(engine, run_dir)


@pytest.mark.parametrize("case", REGRESSIONS)
def test_only_the_example_at_fault_is_named_and_left_out(two_ranks, tmp_path, case):
    assert same_on_all(two_ranks.run(regression, tmp_path, **REGRESSIONS[case])) == ([[29]], {None: [29]})


def test_none_is_left_out_where_the_loop_spreads_a_finite_value(two_ranks, tmp_path):
    incidents, lists = same_on_all(two_ranks.run(regression, tmp_path, 1e30, prepare=centred, model=Squaring))
    assert (len(incidents), lists) == (2, {})


def with_own_shards(run_dir):
    data = dataset([13] * dist.get_rank())
    engine = make_engine(make_config(), Reader, quarantine=True, run_dir=run_dir)
    seen = run_epochs(engine, ds_guard.track(DataLoader(data, 4)), 2)
    return len(engine.ds_guard.incidents), seen.count(data[13].tolist()), listed(engine, run_dir)


def test_an_index_in_one_ranks_own_dataset_means_nothing_to_the_others(two_ranks, tmp_path):
    assert two_ranks.run(with_own_shards, tmp_path) == [(1, 2, {1: [13]}), (1, 1, {1: [13]})]
    assert two_ranks.run(with_own_shards, tmp_path) == [(0, 2, {1: [13]}), (0, 0, {1: [13]})]
    assert "13 of rank 1's training set" in (tmp_path / "quarantine.rank1.txt").read_text()


def evaluating():
    data, engine = dataset([13]), make_engine(make_config(), Reader, quarantine=True)
    training, same_data, tracked = (
        ds_guard.track(shuffled(data)),
        DataLoader(data, 4),
        ds_guard.track(DataLoader(dataset([13]), 4)),
    )
    run_epochs(engine, training, 2)
    engine.eval()
    counts = [int((torch.cat(list(loader)) == BAD).sum()) for loader in (training, same_data, tracked)]
    later = make_engine(make_config(), Reader)
    run_epochs(later, training)
    counts += [len(one.ds_guard.incidents) for one in (engine, later)]
    engine.destroy(), later.destroy()
    return counts


def test_evaluation_and_a_later_engine_keep_the_example(two_ranks):
    assert same_on_all(two_ranks.run(evaluating)) == [0, 1, 1, 1, 1]


def completing(run_dir):
    engine = make_engine(make_config(), Reader, quarantine=True, run_dir=run_dir)

    def completed(prompts):
        completions = torch.zeros_like(prompts)
        completions[1, 2] = BAD * (engine.global_steps == 2)
        return torch.cat([prompts, completions], dim=1)

    run_epochs(engine, ds_guard.track(shuffled(dataset([]))), change=completed)
    return [position for _, position in named(engine)[0]], listed(engine, run_dir)


def test_a_prompt_is_not_left_out_for_its_completion(two_ranks, tmp_path):
    assert same_on_all(two_ranks.run(completing, tmp_path)) == ([8, 8], {})


def warnings_about(run_dir):
    with captured_log() as log:
        engine = make_engine(make_config(), Reader, quarantine=True, run_dir=run_dir)
    with captured_log() as later:
        for batch in ds_guard.track(shuffled(dataset([13]))):
            engine.backward(engine(batch.to(engine.device)).square().mean())
            engine.step()
    engine.destroy()
    return "\n".join([*log, *later])


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("# ds_guard quarantine, version 1, for a dataset of 7 examples\n3", "no loader has a dataset of 7"),
        ("0-99", "it lists every example"),
        ("13, 4800", "lists 4800, but the last index is 47"),
    ],
)
def test_a_list_that_does_not_fit_the_data_is_pointed_out(two_ranks, tmp_path, text, warning):
    (tmp_path / "quarantine.txt").write_text(text)
    assert warning in two_ranks.run(warnings_about, tmp_path)[0]
