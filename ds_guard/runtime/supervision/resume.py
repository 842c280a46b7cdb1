"""Makes `engine.load_checkpoint(directory)` pass over a torn or poisoned `latest`."""

from __future__ import annotations

import functools
import logging
import os
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_STATE
from ds_guard.checkpoints.resume import Choice, choose

logger = logging.getLogger("ds_guard")


def resume_from_clean(engine: Any, cache: Path | None) -> None:
    load = engine.load_checkpoint

    @functools.wraps(load)
    def load_checkpoint(load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
        # A warm start may rightly come from a checkpoint whose optimizer shards were removed.
        is_warm_start = kwargs.get("load_module_only") or not kwargs.get("load_optimizer_states", True)
        if tag is None and not is_warm_start and not engine.load_universal_checkpoint():
            tag = _clean_tag(Path(load_dir), cache)
        return load(load_dir, tag, *args, **kwargs)

    engine.load_checkpoint = load_checkpoint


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
