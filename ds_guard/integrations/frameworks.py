"""Joins a new guard to the Accelerator and the Trainer that built its engine. It imports neither."""

from __future__ import annotations

import gc
import inspect
import sys
from typing import Any

from ds_guard.integrations.good_checkpoint import keep_good_checkpoint
from ds_guard.integrations.trl import join_trl
from ds_guard.runtime.adapters.loaders import dataset_of, track_dataset
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.guard import guard_of


def calling(module: str, name: str) -> Any:
    """The instance of this class that is among the callers. Frameworks hand neither to their callbacks."""
    kind, frame = getattr(sys.modules.get(module), name, None), inspect.currentframe()
    while kind and frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def join_frameworks(engine: Any) -> None:
    if (guard := guard_of(engine)) is None:
        return
    with never_failing("joining the trainer"):
        trainer = calling("transformers.trainer", "Trainer")
        accelerator = trainer.accelerator if trainer else _accelerator_of(engine)
        for loader in getattr(accelerator, "_dataloaders", ()):
            if (dataset := dataset_of(loader)) is not None:
                batches = track_dataset(dataset)
                batches.is_drawn_ahead = True
                processor = getattr(trainer, "processing_class", None)
                batches.tokenizer = getattr(processor, "tokenizer", processor) or batches.tokenizer
        if trainer is not None:
            keep_good_checkpoint(trainer, guard)
            join_trl(trainer, guard)


def _accelerator_of(engine: Any) -> Any:
    kind = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
    if kind is None or (found := calling("accelerate.accelerator", "Accelerator")):
        return kind and found
    # After `prepare`, nothing leads from the engine back to its Accelerator.
    accelerators = (one for one in gc.get_objects() if issubclass(type(one), kind))
    return next(
        (one for one in accelerators if any(model is engine for model in vars(one).get("_models", ()))), None
    )
