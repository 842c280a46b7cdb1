"""What TRL's trainers add: values from a reference model and from generation, and datasets of their own."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ds_guard.errors import NonFiniteError
from ds_guard.events.incident import Incident, Origin, Phase
from ds_guard.events.models import IncidentEvent, StopEvent
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.diagnosis.batches import all_tracked
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.guard import Guard
from ds_guard.runtime.reporting.wording import full_report

_REFERENCE = "its log-probabilities are non-finite"
_INPUTS: dict[str, tuple[Phase, str]] = {
    "ref_per_token_logps": ("reference", _REFERENCE),
    "old_per_token_logps": ("generation", "the log-probabilities taken at generation are non-finite"),
    "advantages": ("generation", "the advantages are non-finite"),
}
_SFT = "trl.trainer.sft_trainer"
_SEARCH_SECONDS = 20
_packing = Patches()
_before_packing: list[Any] = []


def remember_packing() -> None:
    """SFTTrainer packs as it is built, and keeps no trace of the examples that it packed."""
    module = sys.modules.get(_SFT)
    if module is None or hasattr(getattr(module, "pack_dataset", remember_packing), "__wrapped__"):
        return

    def pack(original: Callable[..., Any], /, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        packed = original(dataset, *args, **kwargs)
        _before_packing[:] = [*_before_packing[-3:], (len(packed), dataset)]
        return packed

    if hasattr(module, "pack_dataset"):
        _packing.wrap(module, "pack_dataset", pack)


def forget_packing() -> None:
    _packing.undo()
    _before_packing.clear()


def join_trl(trainer: Any, guard: Guard) -> None:
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return
    _note_outside_values(trainer, guard)
    if hasattr(trainer, "_generate_and_score_completions"):
        _follow_generation(trainer, guard)
    if getattr(trainer.args, "packing", False):
        for batches in all_tracked():
            unpacked = next((dataset for size, dataset in _before_packing if size == batches.size), None)
            batches.original_index = functools.partial(_index_of, unpacked)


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
                prompt = inputs["prompt_ids"].shape[1] if "prompt_ids" in inputs else 0
                for name, (phase, detail) in _INPUTS.items():
                    if isinstance(inputs.get(name), Tensor):
                        note(phase, detail, inputs[name], prompt)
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
    """Only this rank knows, and its sampler cannot go on."""
    step, rank = guard.recorder.step + 1, own_rank()
    incident = Incident(
        step=step,
        kind="loss",
        action="raised",
        ranks=[rank],
        rank_count=1,
        counts_from="none",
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


def _index_of(unpacked: Any, _packed_index: int, tokens: Tensor | None) -> int | None:
    """Where the example with these tokens stands in the dataset that the user gave."""
    if unpacked is None or tokens is None:
        return None
    wanted, deadline, place, cut = tokens.tolist(), time.monotonic() + _SEARCH_SECONDS, 0, None
    for rows in unpacked.select_columns("input_ids").with_format("numpy").iter(10_000):
        for number, ids in enumerate(rows["input_ids"], start=place):
            if (
                len(ids) >= len(wanted)
                and ids[len(wanted) - 1] == wanted[-1]
                and ids[: len(wanted)].tolist() == wanted
            ):
                if len(ids) == len(wanted):
                    return _before_selection(unpacked, number)
                cut = number if cut is None else cut
        place += len(rows["input_ids"])
        if time.monotonic() > deadline:
            break
    return None if cut is None else _before_selection(unpacked, cut)


def _before_selection(dataset: Any, index: int) -> int:
    """TRL drops examples without labels and may shuffle, both of which leave a table of indices."""
    indices = getattr(dataset, "_indices", None)
    return index if indices is None else int(indices.column(0)[index].as_py())
