"""What a training script's own code says of DeepSpeed, under a launch's flags."""

from __future__ import annotations

import os
from dataclasses import replace
from itertools import pairwise

from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.launchers import ALWAYS_DEEPSPEED
from ds_guard.launch.flag_names import is_off
from ds_guard.launch.launch import Arguments, Given, Launch
from ds_guard.launch.start_in_code import InCode, Start
from ds_guard.lint.project.discovery import is_config_data
from ds_guard.lint.project.launch_files import LaunchFiles, written_text

_MAY_CHANGE_THE_FILE = ("chdir", "dump", "write_text")


def code_uses_deepspeed(launch: Launch) -> bool:
    """Return whether the script is seen to turn DeepSpeed on, or calls it with no switch that is off."""
    script = launch.script
    words = [word.text for word in launch.command.words] if launch.command else []
    modules = [word for before, word in pairwise(words) if before in ("-m", "--module")]
    if any(map(ALWAYS_DEEPSPEED.fullmatch, [*modules, *(script.imports if script else ())])):
        return True
    if script is None:
        return False
    if any(_is_taken(launch, start) for start in script.starts.starts):
        return True
    if (strategy := _option(launch, "strategy")) and str(strategy.value).startswith("deepspeed"):
        return True
    if "transformers" in script.frontends:
        return False  # an engine beside a Trainer, as for a reference model, follows the Trainer's choice
    switches = script.starts.engine_switches
    return "deepspeed" in script.frontends and (not switches or any(_is_on(launch, one) for one in switches))


def with_config_from_code(launch: Launch, files: LaunchFiles) -> Launch:
    """Add the one config that the script names, or takes from a flag that is given.

    An option's default is not taken, since a launch has many ways to replace it.
    """
    script = launch.script
    takers = [start for start in script.starts.starts if start.value is not None] if script else []
    if script is None or len(takers) != 1 or any(map(script.code.uses, _MAY_CHANGE_THE_FILE)):
        return launch
    (start,) = takers
    if isinstance(start.value, str) and start.value not in launch.arguments.given:
        return launch
    given = _value(launch, start) if start.is_always_reached and _is_taken(launch, start) else None
    if given is None or start.kind == "strategy" or (name := written_text(given)) is None:
        return launch
    path = files.locator.find(name, given.value is not UNKNOWN)
    config = files.project.document(path, "hjson") if path and os.path.isfile(path) else None
    if config is None or not is_config_data(config.data):
        return launch
    arguments = launch.arguments
    if start.kind == "trainer":
        arguments = Arguments(
            {**arguments.given, "deepspeed": given}, arguments.is_complete and not start.takes_more
        )
    return replace(launch, config=config, arguments=arguments)


def _is_taken(launch: Launch, start: Start) -> bool:
    if start.has_other_conditions or not all(_is_on(launch, switch) for switch in start.switches):
        return False
    if start.kind == "engine":
        return start.is_always_reached and (
            launch.launcher is not None or bool(launch.script and launch.script.frontends)
        )
    value = _value(launch, start)
    if start.kind == "strategy":
        return value is not None and str(value.value).lower().startswith("deepspeed")
    return value is not None and not is_off(value.value)


def _value(launch: Launch, start: Start) -> Given | None:
    if isinstance(start.value, InCode):
        return Given("deepspeed", *start.value)
    return _option(launch, start.value) if start.value else None


def _option(launch: Launch, name: str) -> Given | None:
    """Return what the launch gives for one of the script's options, or else its default."""
    if given := launch.arguments.given.get(name):
        return given
    default = launch.script.starts.default(name) if launch.script else None
    return Given(name, *default) if default else None


def _is_on(launch: Launch, switch: str) -> bool:
    given = _option(launch, switch)
    return given is not None and not is_off(given.value)
