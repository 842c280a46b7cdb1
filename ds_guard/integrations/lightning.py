"""`GuardCallback`: one line that guards a Lightning `Trainer` with the DeepSpeed strategy."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from ds_guard.config.guard_config import GuardConfig, with_settings
from ds_guard.errors import UsageError
from ds_guard.runtime.adapters.loaders import is_loader, track_loader
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.entry import initialize_replaced
from ds_guard.runtime.guard import Guard, guard_of

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _bases() -> tuple[type, ...]:
    """Lightning comes under two names, and each accepts only its own callbacks."""
    names = [name for name in _PACKAGES if name in sys.modules]
    names = names or [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not names:
        raise ModuleNotFoundError("ds_guard.integrations.lightning needs lightning", name="lightning")
    return tuple(importlib.import_module(name).Callback for name in names)


class GuardCallback(*_bases()):  # type: ignore[misc]
    """Takes a `GuardConfig`, or its fields as keywords."""

    def __init__(self, guard: GuardConfig | None = None, **settings: Any) -> None:
        self._given = with_settings(guard, settings)
        self.guard: Guard | None = None
        """The engine's guard, once fitting has begun."""
        self._patches = Patches()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        self._patches.undo()
        if stage != "fit":
            return
        if not hasattr(strategy, "init_deepspeed"):
            raise UsageError(
                f"GuardCallback needs Lightning's DeepSpeed strategy, not {type(strategy).__name__}"
            )

        def start_engine(start: Callable[[], None]) -> None:
            with initialize_replaced(self._given):
                start()
            self.guard = guard_of(strategy.deepspeed_engine)

        def process_loader(process: Callable[[Any], Any], loader: Any) -> Any:
            if trainer.training and is_loader(loader):
                batches = track_loader(loader, is_trained_on=True)
                owners = (pl_module, trainer.datamodule)
                batches.tokenizer = next(
                    filter(None, (getattr(one, "tokenizer", None) for one in owners)), None
                )
            return process(loader)

        self._patches.wrap(strategy, "init_deepspeed", start_engine)
        self._patches.wrap(strategy, "process_dataloader", process_loader)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        steps = trainer.estimated_stepping_batches
        if self.guard is not None and isinstance(steps, int) and steps > 0:
            self.guard.progress.total_steps = self.guard.settings.total_steps or steps

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.undo()
