"""Records each of Trainer's checkpoints, and keeps `save_total_limit` from deleting those still needed."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_FOLDER, TRAINER_STATE, Checkpoint, modified_at
from ds_guard.checkpoints.lineage import is_doubted, real_path
from ds_guard.runtime.adapters.patching import Patches, replaced
from ds_guard.runtime.guard import Guard
from ds_guard.runtime.saves.training import Training

# A damaging update can take a few steps to show in the loss.
_STEPS_TO_PROVE = 3


def record_saves(
    trainer: Any,
    patches: Patches,
    training_of: Callable[[], Training],
    guard: Guard | None = None,
) -> None:
    """Wrap the trainer's saves. Doing so twice does no harm.

    With a `guard` that follows the loss, the only earlier checkpoint stays
    until the steps after a save have shown its weights to be sound.
    """
    owed: list[tuple[Path, int]] = []
    """The directory and step of a save after which a checkpoint too many was kept."""

    def around_save(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        training, step = training_of(), trainer.state.global_step
        folder = checkpoint_folder(trainer, *args, **kwargs)
        limit, until = trainer.args.save_total_limit or 0, guard.healthy_until if guard else None
        if guard and until is None and limit == 1:
            until = step - 1
        with training.saving(folder, step):
            present = _checkpoints(folder.parent) if limit > 0 and trainer.args.should_save else []
            spared = [one for one in present if one.path != folder and training.is_needed_later(one, step)]
            if not (spared or (present and until is not None) or any(map(is_doubted, present))):
                return save(*args, **kwargs)
            with replaced(trainer.args, save_total_limit=None):
                saved = save(*args, **kwargs)
        rotate(folder.parent, step, math.inf if until is None else until)
        owed[:] = [] if until is None else [(folder.parent, step)]
        return saved

    def rotate(directory: Path, step: int, until: float) -> None:
        others = [one for one in _checkpoints(directory) if not training_of().is_needed_later(one, step)]
        _rotate(others, trainer.args.save_total_limit, until, trainer.state.best_model_checkpoint)

    def after_step(notify: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_due = owed and trainer.state.global_step >= owed[0][1] + _STEPS_TO_PROVE
        if is_due and guard and guard.healthy_until is None:
            rotate(*owed.pop(), math.inf)
        return notify(*args, **kwargs)

    def at_end(notify: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if owed and guard and not guard.has_high_loss:
            rotate(*owed.pop(), math.inf)
        return notify(*args, **kwargs)

    patches.wrap(trainer, "_save_checkpoint", around_save)
    if guard:
        patches.wrap(trainer.callback_handler, "on_step_end", after_step)
        patches.wrap(trainer.callback_handler, "on_train_end", at_end)


def checkpoint_folder(trainer: Any, model: Any = None, trial: Any = None, **_keywords: Any) -> Path:
    """Return where `_save_checkpoint` writes, given its arguments."""
    return real_path(trainer._get_output_dir(trial=trial)) / f"checkpoint-{trainer.state.global_step}"


def _checkpoints(directory: Path) -> list[Checkpoint]:
    folders = (one for one in directory.glob("*") if TRAINER_FOLDER.fullmatch(one.name) and one.is_dir())
    return list(map(Checkpoint, folders))


def _rotate(checkpoints: list[Checkpoint], limit: int, healthy_until: float, best: str | None) -> None:
    """Delete as Trainer does, but spare the last healthy one. Those from an earlier divergence go first."""
    steps = {one.path: int(one.tag.rpartition("-")[2]) for one in checkpoints}
    doubted = {one.path for one in checkpoints if is_doubted(one)}
    folders = sorted(steps, key=lambda folder: (modified_at(folder / TRAINER_STATE), steps[folder]))
    kept = {*folders[-1:], *(folder for folder in folders if best and folder == real_path(best))}
    by_worth = sorted(folders, key=lambda one: one not in doubted or steps[one] > healthy_until)
    for folder in reversed(by_worth):
        if len(kept) < limit:
            kept.add(folder)
    kept.update([one for one in folders if steps[one] <= healthy_until and one not in doubted][-1:])
    for folder in set(folders) - kept:
        shutil.rmtree(folder, ignore_errors=True)
