"""Whose a checkpoint is, which training a starting one continues, and what a mark belongs to."""

import json
import os
import shutil

import pytest
import torch

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.lineage import Lineage, Lineages, sources_through
from ds_guard.checkpoints.recognition import recognise
from ds_guard.checkpoints.records import (
    DIVERGED_FILE,
    SaveRecord,
    is_marked_diverged,
    mark_diverged,
    read_record,
    write_record,
)
from ds_guard.checkpoints.resume import candidates_in
from ds_guard.checkpoints.samples import fingerprint, sample_files
from ds_guard.checkpoints.verdicts import Verdicts
from tests.unit.checkpoints.test_files import MODEL_FILE, NAN, save

TRAITS = {"model": "m", "data": "d", "settings": "s", "arguments": "a", "folder": "f", "weights": "w"}


def recorded(directory, step, lineage, value=1.0, **fields):
    folder = save(directory / f"global_step{step}", {"w": torch.full((3,), value)}, step)
    files = sample_files(Checkpoint(folder))
    write_record(folder, SaveRecord(lineage=lineage.id, step=step, files=files, is_checked=True, **fields))
    (directory / "latest").write_text(folder.name)
    lineage.add_directory(directory)
    return Checkpoint(folder)


def tags(candidates):
    return [int(one.checkpoint.tag.removeprefix("global_step")) for one in candidates]


def test_a_mark_survives_any_copy_and_lapses_only_with_its_save(tmp_path):
    folder = save(tmp_path / "last", {"w": torch.ones(3)}, 5)
    mark_diverged(Checkpoint(folder), 3)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    os.utime(copy / DIVERGED_FILE, (1000, 1000))
    assert is_marked_diverged(Checkpoint(copy))

    save(folder, {"w": torch.zeros(3)}, 5)
    os.utime(folder / MODEL_FILE, (1000, 1000))
    assert not is_marked_diverged(Checkpoint(folder))


@pytest.mark.parametrize(("state", "is_marked"), [({"ds_guard": {"version": 1}}, True), ({}, False)])
def test_a_released_mark_holds_until_a_save_without_the_guard(tmp_path, state, is_marked):
    (tmp_path / DIVERGED_FILE).write_text(json.dumps({"version": 1, "healthy_until": 3}))
    os.utime(tmp_path / DIVERGED_FILE, (1000, 1000))
    assert is_marked_diverged(Checkpoint(save(tmp_path, {"w": torch.ones(3)}, 5, **state))) == is_marked


def test_a_note_leaves_the_time_by_which_trainer_rotates(tmp_path):
    os.utime(save(tmp_path, {"w": torch.ones(3)}), (1000, 1000))
    mark_diverged(Checkpoint(tmp_path), 0)
    assert tmp_path.stat().st_mtime == 1000


def test_damage_keeps_the_owner_and_another_programs_save_does_not(tmp_path):
    lineages = Lineages()
    lineage = lineages.add(Lineage())
    folder = recorded(tmp_path, 5, lineage).path
    os.truncate(folder / MODEL_FILE, 100)
    assert lineages.owner_of(Checkpoint(folder)) is lineage
    save(folder, {"w": torch.zeros(3)}, 5)
    assert lineages.owner_of(Checkpoint(folder)) is None
    assert read_record(Checkpoint(folder)) is None


def test_a_save_that_was_cut_off_owns_only_what_it_has_changed(tmp_path):
    lineages, folder = Lineages(), save(tmp_path / "last", {"w": torch.ones(3)})
    lineage = lineages.add(Lineage(pending={folder: fingerprint(Checkpoint(folder))}))
    assert lineages.owner_of(Checkpoint(folder)) is None
    os.truncate(folder / MODEL_FILE, 100)
    assert lineages.owner_of(Checkpoint(folder)) is lineage


def test_a_copy_of_a_run_directory_does_not_know_the_originals_checkpoints(tmp_path):
    lineage = Lineage(directories=[tmp_path])
    Lineages(tmp_path / "run").write(lineage)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert [one.directories for one in Lineages(tmp_path / "run").read()] == [[tmp_path]]
    assert [one.directories for one in Lineages(tmp_path / "copy").read()] == [[]]


def test_a_training_falls_back_on_its_source_and_never_on_a_stranger(tmp_path):
    lineages, stranger, base = Lineages(), Lineage(), Lineage()
    lineage = lineages.add(Lineage())
    recorded(tmp_path, 15, stranger), recorded(tmp_path, 5, base), recorded(tmp_path, 12, base)
    lineage.continued_from = sources_through(recorded(tmp_path, 10, base))
    assert tags(candidates_in(tmp_path, lineages, lineage)) == [10, 5]
    recorded(tmp_path, 20, lineage)
    assert tags(candidates_in(tmp_path, lineages, lineage)) == [20, 10, 5]
    recorded(tmp_path, 30, stranger)
    assert tags(candidates_in(tmp_path, lineages, lineage)) == [20, 10, 5]
    (tmp_path / "latest").write_text("global_step5")
    assert tags(candidates_in(tmp_path, lineages, lineage))[0] == 5


@pytest.mark.parametrize(("continues_it", "offered"), [(False, []), (True, [20])])
def test_a_later_trainings_save_goes_only_to_the_stage_that_it_continues(tmp_path, continues_it, offered):
    lineages = Lineages()
    first, second = lineages.add(Lineage(launch="1")), lineages.add(Lineage(launch="0"))
    if continues_it:
        second.continued_from = sources_through(recorded(tmp_path / "gone", 10, first))
    recorded(tmp_path, 20, second)
    assert tags(candidates_in(tmp_path, lineages, first)) == offered


def test_a_checked_save_is_read_only_once_it_has_failed_to_load(tmp_path):
    checkpoint, folder = recorded(tmp_path, 5, Lineage(), NAN), tmp_path / "verdicts"
    assert Verdicts(folder, pytest.fail).first_problem(checkpoint) is None
    assert Verdicts(None).first_problem(checkpoint).kind == "non-finite"
    with pytest.raises(EOFError), Verdicts(folder).noting_failure(checkpoint):
        raise EOFError
    assert Verdicts(folder).first_problem(checkpoint).kind == "non-finite"


def test_a_checked_save_whose_files_have_changed_is_scanned(tmp_path):
    checkpoint = recorded(tmp_path, 5, Lineage())
    os.truncate(checkpoint.path / MODEL_FILE, 100)
    assert Verdicts(tmp_path / "verdicts").first_problem(checkpoint).kind == "truncated"


@pytest.mark.parametrize(
    ("changed", "earlier", "is_in_its_folder", "is_same"),
    [
        ([], {"has_ended": True}, True, True),
        (["weights"], {"has_ended": True}, True, True),
        (["data"], {"has_ended": True}, True, False),
        (["folder"], {"has_ended": True}, False, False),
        (["data", "arguments"], {}, True, True),
        (["data"], {"supervisor": "another"}, True, False),
        (["data"], {"launch": "now"}, True, False),
        ([], {"launch": "now"}, True, True),
        (["folder"], {}, False, True),
        (["folder"], {"supervisor": "another"}, False, False),
        (["folder", "data"], {}, False, False),
    ],
)
def test_when_a_training_is_an_earlier_one(tmp_path, changed, earlier, is_in_its_folder, is_same):
    known = Lineage(traits=TRAITS, directories=[tmp_path] * is_in_its_folder, **earlier)
    starting = Lineage(traits=TRAITS | dict.fromkeys(changed, "other"), launch="now")
    assert recognise(starting, [known], tmp_path).is_same == is_same


def test_equals_come_in_their_order_unless_something_tells_them_apart(tmp_path):
    first, second = Lineage(traits=TRAITS), Lineage(traits=TRAITS | {"weights": "second"}, number=1)
    for weights, expected in [("w", first), ("drawn anew", first), ("second", second)]:
        starting = Lineage(traits=TRAITS | {"weights": weights}, launch="now")
        assert recognise(starting, [second, first], tmp_path).lineage is expected


def test_another_model_or_a_training_that_has_had_its_turn_is_no_match(tmp_path):
    earlier = [
        Lineage(traits=TRAITS | {"model": "other"}),
        Lineage(traits=TRAITS, has_ended=True, launch="now"),
    ]
    assert recognise(Lineage(traits=TRAITS, launch="now"), earlier, tmp_path) is None
