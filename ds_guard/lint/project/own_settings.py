"""Finds DeepSpeed in the files that a program reads in its own way."""

from __future__ import annotations

from ds_guard.config.document import Document
from ds_guard.config.reading import YAML_SUFFIXES
from ds_guard.launch.accelerate_file import is_accelerate_file
from ds_guard.launch.flag_names import CONFIG_FLAG, chooses_deepspeed, is_switch
from ds_guard.launch.launch import Given, Launch
from ds_guard.launch.recipes import document_keys
from ds_guard.lint.project.discovery import is_config_data
from ds_guard.lint.project.launch_files import LaunchFiles, written_text

_MAX_FILES = 8


def names_json(given: Given) -> bool:
    return (written_text(given) or "").endswith((".json", "}"))


def deepspeed_key(settings: Document) -> Given | None:
    """Return the key that names a config, holds one or asks for DeepSpeed, unless another turns it off."""
    found = []
    for path, key in document_keys(settings).given.items():
        name = path.rpartition(".")[2]
        if path.startswith("_"):  # a comment
            continue
        if (is_switch(name) or path.endswith("deepspeed.enabled")) and isinstance(key.value, bool):
            if not key.value:
                return None
            found.append(key)
        elif (name == "deepspeed" or CONFIG_FLAG.fullmatch(name)) and (
            names_json(key) or is_config_data(key.value)
        ):
            found.insert(0, key)
        elif chooses_deepspeed(name, key.value) or str(key.value).endswith(".DeepSpeedStrategy"):
            found.append(key)
    return found[0] if found else None


def key_in_files_given(launch: Launch, files: LaunchFiles) -> Given | None:
    """Return the key of a file among the arguments that asks for DeepSpeed, or a file that is a config."""
    words = launch.command.words if launch.command and launch.recipe is None else ()
    for word in [word for word in words if word.text.endswith((*YAML_SUFFIXES, ".json"))][:_MAX_FILES]:
        settings = files.own_settings(word.text.rpartition("=")[2], word.is_known)
        if settings is None or is_accelerate_file(settings):
            continue
        if key := deepspeed_key(settings):
            return key
        if launch.launcher and is_config_data(settings.data):
            return Given(word.text, True, word.place)
    return None
