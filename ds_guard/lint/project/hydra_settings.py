"""Finds DeepSpeed in the files that a command selects through Hydra."""

from __future__ import annotations

import os
import re

from ds_guard.launch.launch import Launch
from ds_guard.lint.project.launch_files import LaunchFiles, written_text

_GROUP = re.compile(r"\+{0,2}([\w/]+)=([\w./-]+)")
_DEFAULT_NAME = re.compile(r"""config_name=["']([\w./-]+)""")
_CHOICE = re.compile(r"^[ \t-]*(?:override )?/?(trainer|strategy): *([\w.]+)", re.MULTILINE)
_NAMES_A_CONFIG = re.compile(r"^ *deepspeed(?:_config)?: *\S+\.json", re.MULTILINE)


def hydra_asks(launch: Launch, files: LaunchFiles) -> bool:
    """Return whether the main file, or a group's file that the command names, chooses DeepSpeed."""
    if launch.script is None or launch.command is None or "hydra" not in launch.script.imports:
        return False
    overrides = [
        (match[1], match[2]) for word in launch.command.words if (match := _GROUP.fullmatch(word.text))
    ]
    given = launch.arguments.given.get("config_name")
    main = (written_text(given) or "") if given else "".join(_DEFAULT_NAME.findall(launch.script.source)[:1])
    texts = [_text_of(group, name, files) for group, name in [("", main), *overrides]]
    # As in Hydra, a later choice replaces an earlier one.
    choices = dict(choice for text in texts for choice in _CHOICE.findall(text)) | dict(overrides)
    is_chosen = any(choices.get(group, "").startswith("deepspeed") for group in ("trainer", "strategy"))
    return is_chosen or any(map(_NAMES_A_CONFIG.search, texts))


def _text_of(group: str, name: str, files: LaunchFiles) -> str:
    """Return the text of a group's file, or "" unless exactly one file of the project fits."""
    ending = os.path.join(os.sep, group, name.removesuffix(".yaml") + ".yaml")
    paths = [path for path in files.project.named(ending, files.locator.root) if path.endswith(ending)]
    if not group:  # a group may have a file of the main file's name, which lies deeper
        depth = min((path.count(os.sep) for path in paths), default=0)
        paths = [path for path in paths if path.count(os.sep) == depth]
    return files.project.text(paths[0]).text if len(paths) == 1 else ""
