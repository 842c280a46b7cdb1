"""Refuses a save of what training has damaged, before anything is written."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.nn import Module

from ds_guard.checkpoints.allowances import ALLOWANCES_KEY, EMPTY_KEY, merged, read_allowances
from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import NonFiniteError
from ds_guard.events.models import CheckpointEvent
from ds_guard.runtime.callbacks import BackwardPass, Callback, CheckpointCall, ForwardCall, Step
from ds_guard.runtime.collectives import RankGroup, own_rank
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import name_ranks
from ds_guard.runtime.saves.damage import Baseline, find_damage
from ds_guard.runtime.saves.export_verdict import ModelFacts, remember_allowed
from ds_guard.runtime.saves.exports import ExportCall, exporting


def tag_of(call: CheckpointCall, engine: Any) -> str:
    tag = call.arguments.get("tag")
    return f"global_step{engine.global_steps}" if tag is None else str(tag)


class SaveCheck(Callback):
    """Checks an engine's saves. Without an engine, a trainer calls `refuse_if_damaged` itself."""

    def __init__(
        self, model: Module, settings: GuardConfig, recorder: Recorder, ranks: RankGroup, engine: Any = None
    ) -> None:
        self._settings = settings
        self._recorder = recorder
        self._ranks = ranks
        self._engine = engine
        self._model = model
        self._baseline = Baseline(model)
        self._checked_at: int | None = None
        self.has_passed = False
        """Whether the last save was checked, and found finite."""
        self._has_baseline = self._has_trained = self._has_stepped = False

    @contextmanager
    def around_save(self, call: CheckpointCall) -> Iterator[None]:
        engine, directory = self._engine, call.arguments.get("save_dir")
        # Outside ZeRO-3 people save weights on rank 0 alone. Under it, nothing is written without gathering.
        gathers = engine.zero_optimization_partition_weights()
        if not call.weights_only:
            self.refuse_if_damaged(directory, tag_of(call, engine), optimizer=engine.optimizer, together=True)
        elif not gathers or engine.zero_gather_16bit_weights_on_model_save():
            self.refuse_if_damaged(directory, together=gathers)
        else:
            self._recorder.warn(
                "save_16bit_model writes nothing under ZeRO-3 unless "
                '"stage3_gather_16bit_weights_on_model_save" is true'
            )
        # DeepSpeed writes the weights on rank 0.
        if call.weights_only and directory and own_rank() == 0:
            name = call.arguments.get("save_filename", "pytorch_model.bin")
            with exporting(lambda: ExportCall(Path(directory), engine.module, name, lambda: self.has_passed)):
                yield
        else:
            yield

    @property
    def has_passed_this_step(self) -> bool:
        """Whether a save has been checked since the last update, and found finite."""
        return self.has_passed and self._checked_at == self._recorder.step

    def take_baseline(self) -> None:
        """Note what is non-finite at the start: late, since scripts load weights after `initialize`."""
        if not self._has_baseline:
            self._has_baseline = True
            self._baseline.scan_model()
            remember_allowed(self._model, self._baseline.allowed)

    def note_first_step(self, optimizer: Any) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._baseline.scan_what_the_first_step_made(optimizer)
            remember_allowed(self._model, self._baseline.allowed)

    def before_forward(self, call: ForwardCall) -> None:
        self.take_baseline()

    def before_backward(self, backward: BackwardPass) -> None:
        self.take_baseline()
        self._has_trained = True

    def after_update(self, step: Step) -> None:
        if step.incident is None:
            self.note_first_step(self._engine.optimizer)

    def after_weights_loaded(self) -> None:
        # Later, a load may bring back what training has damaged.
        self._has_baseline &= self._has_trained

    def refuse_if_damaged(
        self, directory: Any, tag: str | None = None, *, optimizer: Any = None, together: bool
    ) -> None:
        """Raise if a save would write NaN or inf. With `together`, all ranks call it and raise alike."""
        self.take_baseline()
        if together:
            self._share_baseline()
        damage = self._find_damage(optimizer, together) if self._settings.check_checkpoints else None
        self.has_passed = self._settings.check_checkpoints and damage is None
        self._checked_at = self._recorder.step
        remember_allowed(self._model, self._baseline.allowed)
        if damage is None:
            return
        recorder, step = self._recorder, self._recorder.step
        if self._settings.on_nonfinite == "warn":
            recorder.warn(f"step {step}: saving {damage}")
            return
        message = f"step {step}: refused to save {damage}; earlier checkpoints are untouched"
        place = os.path.abspath(str(directory))
        recorder.write(CheckpointEvent(step=step, action="refused", directory=place, tag=tag, message=damage))
        recorder.warn(message)
        recorder.stop("nonfinite", message)
        raise NonFiniteError(message, step)

    def _share_baseline(self) -> None:
        """Merge the ranks' baselines. Each sees only its own shards, and the scanner needs to know of all."""
        if self._ranks.ranks_where(bool(self._baseline.allowed)):
            self._baseline.allowed = merged(*self._ranks.gather_objects(self._baseline.allowed).values())

    def _find_damage(self, optimizer: Any, together: bool) -> str | None:
        state = () if optimizer is None else self._baseline.optimizer_tensors(self._engine, optimizer)
        found = find_damage(itertools.chain(self._baseline.model_tensors(), state))
        ranks = self._ranks.ranks_where(bool(found)) if together else [own_rank()] if found else []
        if not ranks:
            return None
        names = self._ranks.share_from(ranks[:1], found)[0] if together else found
        return f"non-finite state on {name_ranks(ranks)}: {', '.join(names)}"

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {ALLOWANCES_KEY: dict(self._baseline.allowed)}
        with never_failing("listing the empty tensors"):
            state[EMPTY_KEY] = [name for name, size in ModelFacts.of(self._model).sizes.items() if not size]
        return {key: value for key, value in state.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._baseline.allowed = merged(self._baseline.allowed, read_allowances(state))
        remember_allowed(self._model, self._baseline.allowed)
