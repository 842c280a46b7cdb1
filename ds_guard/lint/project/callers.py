"""Chooses the scripts of a walk to follow, where scripts start each other."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Collection, Sequence

from ds_guard.config.document import Document
from ds_guard.knowledge.launchers import may_show_launch
from ds_guard.lint.project.discovery import SCRIPT_NAME
from ds_guard.lint.project.launches import LaunchReader, ScriptContents

_VARIABLE = re.compile(r"\$\{[^}]*\}?|\$\w+|[^\w.*-]")


def scripts_to_judge(
    scripts: Sequence[Document], named: Collection[str], reader: LaunchReader
) -> dict[str, ScriptContents]:
    """Return the contents of those that run on their own, by name.

    A script that another one starts or sources is judged only with the values that it is given there, unless
    the user named it or it has a Slurm header.
    """
    leading = reader.leading = _leading_to_launches(scripts, reader).union(named)
    contents: dict[str, ScriptContents] = {}
    starters: dict[str, set[str]] = {}
    # Those that may start others go first, so that a script that is only started is not read twice.
    for script in sorted(scripts, key=lambda one: not SCRIPT_NAME.search(one.text)):
        name = script.name
        is_wanted = name in leading or not reader.walks_project_of(name)
        if is_wanted and (name not in starters or name in named or "#SBATCH" in script.text):
            contents[name] = reader.in_script(script)
            for started in {launch.place.document.name for launch in contents[name].launches} - {name}:
                starters.setdefault(started, set()).add(name)

    def is_only_started(name: str) -> bool:
        """Two scripts that start each other must not both be left out."""
        return any(name not in starters.get(starter, ()) for starter in starters.get(name, ()))

    return {
        name: read
        for name, read in contents.items()
        if name in named or read.script.slurm or not is_only_started(name)
    }


def _leading_to_launches(scripts: Sequence[Document], reader: LaunchReader) -> set[str]:
    """Return the names of those that hold a launch's words, or name a script that does, at any remove."""
    found = {
        one.name
        for one in scripts
        if may_show_launch(one.text, is_script=True)
        or reader.files.starts_deepspeed_program(one.name, one.text)
    }
    callers: dict[str, set[str]] = {}
    for script in scripts:
        for written in SCRIPT_NAME.findall(script.text) if script.name not in found else ():
            pattern = _VARIABLE.sub("*", "".join(written).strip("\"'").rpartition("/")[2])
            if pattern.strip("*"):  # `source $FILE` gets its name from a script that holds it
                callers.setdefault(pattern, set()).add(script.name)
    new = found
    while new:
        names = {os.path.basename(name) for name in new}
        named = [one for one in callers if one in names or ("*" in one and fnmatch.filter(names, one))]
        new = {caller for pattern in named for caller in callers.pop(pattern)} - found
        found = found | new
    return found
