"""Finds non-finite values in the state that is about to be saved."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import NonFiniteError
from ds_guard.events.models import CheckpointEvent
from ds_guard.runtime.adapters.optimizers import adapter_for, local_part, optimizer_state
from ds_guard.runtime.collectives import never_failing, own_rank, ranks_where, share_from
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import name_ranks
from ds_guard.runtime.tensors.stats import is_finite, tensor_stats

_MOST_NAMED = 5


class Suspect(NamedTuple):
    name: str
    values: Tensor
    inf_is_fault: bool = True
    """Masks kept in buffers hold inf on purpose."""


def model_tensors(model: Module) -> Iterator[Suspect]:
    """This rank's part of everything in the model's state dict."""
    for name, parameter in model.named_parameters():
        yield Suspect(name, local_part(parameter))
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield Suspect(name, buffer, name.endswith(("running_mean", "running_var")))


def optimizer_tensors(engine: Any, optimizer: Any) -> Iterator[Suspect]:
    """The engine's optimizer state and master weights; without an engine, the optimizer's state."""
    if engine is None:
        yield from (
            Suspect(f"optimizer state {key}", values) for key, _, values in optimizer_state(optimizer)
        )
        return
    adapter = adapter_for(engine)
    flats = [
        (f"optimizer state {key}", flat, state) for key, flat, state in optimizer_state(engine.optimizer)
    ]
    flats += [("fp32 master weights", weights, weights) for weights in adapter.master_weights()]
    for name, weights, values in flats:
        yield from (Suspect(name, piece) for piece in adapter.without_padding(weights, values))


def refuse_poisoned_save(
    suspects: Iterable[Suspect],
    settings: GuardConfig,
    recorder: Recorder,
    directory: Any,
    tag: str | None = None,
    *,
    together: bool,
) -> None:
    """With `together` this is collective, and all ranks raise or none does."""
    poison = _find_poison(suspects, together) if settings.check_checkpoints else None
    if poison is None:
        return
    step = recorder.step
    if settings.on_nonfinite == "warn":
        recorder.warn(f"step {step}: saving {poison}")
        return
    message = f"step {step}: refused to save {poison}; earlier checkpoints are untouched"
    place = os.path.abspath(str(directory))
    recorder.write(CheckpointEvent(step=step, action="refused", directory=place, tag=tag, message=poison))
    recorder.warn(message)
    recorder.stop("nonfinite", message)
    raise NonFiniteError(message, step)


def _find_poison(suspects: Iterable[Suspect], together: bool) -> str | None:
    found: list[str] = []
    for name, values, inf_is_fault in suspects:
        with never_failing(f"checking {name} before a save"):
            if len(found) < _MOST_NAMED and not values.is_meta and not is_finite(values):
                stats = tensor_stats(values)
                if stats.nan or inf_is_fault:
                    found.append(f"{name} ({stats.nan} NaN, {stats.inf} inf)")
    ranks = ranks_where(bool(found)) if together else [own_rank()] if found else []
    if not ranks:
        return None
    names = share_from(ranks[:1], found)[0] if together else found
    return f"non-finite state on {name_ranks(ranks)}: {', '.join(names)}"
