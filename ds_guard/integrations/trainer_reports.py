"""Tells the guard what only Trainer knows: its evaluation losses, and the checkpoints that it will keep."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_FOLDER
from ds_guard.integrations.trainer_saves import checkpoint_folder
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.guard import Guard


def report_from_trainer(trainer: Any, guard: Guard) -> None:
    """Wrap the trainer's logs and saves while the guard is attached. Doing so twice does no harm."""
    if guard.disk_space.is_left_to_trainer:
        return

    def on_log(
        notify: Callable[..., Any], /, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any
    ) -> Any:
        guard.progress.record_evaluation(logs)
        return notify(args, state, control, logs, **kwargs)

    def around_save(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        saved = save(*args, **kwargs)
        with never_failing("the disk-space check"):
            if trainer.args.should_save and (folder := checkpoint_folder(trainer, *args, **kwargs)).is_dir():
                guard.disk_space.weigh(folder, _checkpoints_to_come(trainer, folder.parent))
        return saved

    guard.disk_space.is_left_to_trainer = True
    guard.patches.wrap(trainer.callback_handler, "on_log", on_log)
    guard.patches.wrap(trainer, "_save_checkpoint", around_save)


def _checkpoints_to_come(trainer: Any, directory: Path) -> int:
    """Return how many more than now will be on the disk at once. Trainer deletes after it has saved."""
    args, state = trainer.args, trainer.state
    left = max(0, state.max_steps - state.global_step)
    if args.save_strategy == "steps":
        saves = math.ceil(left / state.save_steps)
    elif args.save_strategy == "epoch":
        saves = (
            math.ceil(left * args.num_train_epochs / state.max_steps) if args.max_steps < 0 else min(left, 1)
        )
    else:
        saves = min(left, 1)
    if not args.save_total_limit or args.save_total_limit < 0:
        return int(saves)
    present = sum(bool(TRAINER_FOLDER.fullmatch(one.name)) for one in directory.iterdir())
    return int(min(saves, max(0, args.save_total_limit + 1 - present)))
