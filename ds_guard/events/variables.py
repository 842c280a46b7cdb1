"""The supervisor's environment variables, and how they get past a launcher that drops them."""

from __future__ import annotations

import base64
import contextlib
import os
from collections.abc import Mapping

from ds_guard.events.incident import Record

RUN_DIR_VARIABLE = "DS_GUARD_RUN_DIR"
ATTEMPT_VARIABLE = "DS_GUARD_ATTEMPT"
PLAN_VARIABLE = "DS_GUARD_PLAN"
# DeepSpeed's launcher sends other nodes only names with certain prefixes, and PYTHON is one of them.
PACKED_VARIABLE = "PYTHON_DS_GUARD"
# srun passes on every name that begins with SLURM, even under --export=NONE.
PACKED_SLURM_VARIABLE = "SLURM_DS_GUARD"


class _Packed(Record):
    version: int = 1
    variables: dict[str, str]


def pack(variables: Mapping[str, str]) -> str:
    """One word that needs no quoting in a shell, or in srun's comma-separated `--export`."""
    return base64.urlsafe_b64encode(_Packed(variables=dict(variables)).model_dump_json().encode()).decode()


def unpack(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables as the supervisor set them; empty if there is no readable copy."""
    for name in (PACKED_VARIABLE, PACKED_SLURM_VARIABLE):
        with contextlib.suppress(KeyError, ValueError):
            return _Packed.model_validate_json(base64.urlsafe_b64decode(environment[name])).variables
    return {}


def read_variable(name: str) -> str | None:
    """First puts the supervisor's variables back into the environment, if they did not arrive whole."""
    sent = unpack(os.environ)
    if sent.get(PLAN_VARIABLE) != os.environ.get(PLAN_VARIABLE):
        os.environ.update(sent)
    return os.environ.get(name)
