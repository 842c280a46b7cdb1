"""Keeps Trainer's `save_total_limit` from deleting the last checkpoint from before a divergence."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_FOLDER, TRAINER_STATE, modified_at
from ds_guard.runtime.adapters.patching import replaced
from ds_guard.runtime.guard import Guard


def keep_good_checkpoint(trainer: Any, guard: Guard) -> None:
    def around_save(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        limit, directory = trainer.args.save_total_limit, Path(os.path.abspath(trainer.args.output_dir))
        if not limit or limit < 0 or trainer.state.is_hyper_param_search or not trainer.args.should_save:
            return save(*args, **kwargs)
        if guard.healthy_until is None and not any(
            map(guard.known_checkpoints.is_wrecked, _steps(directory))
        ):
            return save(*args, **kwargs)
        with replaced(trainer.args, save_total_limit=None):
            saved = save(*args, **kwargs)
        _rotate(directory, limit, guard, trainer.state.best_model_checkpoint)
        return saved

    guard.patches.wrap(trainer, "_save_checkpoint", around_save)


def _steps(directory: Path) -> dict[Path, int]:
    folders = (one for one in directory.glob("*") if TRAINER_FOLDER.fullmatch(one.name) and one.is_dir())
    return {folder: int(folder.name.rpartition("-")[2]) for folder in folders}


def _rotate(directory: Path, limit: int, guard: Guard, best: str | None) -> None:
    """As Trainer's own rotation, with one folder more. Those from an earlier wreck go first."""
    steps, is_wrecked = _steps(directory), guard.known_checkpoints.is_wrecked
    healthy_until = math.inf if guard.healthy_until is None else guard.healthy_until
    # A mark changes a folder's time, so the time is that of Trainer's last file.
    folders = sorted(steps, key=lambda folder: (modified_at(folder / TRAINER_STATE), steps[folder]))
    kept = {*folders[-1:], *(folder for folder in folders if best and folder == Path(os.path.abspath(best)))}
    by_worth = sorted(folders, key=lambda one: not is_wrecked(one) or steps[one] > healthy_until)
    for folder in reversed(by_worth):
        if len(kept) < limit:
            kept.add(folder)
    kept.update([one for one in folders if steps[one] <= healthy_until and not is_wrecked(one)][-1:])
    for folder in set(folders) - kept:
        shutil.rmtree(folder, ignore_errors=True)
