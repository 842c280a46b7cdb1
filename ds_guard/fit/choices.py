"""The settings that trade speed for memory, and leave what the model learns as it is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ds_guard.fit.estimate import TracedModel
from ds_guard.fit.workload import Workload
from ds_guard.lint.filling import MICRO, STEPS

SMALL_BUCKET = 50_000_000
_DEFAULT_BUCKET = 500_000_000
# These only put the changes in order. They are rough shares of a step's time, and are not measured.
_STAGE_COSTS = (0.0, 0.01, 0.03, 0.25)
_COSTS = {
    "buckets": 0.02,
    "fused loss": 0.04,  # it is no slower, but has to be installed
    "halving": 0.06,
    "checkpointing": 0.33,
    "optimizer": 1.0,
    "param": 1.0,
    "unpinned": 0.2,
}


class Choice(NamedTuple):
    stage: int
    micro_batch: int
    checkpointing: bool
    is_eager: bool
    has_large_buckets: bool
    offloads_optimizer: bool
    offloads_parameters: bool
    pins: bool
    keeps_logits: bool

    @classmethod
    def of(cls, workload: Workload) -> Choice:
        zero = workload.zero
        offloads = [zero[key] for key in ("offload_optimizer", "offload_param") if zero.get(key)]
        return cls(
            workload.stage,
            workload.micro_batch,
            workload.gradient_checkpointing,
            workload.attention == "eager",
            bucket_size(workload) > SMALL_BUCKET,
            workload.offloads("optimizer"),
            workload.offloads("param"),
            any(block.get("pin_memory") for block in offloads),
            workload.step.keeps_logits,
        )

    @property
    def offloads(self) -> bool:
        return self.offloads_optimizer or self.offloads_parameters

    def cost(self, now: Choice) -> float:
        return (
            _STAGE_COSTS[self.stage]
            + _COSTS["halving"] * math.log2(now.micro_batch / self.micro_batch)
            + _COSTS["checkpointing"] * self.checkpointing
            + _COSTS["buckets"] * (not self.has_large_buckets)
            + _COSTS["optimizer"] * self.offloads_optimizer
            + _COSTS["param"] * self.offloads_parameters
            + _COSTS["unpinned"] * (self.offloads and not self.pins)
            + _COSTS["fused loss"] * (self.keeps_logits != now.keeps_logits)
            + 0.001 * (self.is_eager != now.is_eager)
        )

    def includes(self, other: Choice, now: Choice) -> bool:
        """It changes everything that `other` does, and at least as far."""
        is_further = {
            "stage": self.stage >= other.stage,
            "micro_batch": self.micro_batch <= other.micro_batch,
        }
        is_further["pins"] = self.pins <= other.pins
        fields = zip(self._fields, self, other, now, strict=True)
        return all(is_further.get(name, own == theirs) for name, own, theirs, old in fields if theirs != old)

    def zero_changes(self, now: Choice) -> dict[tuple[str, ...], Any]:
        """The new values in `zero_optimization`."""
        changes: dict[tuple[str, ...], Any] = {}
        if self.stage != now.stage:
            changes["stage",] = self.stage
        if self.has_large_buckets != now.has_large_buckets:
            changes["reduce_bucket_size",] = SMALL_BUCKET
        for name, new, old in (
            ("offload_optimizer", self.offloads_optimizer, now.offloads_optimizer),
            ("offload_param", self.offloads_parameters, now.offloads_parameters),
        ):
            if new != old:
                changes[name, "device"] = "cpu" if new else "none"
            if new and (not old or self.pins != now.pins):
                changes[name, "pin_memory"] = self.pins
        return changes

    def applied_to(self, workload: Workload) -> Workload:
        now, zero = Choice.of(workload), dict(workload.zero)
        for (name, *inner), value in self.zero_changes(now).items():
            zero[name] = (zero.get(name) or {}) | {inner[0]: value} if inner else value
        zero = {
            name: value
            for name, value in zero.items()
            if not (isinstance(value, dict) and value.get("device") == "none")
        }
        steps = workload.micro_batch * workload.accumulation // self.micro_batch
        return replace(
            workload,
            config={**workload.config, "zero_optimization": zero, MICRO: self.micro_batch, STEPS: steps},
            gradient_checkpointing=self.checkpointing,
            attention="sdpa" if self.is_eager != now.is_eager else workload.attention,
            step=replace(workload.step, loss="liger")
            if self.keeps_logits != now.keeps_logits
            else workload.step,
        )

    def described(self, workload: Workload) -> list[str]:
        now = Choice.of(workload)
        steps = self.applied_to(workload).accumulation
        words = {
            "stage": f"ZeRO-{self.stage}",
            "micro_batch": f"a micro-batch of {self.micro_batch} with {steps} accumulation steps",
            "checkpointing": "gradient checkpointing",
            "is_eager": "sdpa attention",
            "keeps_logits": "Liger's fused loss (pip install liger-kernel)",
            "has_large_buckets": "a smaller reduce_bucket_size",
            "offloads_optimizer": "optimizer offload" if self.offloads_optimizer else "no optimizer offload",
            "offloads_parameters": "parameter offload"
            if self.offloads_parameters
            else "no parameter offload",
        }
        changed = [words[name] for name in words if getattr(self, name) != getattr(now, name)]
        return changed + ["no pinned memory"] * (
            self.offloads and not self.pins and (now.pins or not now.offloads)
        )


def bucket_size(workload: Workload) -> int:
    """In values. "auto" is the square of the hidden size, which is small."""
    written = workload.zero.get("reduce_bucket_size", _DEFAULT_BUCKET)
    return SMALL_BUCKET if written == "auto" else int(float(written))


def choices(
    workload: Workload, model: TracedModel, is_host_short: bool, may_fuse_loss: bool = False
) -> Iterator[Choice]:
    """Every other way to run the job with the same global batch."""
    now, samples = Choice.of(workload), workload.micro_batch * workload.accumulation
    can_offload = workload.device == "cuda" and _has_cpu_optimizer(workload)
    can_shard = workload.world_size > 1 or workload.device == "cuda"
    # KTO takes its baseline from the other rows of the micro-batch.
    smallest = min(2, now.micro_batch) if workload.step.task == "kto" else 1
    options = (
        range(now.stage, 4 if can_shard and not workload.is_4bit else max(now.stage + 1, 3)),
        [size for size in range(min(now.micro_batch, 4096), smallest - 1, -1) if samples % size == 0],
        {now.checkpointing, now.checkpointing or model.checkpointable_layers > 0},
        {now.is_eager, False},
        {now.has_large_buckets, False},
        {
            now.offloads_optimizer,
            can_offload or now.offloads_optimizer,
            now.offloads_optimizer and not is_host_short,
        },
        {now.offloads_parameters, workload.device == "cuda", now.offloads_parameters and not is_host_short},
        {now.pins or not now.offloads, False},
        {now.keeps_logits, now.keeps_logits and not may_fuse_loss},
    )
    for choice in itertools.starmap(Choice, itertools.product(*options)):
        is_valid = choice.stage >= max(choice.offloads_optimizer, 3 * choice.offloads_parameters)
        has_no_effect = choice.stage == 0 and choice.has_large_buckets != now.has_large_buckets
        if choice != now and is_valid and choice.pins <= choice.offloads and not has_no_effect:
            yield choice


def _has_cpu_optimizer(workload: Workload) -> bool:
    block = workload.config.get("optimizer")
    if not block:
        return workload.optimizer.startswith("adamw")
    return str(block.get("type")).lower() in ("adam", "adamw", "lion", "adagrad") and not block.get(
        "params", {}
    ).get("torch_adam")
