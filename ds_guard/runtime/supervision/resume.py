"""Makes `engine.load_checkpoint(directory)` load the training's last usable checkpoint."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_guard.checkpoints.layout import TRAINER_STATE, Checkpoint, read_latest
from ds_guard.checkpoints.lineage import real_path
from ds_guard.checkpoints.resume import Check, Choice, candidates_in, choose, with_partners
from ds_guard.checkpoints.verdicts import Verdicts
from ds_guard.escaping import printable
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.attempt import last_error
from ds_guard.runtime.callbacks import Callback, CheckpointCall
from ds_guard.runtime.saves.training import TrainingOfEngine
from ds_guard.runtime.supervision.node_local import choose_together

logger = logging.getLogger("ds_guard")


class CleanResume(Callback):
    """Names the tag to resume from where the script names none."""

    def __init__(self, adapter: EngineAdapter, training: TrainingOfEngine, verdicts: Verdicts) -> None:
        self._adapter = adapter
        self._training = training
        self._verdicts = verdicts

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        given, directory = call.arguments, real_path(call.arguments["load_dir"])
        # A warm start may rightly come from a checkpoint whose optimizer shards were removed.
        if call.is_warm_start or self._adapter.engine.load_universal_checkpoint():
            yield
            return
        self._training().ask_for_checkpoint(directory)
        is_trainers = (directory / TRAINER_STATE).exists()  # Trainer has chosen already
        if given.get("tag") is None and not is_trainers:
            self._choose(call, directory)
        tag = str(given.get("tag") or read_latest(directory))
        checkpoint = Checkpoint(directory if is_trainers else directory / tag)
        with self._verdicts.noting_failure(checkpoint):
            yield
        last_error.listeners.append(functools.partial(_note_missing_file, self._verdicts, checkpoint))

    def _choose(self, call: CheckpointCall, directory: Path) -> None:
        training, ranks, latest = self._training(), self._adapter.ranks, read_latest(directory)
        lineages, lineage = training.identity.lineages, training.identity.lineage
        check: Check = self._verdicts.first_problem
        if training.identity.is_supervised and not training.has_begun:
            check = with_partners(check, lineages, lineage)
        # DeepSpeed loads a torn tag without complaint.
        refused = {"torn"}
        if self._adapter.engine.use_node_local_storage():
            choice = choose_together(directory, candidates_in(directory, lineages, lineage), check, ranks)
            (latest,) = ranks.share_from([ranks.leader], latest)
            # The nodes that can load their part would wait for one that cannot.
            refused |= {"missing", "truncated"}
        else:
            choice = choose(candidates_in(directory, lineages, lineage), check)
        log_choice(choice)
        if chosen := choice.checkpoint:
            if chosen.state_dir == chosen.path != directory:
                call.arguments["tag"] = str(chosen.path.relative_to(directory))
        elif latest:
            problem = next((why for one, why in choice.rejected if one.path == directory / latest), None)
            if problem is None or problem.kind == "unmatched":  # the former is a later training's
                call.result = None, None
            elif problem.kind in refused:  # starting over unasked would save over what is left
                raise RuntimeError(
                    f"ds_guard: cannot resume from {directory / latest}: {printable(str(problem))}. No other "
                    "checkpoint is usable. Move it and `latest` away to start over, or pass its tag to load "
                    "it as it is."
                )


def _note_missing_file(verdicts: Verdicts, checkpoint: Checkpoint, error: BaseException) -> None:
    """Count it as a failure to load if the script misses a file of its own in the checkpoint."""
    folder = checkpoint.path.parent if checkpoint.is_accelerates else checkpoint.path
    missing = error.filename if isinstance(error, FileNotFoundError) else None
    if isinstance(missing, str | os.PathLike) and real_path(missing).is_relative_to(folder):
        verdicts.note_failure(checkpoint)


def log_choice(choice: Choice) -> None:
    """Say which checkpoints were passed over, and why."""
    if os.environ.get("RANK", "0") != "0":
        return
    for checkpoint, problem in choice.rejected:
        logger.warning("ds_guard: %s", printable(f"cannot resume from {checkpoint.path}: {problem}"))
    if choice.checkpoint and (choice.doubt or choice.rejected):
        doubt = f", though {choice.doubt}" if choice.doubt else ""
        logger.warning("ds_guard: %s", printable(f"loading {choice.checkpoint.path}{doubt}"))
