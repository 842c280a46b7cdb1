"""Keeps Trainer's `save_total_limit` from deleting the last checkpoint from before a divergence."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_FOLDER
from ds_guard.runtime.adapters.patching import replaced
from ds_guard.runtime.guard import Guard


def keep_good_checkpoint(trainer: Any, guard: Guard) -> None:
    def around_save(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        limit, healthy_until = trainer.args.save_total_limit, guard.healthy_until
        if healthy_until is None or not limit or limit < 0 or trainer.state.is_hyper_param_search:
            return save(*args, **kwargs)
        with replaced(trainer.args, save_total_limit=None):
            saved = save(*args, **kwargs)
        if trainer.args.should_save:
            _rotate(Path(trainer.args.output_dir), limit, healthy_until, trainer.state.best_model_checkpoint)
        return saved

    guard.patches.wrap(trainer, "_save_checkpoint", around_save)


def _rotate(directory: Path, limit: int, healthy_until: int, best: str | None) -> None:
    """As Trainer's own rotation, with one folder more."""
    folders = [one for one in directory.iterdir() if TRAINER_FOLDER.fullmatch(one.name) and one.is_dir()]
    steps = {folder: int(folder.name.rpartition("-")[2]) for folder in folders}
    folders.sort(key=lambda folder: (folder.stat().st_mtime, steps[folder]))
    kept = {*folders[-1:], *(folder for folder in folders if best and folder == Path(best))}
    for folder in reversed(folders):
        if len(kept) < limit:
            kept.add(folder)
    kept.update([folder for folder in folders if steps[folder] <= healthy_until][-1:])
    for folder in set(folders) - kept:
        shutil.rmtree(folder, ignore_errors=True)
