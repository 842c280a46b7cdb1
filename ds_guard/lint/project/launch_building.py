"""Puts one `Launch` together from its command, its recipe and the files that they name."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from ds_guard.config.document import Document
from ds_guard.config.reading import YAML_SUFFIXES
from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.frontends import LIGHTNING_VARIABLE
from ds_guard.knowledge.launchers import (
    TRAINER_FLAGS,
    TRL_PRESETS,
)
from ds_guard.launch.command import Word
from ds_guard.launch.embedded import preset_document
from ds_guard.launch.flag_names import NOT_A_NAME
from ds_guard.launch.flags import program_flags
from ds_guard.launch.frontend import arguments_for_trainer, frontend_of
from ds_guard.launch.invocation import Invocation
from ds_guard.launch.launch import Arguments, Given, Launch, Role, TrainingScript
from ds_guard.launch.overrides import overridden_keys, with_overrides
from ds_guard.launch.recipes import document_keys, is_recipe, recipe_framework
from ds_guard.launch.world_size import Hosts, read_hosts, world_size
from ds_guard.lint.project.config_choice import STRATEGY, with_config
from ds_guard.lint.project.launch_files import LaunchFiles, written_text
from ds_guard.lint.project.misspelt_keys import misspelt_keys
from ds_guard.lint.project.own_settings import names_json

_RECIPE_SUFFIXES = (*YAML_SUFFIXES, ".json")
_RESUMES_THE_LAST = ("resume_from_checkpoint", "auto_resume_from_checkpoints")
_PATH_ARGUMENTS: dict[Role, tuple[str, ...]] = {
    "model": ("model_name_or_path", "base_model", "model_path", "model"),
    "dataset": ("train_file", "validation_file", "data_path", "dataset_dir"),
    "checkpoint": ("resume_from_checkpoint", "ckpt_path"),
}


def with_program(launch: Launch, invocation: Invocation, files: LaunchFiles, roots: Sequence[str]) -> Launch:
    """Adds what the command tells the training program, and that program's source."""
    script = _training_script(invocation, files, roots)
    framework = invocation.framework
    imports = script.imports if script and not script.frontends else frozenset()
    if framework is None and "llamafactory.train.tuner.run_exp" in imports:
        framework = "llamafactory"
    elif framework is None and script and script.frontends == {"lightning"}:
        framework = "lightning"
    flags, positional = program_flags(invocation.words, overrides=framework == "llamafactory")
    if framework is None and not (script and script.frontends) and _names_lightning(launch, flags, imports):
        framework = "lightning"
    launch = replace(launch, framework=framework, script=script, arguments=_unnested(flags))
    named = [_as_given(word) for word in positional[:1] if not overridden_keys([word])]
    named += [flags.given[name] for name in ("config", "c") if name in flags.given]
    for given in named:
        if (written_text(given) or "").endswith(_RECIPE_SUFFIXES):
            launch = _with_named_recipe(launch, given, files)
            keys = set() if launch.framework == "llamafactory" else overridden_keys(invocation.words)
            return replace(launch, arguments=with_overrides(launch.arguments, keys))
    others = [given for name, given in flags.given.items() if "deepspeed" not in name]
    others += [_as_given(replace(word, text=word.text.rpartition("=")[2])) for word in positional]
    has_yaml = any((written_text(given) or "").endswith(YAML_SUFFIXES) for given in others)
    takes_recipe = has_yaml or any(given.value is UNKNOWN for given in named)
    return replace(launch, arguments=replace(launch.arguments, is_complete=False)) if takes_recipe else launch


def _names_lightning(launch: Launch, flags: Arguments, imports: frozenset[str]) -> bool:
    """Whether the command uses a flag, a preset or a variable that only Lightning has."""
    strategy = written_text(flags.given["strategy"]) or "" if "strategy" in flags.given else ""
    has_variable = launch.command is not None and LIGHTNING_VARIABLE in launch.command.environment
    return (
        STRATEGY in flags.given
        or strategy.startswith("deepspeed_stage_")
        or (has_variable and ("deepspeed" in strategy or bool(imports & {"lightning", "pytorch_lightning"})))
    )


def _unnested(flags: Arguments) -> Arguments:
    """Files `--training_args.bf16` under `bf16`, if `--training_args.deepspeed` shows whose block that is.

    The block's class is the script's own, so its defaults are unknown.
    """
    nested = [name for name in flags.given if name.endswith(".deepspeed") and names_json(flags.given[name])]
    if len(nested) != 1 or "deepspeed" in flags.given:
        return flags
    prefix = nested[0].removesuffix("deepspeed")
    others = {name: given for name, given in flags.given.items() if name not in TRAINER_FLAGS}
    inside = {name.removeprefix(prefix): others.pop(name) for name in flags.given if name.startswith(prefix)}
    return Arguments(others | inside, is_complete=False)


def _as_given(word: Word) -> Given:
    return Given(word.text, word.text if word.is_known else UNKNOWN, word.place, word)


def _training_script(
    invocation: Invocation, files: LaunchFiles, roots: Sequence[str]
) -> TrainingScript | None:
    program = invocation.program
    if program is None or invocation.framework:
        return None
    if invocation.is_module:  # it may as well be installed, so it is never missing
        name = program.text.replace(".", "/") + ".py"
        path = files.locator.find(name, program.is_known) or files.locator.find(
            f"src/{name}", program.is_known
        )
    else:
        path = files.locate("script", _as_given(program)) if program.text.endswith(".py") else None
    return files.project.training_script(path, roots) if path and os.path.isfile(path) else None


def _with_named_recipe(launch: Launch, given: Given, files: LaunchFiles) -> Launch:
    is_json = (written_text(given) or "").endswith(".json")
    recipe = files.document("recipe", given, "hjson" if is_json else "yaml")
    if recipe and (is_recipe(recipe.data) or (launch.framework and isinstance(recipe.data, dict))):
        return with_recipe(launch, recipe)
    broken = recipe if recipe and recipe.unreadable and launch.framework not in (None, "lightning") else None
    return replace(launch, recipe=broken, arguments=replace(launch.arguments, is_complete=False))


def with_recipe(launch: Launch, recipe: Document) -> Launch:
    keys, flags = document_keys(recipe), launch.arguments
    # A script of the project's own may read a framework's recipe in its own way. One that no launcher starts
    # may as well hand it to the framework.
    script = launch.script
    is_own = script is not None and bool(script.frontends or (launch.launcher and script.arguments.parser))
    framework = launch.framework or (None if is_own else recipe_framework(recipe.data))
    has_known_defaults = framework is not None or bool(script and script.frontends)
    arguments = Arguments(
        {**keys.given, **flags.given}, keys.is_complete and flags.is_complete and has_known_defaults
    )
    return replace(launch, recipe=recipe, framework=framework, arguments=arguments)


def completed(launch: Launch, files: LaunchFiles) -> Launch:
    """Adds the configs, the world size, the front end and the model."""
    if launch.launcher is None and launch.framework == "lightning":
        launch = replace(launch, launcher="lightning")
    environment = _environment(launch)
    accelerate = _accelerate_file(launch, files)
    keys = document_keys(accelerate) if accelerate else Arguments()
    launch = with_config(replace(launch, accelerate=accelerate), files, environment, keys)
    if size := world_size(launch, environment, keys, _hosts(launch, files, keys)):
        launch = replace(launch, world_size=size.ranks, world_size_from=size.given)
    launch = replace(launch, frontend=frontend_of(launch), model=_locate_inputs(launch, files))
    if slips := tuple(misspelt_keys(launch, files.is_in_source)):
        is_meant = launch.uses_deepspeed or any(slip.meant == "deepspeed" for slip in slips)
        launch = replace(launch, misspelt_keys=slips, uses_deepspeed=is_meant)
    return replace(launch, arguments=arguments_for_trainer(launch), paths=tuple(files.paths))


def _environment(launch: Launch) -> Arguments:
    """ms-swift's recipes have an ENV block, which yields to real variables."""
    block = launch.arguments.given if launch.framework == "swift" else {}
    given = {name[4:]: value for name, value in block.items() if name.startswith("ENV.")}
    for name, word in launch.command.environment.items() if launch.command else ():
        given[name] = replace(_as_given(word), name=name)
    return Arguments(given)


def _accelerate_file(launch: Launch, files: LaunchFiles) -> Document | None:
    given = launch.launcher_flags.given.get("config_file")
    if launch.framework == "trl" and (written := launch.arguments.given.get("accelerate_config")):
        name = written_text(written) or ""
        if name in TRL_PRESETS:
            return preset_document(TRL_PRESETS[name], written.place)
        given = written if name.endswith(YAML_SUFFIXES) else None
    if given is None:
        return None
    return files.document(
        "accelerate", given, "hjson" if (written_text(given) or "").endswith(".json") else "yaml"
    )


def _hosts(launch: Launch, files: LaunchFiles, keys: Arguments) -> Hosts | None:
    flags = launch.launcher_flags.given
    given = flags.get("hostfile") if launch.launcher == "deepspeed" else flags.get("deepspeed_hostfile")
    given = given or keys.given.get("deepspeed_config.deepspeed_hostfile")
    if given is None or str(given.value).lower() in NOT_A_NAME:
        return None
    path = files.locate("hostfile", given)
    return read_hosts(files.project.text(path).text) if path and os.path.isfile(path) else None


def _locate_inputs(launch: Launch, files: LaunchFiles) -> Document | None:
    """Records the model, the data and the checkpoint, and returns a local model's config.json."""
    arguments, model = launch.arguments.given, None
    for role, names in _PATH_ARGUMENTS.items():
        for given in [arguments[name] for name in names if name in arguments]:
            if str(given.value).lower() in (*NOT_A_NAME, "last", "best", "auto", "latest"):
                continue
            path = files.locate(role, given)
            if role == "model" and path and os.path.isfile(os.path.join(path, "config.json")):
                model = model or files.project.document(os.path.join(path, "config.json"), "hjson")
    for switch in [arguments[name] for name in _RESUMES_THE_LAST if name in arguments]:
        if switch.value is True and not switch.name.startswith("-") and "output_dir" in arguments:
            files.locate_last_checkpoint(switch, arguments["output_dir"])
    for given in _datasets(launch):
        items = given.value if isinstance(given.value, list) else [given.value]
        for name in [item.get("path") if isinstance(item, dict) else item for item in items]:
            if isinstance(name, str):
                files.locate("dataset", given, name.partition("#")[0])  # ms-swift samples with data.jsonl#500
    return model if model and isinstance(model.data, dict) else None


def _datasets(launch: Launch) -> list[Given]:
    keys = {"swift": ("dataset", "val_dataset"), "axolotl": ("datasets",)}.get(launch.framework or "", ())
    return [launch.arguments.given[name] for name in keys if name in launch.arguments.given]
