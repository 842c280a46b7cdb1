"""Decides whether a launch uses DeepSpeed, and with which config."""

from __future__ import annotations

import re
from dataclasses import replace

from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.frontends import LIGHTNING_VARIABLE
from ds_guard.knowledge.launchers import LIGHTNING_PRESETS, OTHER_ACCELERATE_MODES, SWIFT_PRESETS, zero_config
from ds_guard.launch.accelerate_file import is_accelerate_file
from ds_guard.launch.embedded import block_document, preset_document, string_document
from ds_guard.launch.flag_names import CONFIG_FLAG, NOT_A_NAME, SWITCH, chooses_deepspeed, is_off
from ds_guard.launch.frontend import frontend_of
from ds_guard.launch.launch import Arguments, Given, Launch
from ds_guard.lint.project.discovery import is_config_data
from ds_guard.lint.project.hydra_settings import hydra_asks
from ds_guard.lint.project.launch_files import LaunchFiles, written_text
from ds_guard.lint.project.own_settings import key_in_files_given, names_json
from ds_guard.lint.project.script_choice import code_uses_deepspeed, with_config_from_code

STRATEGY = "trainer.strategy"
_STRATEGY_BLOCKS = (".init_args", ".dict_kwargs", "")
# These may also name the program, or a clone of it.
_PATH_FLAGS = ("deepspeed_path", "deepspeed_file")
_OVERRIDE = re.compile(
    r"\+{0,2}(?:\w+[./])*(?:deepspeed(?:_config)?=(?!null|[Ff]alse|None)|strategy=deepspeed"
    r"|use_deepspeed=[Tt]rue)"
)
_CONFIG_OVERRIDE = re.compile(r"\+{0,2}((?:\w+\.)*deepspeed(?:_config)?)=(.*)")
_SWITCHED_OFF = re.compile(r"\+{0,2}(?:\w+\.)*(?:use|enable)_deepspeed=[Ff]alse")
_NAMED_FOR_DEEPSPEED = re.compile(
    r"((?:deepspeed|ds_?z[0-3])[^/]*|zero[_-]?[0-3][^/]*(?:/[^/]*)?)$", re.IGNORECASE
)


def with_config(launch: Launch, files: LaunchFiles, environment: Arguments, keys: Arguments) -> Launch:
    """Add the config, or say that the launch has no DeepSpeed. `keys` are those of its Accelerate file."""
    flags = launch.launcher_flags.given
    file_asks = (keys.text("distributed_type") or "").upper() == "DEEPSPEED"
    by_accelerate = "use_deepspeed" in flags or (
        file_asks and flags.keys().isdisjoint(OTHER_ACCELERATE_MODES)
    )
    by_launcher = by_accelerate or file_asks or launch.launcher == "deepspeed"
    if not by_launcher and _is_switched_off(launch):
        return replace(launch, uses_deepspeed=False)
    strategy = _lightning_strategy(launch)
    candidates = _config_candidates(launch, environment, keys if by_accelerate else None, strategy)
    if named := next((given for given in candidates if str(given.value).lower() not in NOT_A_NAME), None):
        return _with_named_config(launch, named, files)
    if strategy:
        return _with_strategy(launch, strategy)
    if override := _config_override(launch, files):
        return _with_named_config(launch, override, files)
    # Another key may turn DeepSpeed off, so its config is sure to be used only under DeepSpeed's launcher.
    key = key_in_files_given(launch, files)
    if key and launch.launcher == "deepspeed" and names_json(key):
        return _with_named_config(launch, key, files)
    uses_deepspeed = (
        by_launcher
        or (key is not None and _may_train(launch))
        or (_variable_asks(environment) and _may_train(launch))
        or (launch.accelerate is not None and is_config_data(launch.accelerate.data))
        or any(str(given.value).lower() == "true" for given in candidates)
        or bool(launch.recipe and launch.recipe.unreadable and "deepspeed" in launch.recipe.text)
        or _asks_in_its_own_way(launch)
        or _absent_accelerate_file_asks(files)
        or code_uses_deepspeed(launch)
        or hydra_asks(launch, files)
    )
    launch = replace(launch, uses_deepspeed=uses_deepspeed)
    return with_config_from_code(launch, files) if uses_deepspeed and not by_accelerate else launch


def _config_candidates(
    launch: Launch, environment: Arguments, accelerate_keys: Arguments | None, strategy: Given | None
) -> list[Given]:
    """Return what may name the config. The first one that names anything counts."""
    arguments = launch.arguments.given
    found = [
        arguments.get("deepspeed"),
        *(arguments[name] for name in arguments if CONFIG_FLAG.fullmatch(name)),
        *(arguments[name] for name in _PATH_FLAGS if name in arguments and names_json(arguments[name])),
    ]
    if strategy:
        found += [arguments.get(f"{STRATEGY}{inner}.config") for inner in _STRATEGY_BLOCKS]
    # Without a flag for the strategy, the script's code chooses it.
    if strategy or (launch.framework == "lightning" and not any("strategy" in name for name in arguments)):
        found.append(environment.given.get(LIGHTNING_VARIABLE))
    if accelerate_keys is not None:
        found.append(launch.launcher_flags.given.get("deepspeed_config_file"))
        found.append(accelerate_keys.given.get("deepspeed_config.deepspeed_config_file"))
    if _variable_asks(environment):
        found.append(environment.given.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"))
    return [given for given in found if given]


def _config_override(launch: Launch, files: LaunchFiles) -> Given | None:
    """Return the one key that words like `trainer.deepspeed=ds.json` set, if its file is there."""
    words = launch.command.words if launch.command and launch.framework is None else ()
    matches = ((_CONFIG_OVERRIDE.fullmatch(word.text), word) for word in words)
    keys = {match[1]: Given(match[1], match[2], word.place) for match, word in matches if match}
    given = keys.popitem()[1] if len(keys) == 1 else None
    return given if given and given.value.endswith(".json") and files.locator.find(given.value) else None


def _variable_asks(environment: Arguments) -> bool:
    return (environment.text("ACCELERATE_USE_DEEPSPEED") or "").lower() == "true"


def _may_train(launch: Launch) -> bool:
    """One file of settings may serve a whole pipeline, most of which has no use for DeepSpeed."""
    script = launch.script
    return bool(
        launch.launcher
        or launch.framework
        or (script and (script.frontends or script.starts.starts or "deepspeed" in script.imports))
    )


def _is_switched_off(launch: Launch) -> bool:
    """Return whether the launch says so itself, as `--use_deepspeed false` does beside a config."""
    words = launch.command.words if launch.command else ()
    given = launch.arguments.given
    if any(is_off(given[name].value) for name in ("deepspeed", "deepspeed.enabled") if name in given):
        return True
    if any(given[name].value is True for name in ("no_deepspeed", "disable_deepspeed") if name in given):
        return True
    return any(_SWITCHED_OFF.fullmatch(word.text) for word in words) or any(
        name.endswith(("use_deepspeed", "enable_deepspeed")) and is_off(flag.value)
        for name, flag in given.items()
    )


def _asks_in_its_own_way(launch: Launch) -> bool:
    # ColossalAI and programs that write configs have this flag too, so a script must bear it out.
    script = launch.script
    if "zero_stage" in launch.arguments.given and (
        script is None or script.frontends or script.code.mentions("deepspeed")
    ):
        return True
    for name, given in launch.arguments.given.items():
        if (SWITCH.fullmatch(name) and not is_off(given.value)) or chooses_deepspeed(name, given.value):
            return True
    words = launch.command.words if launch.command and launch.framework != "llamafactory" else ()
    return any(_OVERRIDE.match(word.text) for word in words)


def _absent_accelerate_file_asks(files: LaunchFiles) -> bool:
    """Return whether one that was not found is named for DeepSpeed, or may be one of the project's."""
    return any(
        _NAMED_FOR_DEEPSPEED.search(written_text(path.given) or "")
        or files.may_name_deepspeed_file(path.given)
        for path in files.paths
        if path.role == "accelerate" and path.path is None
    )


def _with_named_config(launch: Launch, given: Given, files: LaunchFiles) -> Launch:
    text, recipe = written_text(given), given.place.document
    if isinstance(given.value, dict):
        is_whole = bool(given.value) and "deepspeed" not in given.name.partition(".")[2] and launch.framework
        is_config = is_whole or "zero_optimization" in given.value
        at = next((path for path in recipe.entries if ".".join(map(str, path)) == given.name), None)
        return replace(launch, config=block_document(recipe, at, given.value) if is_config and at else None)
    if text is None:
        return launch
    if text.strip() == "{}":  # which Python takes for false
        return replace(launch, uses_deepspeed=launch.launcher == "deepspeed")
    if text.lstrip().startswith("{"):
        config = string_document(text, given.word.place if given.word else given.place, given.word)
        # ms-swift repairs a malformed string.
        is_repaired = launch.framework == "swift" and config and (config.unreadable or config.not_strict_json)
        return replace(launch, config=None if is_repaired else config)
    if launch.framework == "swift":
        old_names = text.removeprefix("default-").replace("-", "_")
        if old_names in SWIFT_PRESETS:
            return replace(launch, config=preset_document(SWIFT_PRESETS[old_names], given.place), preset=text)
    if "." not in text and "/" not in text and given.value is not UNKNOWN and not files.locator.find(text):
        return launch  # a name that the script has a meaning for, or Trainer's base64
    is_trainers = given.name.lstrip("-") == "deepspeed" and frontend_of(launch) == "transformers"
    config = files.document("config", given, "hjson" if is_trainers else None)
    if config and not is_trainers and config.syntax == "yaml":
        return launch  # the script must load it in its own way
    settings = files.own_settings(text, given.value is not UNKNOWN) if config and is_trainers else None
    if settings and is_accelerate_file(settings):
        return replace(launch, accelerate_as_config=given)
    if config and config.data and "deepspeed" not in given.name.lower() and not is_config_data(config.data):
        return replace(launch, uses_deepspeed=launch.launcher == "deepspeed")  # `ds` may mean a dataset
    return replace(launch, config=config)


def _lightning_strategy(launch: Launch) -> Given | None:
    """The key that selects DeepSpeed, if one does."""
    if launch.framework != "lightning":
        return None
    for name in (f"{STRATEGY}.class_path", f"{STRATEGY}._target_", STRATEGY, "strategy"):
        if name in launch.arguments.given and (text := written_text(launch.arguments.given[name])):
            return launch.arguments.given[name] if "deepspeed" in text.lower() else None
    return None


def _with_strategy(launch: Launch, strategy: Given) -> Launch:
    """Lightning builds a config of its own from the strategy's name or arguments."""
    if strategy.value in LIGHTNING_PRESETS:
        config = preset_document(LIGHTNING_PRESETS[strategy.value], strategy.place)
        return replace(launch, config=config, preset=strategy.value)
    names = (f"{STRATEGY}.init_args.stage", f"{STRATEGY}.stage")
    stage = next((launch.arguments.given[name] for name in names if launch.arguments.text(name)), None)
    if stage is None:
        return launch
    return replace(
        launch, config=preset_document(zero_config(stage.value), stage.place), preset=strategy.value
    )
