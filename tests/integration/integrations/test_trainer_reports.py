"""The checks of learning and the evaluation loss, under the real Trainer."""

import contextlib
import shutil

import pytest
import torch

import ds_guard
from ds_guard.events.models import EvaluationEvent, ProgressEvent
from ds_guard.events.reader import read_events
from tests.integration.integrations.test_transformers import callback, logged, make_trainer, samples
from tests.integration.runtime.checks.runs import notices, only_notice
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    """Accelerate keeps global state, so these ranks are not shared."""
    with contextlib.closing(Ranks(2)) as pool:
        yield pool


def guarded_trainer(folder, data, run="run", stage=2, **arguments):
    from transformers import TrainerCallback

    from ds_guard.integrations.trainer_reports import report_from_trainer

    class Joining(TrainerCallback):
        def on_train_begin(self, *_args, **_kwargs):
            report_from_trainer(trainer, trainer.model_wrapped.ds_guard)

    callbacks = [callback(run_dir=folder / run), Joining()]
    trainer = make_trainer(str(folder / "out"), stage, data, callbacks, **arguments)
    return trainer


def train_and_evaluate(folder):
    trainer = guarded_trainer(folder, samples(32), stage=3, warmup_steps=5)
    trainer.eval_dataset, trainer.args.eval_strategy, trainer.args.eval_steps = samples(1), "steps", 16
    trainer.train()
    return logged(trainer, "eval_loss")


def test_a_sound_run_records_its_evaluations_and_its_pace(ranks, tmp_path):
    losses, _ = ranks.run(train_and_evaluate, tmp_path, timeout=240)
    events = list(read_events(tmp_path / "run"))
    evaluations = [(one.step, one.loss) for one in events if isinstance(one, EvaluationEvent)]
    assert evaluations == list(zip((16, 32), losses, strict=True))
    assert [one for one in events if isinstance(one, ProgressEvent)][-1].step_seconds > 0
    assert notices(tmp_path / "run") == []


def train_on_masked_labels(folder, keeps_labels):
    data = [row | {"labels": torch.full_like(row["labels"], -100)} for row in samples(12)]
    trainer = guarded_trainer(folder, data)
    if keeps_labels:
        trainer.compute_loss_func = lambda outputs, labels, **_: torch.nn.functional.cross_entropy(
            outputs.logits.flatten(0, 1), labels.flatten()
        )
    with pytest.raises(ds_guard.NonFiniteError):
        trainer.train()


@pytest.mark.parametrize("keeps_labels", [False, True])
def test_masked_labels_are_noticed_even_if_the_model_never_gets_them(ranks, tmp_path, keeps_labels):
    ranks.run(train_on_masked_labels, tmp_path, keeps_labels, timeout=240)
    only_notice(tmp_path / "run", "no-supervised-tokens", 10)


def resume_twice(folder):
    guarded_trainer(folder, samples(18), save_strategy="steps", save_steps=6).train()
    for run, ignores in (("whole", False), ("ignoring", True)):
        guarded_trainer(folder, samples(18), run, ignore_data_skip=ignores).train(
            str(folder / "out/checkpoint-6")
        )


def test_trainers_resume_is_whole_unless_it_ignores_the_used_batches(ranks, tmp_path):
    ranks.run(resume_twice, tmp_path, timeout=240)
    assert notices(tmp_path / "run") == notices(tmp_path / "whole") == []
    assert "its data began again" in only_notice(tmp_path / "ignoring", "incomplete-resume", 16).message


def save_once(folder, max_steps, limit):
    from transformers import TrainerCallback

    class Leaving(TrainerCallback):
        def on_save(self, _args, _state, control, **_kwargs):
            control.should_training_stop = True

    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": limit}
    trainer = guarded_trainer(folder, samples(4), max_steps=max_steps, **saving)
    trainer.add_callback(Leaving())
    trainer.train()
    return "disk-space" in trainer.model_wrapped.ds_guard.recorder.checked


@pytest.mark.parametrize(("limit", "topics"), [(None, ["disk-space"]), (2, [])])
def test_the_disk_must_hold_only_the_checkpoints_that_trainer_keeps(ranks, tmp_path, limit, topics):
    assert ranks.run(save_once, tmp_path, shutil.disk_usage(tmp_path).total, limit, timeout=240)[0]
    assert [one.topic for one in notices(tmp_path / "run")] == topics
