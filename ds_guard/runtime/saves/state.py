"""Carries the guard's state in an engine's checkpoints, and records each save and load."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from ds_guard.checkpoints.allowances import GUARD_STATE_KEY
from ds_guard.checkpoints.diverged import DIVERGED_FILE, is_marked_diverged, unmark_diverged
from ds_guard.checkpoints.layout import TRAINER_FOLDER
from ds_guard.checkpoints.signs import UPDATES_KEY
from ds_guard.events.models import CheckpointEvent, current_attempt
from ds_guard.runtime.adapters.moments import count_updates
from ds_guard.runtime.callbacks import Callback, CheckpointCall
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.saves.known import KnownCheckpoints
from ds_guard.runtime.saves.overwrite import OverwriteNotes
from ds_guard.runtime.saves.restarts import make_room_for_offload_files, telling_the_supervisor

STATE_VERSION = 1
_GOOD_CHECKPOINT = "last_good_checkpoint"


def tag_of(call: CheckpointCall, engine: Any) -> str:
    tag = call.arguments.get("tag")
    return f"global_step{engine.global_steps}" if tag is None else str(tag)


class CheckpointState(Callback):
    """The state goes into the client state as plain values, so it loads where ds_guard is not installed."""

    def __init__(
        self, engine: Any, recorder: Recorder, policy: Policy, callbacks: Sequence[Callback]
    ) -> None:
        self._engine = engine
        self._recorder = recorder
        self._parts: list[Policy | Callback] = [policy, *callbacks]
        self._overwrites = OverwriteNotes()
        self._saved_to: set[Path] = set()
        self._policy = policy
        self.known = KnownCheckpoints()

    @property
    def _is_first_on_disk(self) -> bool:
        engine = self._engine
        return bool((engine.local_rank if engine.use_node_local_storage() else engine.global_rank) == 0)

    def disown_after(self, healthy_until: int, keeps_restarts_away: bool) -> None:
        later = self.known.doubt_after(healthy_until)
        if keeps_restarts_away and self._is_first_on_disk:
            with never_failing("marking the wrecked checkpoints"):
                self.known.keep_restarts_from(later, healthy_until)

    @contextmanager
    def around_save(self, call: CheckpointCall) -> Iterator[None]:
        if call.weights_only:
            yield
            return
        state = {key: value for part in self._parts for key, value in part.state_dict().items()}
        # A resumed run that is still diverged must be able to name the checkpoint from before.
        healthy_until = self._policy.divergence.healthy_until
        if healthy_until is not None and (good := self.known.last_good(healthy_until)):
            state[_GOOD_CHECKPOINT] = [str(good), self.known.steps[good]]
        engine = self._engine
        with never_failing("counting the optimizer's steps"):
            # It tells the scanner which ZeRO shards go with this model file.
            if engine.zero_optimization() and (updates := count_updates(engine)) is not None:
                state[UPDATES_KEY] = updates
        own = {GUARD_STATE_KEY: {"version": STATE_VERSION, **state}}
        call.arguments["client_state"] = {**(call.arguments.get("client_state") or {}), **own}
        directory, tag = call.arguments["save_dir"], tag_of(call, engine)
        with self._writing(Path(str(directory)), tag):
            yield
            self._record("saved", directory, tag)

    @contextmanager
    def _writing(self, directory: Path, tag: str) -> Iterator[None]:
        """DeepSpeed's save begins and ends with a barrier, so every rank writes its files within this."""
        engine, folder, is_first = self._engine, directory / tag, self._is_first_on_disk
        if is_first and folder not in self._saved_to:
            make_room_for_offload_files(folder)
        self._saved_to.add(folder)
        with (
            telling_the_supervisor(directory) if is_first else nullcontext(),
            self._overwrites.saving(folder, engine.global_steps, writes=is_first),
        ):
            yield

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        yield
        path, client_state = call.result
        if path is None:
            return
        state = client_state.pop(GUARD_STATE_KEY, None) if isinstance(client_state, dict) else None
        if not call.arguments.get("load_module_only"):
            self._restore(state)
            self._overwrites.remember(Path(path).parent, self._engine.global_steps)
        self._recorder.step = self._engine.global_steps
        self._record("loaded", call.arguments["load_dir"], os.path.basename(os.path.dirname(path)))

    def _restore(self, state: Any) -> None:
        readable = isinstance(state, dict) and state.get("version") == STATE_VERSION
        if state is not None and not readable:
            self._recorder.warn("the checkpoint's counters are from a newer ds_guard, and start again from 0")
        for part in self._parts:
            part.load_state_dict(state if readable else {})
        if readable and (good := state.get(_GOOD_CHECKPOINT)):
            self.known.steps.setdefault(Path(good[0]), good[1])
        if current_attempt():
            self._policy.forget_streak()

    def _record(self, action: Literal["saved", "loaded"], directory: Any, tag: str) -> None:
        place = os.path.abspath(str(directory))
        is_trainers = TRAINER_FOLDER.fullmatch(os.path.basename(place))
        folder = Path(place) if is_trainers else Path(place, tag)
        self.known.add(folder, self._engine.global_steps, self._policy.divergence.verdict is not None)
        if action == "saved" and self._is_first_on_disk:
            with never_failing("clearing an earlier save's mark"):
                unmark_diverged(folder)
        elif action == "loaded" and is_marked_diverged(folder):
            self._recorder.warn(
                f"{folder} was saved after the run had gone wrong, as its {DIVERGED_FILE} says"
            )
        self._recorder.write(
            CheckpointEvent(step=self._engine.global_steps, action=action, directory=place, tag=tag)
        )
