"""What hands a launch's config to DeepSpeed."""

from __future__ import annotations

from dataclasses import replace

from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.frontends import Frontend
from ds_guard.knowledge.launchers import TRAINER_FLAGS, TRAINER_ONLY_FLAGS
from ds_guard.launch.launch import Arguments, Given, Launch
from ds_guard.launch.trainer_arguments import ARGUMENTS


def frontend_of(launch: Launch) -> Frontend:
    """The framework decides, then the training script, then the flags. "auto" if they leave it open."""
    if "autotuning" in launch.launcher_flags.given:
        return "auto"  # the front end gets what the autotuner makes of the config
    if launch.framework:
        return "lightning" if launch.framework == "lightning" else "transformers"
    given, script = launch.arguments.given, launch.script
    switch = given.get("deepspeed")
    names_config = switch is not None and switch.value is not True and str(switch.value).lower() != "true"
    if script and len(script.frontends) == 1:
        (only,) = script.frontends
        return "auto" if only == "deepspeed" and not script.hands_on_config else only
    if script and (script.arguments.parser or script.frontends) and "transformers" not in script.frontends:
        return "auto"  # it takes the flags itself, and shows no Trainer
    if script and script.frontends and TRAINER_ONLY_FLAGS.isdisjoint(given):
        return "auto"  # it can reach a Trainer, and another front end too
    if names_config and not (TRAINER_FLAGS - {"model_name_or_path"}).isdisjoint(given):
        return "transformers"
    if switch is None and launch.launcher == "accelerate" and not TRAINER_ONLY_FLAGS.isdisjoint(given):
        return "transformers"
    # DeepSpeed's own `add_config_arguments` gives this pair.
    is_plain = switch is not None and switch.value is True and "deepspeed_config" in given
    return "deepspeed" if is_plain and script is None else "auto"


def arguments_for_trainer(launch: Launch) -> Arguments:
    """What the script sets in its own code is unknown, whatever its flags say."""
    arguments, script = launch.arguments, launch.script
    if script is None or launch.frontend != "transformers":
        return arguments
    given = dict(arguments.given)
    own = (script.arguments.own_defaults - given.keys()) | script.arguments.assigned
    for name in sorted(own & (TRAINER_FLAGS | ARGUMENTS.keys())):
        given[name] = replace(given.get(name, Given(name, UNKNOWN, launch.place)), value=UNKNOWN)
    is_passed_on = bool(script.frontends) and not script.has_own_parser
    return Arguments(given, arguments.is_complete and (is_passed_on or launch.framework is not None))
