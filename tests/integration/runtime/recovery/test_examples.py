"""Examples are named through real loaders, and quarantined only where they are at fault."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ds_guard
from ds_guard.events.quarantine_file import read_quarantine
from tests.support.ranks import Ranks
from tests.support.training import captured_log, make_config, make_engine, same_on_all
from tests.support.twins import outcome

BAD, SIZE = 99, 48


class Reader(nn.Module):
    """NaN wherever the token BAD stands."""

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.is_broken = nn.Embedding(100, 8), nn.Linear(8, 100), False

    def forward(self, input_ids):
        is_fine = (input_ids != BAD) & (not self.is_broken)
        return self.head(self.embed(input_ids) / is_fine.unsqueeze(-1))


def dataset(poisoned):
    rows = torch.randint(BAD, (SIZE, 6), generator=torch.Generator().manual_seed(0))
    rows[list(poisoned), 4] = BAD
    return list(rows)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset([13] * dist.get_rank()))


def run_epochs(engine, loader, epochs=1, change=lambda batch: batch):
    seen = []
    with captured_log() as log:
        for epoch in range(epochs):
            getattr(getattr(loader, "sampler", None), "set_epoch", int)(epoch)
            for batch in loader:
                seen += batch.tolist()
                engine.backward(engine(change(batch).to(engine.device)).square().mean())
                engine.step()
    assert not [line for line in log if "the run goes on" in line]
    return seen


def named(engine):
    return [
        [(one.index, one.position) for one in incident.examples] for incident in engine.ds_guard.incidents
    ]


def indices_in(listed):
    return sorted([*listed.indices, *(entry.index for entry in listed.by_content)])


def shuffled(data, **options):
    return DataLoader(data, 4, sampler=DistributedSampler(data), **options)


def through(kind):
    import multiprocessing

    multiprocessing.current_process().daemon = False  # workers are its children
    data, config, change = dataset([13]), make_config(stage=2, accumulation=2), lambda batch: batch
    if kind == "initialize":
        model = Reader()
        engine, _, loader, _ = ds_guard.initialize(
            model=model, model_parameters=model.parameters(), config=config, training_data=data
        )
    else:
        engine = make_engine(config, Reader)
        workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
        loaders = {
            "workers": lambda: shuffled(data, **workers),
            "changed": lambda: shuffled(data),
            "stream": lambda: DataLoader(Stream(), 4),
            "generator": lambda: (batch for _ in range(2) for batch in DataLoader(Stream(), 4)),
            "list": lambda: list(DataLoader(Stream(), 4)),
        }
        loader = ds_guard.track(loaders[kind]())
        change = (lambda batch: batch.where(batch == BAD, BAD - 1 - batch)) if kind == "changed" else change
    run_epochs(engine, loader, 2, change)
    result = named(engine), engine.ds_guard.incidents[0].examples[0].is_from_stream
    engine.destroy()
    return result


@pytest.mark.parametrize("kind", ["initialize", "workers", "changed", "stream", "list"])
def test_the_index_and_the_position_are_named(two_ranks, kind):
    assert same_on_all(two_ranks.run(through, kind)) == ([[(13, 4)]] * 2, kind in ("stream", "list"))


def test_a_generator_is_one_pass(two_ranks):
    assert same_on_all(two_ranks.run(through, "generator")) == ([[(13, 4)], [(SIZE + 13, 4)]], True)


def with_and_without_tracking():
    results = []
    for wrap in (lambda loader: loader, ds_guard.track):
        engine = make_engine(make_config(), Reader, quarantine=wrap is ds_guard.track)
        seen = run_epochs(engine, wrap(DataLoader(dataset([]), 4, shuffle=True)), 2)
        results.append((seen, torch.rand(1).item(), outcome(engine)))
        engine.destroy()
    return results, hasattr(DataLoader._get_iterator, "__wrapped__")


def test_tracking_changes_nothing_and_ends_with_the_last_guard():
    ranks = Ranks(1)
    (((plain, tracked), is_still_wrapped),) = ranks.run(with_and_without_tracking)
    ranks.close()
    assert plain == tracked and not is_still_wrapped


def quarantining(run_dir, stage, poisoned, broken_steps=(), shuffle=True, **settings):
    engine, data = (
        make_engine(make_config(stage=stage), Reader, quarantine=True, run_dir=run_dir, **settings),
        dataset(poisoned),
    )

    def change(batch):
        engine.module.is_broken = engine.global_steps + 1 in broken_steps
        return batch

    loader = ds_guard.track(DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=shuffle)))
    try:
        seen = run_epochs(engine, loader, 3, change)
    finally:
        engine.destroy()
    dist.barrier()
    return named(engine), len(seen), indices_in(read_quarantine(run_dir / "quarantine.txt"))


@pytest.mark.parametrize("stage", [0, pytest.param(3, marks=pytest.mark.core)])
def test_one_incident_instead_of_three_and_none_after_a_restart(two_ranks, tmp_path, stage):
    assert same_on_all(two_ranks.run(quarantining, tmp_path, stage, [13])) == ([[(13, 4)]], 72, [13])
    assert same_on_all(two_ranks.run(quarantining, tmp_path, stage, [13])) == ([], 72, [13])
    assert "13  # content " in (tmp_path / "quarantine.txt").read_text()


def test_a_list_written_by_hand_counts(two_ranks, tmp_path):
    (tmp_path / "quarantine.txt").write_bytes(b"\xef\xbb\xbf# mine\r\n12 - 14\r\n")
    assert same_on_all(two_ranks.run(quarantining, tmp_path, 2, [13])) == ([], 72, [12, 13, 14])


def test_a_listed_shard_at_the_start_of_the_data_gets_stand_ins(two_ranks, tmp_path):
    (tmp_path / "quarantine.txt").write_text("0-15\n")
    shard = list(range(16))
    assert same_on_all(two_ranks.run(quarantining, tmp_path, 2, shard, shuffle=False)) == ([], 72, shard)


def test_a_fault_that_any_example_triggers_quarantines_none(two_ranks, tmp_path):
    incidents, _, listed = same_on_all(two_ranks.run(quarantining, tmp_path, 2, [], broken_steps=[1, 5, 6]))
    assert (len(incidents), listed) == (3, [])


def test_a_bad_shard_does_not_end_the_run_and_the_list_has_a_cap(two_ranks, tmp_path):
    shard = list(range(8, 28))
    incidents, _, listed = same_on_all(
        two_ranks.run(quarantining, tmp_path, 2, shard, shuffle=False, max_consecutive=3)
    )
    assert (len(incidents), listed) == (5, shard)
    assert (
        len(
            two_ranks.run(
                quarantining,
                tmp_path / "capped",
                2,
                shard,
                max_quarantined=4,
                max_skipped_share=1,
                max_consecutive=99,
            )[0][2]
        )
        == 4
    )


class Features(nn.Linear):
    def forward(self, inputs_embeds, loss_mask):
        return (super().forward(inputs_embeds).square().mean(-1) * loss_mask).mean()


def with_nan_features(run_dir):
    engine = make_engine(make_config(), lambda: Features(8, 4), quarantine=True, run_dir=run_dir)
    features = torch.randn(SIZE, 6, 8, generator=torch.Generator().manual_seed(0))
    features[13, 4, 2] = math.nan
    loader = ds_guard.track(
        shuffled([{"inputs_embeds": row, "loss_mask": torch.ones(6)} for row in features])
    )
    for batch in (batch for _ in range(3) for batch in loader):
        engine.backward(engine(**{name: tensor.to(engine.device) for name, tensor in batch.items()}))
        engine.step()
    engine.destroy()
    return named(engine)


def test_an_example_with_nan_features_is_named_and_left_out(two_ranks, tmp_path):
    assert same_on_all(two_ranks.run(with_nan_features, tmp_path)) == [[(13, 4)]]


class Rooted(Reader):
    def forward(self, input_ids):
        return self.head((self.embed(input_ids).square() * (input_ids != BAD).unsqueeze(-1)).sqrt())


def with_large_logits(model, weight):
    engine, batch = (
        make_engine(make_config(), model, max_held_bytes=40_000),
        torch.stack(dataset([2])[:32]).to(torch.get_default_device()),
    )
    weights = torch.ones(32, 6, 1, device=engine.device)
    weights[2, 4] = weight
    engine.backward(
        (
            engine(batch.to(engine.device).where(batch.to(engine.device) != BAD, BAD if weight == 1 else 0))
            * weights
        )
        .square()
        .mean()
    )
    engine.step()
    (incident,) = engine.ds_guard.incidents
    return incident.origin.phase, incident.samples


@pytest.mark.parametrize(
    ("model", "weight", "phase"),
    [(Reader, 1, "forward"), (Rooted, 1, "backward"), (Reader, math.inf, "loss")],
)
def test_logits_past_the_cap_still_get_an_origin(two_ranks, model, weight, phase):
    assert same_on_all(two_ranks.run(with_large_logits, model, weight)) == (phase, [2])
