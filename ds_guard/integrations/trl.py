"""What TRL's trainers add: values from a reference model and from generation, and rewards."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ds_guard.curves.rewards import RewardWatch, read_log
from ds_guard.errors import NonFiniteError
from ds_guard.events.incident import Incident, Origin, Phase
from ds_guard.events.models import IncidentEvent, StopEvent
from ds_guard.integrations.trl_datasets import way_back
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.data.batches import Batches, all_tracked
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.guard import Guard
from ds_guard.runtime.reporting.wording import full_report

_REFERENCE = "its log-probabilities are non-finite"
_INPUTS: dict[str, tuple[Phase, str]] = {
    "ref_per_token_logps": ("reference", _REFERENCE),
    "old_per_token_logps": ("generation", "the log-probabilities taken at generation are non-finite"),
    "advantages": ("generation", "the advantages are non-finite"),
}


def join_trl(trainer: Any, guard: Guard, tracked: list[Batches]) -> None:
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return
    _note_outside_values(trainer, guard)
    if guard.settings.on_divergence != "off":
        _follow_rewards(trainer, guard)
    if hasattr(trainer, "_generate_and_score_completions"):
        _follow_generation(trainer, guard)
    for batches in tracked:
        batches.original_index = way_back(trainer)


def _note_outside_values(trainer: Any, guard: Guard) -> None:
    note = guard.outside_values.note

    def after_call_without_gradients(_module: Any, _args: Any, outputs: Any) -> None:
        if not torch.is_grad_enabled() and isinstance(outputs, Mapping):
            values = next(
                (outputs[name] for name in ("log_probs", "logits") if outputs.get(name) is not None), None
            )
            if isinstance(values, Tensor):
                note("reference", _REFERENCE, values)

    def compute_loss(
        compute: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return compute(model, inputs, *args, **kwargs)
        with Patches() as hooks:
            with never_failing("watching the reference model"):
                for name, (phase, detail) in _INPUTS.items():
                    if isinstance(inputs.get(name), Tensor):
                        note(phase, detail, inputs[name])
                if "ref_chosen_logps" in inputs:
                    note(
                        "reference",
                        _REFERENCE,
                        torch.cat([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]]),
                    )
                if hasattr(trainer, "ref_model"):
                    # With PEFT, the reference is the model itself without its adapter.
                    reference = trainer.model if trainer.ref_model is None else trainer.ref_model
                    hooks.on_undo(reference.register_forward_hook(after_call_without_gradients).remove)
            return compute(model, inputs, *args, **kwargs)

    guard.patches.wrap(trainer, "compute_loss", compute_loss)


def _follow_rewards(trainer: Any, guard: Guard) -> None:
    watch = RewardWatch()

    def on_log(
        notify: Callable[..., Any], /, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any
    ) -> Any:
        with never_failing("following the rewards"):
            values = read_log(logs)
            for notice in watch.add(state.global_step, *values) if values else ():
                guard.recorder.leaders_notice(*notice)
        return notify(args, state, control, logs, **kwargs)

    guard.patches.wrap(trainer.callback_handler, "on_log", on_log)


def _follow_generation(trainer: Any, guard: Guard) -> None:
    def generate(original: Callable[..., Any], /, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        drawn = None
        with never_failing("noting a batch's examples"):
            recent = (batch for batches in all_tracked() for batch in reversed(batches.recent))
            drawn = next((batch for batch in recent if batch.items == prompts), None)
        try:
            generated = original(prompts, *args, **kwargs)
        except RuntimeError as error:
            if "probability tensor contains" in str(error):
                raise _failed_generation(guard) from error
            raise
        # The loader gave texts, so the rows of a micro-batch can be traced only through their tokens.
        if drawn is not None and isinstance(generated.get("prompt_ids"), Tensor):
            drawn.tensors, drawn.items = {"input_ids": generated["prompt_ids"]}, None
        return generated

    guard.patches.wrap(trainer, "_generate_and_score_completions", generate)


def _failed_generation(guard: Guard) -> NonFiniteError:
    """Record the failure on this rank, since no other knows of it, and return the error to raise."""
    step, rank = guard.recorder.step + 1, own_rank()
    incident = Incident(
        step=step,
        kind="loss",
        action="raised",
        ranks=[rank],
        rank_count=1,
        counts_from="none",
        # torch's error does not say whether it met NaN or inf, so the value stays unknown.
        origin=Origin(
            phase="generation", rank=rank, detail="the probabilities to sample from are non-finite"
        ),
        summary=f"generation failed on rank {rank}",
        hint="check the temperature, the logits processors, and the model's weights on these prompts",
    )
    guard.incidents.append(incident)
    guard.recorder.write(IncidentEvent(step=step, incident=incident), from_any_rank=True)
    guard.recorder.write(
        StopEvent(step=step, reason="nonfinite", message=incident.summary), from_any_rank=True
    )
    return NonFiniteError(full_report(incident, None), step, incident)
