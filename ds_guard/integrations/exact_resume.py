"""Closes two gaps through which a restarted Trainer would end with other weights than an undisturbed one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.collectives import RankGroup


@contextmanager
def resuming_exactly(trainer: Any, is_resuming: bool) -> Iterator[None]:
    """For the length of one `train`."""

    def save_then_wait(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        # The first rank would finish the folder and delete older ones before the others have written theirs.
        save(*args, **kwargs)
        RankGroup().ranks_where(True)

    def save_together(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Under DeepSpeed every rank saves a checkpoint, but a script may save a random state on one alone.
        with Patches() as patches:
            patches.wrap(trainer, "_save_rng_state", save_then_wait)
            return save(*args, **kwargs)

    def no_batches_past_the_end(get: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Trainer looks for the end only after a step, so it takes one more from its last checkpoint.
        return ([], None) if trainer.state.global_step >= trainer.state.max_steps else get(*args, **kwargs)

    with Patches() as patches:
        if trainer.is_deepspeed_enabled:
            patches.wrap(trainer, "_save_checkpoint", save_together)
        if is_resuming and hasattr(trainer, "get_batch_samples"):
            patches.wrap(trainer, "get_batch_samples", no_batches_past_the_end)
        yield
