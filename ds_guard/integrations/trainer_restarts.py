"""Makes a supervised Trainer resume from its own checkpoint, and announce its slow phases.

Trainer reads its checkpoint before it builds the engine and before any callback can change the
choice, so its public methods are wrapped. Transformers is never imported from here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.lineage import real_path
from ds_guard.checkpoints.verdicts import Verdicts
from ds_guard.integrations.exact_resume import resuming_exactly
from ds_guard.integrations.trainer_class import change_trainer_class
from ds_guard.integrations.trainer_resume import (
    asked_checkpoint,
    own_checkpoint,
    restore_kept,
    trainer_traits,
)
from ds_guard.integrations.trainer_saves import record_saves
from ds_guard.integrations.weights_only import resuming_from_any
from ds_guard.liveness.heartbeats import Phase
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.attempt.plan import may_be_restarted, shared_verdicts
from ds_guard.runtime.collectives import RankGroup
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.recorder import current_recorder
from ds_guard.runtime.saves.training import Training
from ds_guard.runtime.supervision.heartbeat import current_heartbeat

_SLOW_METHODS: dict[str, Phase] = {"evaluate": "evaluation", "predict": "evaluation", "save_model": "saving"}
_LOADING_METHODS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler")
_patches: Patches | None = None
_in_training: set[int] = set()


def supervise_trainers() -> None:
    """Wrap Trainer's class, unless nobody would restart this process. It must run before `Trainer.train`."""
    global _patches
    if _patches is not None or not may_be_restarted():
        return
    _patches = patches = Patches()

    def wrap(kind: Any) -> None:
        patches.wrap(kind, "train", restarting_train)
        for name, phase in _SLOW_METHODS.items():
            patches.wrap(kind, name, functools.partial(_announcing, phase))

    change_trainer_class(patches, wrap)


def release_trainers() -> None:
    global _patches
    if _patches is not None:
        _patches.undo()
        _patches = None


def restarting_train(train: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `train` from the training's own checkpoint. Of several such wrappers, the outermost does so."""
    if id(self) in _in_training:
        return train(self, *args, **kwargs)
    _in_training.add(id(self))
    try:
        return _train(train, self, *args, **kwargs)
    finally:
        _in_training.remove(id(self))


def _train(
    train: Callable[..., Any], /, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    training = Training(RankGroup(), lambda: trainer_traits(self), self.args.should_save)
    verdicts = shared_verdicts()
    is_trial = bool(args and args[0] is not None) or kwargs.get("trial") is not None
    if not is_trial:  # a trial of a hyperparameter search saves in a directory that is not known yet
        resume_from_checkpoint = _choose(self, training, resume_from_checkpoint, verdicts)
    is_folder = isinstance(resume_from_checkpoint, str | Path)
    checkpoint = Checkpoint(real_path(resume_from_checkpoint)) if is_folder else None
    try:
        training.identity.note_in_trainer(True)
        with (
            resuming_exactly(self, is_resuming=is_folder),
            resuming_from_any(self, checkpoint.path) if checkpoint else nullcontext(),
            _reporting(self, training, checkpoint, verdicts),
        ):
            result = train(self, resume_from_checkpoint, *args, **kwargs)
        training.end(current_recorder())
        return result
    finally:
        training.identity.note_in_trainer(False)
        if heartbeat := current_heartbeat():
            heartbeat.pause("finishing")


def _choose(trainer: Any, training: Training, asked: Any, verdicts: Verdicts) -> Any:
    """Return the training's own checkpoint if an earlier attempt left one, and otherwise what was asked."""
    identity, output_dir = training.identity, real_path(trainer.args.output_dir)
    identity.settle(output_dir, may_have_moved=True)
    if identity.is_supervised and asked is not False:
        RankGroup().ranks_where(True)
        with never_failing("giving kept checkpoints their names back"):
            if trainer.args.should_save:
                restore_kept(identity)
        RankGroup().ranks_where(True)
        if own := own_checkpoint(identity, verdicts):
            return own
    return asked and asked_checkpoint(asked, output_dir, verdicts, identity.lineages, identity.lineage)


@contextmanager
def _reporting(
    trainer: Any, training: Training, checkpoint: Checkpoint | None, verdicts: Verdicts
) -> Iterator[None]:
    """Record the saves of one `train`, and whether its checkpoint has loaded."""

    def load(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with verdicts.noting_failure(checkpoint) if checkpoint and not training.has_begun else nullcontext():
            return method(*args, **kwargs)

    def load_random_state(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with verdicts.noting_failure(checkpoint) if checkpoint else nullcontext():  # once training has begun
            return method(*args, **kwargs)

    def begin(notify: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        control, step = notify(*args, **kwargs), trainer.state.global_step
        if checkpoint:
            training.note_load(checkpoint, step, is_whole=False)
        RankGroup().ranks_where(True)
        training.begin(current_recorder(), step)
        return control

    with Patches() as patches, training.driving():
        record_saves(trainer, patches, lambda: training)
        patches.wrap(trainer.callback_handler, "on_train_begin", begin)
        for name in _LOADING_METHODS:
            patches.wrap(trainer, name, load)
        patches.wrap(trainer, "_load_rng_state", load_random_state)
        yield


def _announcing(phase: Phase, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    heartbeat = current_heartbeat()
    with heartbeat.during(phase) if heartbeat else nullcontext():
        return method(*args, **kwargs)
