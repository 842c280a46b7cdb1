"""Makes `engine.load_checkpoint(directory)` pass over a torn or poisoned `latest`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_STATE, read_latest
from ds_guard.checkpoints.resume import Choice, choose
from ds_guard.runtime.adapters.engine import ranks_of
from ds_guard.runtime.callbacks import Callback, CheckpointCall
from ds_guard.runtime.supervision.node_local import choose_together

logger = logging.getLogger("ds_guard")


class CleanResume(Callback):
    """Names the tag to resume from where the script names none."""

    def __init__(self, engine: Any, cache: Path | None) -> None:
        self._engine = engine
        self._cache = cache

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        given = call.arguments
        # A warm start may rightly come from a checkpoint whose optimizer shards were removed.
        is_warm_start = given.get("load_module_only") or not given.get("load_optimizer_states", True)
        if given.get("tag") is None and not is_warm_start and not self._engine.load_universal_checkpoint():
            given["tag"] = self._clean_tag(Path(given["load_dir"]))
        yield

    def _clean_tag(self, directory: Path) -> str | None:
        """None leaves the choice to DeepSpeed."""
        latest = read_latest(directory)
        # DeepSpeed loads a torn tag without complaint.
        refused = {"torn"}
        if self._engine.use_node_local_storage():
            ranks = ranks_of(self._engine)
            choice = _announced(choose_together(directory, self._cache, ranks))
            (latest,) = ranks.share_from([ranks.leader], latest)
            # The nodes that can load their part would wait for one that cannot.
            refused |= {"missing", "truncated"}
        elif (directory / TRAINER_STATE).exists():  # Trainer has chosen already
            return None
        else:
            choice = choose_aloud(directory, self._cache)
        chosen = choice.checkpoint
        if chosen is None and latest:
            _refuse(directory / latest, choice, refused)
        if chosen is None or chosen.state_dir != chosen.path or chosen.path == directory:
            return None
        return str(chosen.path.relative_to(directory))


def _refuse(tag: Path, choice: Choice, kinds: set[str]) -> None:
    """Starting over is not done unasked, since the run would save over what is left."""
    for checkpoint, problem in choice.rejected:
        if checkpoint.path == tag and problem.kind in kinds:
            raise RuntimeError(
                f"ds_guard: cannot resume from {tag}: {problem}. No other checkpoint is usable. "
                "Move it and `latest` away to start over, or pass its tag to load it as it is."
            )


def choose_aloud(directory: Path, cache: Path | None, since: float = 0.0) -> Choice:
    try:
        return _announced(choose(directory, cache, since))
    except OSError as error:
        logger.warning("ds_guard: cannot check the checkpoints in %s (%s)", directory, error)
        return Choice(None, [])


def _announced(choice: Choice) -> Choice:
    if os.environ.get("RANK", "0") == "0":
        for checkpoint, problem in choice.rejected:
            logger.warning("ds_guard: cannot resume from %s: %s", checkpoint.path, problem)
        if choice.checkpoint and choice.doubt:
            logger.warning("ds_guard: resuming from %s, though %s", choice.checkpoint.path, choice.doubt)
        elif choice.checkpoint and choice.rejected:
            logger.warning("ds_guard: resuming from %s", choice.checkpoint.path)
    return choice
