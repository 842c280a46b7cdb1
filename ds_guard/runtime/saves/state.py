"""Carries the guard's state in an engine's checkpoints, and records each save and load."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from ds_guard.checkpoints.allowances import GUARD_STATE_KEY
from ds_guard.checkpoints.layout import OFFLOAD_FOLDER, TRAINER_STATE, Checkpoint
from ds_guard.checkpoints.lineage import real_path
from ds_guard.checkpoints.records import DIVERGED_FILE, Source, is_marked_diverged
from ds_guard.checkpoints.set_aside import set_aside
from ds_guard.checkpoints.signs import UPDATES_KEY
from ds_guard.events.models import CheckpointEvent, current_attempt
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.moments import count_updates
from ds_guard.runtime.attempt.plan import may_be_restarted
from ds_guard.runtime.callbacks import Callback, CheckpointCall, Step
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.saves.refusal import SaveCheck, tag_of
from ds_guard.runtime.saves.training import TrainingOfEngine

STATE_VERSION = 1
logger = logging.getLogger("ds_guard")


class CheckpointState(Callback):
    """The state goes into the client state as plain values, so it loads where ds_guard is not installed."""

    def __init__(
        self,
        adapter: EngineAdapter,
        training: TrainingOfEngine,
        recorder: Recorder,
        policy: Policy,
        check: SaveCheck,
        callbacks: Sequence[Callback],
    ) -> None:
        self._adapter = adapter
        self._training = training
        self._recorder = recorder
        self._policy = policy
        self._check = check
        self._parts: list[Policy | Callback] = [policy, *callbacks]
        self._saved_to: set[Path] = set()

    def after_update(self, step: Step) -> None:
        self._training().note_step(self._recorder, step.number)

    @contextmanager
    def around_save(self, call: CheckpointCall) -> Iterator[None]:
        engine, directory = self._adapter.engine, call.arguments.get("save_dir")
        if call.weights_only or not directory:  # DeepSpeed refuses the latter
            yield
            return
        state = {key: value for part in self._parts for key, value in part.state_dict().items()}
        with never_failing("counting the optimizer's steps"):
            # It tells the scanner which ZeRO shards go with this model file.
            if engine.zero_optimization() and (updates := count_updates(engine)) is not None:
                state[UPDATES_KEY] = updates
        own = {GUARD_STATE_KEY: {"version": STATE_VERSION, **state}}
        call.arguments["client_state"] = {**(call.arguments.get("client_state") or {}), **own}
        tag, training = tag_of(call, engine), self._training()
        with training.saving(folder := Path(str(directory), tag), engine.global_steps) as save:
            save.is_checked, save.ends_in_background = (
                self._check.has_passed,
                self._adapter.saves_in_background,
            )
            self._make_room_for_offload_files(folder)
            yield
        self._write_event("saved", directory, tag)

    def _make_room_for_offload_files(self, folder: Path) -> None:
        """Move a killed attempt's NVMe offload files away, since DeepSpeed crashes on saving over them."""
        is_new = folder not in self._saved_to and self._adapter.is_first_on_disk
        self._saved_to.add(folder)
        with never_failing("making room for a save"):
            if is_new and may_be_restarted() and (folder / OFFLOAD_FOLDER).is_dir():
                place = set_aside(folder)
                logger.warning(
                    "ds_guard: DeepSpeed cannot save over %s, so it was moved to %s", folder, place
                )

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        yield
        path, client_state = call.result
        if path is None:
            return
        engine, directory = self._adapter.engine, call.arguments["load_dir"]
        state = client_state.pop(GUARD_STATE_KEY, None) if isinstance(client_state, dict) else None
        tag, place = os.path.basename(os.path.dirname(path)), real_path(directory)
        checkpoint = Checkpoint(place if (place / TRAINER_STATE).exists() else place / tag)
        with never_failing("noting what was loaded"):
            self._training().note_load(checkpoint, engine.global_steps, is_whole=not call.is_warm_start)
            if is_marked_diverged(checkpoint):
                self._recorder.warn(
                    f"{checkpoint.path} was saved after the run had diverged, as its {DIVERGED_FILE} says"
                )
        self._recorder.step = engine.global_steps
        if not call.arguments.get("load_module_only"):
            self._restore(state)
        self._write_event("loaded", directory, tag)

    def _restore(self, state: Any) -> None:
        readable = isinstance(state, dict) and state.get("version") == STATE_VERSION
        if state is not None and not readable:
            self._recorder.warn("the checkpoint's counters are from a newer ds_guard, and start again from 0")
        for part in self._parts:
            part.load_state_dict(state if readable else {})
        # A diverged checkpoint without a record of its save names the last healthy one here.
        if readable and (good := state.get("last_good_checkpoint")):
            self._training().identity.lineage.continued_from.append(Source(path=good[0], step=good[1]))
        if current_attempt():
            self._policy.forget_streak()

    def _write_event(self, action: Literal["saved", "loaded"], directory: Any, tag: str) -> None:
        place, step = os.path.abspath(str(directory)), self._adapter.engine.global_steps
        self._recorder.write(CheckpointEvent(step=step, action=action, directory=place, tag=tag))
