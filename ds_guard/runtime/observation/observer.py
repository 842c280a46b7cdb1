"""Watches the forward and backward passes of one engine, and sums each step up in one survey."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_guard.config.guard_config import GuardConfig
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.patching import wrap_method
from ds_guard.runtime.collectives import never_failing, ranks_where
from ds_guard.runtime.diagnosis.held import HeldCall, graph_outputs, own_loss
from ds_guard.runtime.diagnosis.live import LiveReplay
from ds_guard.runtime.observation.activations import SAMPLE_EVERY, ActivationSampler
from ds_guard.runtime.observation.gradients import DeferredWatch, EagerWatch, StepGradients, full_size
from ds_guard.runtime.observation.inputs import InputGuard
from ds_guard.runtime.observation.stages import StageBorders
from ds_guard.runtime.recovery.buffers import BufferKeeper
from ds_guard.runtime.status import Reading, Survey, take_survey
from ds_guard.runtime.tensors.stats import is_finite, l2_norm

_TINY_MODEL = 2**20


@dataclass
class Observation:
    """One optimizer step, just before it is taken."""

    step: int
    survey: Survey
    gradients: StepGradients
    micro_batches: int
    reduction_ranks: list[int]
    """Those whose reduced gradient is non-finite although no local gradient was."""
    scale: float
    """What the gradients were really multiplied by."""
    grad_norm: float
    largest_activation: str | None

    @property
    def bad_gradients(self) -> bool:
        return bool(self.survey.gradient_ranks or self.reduction_ranks)


class Observer:
    def __init__(self, adapter: EngineAdapter, settings: GuardConfig, deferred: bool) -> None:
        engine, model = adapter.engine, adapter.engine.module
        self._adapter = adapter
        self.watch = (DeferredWatch if deferred else EagerWatch)(model.named_parameters())
        self.inputs = InputGuard(model, settings, deferred)
        self.buffers = BufferKeeper(model, settings.max_held_bytes)
        self.replay = LiveReplay(adapter, settings, self.watch, self.buffers)
        samples = adapter.computes_in_fp16 and settings.range_warning is not None
        self._activations = ActivationSampler(model) if samples else None
        self._borders = StageBorders(engine) if adapter.is_pipeline else None
        self._handles = [self._borders.handle] if self._borders else []
        self._losses: list[tuple[int, Tensor, float]] = []
        """Micro-batch, value, and its weight in the step's loss."""
        self._is_tiny = sum(map(full_size, self.watch.parameters)) <= _TINY_MODEL
        self._in_engine_backward = False
        self._graph_task = -1
        self._announced_loss: Tensor | None = None

        self.watch.hook_trainable()
        if self.buffers or adapter.is_pipeline:
            # Pipelines, and people who call `engine.module`, never reach `engine.forward`.
            self._handles.append(
                model.register_forward_pre_hook(lambda *_: self._before_module(), prepend=True)
            )
        if not adapter.is_pipeline:
            wrap_method(engine, "forward", self._around_forward)
            wrap_method(engine, "backward", self._around_backward)
            if hasattr(type(engine), "scale"):
                wrap_method(engine, "scale", self._around_scale)

    def remove_hooks(self) -> None:
        self.watch.remove()
        for handle in self._handles:
            handle.remove()

    def _before_module(self) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._prepare_training_pass()

    def _prepare_training_pass(self) -> None:
        if not self.watch.micro_batch:
            self.watch.hook_trainable()
        self.watch.stay_last()
        self.buffers.capture()

    def _around_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step = self._adapter.engine.global_steps + 1
        if not torch.is_grad_enabled():
            return forward(*args, **self.inputs.clean(kwargs, step, None))
        self._prepare_training_pass()
        micro_batch = self.watch.micro_batch + 1
        kwargs = self.inputs.clean(kwargs, step, micro_batch)
        call = None
        if self.replay.holds_inputs:
            autocast = self._adapter.autocast_of_next_forward()
            with never_failing("holding the inputs for a replay"):
                call = self.replay.holder.hold(args, kwargs, autocast, micro_batch)
        # New hooks would make a compiled model compile again.
        sampler = self._activations if step % SAMPLE_EVERY == 1 and not self._adapter.is_compiled else None
        with sampler.sampling() if sampler else nullcontext():
            outputs = forward(*args, **kwargs)
        with never_failing("watching the model's outputs"):
            self._watch_outputs(outputs, call)
        return outputs

    def _watch_outputs(self, outputs: Any, call: HeldCall | None) -> None:
        tensors = graph_outputs(outputs)
        loss_path, loss = own_loss(outputs) or (None, None)
        detached_loss = None if loss is None else loss.detach()
        if call is not None:
            self.replay.holder.note_outputs(call, tensors if loss is None else {str(loss_path): loss})

        def hook_for(path: str) -> Callable[[Tensor | None], None]:
            def hook(gradient: Tensor | None) -> None:
                if gradient is None:
                    return
                self._note_direct_backward(detached_loss if path == loss_path else None)
                # Once the model's own loss has its gradient, that of the logits follows from it.
                if call is not None and not (gradient.ndim and loss_path in call.gradients):
                    self.replay.holder.note_gradient(call, path, gradient, self.watch.micro_batch)

            return hook

        for path, tensor in tensors.items():
            tensor.register_hook(hook_for(path))

    def _around_backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.watch.micro_batch += 1
        self.watch.stay_last()
        averaged = args[2] if len(args) > 2 else kwargs.get("scale_wrt_gas", True)
        self._note_loss(args[0] if args else kwargs.get("loss"), averaged)
        self._in_engine_backward = True
        try:
            return backward(*args, **kwargs)
        finally:
            self._in_engine_backward = False

    def _around_scale(self, scale: Callable[..., Any], /, loss: Any) -> Any:
        self._announced_loss = loss.detach() if isinstance(loss, Tensor) else None
        return scale(loss)

    def _note_direct_backward(self, model_loss: Tensor | None) -> None:
        """`loss.backward()` shows itself only when it reaches an output of the model."""
        task = torch._C._current_graph_task_id()
        if self._in_engine_backward or task == self._graph_task:
            return
        self._graph_task = task
        self.watch.micro_batch += 1
        self.watch.stay_last()
        self._note_loss(model_loss if self._announced_loss is None else self._announced_loss, True)
        self._announced_loss = None

    def _note_loss(self, loss: Any, averaged: bool) -> None:
        if isinstance(loss, Tensor) and loss.numel() == 1:
            weight = 1 / self._adapter.engine.gradient_accumulation_steps() if averaged else 1.0
            self._losses.append((self.watch.micro_batch, loss.detach(), weight))

    def bad_losses(self) -> list[int]:
        """Their micro-batches. This reads from the device, so ask only after a fault."""
        return [micro_batch for micro_batch, loss, _ in self._losses if not is_finite(loss)]

    def _total_loss(self) -> float | Tensor | None:
        if self._adapter.is_pipeline:
            return self._adapter.pipeline_loss()
        if not self._losses:
            return None
        if isinstance(self.watch, EagerWatch):
            return sum(loss.item() * weight for _, loss, weight in self._losses)
        return torch.stack([loss.float().reshape(()) * weight for _, loss, weight in self._losses]).sum()

    def observe(self) -> Observation:
        """Collective."""
        adapter, inputs = self._adapter, self.inputs
        largest, magnitudes = self.watch.summary()
        activation, activations = self._activations.summary() if self._activations else (0.0, None)
        loss = self._total_loss()
        reading = Reading(
            absmax=largest,
            reduced_norm=l2_norm(adapter.optimizer.same_norm(), adapter.device, self._is_tiny),
            loss=0.0 if loss is None else loss,
            has_loss=float(loss is not None),
            scale=adapter.scale.current(),
            bad_features=inputs.bad_values,
            unmasked_features=inputs.unmasked_values,
            masked_tokens=inputs.masked_tokens,
            supervised_tokens=inputs.supervised_tokens,
            activation_absmax=activation,
            inherited=self._borders.take_inherited() if self._borders else 0.0,
        )
        survey, (magnitudes, activations) = take_survey(reading, (magnitudes, activations), adapter.device)
        reduction_ranks = []
        if survey.suspect_ranks and not survey.gradient_ranks:
            # A norm also overflows on huge finite values, so look again, exactly.
            reduction_ranks = ranks_where(not all(map(is_finite, adapter.optimizer.reduced())))
        scale = (survey.scale if adapter.scale.reaches_loss else 1.0) or 1.0
        return Observation(
            step=adapter.engine.global_steps + 1,
            survey=survey,
            micro_batches=self.watch.micro_batch,
            gradients=self.watch.finish(magnitudes),
            reduction_ranks=reduction_ranks,
            scale=scale,
            grad_norm=math.hypot(*survey.reduced_norms) / math.sqrt(adapter.gradient_copies) / scale,
            largest_activation=self._activations.finish(activations) if self._activations else None,
        )

    def end_step(self) -> None:
        self._losses = []
        self.inputs.end_step()
        self.buffers.end_step()
        self.replay.holder.end_step()
