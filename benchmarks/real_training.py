"""Trains one workload for three steps, in a process of its own, by a real trainer or by a plain loop."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import deepspeed
import peft
import torch
import transformers
from deepspeed.runtime.zero import stage3, stage_1_and_2

from benchmarks import real_frameworks
from benchmarks.measured_memory import Measured
from benchmarks.metering import DTYPES, STEPS, Meter, join_fake_job
from ds_guard.fit.workload import Workload

FRAMEWORKS = {"llamafactory": "llamafactory.train.tuner", "swift": "swift.pipelines"}
_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adafactor": "adafactor", "sgd": "sgd"}
_WORDS = ("<pad>", "<s>", "</s>", "a", "b")


def train(workload: Workload) -> Measured:
    trainer = workload.step.trainer
    if is_framework := trainer is not None and trainer.name in FRAMEWORKS:
        real_frameworks.write_weights(workload)
    join_fake_job(workload)
    meter = Meter(workload.device == "cuda")
    if trainer is None:
        engine = _train_in_a_loop(workload, meter)
    else:
        _watch_trainer(meter, "generation" if workload.step.generation else "training")
        try:
            (real_frameworks.train if is_framework else _train_with_trl)(workload, STEPS)
        except _TrainedError as trained:
            (engine,) = trained.args
    return meter.result(engine, _deepspeed_estimate(workload, engine))


def trainer_class(workload: Workload) -> Any:
    """Imports TRL's trainer, or the framework."""
    if not workload.step.trainer:
        return None
    if module := FRAMEWORKS.get(workload.step.trainer.name):
        return importlib.import_module(module)
    return getattr(importlib.import_module("trl"), workload.step.trainer.name)


class _TrainedError(Exception):
    """Carries the engine out of a trainer after the last step, before anything is saved."""


def _watch_trainer(meter: Meter, first_section: str) -> None:
    """Makes the next Trainer tell the meter where its steps begin and end."""
    real_train = transformers.Trainer.train

    def train(trainer: Any, *args: Any, **kwargs: Any) -> None:
        class Sections(transformers.TrainerCallback):
            def on_step_begin(self, *_: Any, **__: Any) -> None:
                meter.begin(first_section)

            def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
                if state.global_step == STEPS:
                    meter.finish()
                    raise _TrainedError(trainer.model_wrapped)

        compute_loss = trainer.compute_loss
        trainer.compute_loss = lambda *args, **kwargs: (
            meter.begin("training") or compute_loss(*args, **kwargs)
        )
        trainer.add_callback(Sections())
        real_train(trainer, *args, **kwargs)

    transformers.Trainer.train = train


def _load(workload: Workload, path: str | None = None) -> Any:
    is_reward = workload.step.task == "reward"
    sizes = transformers.AutoConfig.from_pretrained(path or workload.model, use_cache=False, num_labels=1)
    kind = transformers.AutoModelForSequenceClassification if is_reward else transformers.AutoModelForCausalLM
    is_placed = workload.loading.is_on_gpu and workload.stage < 3
    with torch.device(workload.device) if is_placed else contextlib.nullcontext():
        model = kind.from_config(
            sizes, dtype=DTYPES[workload.precision], attn_implementation=workload.attention
        )
    if workload.is_4bit:
        _quantize(model.model, DTYPES[workload.precision], workload.device)
    return model


def _adapters(workload: Workload) -> Any:
    task = "SEQ_CLS" if workload.step.task == "reward" else "CAUSAL_LM"
    return workload.lora and peft.LoraConfig(
        r=workload.lora.rank, target_modules="all-linear", task_type=task
    )


def _train_with_trl(workload: Workload, steps: int) -> None:
    import datasets
    import trl

    step, checkpointing = workload.step, {"use_reentrant": workload.is_reentrant}
    assert step.trainer is not None
    options: dict[str, Any] = {"max_length": workload.sequence_length}
    if step.generation:
        options = {"max_completion_length": step.completion_length}
        options["generation_kwargs"] = {"min_new_tokens": step.completion_length}
    arguments = getattr(trl, step.trainer.name.replace("Trainer", "Config"))(
        os.path.join(workload.model, "output"),
        deepspeed=copy.deepcopy(dict(workload.config)),
        per_device_train_batch_size=workload.micro_batch,
        gradient_accumulation_steps=workload.accumulation,
        max_grad_norm=workload.config["gradient_clipping"],
        bf16=workload.precision == "bf16",
        fp16=workload.precision == "fp16",
        gradient_checkpointing=workload.gradient_checkpointing,
        gradient_checkpointing_kwargs=checkpointing if workload.gradient_checkpointing else None,
        optim=_OPTIMIZERS[workload.optimizer],
        max_steps=steps,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options | dict(step.trainer.arguments),
    )
    # There are no weights to read, so the reference model that TRL asks for gets random ones.
    inspect.getmodule(trainer_class(workload)).create_model_from_path = lambda path, **_: _load(
        workload, path
    )
    model = _load(workload)
    given = {"reward_funcs": _rewards} if step.task == "grpo" else {}
    if step.task == "distillation":
        given = {"teacher_model": _load(workload, step.companions[0].model)}
    rows = steps * workload.world_size * workload.micro_batch * workload.accumulation
    trainer = trainer_class(workload)(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list([_row(workload, index) for index in range(rows)]),
        processing_class=_tokenizer(),
        peft_config=_adapters(workload),
        **given,
    )
    trainer.train()


def _rewards(completions: list[str], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completions))]


def _tokenizer() -> Any:
    import tokenizers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(_WORDS)}, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), _WORDS, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special
    )


def _row(workload: Workload, index: int) -> dict[str, Any]:
    """Text that fills a row, with the token that ends it."""
    length, task = workload.sequence_length or 0, workload.step.task
    if workload.step.generation:
        return {"prompt": "a " * (length - (workload.step.completion_length or 0))}
    if task == "sft":
        return {"text": "a " * (length - 1)}
    good, bad = "a " * (length - 2), "b " * (length - 2)
    if task == "kto":
        return {"prompt": "a ", "completion": bad if index % 2 else good, "label": not index % 2}
    return {"prompt": "a ", "chosen": good, "rejected": bad}


def _train_in_a_loop(workload: Workload, meter: Meter) -> Any:
    config = dict(workload.config) | {"zero_allow_untested_optimizer": True}
    partitioning = transformers.integrations.HfDeepSpeedConfig(config) if workload.stage == 3 else None
    model = _load(workload)
    _use_kernels(workload, model)
    if workload.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": workload.is_reentrant})
    if workload.lora:
        model = peft.get_peft_model(model, _adapters(workload))
    optimizer = _optimizer(workload, [weight for weight in model.parameters() if weight.requires_grad])
    engine = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)[0]
    del partitioning
    meter.begin("training")
    shape = (workload.micro_batch * (2 if workload.step.task == "dpo" else 1), workload.sequence_length or 0)
    for done in range(1, STEPS * workload.accumulation + 1):
        tokens = torch.randint(3, 4096, shape, device=workload.device)
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        if done % workload.accumulation == 0:
            engine.zero_grad()
        del loss
    meter.finish()
    return engine


def _use_kernels(workload: Workload, model: Any) -> None:
    """Puts in Liger's and Cut Cross Entropy's real kernels, which need a GPU."""
    task, loss = workload.step.task, workload.step.loss
    if workload.kernels or (task, loss) == ("sft", "liger"):
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        chosen = {name: name in workload.kernels for name in ("rms_norm", "rope", "cross_entropy")}
        chosen |= dict.fromkeys(("swiglu", "geglu"), "glu" in workload.kernels)
        _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=loss == "liger", **chosen)
    if loss == "cut":
        from cut_cross_entropy import linear_cross_entropy

        _replace_loss(model, lambda *inputs: linear_cross_entropy(*inputs, shift=True))
    elif (task, loss) == ("dpo", "liger"):
        from liger_kernel.chunked_loss import LigerFusedLinearCPOLoss

        on_pairs = LigerFusedLinearCPOLoss()
        _replace_loss(model, lambda hidden, head, labels: on_pairs(head, hidden[:, :-1], labels[:, 1:])[0])


def _replace_loss(model: Any, loss: Callable[..., torch.Tensor]) -> None:
    def forward(input_ids: torch.Tensor, labels: torch.Tensor, **_: Any) -> Any:
        hidden = model.model(input_ids).last_hidden_state
        return transformers.modeling_outputs.CausalLMOutput(loss(hidden, model.lm_head.weight, labels))

    model.forward = forward


def _deepspeed_estimate(workload: Workload, engine: Any) -> int | None:
    weights = (weight for name, weight in engine.module.named_parameters() if "lora_" not in name)
    counts = [getattr(weight, "ds_numel", weight.numel()) for weight in weights]
    options = {"num_gpus_per_node": workload.world_size, "cpu_offload": False}
    if workload.stage == 3:
        return stage3.estimate_zero3_model_states_mem_needs(sum(counts), max(counts), **options)[1]
    estimate = stage_1_and_2.estimate_zero2_model_states_mem_needs(sum(counts), **options)[1]
    return estimate if workload.stage == 2 else None


def _quantize(module: Any, dtype: Any, device: str) -> None:
    from bitsandbytes.nn import Linear4bit

    for name, child in module.named_children():
        if isinstance(child, torch.nn.Linear):
            layer = Linear4bit(child.in_features, child.out_features, False, dtype, compress_statistics=False)
            setattr(module, name, layer.to(device))
        else:
            _quantize(child, dtype, device)


def _optimizer(workload: Workload, weights: list[Any]) -> Any:
    if workload.optimizer == "adamw-8bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(weights, lr=1e-6)
    if workload.optimizer == "adafactor":
        return transformers.Adafactor(weights, lr=1e-6, scale_parameter=False, relative_step=False)
    if workload.optimizer == "sgd":
        return torch.optim.SGD(weights, lr=1e-6)
    return torch.optim.AdamW(weights, lr=1e-6, fused=True)
