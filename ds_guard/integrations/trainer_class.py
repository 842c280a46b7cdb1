"""Changes Trainer's class, now or when the script imports it. Transformers is never imported from here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ds_guard.integrations.late_imports import call_on_import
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
        call_on_import(patches, [_MODULE], then)
