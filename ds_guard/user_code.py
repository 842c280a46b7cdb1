"""Loads the model that a user names on the command line."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any


def import_named(reference: str) -> Any:
    """The object that FILE.py:NAME or MODULE:NAME stands for. The file may import those beside it."""
    home, _, name = reference.rpartition(":")
    if not home.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return getattr(importlib.import_module(home), name)
    sys.path.insert(0, os.path.dirname(os.path.abspath(home)))
    spec = importlib.util.spec_from_file_location(Path(home).stem, os.path.abspath(home))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return getattr(module, name)
