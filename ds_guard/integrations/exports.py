"""Has the exports of Transformers, PEFT, Trainer and Accelerate checked. It imports none of them.

Their classes are wrapped, because what a script exports is often not the engine's model but a merged or
unwrapped one, and the engine may be gone by then.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ds_guard.checkpoints.exports import Export
from ds_guard.checkpoints.layout import TRAINER_FOLDER, read_latest
from ds_guard.integrations.exported_weights import is_frozen_adapter, missing_from_adapter, missing_from_model
from ds_guard.integrations.late_imports import call_on_import
from ds_guard.runtime.adapters.engine import is_engine
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.guard import guard_of
from ds_guard.runtime.saves.exports import ExportCall, exporting, note_source

Method = Callable[..., Any]

_ACTIVITY = "watching exports"
_patches: Patches | None = None
_wrapped: set[str] = set()


def watch_exports() -> None:
    """Wrap the exporting methods of the libraries that are imported, now or later. Twice does no harm."""
    global _patches
    if _patches is None:
        _patches = Patches()
        call_on_import(_patches, _METHODS, _wrap_module)
    for name in _METHODS:
        if (module := sys.modules.get(name)) is not None:
            _wrap_module(module)


def stop_watching_exports() -> None:
    global _patches
    if _patches is not None:
        _patches.undo()
        _patches = None
        _wrapped.clear()


def watch_trainer_exports(trainer: Any) -> None:
    """Wrap one trainer's `save_model`, which a subclass or an earlier wrap may lead past the class's."""

    def around(save: Method, /, *args: Any, **kwargs: Any) -> Any:
        with exporting(lambda: _trainer_call(trainer, *args, **kwargs) if _patches else None):
            return save(*args, **kwargs)

    # It is never undone, so that it outlasts the engine.
    Patches().wrap(trainer, "save_model", around)


def _wrap_module(module: ModuleType) -> None:
    with never_failing(_ACTIVITY):
        if _patches is not None and module.__name__ not in _wrapped:
            for kind, method, around in _METHODS[module.__name__]:
                _patches.wrap(getattr(module, kind), method, around)
            _wrapped.add(module.__name__)


def _around_save_pretrained(is_adapter: bool, save: Method, /, *args: Any, **kwargs: Any) -> Any:
    given: dict[str, Any] = {}

    def describe() -> ExportCall | None:
        given.update(kwargs, **inspect.signature(save).bind(*args, **kwargs).arguments)
        model, folder = given["self"], Path(given["save_directory"])
        if not given.get("is_main_process", True):
            return None
        if not is_adapter:
            return ExportCall(folder, model, find_missing=lambda _, saved: missing_from_model(model, saved))
        return _adapter_call(model, folder)

    with exporting(describe):
        with never_failing(_ACTIVITY):
            if given.get("is_main_process", True) and "self" in given:
                _note_weights(given["self"], given.get("state_dict"))
        return save(*args, **kwargs)


def _adapter_call(model: Any, folder: Path) -> ExportCall:
    def name_of(export: Export) -> str:
        return "default" if export.folder == folder.resolve() else export.folder.name

    def why_no_result(export: Export) -> str | None:
        # PEFT saves all adapters, also a frozen reference that the script had no reason to gather.
        return "this adapter was not trained" if is_frozen_adapter(model, name_of(export)) else None

    return ExportCall(
        folder,
        model,
        find_missing=lambda export, saved: missing_from_adapter(model, name_of(export), saved),
        subfolders=tuple(model.peft_config),
        why_no_result=why_no_result,
    )


def _note_weights(model: Any, state_dict: Any) -> None:
    if state_dict is None:
        # `state_dict()` itself may be a collective.
        note_source(lambda: itertools.chain(model.parameters(), model.buffers()))
    else:
        tensors = list(state_dict.values())  # Transformers empties the dict as it writes
        note_source(lambda: tensors)


def _around_trainer_save(save: Method, /, *args: Any, **kwargs: Any) -> Any:
    with exporting(lambda: _trainer_call(*args, **kwargs)):
        return save(*args, **kwargs)


def _trainer_call(
    trainer: Any, output_dir: Any = None, _internal_call: bool = False, *_args: Any, **_kwargs: Any
) -> ExportCall | None:
    if not trainer.args.should_save:
        return None
    folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
    guard = guard_of(trainer.model_wrapped)

    def why_no_result(_export: Export) -> str | None:
        is_checkpoint = _internal_call and TRAINER_FOLDER.fullmatch(folder.name)
        has_state = not trainer.args.save_only_model or read_latest(folder) is not None
        is_spare = is_checkpoint and trainer.is_deepspeed_enabled and has_state
        return "the engine's state beside it holds the weights" if is_spare else None

    return ExportCall(
        folder,
        trainer.model,
        was_checked=lambda: guard is not None and guard.save_check.has_passed_this_step,
        why_no_result=why_no_result,
    )


def _around_accelerator_save(save: Method, /, *args: Any, **kwargs: Any) -> Any:
    def describe() -> ExportCall | None:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        accelerator, model = given["self"], given["model"]
        on_each_node = accelerator.project_configuration.save_on_each_node
        if not (accelerator.is_local_main_process if on_each_node else accelerator.is_main_process):
            return None
        return ExportCall(Path(given["save_directory"]), model.module if is_engine(model) else model)

    with exporting(describe):
        return save(*args, **kwargs)


def _around_get_state_dict(get: Method, /, *args: Any, **kwargs: Any) -> Any:
    state_dict = get(*args, **kwargs)
    with never_failing(_ACTIVITY):
        if state_dict is not None:
            _note_weights(None, state_dict)
    return state_dict


_METHODS: dict[str, list[tuple[str, str, Method]]] = {
    "transformers.modeling_utils": [
        ("PreTrainedModel", "save_pretrained", functools.partial(_around_save_pretrained, False))
    ],
    "peft.peft_model": [("PeftModel", "save_pretrained", functools.partial(_around_save_pretrained, True))],
    "transformers.trainer": [("Trainer", "save_model", _around_trainer_save)],
    "accelerate.accelerator": [
        ("Accelerator", "save_model", _around_accelerator_save),
        ("Accelerator", "get_state_dict", _around_get_state_dict),
    ],
}
"""By module: the class, its method, and what surrounds it."""
