"""Examples, quarantine and divergence under the real Trainer, Accelerate, TRL, PEFT and Lightning."""

import contextlib
import copy
import io
import math
import multiprocessing
import random
import string
import traceback
from pathlib import Path

import pytest
import torch

import ds_guard
from benchmarks.small_trainers import LETTERS, arguments, letter_model, letter_tokenizer
from ds_guard.cli.main import main
from ds_guard.events.reader import read_events
from ds_guard.runtime.adapters.patching import Patches
from tests.support.ranks import DEVICE, Ranks
from tests.support.training import captured_log, same_on_all

pytestmark = pytest.mark.long
BAD, POISONED = LETTERS.index("#"), 13


@pytest.fixture(scope="module")
def ranks():
    """Accelerate keeps global state, so these ranks are not shared."""
    with contextlib.closing(Ranks(2)) as pool:
        yield pool


def texts(count=32, length=None):
    """Text 13 has the bad letter at 5."""
    pick = random.Random(0)
    rows = [
        "".join(pick.choices(string.ascii_lowercase, k=length or pick.randint(8, 14))) for _ in range(count)
    ]
    rows[POISONED] = rows[POISONED][:5] + "#" + rows[POISONED][6:]
    return rows


def tokenized():
    rows = [torch.tensor([LETTERS.index(letter) for letter in text]) for text in texts(length=10)]
    return [{"input_ids": row, "labels": row} for row in rows]


def bad_letter_gives_nan(_module, inputs, output):
    return output / (inputs[0] != BAD).unsqueeze(-1)


def fragile(model=None):
    model = model or letter_model()
    model.model.embed_tokens.register_forward_hook(bad_letter_gives_nan)
    return model


def incidents_of(trainer, **options):
    with captured_log() as log:
        trainer.train(**options)
    assert not [line for line in log if "the run goes on" in line]
    assert all(
        math.isfinite(getattr(one, "ds_tensor", one).sum().item()) for one in trainer.model.parameters()
    )
    incidents = trainer.model_wrapped.ds_guard.incidents
    trainer.model_wrapped.destroy()
    return incidents


def named(incidents):
    return [[(one.index, one.position) for one in incident.examples] for incident in incidents]


def callbacks(**settings):
    from ds_guard.integrations.transformers import GuardCallback

    return [GuardCallback(**settings)]


def under_trainer(directory, resume=None, streams=False, options=(), **settings):
    from transformers import Trainer, TrainingArguments

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(tokenized())

    multiprocessing.current_process().daemon = False  # workers are its children
    training = arguments(TrainingArguments, directory, gradient_accumulation_steps=2, **dict(options))
    data, guard = Stream() if streams else tokenized(), callbacks(run_dir=directory, **settings)
    trainer = Trainer(
        fragile(), training, train_dataset=data, processing_class=letter_tokenizer(), callbacks=guard
    )
    return incidents_of(trainer, resume_from_checkpoint=resume)


def test_trainer_names_the_example_in_each_shuffled_epoch(ranks, tmp_path):
    options = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    incidents = same_on_all(ranks.run(under_trainer, tmp_path, options=options))
    assert named(incidents) == [[(POISONED, 5)]] * 3 and incidents[0].examples[0].text is None


def test_quarantine_leaves_one_incident_also_across_a_restart(ranks, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 5}
    (incident,) = same_on_all(
        ranks.run(under_trainer, tmp_path, options=options, quarantine=True, show_tokens=True)
    )
    assert incident.examples[0].text.startswith(f"{texts(length=10)[POISONED][:5]}[[#]]")
    assert ranks.run(under_trainer, tmp_path, str(tmp_path / "checkpoint-5"), quarantine=True) == [[], []]


def predicting_on_the_training_set(directory):
    from transformers import Trainer, TrainingArguments

    data, training = tokenized(), arguments(TrainingArguments, directory, 3, num_train_epochs=1)
    trainer = Trainer(fragile(), training, train_dataset=data, callbacks=callbacks(quarantine=True))
    trainer.train()
    labels = trainer.predict(data).label_ids
    is_left_out = trainer.model_wrapped.ds_guard.incidents[0].examples[0].is_quarantined
    trainer.model_wrapped.destroy()
    return is_left_out, labels.tolist() == [row["labels"].tolist() for row in data]


def test_prediction_keeps_a_quarantined_example(ranks, tmp_path):
    assert same_on_all(ranks.run(predicting_on_the_training_set, tmp_path)) == (True, True)


@pytest.mark.parametrize("dispatches", [True, False])
def test_a_stream_gets_its_place(ranks, tmp_path, dispatches):
    options = {"max_steps": 4, "accelerator_config": {"dispatch_batches": dispatches}}
    incidents = same_on_all(ranks.run(under_trainer, tmp_path, streams=True, options=options))
    assert named(incidents) == [[(POISONED, 5)]] and incidents[0].examples[0].is_from_stream


def under_accelerate(directory, attaches):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState
    from transformers import TrainingArguments

    config = arguments(TrainingArguments, directory).deepspeed | {
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,
    }
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(cpu=DEVICE == "cpu")
    accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config)), fragile()
    loader = torch.utils.data.DataLoader(tokenized(), 2, shuffle=True)
    ds_guard.uninstall() if attaches else ds_guard.install()
    engine, _, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    ds_guard.uninstall()
    guard = ds_guard.attach(engine)
    for batch in loader:
        accelerator.backward(engine(**batch).loss)
    engine.destroy()
    return named(guard.incidents)


@pytest.mark.parametrize("attaches", [False, True])
def test_accelerate_names_the_example(ranks, tmp_path, attaches):
    assert same_on_all(ranks.run(under_accelerate, tmp_path, attaches)) == [[(POISONED, 5)]]


def trainer_with_damage(directory, is_damaged, save_steps=5, limit=2, **settings):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Damage(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups if is_damaged(state.global_step) else ():
                group["lr"] = 5.0

    options = {
        "max_steps": 70,
        "learning_rate": 1e-3,
        "save_strategy": "steps",
        "save_steps": save_steps,
        "save_total_limit": limit,
    }
    guard = [Damage(), *callbacks(**settings)]
    return Trainer(
        letter_model(),
        arguments(TrainingArguments, directory, **options),
        train_dataset=tokenized(),
        callbacks=guard,
    )


def damaged_trainer(directory, **settings):
    trainer = trainer_with_damage(directory, lambda step: step == 27, **settings)
    (incident,) = incidents_of(trainer)
    assert trainer.state.global_step == trainer.model_wrapped.global_steps == 70
    torch.distributed.barrier()
    return incident, sorted(path.name[-2:] for path in Path(directory).glob("checkpoint-*"))


def test_the_last_good_checkpoint_outlasts_the_limit(ranks, tmp_path):
    incident, kept = same_on_all(ranks.run(damaged_trainer, tmp_path))
    assert (incident.last_good_checkpoint, kept) == (str(tmp_path / "checkpoint-25"), ["25", "65", "70"])
    incident, kept = same_on_all(ranks.run(damaged_trainer, tmp_path / "back", on_divergence="rollback"))
    assert (incident.action, kept) == ("rolled-back", ["65", "70"])


def with_a_limit_of_one(directory, damaged_step):
    incidents_of(
        trainer_with_damage(directory, lambda step: step + 1 == damaged_step, save_steps=20, limit=1)
    )
    torch.distributed.barrier()
    return sorted(path.name[-2:] for path in Path(directory).glob("checkpoint-*"))


@pytest.mark.parametrize(("damaged_step", "kept"), [(40, ["20", "70"]), (None, ["70"])])
def test_a_limit_of_one_keeps_a_good_checkpoint_and_else_only_one(ranks, tmp_path, damaged_step, kept):
    assert same_on_all(ranks.run(with_a_limit_of_one, tmp_path, damaged_step)) == kept


def drawn_by_a_trainer(directory, resume):
    from transformers import Trainer, TrainingArguments

    options = {
        "per_device_train_batch_size": 1,
        "save_strategy": "steps",
        "save_steps": 1,
        "max_steps": 40,
        "seed": 1,
    }
    model, seen = fragile(), []
    model.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["input_ids"].tolist()), with_kwargs=True
    )
    training, guard = (
        arguments(TrainingArguments, directory, **options),
        callbacks(run_dir=directory, quarantine=True),
    )
    trainer = Trainer(
        model, training, train_dataset=tokenized(), processing_class=letter_tokenizer(), callbacks=guard
    )
    incidents = incidents_of(
        trainer, resume_from_checkpoint=resume and str(directory / f"checkpoint-{resume}")
    )
    return seen[-(40 - 17) :], [(one.step, one.examples[0].index) for one in incidents]


def test_a_resumed_trainer_draws_the_same_batches_at_batch_size_1(ranks, tmp_path):
    undisturbed = ranks.run(drawn_by_a_trainer, tmp_path, None)
    assert [index for _, index in undisturbed[0][1]] == [POISONED]
    assert [seen for seen, _ in ranks.run(drawn_by_a_trainer, tmp_path, 17)] == [
        seen for seen, _ in undisturbed
    ]
    assert ranks.run(drawn_by_a_trainer, tmp_path, undisturbed[0][1][0][0] - 1) == undisturbed


def damaged_for_good(directory):
    settings = {"on_divergence": "rollback", "max_rollbacks": 1, "save_steps": 7}
    with pytest.raises(ds_guard.DivergenceError) as caught:
        trainer_with_damage(directory, lambda step: step >= 27, **settings).train()
    torch.distributed.barrier()
    steps = []
    trainer_with_damage(directory, steps.append, **settings).train(resume_from_checkpoint=True)
    return Path(caught.value.incident.last_good_checkpoint).name, steps[0]


def test_it_outlasts_repeated_rollbacks_too_and_a_rerun_resumes_from_it(ranks, tmp_path):
    assert same_on_all(ranks.run(damaged_for_good, tmp_path)) == ("checkpoint-21", 21)


def lora():
    from peft import LoraConfig

    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def sft_with_an_unwatched_loss(directory, **case):
    """On a GPU, TRL sums up each tile of logits in a Triton kernel, which no dispatch mode sees."""
    from trl.kernels import chunked_logprob

    def unwatched(fold, *args, **kwargs):
        with torch._C._DisableTorchDispatch():
            return fold(*args, **kwargs)

    with Patches() as patches:
        patches.wrap(chunked_logprob, "_forward_tile", unwatched)
        return sft(directory, **case)


def sft(directory, stage=2, with_lora=False, options=(), **settings):
    import trl
    from datasets import Dataset

    training = arguments(trl.SFTConfig, directory, stage, **{"num_train_epochs": 2, **dict(options)})
    shared = {"processing_class": letter_tokenizer(), "callbacks": callbacks(run_dir=directory, **settings)}
    data = Dataset.from_dict({"text": texts()})
    return incidents_of(
        trl.SFTTrainer(
            fragile(), training, train_dataset=data, peft_config=lora() if with_lora else None, **shared
        )
    )


@pytest.mark.parametrize(
    "case",
    [
        {"stage": 3, "with_lora": True},
        {"options": {"padding_free": True, "max_length": None}},
        {"options": {"packing": True, "max_length": 40, "shuffle_dataset": True}},
        {"options": {"shuffle_dataset": True}},
        {"options": {"shuffle_dataset": True, "max_length": None}},
    ],
    ids=["lora", "padding-free", "packing", "shuffled", "shuffled-whole"],
)
def test_sft_names_the_example_inside_its_row(ranks, tmp_path, case):
    incidents = ranks.run(sft_with_an_unwatched_loss, tmp_path, **case, quarantine=True)
    assert named(same_on_all(incidents)) == [[(POISONED, 5)]]


def dpo(directory, in_reference):
    import trl
    from datasets import Dataset

    pairs = [{"prompt": "ab", "chosen": "yes", "rejected": text} for text in texts()]
    pairs[3]["prompt"] = "a" * 40  # TRL drops it
    model, reference = (letter_model(), fragile()) if in_reference else (fragile(), letter_model())
    training = arguments(trl.DPOConfig, directory, num_train_epochs=1, max_length=32)
    shared = {"processing_class": letter_tokenizer(), "callbacks": callbacks()}
    return incidents_of(
        trl.DPOTrainer(model, reference, training, train_dataset=Dataset.from_list(pairs), **shared)
    )


@pytest.mark.parametrize("phase", ["forward", "reference"])
def test_dpo_names_the_pair_and_its_side(ranks, tmp_path, phase):
    (incident,) = same_on_all(ranks.run(dpo, tmp_path, phase == "reference"))
    (example,) = incident.examples
    assert (incident.origin.phase, example.index, example.side) == (phase, POISONED, "rejected")
    assert example.position == (7 if phase == "forward" else None)


def callers():
    return {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}


def grpo(directory, fault):
    import trl
    from datasets import Dataset

    def reward(completions, **_):
        return [float(text.count("e")) for text in completions]

    def only_when_scoring(module, inputs, output):
        is_scoring = not torch.is_grad_enabled() and inputs[0].shape[1] > 1 and "_generate" not in callers()
        return bad_letter_gives_nan(module, inputs, output) if is_scoring else output

    model = letter_model()
    model.save_pretrained(folder := str(directory))
    torch.distributed.barrier()
    model.config._name_or_path, model.generation_config.suppress_tokens = folder, [BAD]
    options = {
        "num_generations": 2,
        "max_completion_length": 4,
        "beta": 0.1,
        "gradient_accumulation_steps": 2,
    }
    options |= {"beta": 0.0, "num_iterations": 2} if fault == "scoring" else {}
    options["generation_kwargs"] = {"suppress_tokens": [BAD]}
    prompts = Dataset.from_dict({"prompt": ["a#"] * 16 if fault == "sampling" else texts(16)})
    shared = {"processing_class": letter_tokenizer(), "callbacks": callbacks()}
    trainer = trl.GRPOTrainer(
        model, reward, arguments(trl.GRPOConfig, directory, num_train_epochs=1, **options), prompts, **shared
    )
    if fault == "scoring":
        model.model.embed_tokens.register_forward_hook(only_when_scoring)
    else:
        fragile(model if fault == "sampling" else getattr(trainer.ref_model, "module", trainer.ref_model))
    try:
        return incidents_of(trainer)
    except ds_guard.NonFiniteError as error:
        return [error.incident]


@pytest.mark.parametrize(
    ("fault", "phase"), [("reference", "reference"), ("scoring", "generation"), ("sampling", "generation")]
)
def test_grpo_blames_the_reference_model_or_generation(ranks, tmp_path, fault, phase):
    if fault == "sampling" and ranks.accelerator != "cpu":
        pytest.skip("on a GPU, torch ends the process with a device assertion")
    (incident, *_), _ = ranks.run(grpo, tmp_path, fault)
    assert incident.origin.phase == phase
    assert fault == "sampling" or {one.index for one in incident.examples} == {POISONED}


def dpo_at_a_high_rate(directory):
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Damage(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups if 50 <= state.global_step < 60 else ():
                group["lr"] = 0.3

    rows = texts()
    pairs = [
        {"prompt": one[:4], "chosen": one[4:], "rejected": other[4:]}
        for one, other in zip(rows, rows[::-1], strict=True)
    ]
    training = arguments(trl.DPOConfig, directory, max_steps=100, learning_rate=1e-3)
    shared = {"processing_class": letter_tokenizer(), "callbacks": [Damage(), *callbacks()]}
    return incidents_of(
        trl.DPOTrainer(
            letter_model(), letter_model(), training, train_dataset=Dataset.from_list(pairs), **shared
        )
    )


def test_dpo_is_tested_by_what_it_trains_on_and_not_by_the_models_own_loss(ranks, tmp_path):
    (incident, *_), _ = ranks.run(dpo_at_a_high_rate, tmp_path)
    assert (incident.kind, incident.is_untested) == ("divergence", False)


def failing_grpo(directory, failure):
    import trl
    from datasets import Dataset

    def reward(completions, trainer_state, **_):
        varied = [1 + 0.05 * (place % 2) for place in range(len(completions))]
        has_failed = trainer_state.global_step >= 8
        if failure == "short-completions" and has_failed:
            trainer.generation_config.max_new_tokens = 1
        lost = failure == "reward-collapse" and has_failed
        return [1.0] * len(completions) if failure == "zero-advantages" else [one - lost for one in varied]

    options = {"num_generations": 2, "max_completion_length": 8, "max_steps": 16, "logging_steps": 1}
    training = arguments(trl.GRPOConfig, directory, **options | {"logging_strategy": "steps"})
    shared = {"processing_class": letter_tokenizer(), "callbacks": callbacks(run_dir=directory)}
    trainer = trl.GRPOTrainer(
        letter_model(), reward, training, Dataset.from_dict({"prompt": texts(16)}), **shared
    )
    return incidents_of(trainer)


@pytest.mark.parametrize("failure", ["reward-collapse", "short-completions", "zero-advantages", None])
def test_grpo_that_has_stopped_learning_gets_one_notice(ranks, tmp_path, failure):
    assert ranks.run(failing_grpo, tmp_path, failure) == [[], []]
    topics = [event.topic for event in read_events(tmp_path) if event.type == "notice"]
    assert topics == [failure] * bool(failure)


def lora_fault(directory):
    from peft import get_peft_model
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class KeepAdapter(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if (
                state.is_world_process_zero
                and guard.guard.incidents
                and guard.guard.incidents[-1].step == state.global_step
            ):
                model.save_pretrained(directory / "adapter")

    base = letter_model()
    base.model.embed_tokens.weight.data[BAD] = math.inf
    copy.deepcopy(base).save_pretrained(directory / "base")
    (guard,) = callbacks(run_dir=directory, save_replays=1)
    training = arguments(
        TrainingArguments,
        directory,
        num_train_epochs=1,
        learning_rate=0.01,
        train_sampling_strategy="sequential",
    )
    Trainer(
        get_peft_model(base, lora()), training, train_dataset=tokenized(), callbacks=[guard, KeepAdapter()]
    ).train()


def replayed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["replay", *map(str, words)])
    return output.getvalue()


def test_replay_takes_a_base_model_and_an_adapter_and_doubts_other_weights(ranks, tmp_path):
    ranks.run(lora_fault, tmp_path)
    words = (tmp_path, "--model", tmp_path / "base")
    right = ranks.run(replayed, *words, "--weights", tmp_path / "adapter")[0]
    assert "the weights are those of the incident" in right and "\norigin   forward of" in right
    wrong = ranks.run(replayed, *words)[0]
    assert "inconclusive" in wrong and "\norigin   " not in wrong


def lightning(directory, stage):
    import pytorch_lightning as pl

    from ds_guard.integrations.lightning import GuardCallback
    from tests.support.lightning_oracle import strategy_on_this_rank

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fragile()

        def training_step(self, batch, batch_idx):
            loss = self.model(**batch, use_cache=False).loss
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    guard, data = GuardCallback(run_dir=directory, quarantine=True), tokenized()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    strategy = strategy_on_this_rank(stage=stage, reduce_bucket_size=10**5, allgather_bucket_size=10**5)
    trainer = pl.Trainer(
        accelerator=DEVICE,
        strategy=strategy,
        max_epochs=3,
        callbacks=[guard],
        use_distributed_sampler=False,
        **quiet,
    )
    with captured_log() as log:
        trainer.fit(
            Module(), torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data))
        )
    assert not [line for line in log if "the run goes on" in line]
    assert (trainer.global_step, guard.guard.progress.total_steps) == (24, 24)
    strategy.deepspeed_engine.destroy()
    return guard.guard.incidents


@pytest.mark.parametrize("stage", [2, 3])
def test_lightning_replays_through_training_step(ranks, tmp_path, stage):
    (incident,) = same_on_all(ranks.run(lightning, tmp_path, stage))
    assert incident.origin, incident.origin_reason
    assert (incident.origin.phase, named([incident])) == ("forward", [[(POISONED, 5)]])
