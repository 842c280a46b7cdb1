"""Makes `engine.load_checkpoint(directory)` pass over a torn or poisoned `latest`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_STATE
from ds_guard.checkpoints.resume import Choice, choose
from ds_guard.runtime.callbacks import Callback, CheckpointCall

logger = logging.getLogger("ds_guard")


class CleanResume(Callback):
    """Names the newest clean tag where the script names none."""

    def __init__(self, engine: Any, cache: Path | None) -> None:
        self._engine = engine
        self._cache = cache

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        given = call.arguments
        # A warm start may rightly come from a checkpoint whose optimizer shards were removed.
        is_warm_start = given.get("load_module_only") or not given.get("load_optimizer_states", True)
        if given.get("tag") is None and not is_warm_start and not self._engine.load_universal_checkpoint():
            given["tag"] = _clean_tag(Path(given["load_dir"]), self._cache)
        yield


def _clean_tag(directory: Path, cache: Path | None) -> str | None:
    """None leaves the choice to DeepSpeed."""
    if (directory / TRAINER_STATE).exists():  # Trainer has chosen already
        return None
    chosen = choose_aloud(directory, cache).checkpoint
    if chosen is None or chosen.state_dir != chosen.path or chosen.path == directory:
        return None
    return str(chosen.path.relative_to(directory))


def choose_aloud(directory: Path, cache: Path | None, since: float = 0.0) -> Choice:
    try:
        choice = choose(directory, cache, since)
    except OSError as error:
        logger.warning("ds_guard: cannot check the checkpoints in %s (%s)", directory, error)
        return Choice(None, [])
    if os.environ.get("RANK", "0") == "0":
        for checkpoint, problem in choice.rejected:
            logger.warning("ds_guard: cannot resume from %s: %s", checkpoint.path, problem)
        if choice.rejected and choice.checkpoint:
            logger.warning("ds_guard: resuming from %s", choice.checkpoint.path)
    return choice
