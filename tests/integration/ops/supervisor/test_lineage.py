"""A training resumes from its own checkpoints, and the supervisor says only what was loaded."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.small_jobs import notes, script
from tests.support.supervising import supervise

pytestmark = pytest.mark.long

TIMEOUT = 400


def run(directory, command, *flags, expected=0):
    return supervise(directory, command, *flags).finish(expected, TIMEOUT)


def beginnings(directory):
    """The seed of each training's data, and the step at which it began."""
    return [tuple(rest) for word, *rest in notes(directory) if word == "begins"]


def resumes(job):
    return re.findall(rf"ds_guard: resumed from {job.directory}/(\S+) at step", job.output)


def contents(folder):
    return {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_folds_that_share_a_folder_keep_their_own_weights_and_progress(tmp_path):
    command = script(
        tmp_path,
        """
        for fold in range(2):
            one = trainer(fold, dies_at=10 if fold else None, save_total_limit=2)
            one.train()
            note("weights", fold, weights(one))
        if once("upload"):
            raise ConnectionError("the hub is away")
        """,
    )
    job = run(tmp_path, command)
    # The second fold saves over the first one's checkpoints, so that one is trained again.
    assert [step for fold, step in beginnings(tmp_path) if fold == 1] == [0, 8, 12]
    assert "starts over" not in job.output
    results = {(fold, tuple(values)) for word, fold, values in notes(tmp_path) if word == "weights"}
    assert sorted(fold for fold, _ in results) == [0, 1]


@pytest.mark.extended
def test_a_save_that_was_cut_off_does_not_claim_what_another_fold_leaves_there(tmp_path):
    command = script(
        tmp_path,
        """
        import shutil
        trainer(0, max_steps=8).train()
        if ATTEMPT == 1:  # a rotation is killed half way through the first fold's new checkpoint
            shutil.rmtree("out/checkpoint-4/global_step4")
            for name in ("latest", "ds_guard_save.json"):
                os.remove(f"out/checkpoint-4/{name}")
            os._exit(1)
        second = trainer(1, max_steps=8)
        if ATTEMPT == 0:  # it dies as its first save begins, when none of the first fold's is left
            second.store_flos = lambda: (shutil.rmtree("out"), os._exit(1))
        second.train()
        """,
    )
    run(tmp_path, command)
    assert beginnings(tmp_path) == [(0, 0), (1, 0), (0, 0), (0, 8), (1, 0)]


@pytest.mark.extended
def test_a_fold_is_not_taken_for_a_finished_one_that_the_script_skips(tmp_path):
    script(
        tmp_path,
        """
        fold = int(os.environ["FOLD"])
        if fold and once("before"):
            os._exit(1)
        trainer(fold, dies_at=6 if fold else None).train()
        """,
    )
    loop = f"set -e; for f in 0 1; do [ -e done$f ] || FOLD=$f {sys.executable} job.py; touch done$f; done"
    run(tmp_path, ["sh", "-c", loop])
    assert beginnings(tmp_path) == [(0, 0), (1, 0), (1, 4)]
    assert json.loads((tmp_path / "run/manifest.json").read_text())["restart_count"] == 2


def test_a_new_folder_for_each_launch_is_followed_but_another_experiment_is_not(tmp_path):
    text = """
        import time
        folder = f"out/v{len(list(Path().glob('out/*')))}-{time.strftime('%Y%m%d-%H%M%S')}"
        trainer(SEED, dies_at=DEATH, output_dir=folder, run_name=folder).train()
        """
    command = script(tmp_path, text.replace("SEED", "0").replace("DEATH", "6 + 4 * ATTEMPT"))
    job = run(tmp_path, command, "--max-restarts", 1, expected=1)
    (resumed,) = resumes(job)
    assert re.fullmatch(r"out/v0-[\d-]+/checkpoint-4", resumed)
    (restart,) = json.loads((tmp_path / "run/manifest.json").read_text())["restarts"]
    assert restart["resume_from"] == str(tmp_path / resumed)

    job = run(tmp_path, script(tmp_path, text.replace("SEED", "1").replace("DEATH", "None")))
    assert beginnings(tmp_path) == [(0, 0), (0, 4), (1, 0)]
    assert "it is of a training with other data" in job.output


def test_a_split_that_is_drawn_anew_at_each_start_still_resumes(tmp_path):
    run(tmp_path, script(tmp_path, "trainer(ATTEMPT, dies_at=6).train()"))
    assert beginnings(tmp_path) == [(0, 0), (1, 4)]


def test_a_trainer_that_starts_over_says_so_and_rotates_nothing_further_away(tmp_path):
    text = "trainer(dies_at=6 if ATTEMPT else 10, save_total_limit=1).train(resume_from_checkpoint=False)"
    job = run(tmp_path, script(tmp_path, text), "--max-restarts", 1, expected=1)
    assert f"starts over at step 0, although {tmp_path}/out/checkpoint-8 holds step 8" in job.output
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["checkpoint-4", "checkpoint-8"]
    assert not resumes(job)
    assert json.loads((tmp_path / "run/manifest.json").read_text())["restarts"][0]["resume_from"] is None


@pytest.mark.parametrize(
    ("data_seed", "left"), [(0, ["checkpoint-4", "checkpoint-8"]), (1, ["checkpoint-4"])]
)
def test_a_new_run_directory_rotates_nothing_further_of_the_same_training_away(tmp_path, data_seed, left):
    text = "trainer(int(sys.argv[1]), dies_at=int(sys.argv[2]), save_total_limit=1).train()"
    command = script(tmp_path, text)
    run(tmp_path, [*command, 0, 10], "--max-restarts", 0, expected=1)
    job = run(tmp_path, [*command, data_seed, 6], "--max-restarts", 0, "--run-dir", "second", expected=1)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == left
    assert ("starts over at step 0, although" in job.output) == (data_seed == 0)


def test_a_loop_that_starts_over_does_not_overwrite_its_only_tag(tmp_path):
    command = script(tmp_path, "train(engine(), 10 if ATTEMPT else 20, 'saves', 'last'); os._exit(1)")
    job = run(tmp_path, command, "--max-restarts", 1, expected=1)
    assert "starts over at step 0" in job.output
    records = {
        path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("saves/*/*_save.json")
    }
    assert {tag: record["step"] for tag, record in records.items()} == {"kept-1-last": 20, "last": 10}


def test_each_stage_in_one_directory_loads_its_own(tmp_path):
    command = script(
        tmp_path,
        """
        for stage, until in enumerate((10, 30)):
            one = engine()
            one.load_checkpoint("saves")
            note("begins", stage, one.global_steps)
            train(one, 22 if stage and not ATTEMPT else until, "saves")
            if not stage:
                one.save_checkpoint("saves")
        os._exit(1) if not ATTEMPT else None
        """,
    )
    job = run(tmp_path, command)
    assert beginnings(tmp_path) == [(0, 0), (1, 10), (0, 10), (1, 20)]
    assert "began from another training's" in job.output
    first, second = (
        json.loads((tmp_path / f"saves/global_step{n}/ds_guard_save.json").read_text()) for n in (10, 30)
    )
    assert first["lineage"] != second["lineage"]
    assert [(one["lineage"], one["step"]) for one in second["continued_from"]] == [(first["lineage"], 10)]


@pytest.mark.extended
def test_engines_that_are_saved_in_turn_resume_together(tmp_path):
    command = script(
        tmp_path,
        """
        actor, critic, average = engine(), engine(), engine()
        actor.load_checkpoint("actor"), critic.load_checkpoint("critic")
        note("begins", actor.global_steps, critic.global_steps)
        while actor.global_steps < 20:
            step(actor), step(critic), step(critic), step(average)
            if actor.global_steps % 5 == 0:
                actor.save_checkpoint("actor")
                if actor.global_steps in (5, 10) and once(actor.global_steps):
                    os._exit(1)
                critic.save_checkpoint("critic")
                if actor.global_steps == 15 and once("damage"):
                    next(Path("critic/global_step30").glob("*optim_states.pt")).unlink()
                    os._exit(1)
        """,
    )
    run(tmp_path, command)
    assert beginnings(tmp_path) == [(0, 0), (0, 0), (5, 10), (10, 20)]


PAIR = """
    actor, critic = engine(), engine()
    actor.load_checkpoint("actor"), critic.load_checkpoint("critic")
    note("begins", actor.global_steps, critic.global_steps)
    while (now := critic.global_steps + 1) <= 16:
        step(critic)
        if now > {warm_up}:
            step(actor)
        if now % 4 == 0:
            critic.save_checkpoint("critic")
        if now == {dies_at} and once("death"):
            os._exit(1)
        if now % {actor_every} == 0 and now > {warm_up}:
            actor.save_checkpoint("actor")
"""


@pytest.mark.parametrize(
    ("warm_up", "actor_every", "dies_at", "resumed"),
    [pytest.param(0, 2, 11, (8, 8), marks=pytest.mark.extended), (9, 4, 12, (0, 8))],
)
def test_engines_of_another_pace_resume_from_a_moment_that_both_have(
    tmp_path, warm_up, actor_every, dies_at, resumed
):
    run(tmp_path, script(tmp_path, PAIR.format(warm_up=warm_up, actor_every=actor_every, dies_at=dies_at)))
    assert beginnings(tmp_path) == [(0, 0), resumed]


def test_two_engines_resume_together_in_a_copy_of_their_run(tmp_path):
    (first := tmp_path / "first").mkdir()
    command = script(first, PAIR.format(warm_up=0, actor_every=4, dies_at=12))
    run(first, command, "--max-restarts", 0, expected=1)
    copy, before = shutil.copytree(first, tmp_path / "copy"), contents(first)
    run(copy, command)
    assert beginnings(copy) == [(0, 0), (8, 8)]
    assert contents(first) == before


@pytest.mark.extended
def test_trials_that_differ_only_in_their_dropout_are_told_apart(tmp_path):
    text = """
    for rate in (0.0, 0.3):
        if not Path(f"result-{rate}").exists():
            one = trainer(dies_at=2 if rate else None)
            one.model.rate = rate
            one.train()
            Path(f"result-{rate}").touch()
    """
    run(tmp_path, script(tmp_path, text))
    assert beginnings(tmp_path) == [(0, 0)] * 3


def test_other_data_under_another_supervisor_are_another_training(tmp_path):
    command = script(tmp_path, "trainer(int(not once('start')), dies_at=6).train()")
    run(tmp_path, command, "--max-restarts", 0, expected=1)
    assert "it is of a training with other data" in run(tmp_path, command).output
    assert beginnings(tmp_path) == [(0, 0), (1, 0)]


@pytest.mark.extended
def test_a_trainer_that_is_killed_in_a_shells_loop_is_resumed(tmp_path):
    script(
        tmp_path, "trainer(fold := int(sys.argv[1]), dies_at=6 * (not fold), output_dir=f'{fold}').train()"
    )
    run(tmp_path, ["sh", "-c", f"for fold in 0 1; do {sys.executable} job.py $fold; done"])
    assert beginnings(tmp_path) == [(0, 0), (1, 0), (0, 4), (1, 12)]


def test_a_loop_that_starts_over_and_deletes_its_further_checkpoint_does_not_lose_it(tmp_path):
    text = """
    import shutil
    one = engine()
    for until in range(5, 11 if ATTEMPT else 21, 5):
        train(one, until - 1)
        shutil.rmtree("saves", ignore_errors=True)
        train(one, until, "saves")
    os._exit(1)
    """
    job = run(tmp_path, script(tmp_path, text), "--max-restarts", 1, expected=1)
    (kept,) = re.findall(r"its files are also in (\S+)", job.output)
    assert json.loads(Path(kept, "ds_guard_save.json").read_text())["step"] == 20


def test_a_checkpoint_that_lacks_the_scripts_own_file_gives_way_to_the_one_before(tmp_path):
    text = """
    one = engine()
    if one.load_checkpoint("saves")[0]:
        Path(f"saves/global_step{one.global_steps}/place").read_text()
    note("begins", one.global_steps)
    while one.global_steps < 15:
        train(one, one.global_steps + 5, "saves")
        if one.global_steps == 10 and once("death"):
            os._exit(1)
        Path(f"saves/global_step{one.global_steps}/place").touch()
    """
    run(tmp_path, script(tmp_path, text))
    assert beginnings(tmp_path) == [(0,), (5,)]


def test_a_save_of_accelerate_that_was_cut_off_is_moved_out_of_its_way(tmp_path):
    text = """
    one = engine()
    for folder in sorted(Path().glob("checkpoints/*"))[-1:]:
        one.load_checkpoint(folder, "pytorch_model")
    note("begins", one.global_steps)
    while one.global_steps < 2:
        step(one)
        if one.global_steps == 2 and once("death"):
            one._save_zero_checkpoint = lambda *_: os._exit(1)
        one.save_checkpoint(f"checkpoints/checkpoint_{one.global_steps}", "pytorch_model")
    """
    run(tmp_path, script(tmp_path, text))
    assert beginnings(tmp_path) == [(0,), (1,)]
    assert (tmp_path / "unusable-1-checkpoint_2").is_dir()


def test_a_save_that_is_cut_off_before_its_record_joins_no_round(tmp_path):
    command = script(
        tmp_path,
        """
        from ds_guard.runtime.saves import training
        engines = {"actor": engine(), "critic": engine()}
        for name, one in engines.items():
            one.load_checkpoint(name)
        note("begins", *(one.global_steps for one in engines.values()))
        while engines["actor"].global_steps < 3:
            for one in engines.values():
                step(one)
            for name, one in engines.items():
                if one.global_steps == 2 and once(name):
                    training.write_record = lambda *_: os._exit(1)
                one.save_checkpoint(name)
        """,
    )
    run(tmp_path, command)
    assert beginnings(tmp_path) == [(0, 0), (1, 1), (1, 1)]


def test_an_engine_that_is_never_saved_holds_no_other_back(tmp_path):
    command = script(
        tmp_path,
        """
        generator, discriminator = engine(), engine()
        if Path("saves/latest").exists():
            generator.load_checkpoint("saves")
        note("begins", generator.global_steps)
        while generator.global_steps < 7:
            train(generator, generator.global_steps + 1, "saves"), step(discriminator)
        os._exit(1) if not ATTEMPT else None
        """,
    )
    run(tmp_path, command)
    assert beginnings(tmp_path) == [(0,), (5,)]


def test_another_command_is_a_new_run_and_the_first_can_still_be_continued(tmp_path):
    first = script(
        tmp_path,
        """
        one = engine(max_consecutive=2)
        one.load_checkpoint("first")
        note("begins", one.global_steps, ATTEMPT, '"learning_rate_factor":0.5' in os.environ["DS_GUARD_PLAN"])
        train(one, 10, "first")
        one.module.weight.register_hook(lambda gradient: gradient * float("nan"))
        while ATTEMPT < 2:
            step(one)
        """,
        "first.py",
    )
    text = """
        note("begins", 0, ATTEMPT, '"learning_rate_factor":0.5' in os.environ["DS_GUARD_PLAN"])
        train(engine(), 3)
        """
    (tmp_path / "run").mkdir()
    flags = ("--recover", "lower-lr", "--max-restarts", 1, "--checkpoint-dir", "first")
    run(tmp_path, first, *flags, expected=1)
    next((tmp_path / "first/global_step10").glob("*optim_states.pt")).unlink()
    before = contents(tmp_path / "first")

    job = run(tmp_path, script(tmp_path, text, "second.py"), *flags)
    assert contents(tmp_path / "first") == before
    assert json.loads((tmp_path / "run/manifest.json").read_text())["restart_count"] == 0
    (earlier,) = (tmp_path / "run/earlier").iterdir()
    assert str(earlier) in job.output
    assert json.loads((earlier / "manifest.json").read_text())["outcome"] == "gave-up"

    run(tmp_path, first, *flags)
    assert beginnings(tmp_path) == [(0, 0, False), (10, 1, True), (0, 0, False), (5, 2, True)]


def test_a_checked_save_that_fails_to_load_gives_way_to_the_one_before(tmp_path):
    command = script(
        tmp_path,
        """
        class Gone:
            def __reduce__(self):
                return open, ("a file that only the first attempt had",)

        one = engine()
        one.load_checkpoint("saves")
        note("begins", one.global_steps)
        train(one, 9, "saves")
        if not ATTEMPT:
            one.save_checkpoint("saves", client_state={"reader": Gone()})
            os._exit(1)
        """,
    )
    job = run(tmp_path, command)
    assert beginnings(tmp_path) == [(0,), (5,)]
    assert resumes(job) == ["saves/global_step5"]


def test_a_trainer_resumes_although_the_run_directory_is_lost(tmp_path):
    text = """
        import shutil
        if ATTEMPT:
            shutil.rmtree("run/supervisor/lineages")
        trainer(dies_at=6).train()
        """
    run(tmp_path, script(tmp_path, text))
    assert beginnings(tmp_path) == [(0, 0), (0, 4)]


def test_a_run_directory_of_the_scripts_own_hides_nothing_from_the_supervisor(tmp_path):
    job = run(tmp_path, script(tmp_path, "trainer(dies_at=6, guard={'run_dir': 'own'}).train()"))
    assert resumes(job) == ["out/checkpoint-4"]
    assert (
        (tmp_path / "own/events.jsonl").read_text().count('"type":"start"') == len(job.events("start")) == 2
    )
