"""Changes Trainer's class, now or when the script imports it. Transformers is never imported from here."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.failures import never_failing

_MODULE = "transformers.trainer"


def change_trainer_class(patches: Patches, change: Callable[[Any], None]) -> None:
    """Call `change` with the class, unless the patches are undone before it is imported."""

    def then(module: ModuleType) -> None:
        with never_failing("joining Trainer"):
            change(module.Trainer)

    if _MODULE in sys.modules:
        then(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, finder := _AfterImport(then))
        patches.on_undo(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, then: Callable[[ModuleType], None]) -> None:
        self._then = then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        # Through the later finders, of which some wait for the same module.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == _MODULE else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_change(module: ModuleType) -> None:
            execute(module)
            self._then(module)

        spec.loader.exec_module = execute_then_change  # type: ignore[method-assign]
        return spec
