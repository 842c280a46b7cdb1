"""The folder that goes on a command's PYTHONPATH, so that each of its Python processes runs our hook."""

from __future__ import annotations

import os
from collections.abc import Mapping

FOLDER = os.path.dirname(os.path.abspath(__file__))
# DeepSpeed's launcher sends other nodes the names that begin with PYTHON.
WITHOUT_SUPERVISOR_VARIABLE = "PYTHON_DS_GUARD_RUN"


def search_path(environment: Mapping[str, str], with_hook: bool) -> str:
    """Return the environment's PYTHONPATH, with the folder first or not at all."""
    theirs = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    return os.pathsep.join([FOLDER] * with_hook + [entry for entry in theirs if entry != FOLDER])


def has_hook(environment: Mapping[str, str]) -> bool:
    return FOLDER in environment.get("PYTHONPATH", "").split(os.pathsep)
