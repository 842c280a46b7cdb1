"""The steps of LLaMA-Factory, ms-swift, axolotl and TRL, reduced to what takes memory.

The order of the passes matters, and so does how long a name holds logits. The arithmetic on a row's score
does not, so scores are just summed.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ds_guard.errors import UsageError
from ds_guard.fit.tracing import liger
from ds_guard.fit.tracing.steps import companions, fused_losses, logit_losses
from ds_guard.fit.tracing.steps.fused_losses import Buffer
from ds_guard.fit.tracing.steps.head import add_head_switch, has_plain_head
from ds_guard.fit.tracing.subject import Subject
from ds_guard.fit.tracing.transformers_model import Head, Prepared, prepare
from ds_guard.fit.workload import Workload

Inputs = dict[str, Any]
_TOKEN_LOSSES = {
    "tiled": fused_losses.trl_log_probabilities,
    "liger": fused_losses.liger_cross_entropy,
    "cut": fused_losses.cut_cross_entropy,
}
_WITHOUT_DROPOUT = ("dpo", "kto")


def build(workload: Workload, device: torch.device) -> Subject:
    step, head = workload.step, _head(workload)
    prepared = prepare(workload, device, head)
    if head == "tokens" and not has_plain_head(prepared.module):
        raise UsageError(f"{step.task} is only modelled for decoders, and {prepared.facts.name} is none")
    if step.task in _WITHOUT_DROPOUT:
        for module in prepared.module.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
    if workload.lora and workload.stage == 3:
        # DeepSpeed 0.18 misses this counter in PEFT's wrapper of a trained head, which ms-swift works around.
        torch.nn.Module.ds_grads_remaining = 0  # type: ignore[attr-defined]
    loss = getattr(_DescribedStep(workload, prepared, device), step.task)
    return Subject(prepared.module, prepared.config, loss, prepared.facts, prepared.vocabulary)


def _head(workload: Workload) -> Head | None:
    task, loss = workload.step.task, workload.step.loss
    if task == "classification" or (task == "reward" and loss != "fp32_logits"):
        return "score"
    return None if task == "sft" else "tokens"


class _DescribedStep:
    """Each task is a method from the engine to the loss of one micro-batch."""

    def __init__(self, workload: Workload, prepared: Prepared, device: torch.device) -> None:
        step, model = workload.step, prepared.module
        self._prepared, self._task, self._rows = prepared, step.task, workload.micro_batch
        is_unpatched = (step.task, step.loss) == ("sft", "liger") and not liger.supports(model.config)
        self._loss = step.loss if has_plain_head(model) and not is_unpatched else "logits"
        self._holds_logits = step.holds_logits and self._loss == "logits"
        self._length = length = prepared.facts.sequence_length or 0
        self._kept = max(min(step.completion_length or round(length * step.logit_share), length), 1)
        if self._loss == "tiled" and workload.device == "cpu":  # only Triton's path leaves out the prompt
            self._kept = length
        self._roles = [one.role for one in step.companions]
        self._engines = [companions.start(one, workload, device) for one in step.companions]
        base = model.get_base_model() if workload.lora else model
        can_skip = "logits_to_keep" in inspect.signature(base.forward).parameters
        self._keep = {"logits_to_keep": self._kept} if can_skip and self._kept < length else {}
        if self._loss in _TOKEN_LOSSES:
            add_head_switch(model)

    def sft(self, engine: Any) -> Any:
        inputs = self._prepared.inputs(self._rows)
        if self._loss in _TOKEN_LOSSES:
            return self._fused(engine, inputs, _TOKEN_LOSSES[self._loss])
        if "reference" in self._roles:
            return self._anchored(engine, inputs)
        labels = self._prepared.labels(inputs)
        return engine(**inputs, **self._keep, labels=labels[:, -self._kept :] if self._keep else labels).loss

    def classification(self, engine: Any) -> Any:
        return engine(**self._prepared.inputs(self._rows)).logits.sum()

    def dpo(self, engine: Any) -> Any:
        inputs = self._prepared.inputs(2 * self._rows)
        if self._loss == "liger":
            return self._liger_preference(engine, inputs, rows=2)
        if self._loss == "logits" and "reference" not in self._roles:
            logits = engine(**inputs).logits
            loss = logit_losses.likelihood(logits[: self._rows]) + logit_losses.by_row(logits[:, :-1]).sum()
            logits.detach()[: self._rows, :-1].mean()  # a metric
            return loss
        if self._holds_logits:
            return self._with_metrics(engine, inputs)
        scores, _held = self._scores(engine, inputs)
        for reference in self._frozen("reference", engine):
            self._scores(reference, inputs)
        return scores

    def kto(self, engine: Any) -> Any:
        """Each model also scores mismatched rows, without gradients, to estimate the divergence."""
        inputs = self._prepared.inputs(self._rows)
        if self._loss == "fp32_logits":
            scores, _held = self._sorted_scores(engine, inputs)
            for reference in self._frozen("reference", engine):
                self._sorted_scores(reference, inputs)
            return scores
        with torch.no_grad():
            self._scores(engine, inputs)
        if self._loss == "liger":
            for reference in self._frozen("reference", engine):
                self._scores(reference, inputs)
            return self._liger_preference(engine, inputs, rows=1)
        if self._holds_logits:
            return self._with_metrics(engine, inputs)
        scores = self._scores(engine, inputs)[0]
        for reference in self._frozen("reference", engine):
            self._scores(reference, inputs)
            self._scores(reference, inputs)
        return scores

    def reward(self, engine: Any) -> Any:
        inputs = self._prepared.inputs(2 * self._rows)
        if self._loss != "fp32_logits":
            return engine(**inputs).logits.sum()
        # A value head beside the language model's, whose logits and loss are made and never used.
        output = engine(**inputs, labels=self._prepared.labels(inputs), output_hidden_states=True)
        output.logits.float()
        return output.hidden_states[-1].mean(-1).sum()

    def grpo(self, engine: Any) -> Any:
        inputs = self._prepared.inputs(self._rows)
        for judge in self._frozen("reward", engine):
            judge(input_ids=inputs["input_ids"])
        for reference in self._frozen("reference", engine):
            self._scores(reference, inputs)
        if self._loss == "liger":
            return self._fused(engine, inputs, fused_losses.liger_policy)
        if self._loss in _TOKEN_LOSSES:
            return self._scores(engine, inputs)[0]
        return logit_losses.by_row(self._logits(engine, inputs)[:, :-1].div_(0.9)).sum()  # the temperature

    def distillation(self, engine: Any) -> Any:
        """Without a teacher of its own, it learns from a server's few log-probabilities."""
        inputs = self._prepared.inputs(self._rows)
        if "teacher" not in self._roles:
            return self._scores(engine, inputs)[0]
        if self._loss not in _TOKEN_LOSSES:
            student = self._logits(engine, inputs)
            *_, teacher = [self._logits(one, inputs) for one in self._frozen("teacher", engine)]
            return logit_losses.divergence(student, teacher)
        *_, (states, head) = [self._hidden_states(one, inputs) for one in self._frozen("teacher", engine)]
        if self._loss == "liger":
            return self._fused(engine, inputs, partial(fused_losses.liger_divergence, teacher_head=head))
        return self._fused(
            engine, inputs, partial(fused_losses.trl_divergence, teacher=states, teacher_head=head)
        )

    def _frozen(self, role: str, engine: Any) -> Any:
        """Yields the engine of each companion in this role. The loop's body runs without gradients."""
        for its_role, its_engine in zip(self._roles, self._engines, strict=True):
            if its_role == role:
                with companions.frozen(its_engine, engine) as running:
                    yield running

    def _logits(self, engine: Any, inputs: Inputs) -> Any:
        return engine(**inputs, **self._keep).logits

    def _fused(self, engine: Any, inputs: Inputs, loss: Any) -> Any:
        def head(hidden: Tensor, weight: Tensor) -> Any:
            return loss(hidden[:, -self._kept :] if self._kept < self._length else hidden, weight)

        return engine(**inputs, head=head)

    def _scores(self, engine: Any, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Returns the sum of the rows' log-probabilities, and the logits that are held on for metrics."""
        if self._loss in ("tiled", "cut"):
            return self._fused(engine, inputs, _TOKEN_LOSSES[self._loss]), None
        if self._loss == "liger":  # it has no loss for a pass without gradients
            return logit_losses.by_row(self._fused(engine, inputs, functional.linear)).sum(), None
        if self._loss == "fp32_logits":
            logits = self._logits(engine, inputs).float()
            return logit_losses.at_once(logits).sum(), logits
        logits = self._logits(engine, inputs)
        if self._task == "dpo":
            logits.mean(-1)  # a metric
        return logit_losses.by_row(logits).sum(), None

    def _with_metrics(self, engine: Any, inputs: Inputs) -> Tensor:
        """TRL's DPO and KTO before its tiles."""
        logits = engine(**inputs).logits
        scores = logit_losses.by_row(logits[:, :-1]).sum()
        held = [logits.clone()] if self._task == "kto" else []
        for reference in self._frozen("reference", engine):
            held.append(reference(**inputs).logits)
            logit_losses.by_row(held[-1][:, :-1])
        logits.detach()[:, :-1].flatten(0, 1)  # for the entropy
        return scores

    def _sorted_scores(self, engine: Any, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """LLaMA-Factory's KTO, which copies the logits into those of desirable and undesirable rows."""
        scores, logits = self._scores(engine, inputs)
        with torch.no_grad():
            _mismatched = self._scores(engine, inputs)
        assert logits is not None
        return scores, logits.clone()

    def _anchored(self, engine: Any, inputs: Inputs) -> Tensor:
        """LLaMA-Factory's ASFT, which adds the divergence from a reference to the usual loss."""
        *_, anchor = [one(**inputs).logits for one in self._frozen("reference", engine)]
        output = engine(**inputs, labels=self._prepared.labels(inputs))
        return logit_losses.anchored(output.logits, anchor)

    def _hidden_states(self, engine: Any, inputs: Inputs) -> tuple[Tensor, list[Buffer]]:
        """Returns a frozen model's last states, and the room for its head where ZeRO-3 must gather it."""
        weight = engine.module.get_output_embeddings().weight
        gathered = [Buffer(weight.ds_shape, weight.dtype)] if hasattr(weight, "ds_shape") else []
        return self._fused(engine, inputs, lambda hidden, _: hidden), gathered

    def _liger_preference(self, engine: Any, inputs: Inputs, rows: int) -> Any:
        references = [self._hidden_states(one, inputs) for one in self._frozen("reference", engine)]
        heads = [head for _, gathered in references for head in gathered]
        return self._fused(engine, inputs, partial(fused_losses.liger_preference, rows=rows, others=heads))
