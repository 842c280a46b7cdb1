"""Joins a new guard to the Accelerator and the Trainer that built its engine. It imports neither."""

from __future__ import annotations

import gc
import sys
from typing import Any

from ds_guard.integrations.callers import calling, calling_methods
from ds_guard.integrations.exports import watch_exports, watch_trainer_exports
from ds_guard.integrations.trainer_reports import report_from_trainer
from ds_guard.integrations.trainer_saves import record_saves
from ds_guard.integrations.trl import join_trl
from ds_guard.runtime.adapters.loaders import is_loader, track_loader
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.guard import guard_of

_FRAMEWORKS = ("llamafactory", "swift", "axolotl")


def join_frameworks(engine: Any) -> None:
    if (guard := guard_of(engine)) is None:
        return
    watch_exports()
    with never_failing("joining the trainer"):
        methods = list(calling_methods("transformers.trainer", "Trainer"))
        trainer = methods[0]["self"] if methods else None
        training = [
            variables["train_dataloader"] for variables in methods if "train_dataloader" in variables
        ][:1]
        prepared = getattr(trainer.accelerator if trainer else _accelerator_of(engine), "_dataloaders", [])
        # The first is the training loader as a rule, and only the last few that are tracked stay so.
        loaders = list(filter(is_loader, training or prepared[::-1]))
        tracked = [track_loader(loader, is_trained_on=bool(training)) for loader in loaders]
        processor = getattr(trainer, "processing_class", None)
        for loader, batches in zip(loaders, tracked, strict=True):
            batches.is_drawn_ahead = True
            batches.is_shared |= any(loader is one for one in prepared)
            batches.tokenizer = getattr(processor, "tokenizer", processor) or batches.tokenizer
        if trainer is not None:
            watch_trainer_exports(trainer)
            report_from_trainer(trainer, guard)
            is_watched = guard.settings.on_divergence != "off"
            record_saves(trainer, guard.patches, lambda: guard.training, guard if is_watched else None)
            join_trl(trainer, guard, tracked)
            # These shuffle and filter the user's files before Trainer sees them, and keep no trace of it.
            is_prepared = any(name in sys.modules for name in _FRAMEWORKS)
            is_reordered = getattr(trainer.train_dataset, "_indices", None) is not None
            for batches in tracked:
                if is_prepared or (is_reordered and batches.original_index is None):
                    batches.original_index = lambda _index, _tokens: None


def _accelerator_of(engine: Any) -> Any:
    kind = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
    if kind is None or (found := calling("accelerate.accelerator", "Accelerator")):
        return kind and found
    # After `prepare`, nothing leads from the engine back to its Accelerator.
    accelerators = (one for one in gc.get_objects() if issubclass(type(one), kind))
    return next(
        (one for one in accelerators if any(model is engine for model in vars(one).get("_models", ()))), None
    )
