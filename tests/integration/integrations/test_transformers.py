"""GuardCallback and install, under the real Trainer."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ds_guard
from benchmarks.planted_faults import BANNED, RARE, TOKENS, tiny_llama
from ds_guard.cli.main import main
from tests.support.ranks import DEVICE, Ranks
from tests.support.training import same_on_all

BATCH = 2


@pytest.fixture(scope="module")
def ranks():
    """Accelerate keeps global state, so these ranks are not shared."""
    with contextlib.closing(Ranks(2)) as pool:
        yield pool


def samples(steps, poisoned=(), masked=()):
    """In order, so that rank 1 gets rows 2 and 3 of every four. Steps count from 1."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for index in range(4 * steps):
        tokens = torch.randint(RARE + 1, BANNED, (TOKENS,), generator=generator)
        step, on_rank_1 = index // 4 + 1, index % 4 >= BATCH
        if step in poisoned and index % 4 == 3:
            tokens[2] = RARE
        labels = torch.full_like(tokens, -100) if step in masked and on_rank_1 else tokens
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


def rare_token_gives_nan(_module, inputs, output):
    return output / (inputs[0] != RARE).unsqueeze(-1)


def make_trainer(directory, stage, data, callbacks, **arguments):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    class InOrder(Trainer):
        def _get_train_sampler(self, *_args, **_kwargs):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    torch.manual_seed(0)
    model = tiny_llama()
    model.model.embed_tokens.register_forward_hook(rare_token_gives_nan)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
    }
    defaults = {
        "logging_steps": 1,
        "save_strategy": "no",
        "num_train_epochs": 1,
        "average_tokens_across_devices": False,
    }
    training = TrainingArguments(
        directory,
        use_cpu=DEVICE == "cpu",
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        disable_tqdm=True,
        report_to=[],
        deepspeed=None if stage is None else config,
        **defaults | arguments,
    )
    return InOrder(model, training, train_dataset=data, callbacks=callbacks)


def callback(**settings):
    from ds_guard.integrations.transformers import GuardCallback

    return GuardCallback(**settings)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def train_through_a_bad_batch(directory, stage, way):
    import deepspeed

    original = deepspeed.initialize
    trainer = make_trainer(
        directory, stage, samples(4, poisoned=(2,)), [callback()] if way == "callback" else []
    )
    if way == "added later":
        trainer.add_callback(callback())
    elif way == "install":
        ds_guard.install()
    trainer.train()
    ds_guard.uninstall()
    assert deepspeed.initialize is original
    engine = trainer.model_wrapped
    assert all(getattr(p, "ds_tensor", p).isfinite().all() for p in engine.module.parameters())
    assert (engine.skipped_steps, trainer.lr_scheduler.last_epoch) == (1, 3)
    assert all(map(math.isfinite, logged(trainer, "loss")))
    return engine.ds_guard.incidents


@pytest.mark.parametrize(
    ("stage", "way"), [(0, "callback"), (3, "callback"), (2, "added later"), (0, "install")]
)
def test_bad_batch_is_skipped_and_explained(ranks, tmp_path, stage, way):
    (incident,) = same_on_all(ranks.run(train_through_a_bad_batch, str(tmp_path), stage, way, timeout=240))
    assert (incident.step, incident.action, incident.ranks, incident.samples) == (2, "skipped", [1], [1])
    assert (incident.origin.phase, incident.origin.module) == ("forward", "model.embed_tokens")
    assert math.isnan(incident.loss)


def train_until_stopped(directory, stage, poisoned, **arguments):
    trainer = make_trainer(directory, stage, samples(8, poisoned), [callback(max_consecutive=3)], **arguments)
    with pytest.raises(ds_guard.NonFiniteError) as caught:
        trainer.train()
    dist.barrier()
    return caught.value.step, str(caught.value), sorted(path.name for path in Path(directory).iterdir())


def test_streak_stops_training_and_a_clean_step_resets_it(ranks, tmp_path):
    step, message, _ = same_on_all(ranks.run(train_until_stopped, str(tmp_path), 2, (1, 2, 4, 5, 6)))
    assert step == 6
    assert "3 bad steps in a row" in message


def test_without_deepspeed_the_true_loss_is_checked(ranks, tmp_path):
    # Nothing is logged, and the log would hide the NaN. From step 3 on, the weights are NaN on both ranks.
    results = ranks.run(train_until_stopped, str(tmp_path), None, (2,), logging_steps=100)
    assert same_on_all(results)[:2] == (5, "step 5: loss is nan on ranks 0, 1 (3 in a row)")


def test_without_deepspeed_the_gradient_norm_is_checked(ranks, tmp_path):
    step, message, _ = ranks.run(train_until_stopped, str(tmp_path), None, (2,))[0]
    assert (step, message) == (4, "step 4: grad_norm is nan on rank 0 (3 in a row)")


def test_poisoned_model_is_not_saved(ranks, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    step, message, files = same_on_all(ranks.run(train_until_stopped, str(tmp_path), None, (2,), **saving))
    assert (step, files) == (2, ["checkpoint-1"])
    assert "refused to save" in message


def losses_with_a_masked_rank(directory, finite_mean):
    data = samples(2, masked=(2,))
    trainer = make_trainer(
        directory, 2, data, [callback(finite_mean=finite_mean)], logging_nan_inf_filter=False
    )
    # The mean over a rank's own tokens, which is 0/0 where it has none.
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    own_rows = data[4:6]
    inputs = {name: torch.stack([row[name] for row in own_rows]).to(DEVICE) for name in own_rows[0]}
    evaluated = trainer.evaluate(data[4:])["eval_loss"]
    with torch.no_grad():
        return logged(trainer, "loss")[1], evaluated, trainer.model(**inputs).loss.item()


def test_losses_survive_a_fully_masked_rank(ranks, tmp_path):
    training, evaluation, of_rank_0 = ranks.run(losses_with_a_masked_rank, str(tmp_path), True)[0]
    assert evaluation == pytest.approx(of_rank_0)
    assert training == pytest.approx(of_rank_0, rel=0.05)
    assert all(map(math.isnan, ranks.run(losses_with_a_masked_rank, str(tmp_path), False)[0][:2]))


def evaluate_until_stopped(directory):
    trainer = make_trainer(directory, None, None, [callback(max_consecutive=2)])
    bad = [{"input_ids": torch.full((TOKENS,), RARE), "labels": torch.full((TOKENS,), RARE)}] * 4
    for data in (bad, samples(1), bad):
        trainer.evaluate(data)
    with pytest.raises(ds_guard.NonFiniteError, match="eval_loss is nan"):
        trainer.evaluate(bad)
    return [math.isnan(loss) for loss in logged(trainer, "eval_loss")]


def test_evaluation_loss_is_counted_once_per_evaluation(ranks, tmp_path):
    assert ranks.run(evaluate_until_stopped, str(tmp_path)) == [[True, False, True, True]] * 2


def test_callback_needs_no_deepspeed():
    code = """
import sys
sys.modules["deepspeed"] = None
from ds_guard.integrations.transformers import GuardCallback
from transformers import TrainerControl, TrainerState
callback = GuardCallback(max_consecutive=2)
for step, loss in enumerate(["nan", "1", "inf", "nan"], 1):
    callback.on_log(None, TrainerState(global_step=step), TrainerControl(), logs={"loss": float(loss)})
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
    assert done.stderr.splitlines()[-1].endswith("NonFiniteError: step 4: loss is nan on rank 0 (2 in a row)")


def resume_in_a_streak(directory):
    data = samples(4, poisoned=(2, 3))
    make_trainer(directory, 2, data, [callback()], max_steps=2, save_strategy="steps", save_steps=2).train()
    trainer = make_trainer(directory, 2, data, [callback(max_consecutive=2)], max_steps=4)
    with pytest.raises(ds_guard.NonFiniteError) as caught:
        trainer.train(resume_from_checkpoint=True)
    return caught.value.step


def test_counters_survive_a_resume(ranks, tmp_path):
    assert ranks.run(resume_in_a_streak, str(tmp_path)) == [3, 3]


def weights_through_a_bad_batch(directory, diagnose):
    torch._dynamo.reset()
    trainer = make_trainer(
        directory, 2, samples(4, poisoned=(2,)), [callback(diagnose=diagnose)], gradient_checkpointing=True
    )
    for layer in trainer.model.model.layers:
        layer.compile(backend="eager")
    trainer.train()
    (incident,) = trainer.model_wrapped.ds_guard.incidents
    return [weights.tolist() for weights in trainer.model.parameters()], incident.origin


def test_checkpointed_and_compiled_run_ends_as_without_diagnosis(ranks, tmp_path):
    (ours, origin), (plain, _) = (
        same_on_all(ranks.run(weights_through_a_bad_batch, str(tmp_path), on, timeout=240))
        for on in (True, False)
    )
    assert (ours, origin.module) == (plain, "model.embed_tokens")


def save_what_began_as_nan(directory, stage, save_only_model):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_only_model": save_only_model}
    trainer = make_trainer(directory, stage, samples(1), [callback()], **saving)
    trainer.model.register_buffer("best_loss", torch.tensor(math.nan))
    trainer.model.window = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    trainer.train()
    dist.barrier()


@pytest.mark.parametrize(("stage", "save_only_model"), [(2, False), (2, True), (None, False)])
def test_what_began_as_nan_is_saved_and_scans_clean(ranks, tmp_path, stage, save_only_model, capsys):
    ranks.run(save_what_began_as_nan, str(tmp_path), stage, save_only_model)
    assert main(["check-checkpoint", str(tmp_path)]) == 0
    assert "checkpoint-1: clean" in capsys.readouterr().out
