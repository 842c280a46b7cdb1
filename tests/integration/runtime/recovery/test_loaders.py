"""Quarantine across changed data and resumes, with torch's and torchdata's loaders."""

import gc
import math
import multiprocessing
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Sampler, SubsetRandomSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ds_guard
from ds_guard.events.quarantine_file import read_quarantine
from tests.support.training import WIDTH, captured_log, make_config, make_engine, mean_square

SIZE = 24


def rows(bad=(13,), order=range(SIZE)):
    values = torch.randn(SIZE, WIDTH, generator=torch.Generator().manual_seed(0))
    values[list(bad), 0] = math.nan
    return TensorDataset(values[list(order)], torch.arange(len(order)))


class Augmented(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        values, place = self.inner[index]
        return values + torch.randn(WIDTH), place


def epoch(engine, loader, after_step=lambda: None):
    seen = []
    for values, places in loader:
        engine.backward(mean_square(engine(values.to(engine.device))))
        engine.step()
        seen.append(places.tolist())
        after_step()
    return seen


def named(engine):
    return [example.index for incident in engine.ds_guard.incidents for example in incident.examples]


def left_out_by_a_second_start(run_dir, first, second, wrap=lambda data: data):
    for data in (wrap(first), wrap(second)):
        engine = make_engine(make_config(), quarantine=True, run_dir=run_dir)
        loader = ds_guard.track(DataLoader(data, 4))
        seen = [epoch(engine, loader) for _ in range(2)][-1]
        engine.destroy()
    return sorted(set(range(len(second))).difference(*seen))


@pytest.mark.parametrize(
    ("second", "left_out"),
    [
        ({}, [13]),
        ({"bad": ()}, []),
        ({"order": range(SIZE)[::-1]}, [10]),
        ({"order": range(2, SIZE)}, [11]),
    ],
    ids=["unchanged", "fixed", "reshuffled", "shorter"],
)
def test_an_entry_holds_for_its_example_and_no_other(one_rank, tmp_path, second, left_out):
    assert one_rank.run(left_out_by_a_second_start, tmp_path, rows(), rows(**second)) == [left_out]


def test_random_augmentation_hides_no_change(one_rank, tmp_path):
    assert one_rank.run(left_out_by_a_second_start, tmp_path, rows(), rows(()), Augmented) == [[]]
    assert len(read_quarantine(tmp_path / "quarantine.txt").by_content) == 1


def test_a_released_list_applies_as_it_is(one_rank, tmp_path):
    (tmp_path / "quarantine.txt").write_text(
        f"# ds_guard quarantine, version 1, for a dataset of {SIZE} examples\n5  # step 1\n"
    )
    assert one_rank.run(left_out_by_a_second_start, tmp_path, rows(()), rows(())) == [[5]]


class Backwards(Sampler):
    def __iter__(self):
        return iter(range(SIZE - 1, 3, -1))

    def __len__(self):
        return SIZE - 4


def undisturbed_and_resumed(run_dir, batch_size, workers, saved_at, sampler):
    multiprocessing.current_process().daemon = False  # workers are its children
    results = []
    for is_resumed in (False, True):
        engine, data = make_engine(make_config(), quarantine=True, run_dir=run_dir), rows((13, 14, 20))
        options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
        loader = ds_guard.track(StatefulDataLoader(data, batch_size, sampler=sampler, **options))

        def save(engine=engine, loader=loader):
            if engine.global_steps == saved_at:
                engine.save_checkpoint(run_dir, client_state={"loader": loader.state_dict()})

        if is_resumed:
            loader.load_state_dict(engine.load_checkpoint(run_dir)[1]["loader"])
        seen = []
        while engine.global_steps < 3 * len(loader):
            seen += epoch(engine, loader, save)
        later = [
            example.index
            for one in engine.ds_guard.incidents
            if one.step > saved_at
            for example in one.examples
        ]
        results.append(
            (seen[0 if is_resumed else saved_at :], later, [one.tolist() for one in engine.parameters()])
        )
        engine.destroy()
    return results


@pytest.mark.parametrize(
    ("batch_size", "workers", "saved_at", "sampler", "met_later"),
    [
        (1, 0, 37, None, []),
        (1, 0, 15, None, [20]),
        (4, 2, 4, None, [20]),
        (1, 0, 29, range(SIZE - 1, 3, -1), []),
    ],
)
def test_a_resumed_run_draws_and_names_as_an_undisturbed_one(
    one_rank, tmp_path, batch_size, workers, saved_at, sampler, met_later
):
    ((undisturbed, resumed),) = one_rank.run(
        undisturbed_and_resumed, tmp_path, batch_size, workers, saved_at, sampler
    )
    assert resumed == undisturbed
    assert resumed[1] == met_later
    assert {13, 14, 20}.isdisjoint(
        index for batch in resumed[0][-SIZE // batch_size + 4 :] for index in batch
    )


def stand_ins_of_a_split(sampler):
    engine = make_engine(make_config(), quarantine=True)
    loader = ds_guard.track(DataLoader(rows(), 1, sampler=sampler))
    return {index for _ in range(3) for (index,) in epoch(engine, loader)}, named(engine)


@pytest.mark.parametrize("sampler", [SubsetRandomSampler(range(4, SIZE)), Backwards()])
def test_a_stand_in_comes_from_the_same_split(one_rank, sampler):
    assert one_rank.run(stand_ins_of_a_split, sampler) == [(set(range(4, SIZE)), [13])]


def tracked_late(run_dir):
    """Accelerate asks for the loader's state as it prepares it, and that makes the iterator."""
    (run_dir / "quarantine.txt").write_text("13")
    engine, loader = (
        make_engine(make_config(), quarantine=True, run_dir=run_dir),
        StatefulDataLoader(rows(), 4),
    )
    loader.state_dict()
    return epoch(engine, ds_guard.track(loader))[3]


def test_a_loader_whose_iterator_exists_already_is_followed(one_rank, tmp_path):
    assert one_rank.run(tracked_late, tmp_path) == [[12, 14, 14, 15]]


class OwnLoop(DataLoader):
    def __iter__(self):
        return (self.collate_fn([self.dataset[index] for index in batch]) for batch in self.batch_sampler)


def warnings_about(kind):
    engine = make_engine(make_config())
    with captured_log() as log:
        epoch(engine, ds_guard.track(kind(rows(()), 4)))
    engine.destroy()
    return log


def test_only_a_loader_that_cannot_be_tracked_gets_a_warning(one_rank):
    ((warning,),) = one_rank.run(warnings_about, OwnLoop)
    assert "the loader cannot be tracked" in warning
    assert one_rank.run(warnings_about, StatefulDataLoader) == [[]]


def is_freed(kind, shuffle):
    engine, data = make_engine(make_config(), quarantine=True), rows()
    epoch(
        engine,
        ds_guard.track(
            kind(data, 4, shuffle, collate_fn=lambda rows: torch.utils.data.default_collate(rows))
        ),
    )
    reference = weakref.ref(data)
    del data
    gc.collect()
    return reference() is None, named(engine)


@pytest.mark.parametrize(
    ("kind", "shuffle"), [(DataLoader, True), (DataLoader, False), (StatefulDataLoader, True)]
)
def test_a_dataset_is_freed_with_its_loader(one_rank, kind, shuffle):
    assert one_rank.run(is_freed, kind, shuffle) == [(True, [13])]
