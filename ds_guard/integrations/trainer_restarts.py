"""Makes a supervised Trainer resume from a clean checkpoint and announce its slow phases.

Trainer reads its checkpoint before it builds the engine and before any callback can change the
choice, so its public methods are wrapped. Transformers is never imported from here.
"""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from ds_guard.checkpoints.diverged import is_marked_diverged
from ds_guard.checkpoints.layout import TRAINER_FOLDER
from ds_guard.integrations.exact_resume import resuming_exactly
from ds_guard.integrations.weights_only import resuming_from_any
from ds_guard.liveness.heartbeats import Phase
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.supervision.heartbeat import current_heartbeat
from ds_guard.runtime.supervision.plan import current_plan, may_be_restarted, scan_cache
from ds_guard.runtime.supervision.resume import choose_aloud

logger = logging.getLogger("ds_guard")

_MODULE = "transformers.trainer"
_SLOW_METHODS: dict[str, Phase] = {"evaluate": "evaluation", "predict": "evaluation", "save_model": "saving"}
_patches: Patches | None = None


def supervise_trainers() -> None:
    """Must run before `Trainer.train`. It does nothing in a process that nobody would restart."""
    global _patches
    if _patches is not None or not may_be_restarted():
        return
    _patches = patches = Patches()
    plan = current_plan()

    def wrap(module: ModuleType) -> None:
        with never_failing("supervising Trainer"):
            patches.wrap(
                module.Trainer, "train", _resuming(scan_cache(None), plan.run_began if plan else None)
            )
            for name, phase in _SLOW_METHODS.items():
                patches.wrap(module.Trainer, name, functools.partial(_announcing, phase))

    if _MODULE in sys.modules:
        wrap(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, finder := _AfterImport(wrap))
        patches.on_undo(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


def release_trainers() -> None:
    global _patches
    if _patches is not None:
        _patches.undo()
        _patches = None


def resume_point(asked: Any, output_dir: Path, cache: Path | None) -> Any:
    """What `resume_from_checkpoint` should be. Only "the last one" is second-guessed."""
    directory = output_dir if asked is True else Path(asked).parent
    folders = [folder for folder in directory.glob("*") if TRAINER_FOLDER.fullmatch(folder.name)]
    last = max(folders, key=lambda folder: int(folder.name.rpartition("-")[2]), default=None)
    if asked is not True and (Path(asked) != last or directory.resolve() != output_dir.resolve()):
        return asked
    if last is None:
        return None  # the first attempt of a script that always asks to resume
    choice = choose_aloud(directory, cache)
    if choice.checkpoint and choice.checkpoint.is_trainer_folder:
        return str(choice.checkpoint.path)
    if not choice.checkpoint and not choice.rejected:
        return asked
    logger.warning("ds_guard: no checkpoint in %s is usable; training starts from the beginning", directory)
    return None


def past_wrecked_checkpoints(
    output_dir: Path, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for `train` in a run that someone has started again by hand."""
    asked = args[0] if args else kwargs.get("resume_from_checkpoint")
    if not asked or may_be_restarted() or not any(map(is_marked_diverged, output_dir.glob("checkpoint-*"))):
        return args, kwargs
    chosen = resume_point(asked, output_dir, None)
    return ((chosen, *args[1:]), kwargs) if args else (args, kwargs | {"resume_from_checkpoint": chosen})


def _resuming(cache: Path | None, run_began: float | None) -> Callable[..., Any]:
    trained_into: set[Path] = set()

    def resuming(
        train: Callable[..., Any], /, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        output_dir = Path(self.args.output_dir)
        is_trial = bool(args and args[0] is not None) or kwargs.get("trial") is not None
        # A second stage in the same directory must not resume from the first stage's checkpoints.
        may_continue = not is_trial and output_dir not in trained_into and resume_from_checkpoint is not False
        trained_into.add(output_dir)
        own = choose_aloud(output_dir, cache, run_began).checkpoint if run_began and may_continue else None
        if own and own.is_trainer_folder and own.path != output_dir:
            resume_from_checkpoint = str(own.path)
        elif resume_from_checkpoint:
            resume_from_checkpoint = resume_point(resume_from_checkpoint, output_dir, cache)
        try:
            is_folder = isinstance(resume_from_checkpoint, str | Path)
            with (
                resuming_exactly(self, is_resuming=is_folder),
                resuming_from_any(self, Path(resume_from_checkpoint)) if is_folder else nullcontext(),
            ):
                return train(self, resume_from_checkpoint, *args, **kwargs)
        finally:
            if heartbeat := current_heartbeat():
                heartbeat.pause("finishing")

    return resuming


def _announcing(phase: Phase, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    heartbeat = current_heartbeat()
    with heartbeat.during(phase) if heartbeat else nullcontext():
        return method(*args, **kwargs)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `then` with Trainer's module if the script imports it later."""

    def __init__(self, then: Callable[[ModuleType], None]) -> None:
        self._then = then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_wrap(module: ModuleType) -> None:
            execute(module)
            self._then(module)

        spec.loader.exec_module = execute_then_wrap  # type: ignore[method-assign]
        return spec
