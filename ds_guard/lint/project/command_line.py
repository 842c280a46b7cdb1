"""Lints the command that the supervisor is about to run."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from ds_guard.config.schema import installed_version
from ds_guard.lint.api import release_for
from ds_guard.lint.project.settings import SettingsFinder
from ds_guard.lint.project.sources import Sources

_LAUNCH_VARIABLE = re.compile(
    r"CUDA_VISIBLE_DEVICES|NPROC_PER_NODE|NNODES|MAX_NNODES|FORCE_TORCHRUN|USE_RAY|PET_NNODES|PET_NPROC_PER_NODE"
    r"|PL_DEEPSPEED_CONFIG_PATH|ACCELERATE_USE_DEEPSPEED|ACCELERATE_DEEPSPEED_CONFIG_FILE"
)


def command_sources(argv: Sequence[str], variables: Mapping[str, str]) -> Sources:
    """The files of a command that starts in the working directory, on the installed DeepSpeed."""
    prefix = [
        f"{name}={shlex.quote(variables[name])}" for name in variables if _LAUNCH_VARIABLE.fullmatch(name)
    ]
    installed = installed_version()
    settings = SettingsFinder({"deepspeed_version": release_for(installed).name} if installed else {})
    return Sources([], settings, command=" ".join([*prefix, shlex.join(argv)]))
