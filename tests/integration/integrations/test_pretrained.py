"""The main job, whole: a pretrained model under the real Trainer, with checkpointing and compiled blocks."""

import contextlib
import hashlib
import math
import os

import pytest
import torch

from tests.support import ROOT
from tests.support.ranks import DEVICE, Ranks
from tests.support.training import same_on_all

MODEL = os.environ.get("DS_GUARD_PRETRAINED")
"""The hub name or the folder of a GPT-2."""
TOKENS, SAMPLES, POISONED = 32, 24, 11


def fine_tune(directory, diagnose):
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    from ds_guard.integrations.transformers import GuardCallback

    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(" ".join((ROOT / "LICENSE").read_text().split()), return_tensors="pt").input_ids[0]
    rows = tokens[: TOKENS * SAMPLES].view(SAMPLES, TOKENS)
    with torch.no_grad():
        data = [{"inputs_embeds": model.get_input_embeddings()(row), "labels": row} for row in rows]
    # Finite, so nothing masks it; its square overflows in the first block's norm.
    data[POISONED]["inputs_embeds"][5, ::2] = 3e38
    for block in model.transformer.h:
        block.compile()
    zero = {"stage": 2, "reduce_bucket_size": 20_000_000}
    arguments = TrainingArguments(
        directory,
        deepspeed={
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": "auto",
            "zero_optimization": zero,
        },
        use_cpu=DEVICE == "cpu",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        gradient_checkpointing=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[GuardCallback(diagnose=diagnose)])
    trainer.train()
    assert all(math.isfinite(weights.sum().item()) for weights in model.parameters())
    digest = hashlib.sha256(b"".join(weights.numpy(force=True).tobytes() for weights in model.parameters()))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return digest.hexdigest(), graphs, trainer.model_wrapped.ds_guard.incidents


@pytest.mark.skipif(not MODEL, reason="make test-long downloads the model")
def test_fine_tuning_goes_through_a_poisoned_batch_as_without_diagnosis(tmp_path):
    runs = []
    for diagnose in (True, False):
        with contextlib.closing(Ranks(2)) as ranks:
            runs.append(same_on_all(ranks.run(fine_tune, str(tmp_path), diagnose, timeout=900)))
    (weights, graphs, (incident,)), (plain_weights, plain_graphs, _) = runs
    assert (weights, graphs) == (plain_weights, plain_graphs)
    assert graphs > 0
    assert (incident.action, incident.counts_from, len(incident.samples)) == ("skipped", "replay", 1)
    assert (incident.origin.phase, incident.origin.module) == ("forward", "transformer.h.0.ln_1")


def three_epochs(directory, resume=None, **settings):
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    from benchmarks.small_trainers import arguments
    from ds_guard.integrations.transformers import GuardCallback

    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(" ".join((ROOT / "LICENSE").read_text().split()), return_tensors="pt").input_ids[0]
    rows = tokens[: TOKENS * 16].view(16, TOKENS).clone()
    # The token's embedding is finite, and its square overflows in the first block's norm.
    rows[POISONED, 5] = tokenizer.eos_token_id
    model.transformer.wte.register_forward_hook(
        lambda _, inputs, output: (
            output + (inputs[0] == tokenizer.eos_token_id)[..., None] * output.sign() * 3e38
        )
    )
    options = {"save_strategy": "epoch" if settings.get("quarantine") else "no"}
    training = arguments(TrainingArguments, directory, num_train_epochs=3, **options)
    training.deepspeed["zero_optimization"]["reduce_bucket_size"] = 20_000_000
    guard, data = (
        GuardCallback(run_dir=directory, **settings),
        [{"input_ids": row, "labels": row} for row in rows],
    )
    Trainer(model, training, train_dataset=data, callbacks=[guard]).train(resume)
    return [[(one.index, one.position) for one in incident.examples] for incident in guard.guard.incidents]


@pytest.mark.skipif(not MODEL, reason="make test-long downloads the model")
def test_a_poisoned_example_is_named_and_with_quarantine_is_met_once(tmp_path):
    def run(*resume, **settings):
        with contextlib.closing(Ranks(2)) as ranks:
            return same_on_all(ranks.run(three_epochs, tmp_path, *resume, **settings, timeout=900))

    assert run() == [[(POISONED, 5)]] * 3
    assert run(quarantine=True) == [[(POISONED, 5)]]
    assert run(str(tmp_path / "checkpoint-4"), quarantine=True) == []
