"""Finds the launches in a script, a command line, a page or a recipe."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ds_guard.config.document import Document, Span
from ds_guard.config.reading import YAML_SUFFIXES
from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.frontends import LIGHTNING_VARIABLE
from ds_guard.knowledge.launchers import ALWAYS_DEEPSPEED, SYNTAX, may_show_launch
from ds_guard.launch.command import Command, Place, Script
from ds_guard.launch.containers import starts_inside_container
from ds_guard.launch.embedded import written_document
from ds_guard.launch.flags import launcher_flags
from ds_guard.launch.invocation import FRAMEWORK_LAUNCHERS, Invocation, read_invocation
from ds_guard.launch.launch import Arguments, Given, Launch
from ds_guard.launch.pages import is_notebook, read_page
from ds_guard.launch.recipes import document_keys
from ds_guard.lint.project.discovery import SCRIPT_SUFFIXES, is_config_text
from ds_guard.lint.project.earlier_commands import EarlierCommands
from ds_guard.lint.project.files import ProjectFiles
from ds_guard.lint.project.launch_building import completed, with_program, with_recipe
from ds_guard.lint.project.launch_files import LaunchFiles, written_text
from ds_guard.lint.project.other_branches import variables_to_open
from ds_guard.lint.project.paths import Locator, directories_above, project_root
from ds_guard.lint.project.stray_flags import lost_its_flag, may_get_its_flag

_WITNESS_SUFFIXES = (".py", ".json", *YAML_SUFFIXES)
_MAX_WITNESSES = 8
_MAX_CUT_LINES = 60
_NAMES_SETTINGS = re.compile(r"\.json\b|\.ya?ml\b|\bsed +-i|python.*(?:\$[@*]|\$\{@)")
_MENTION = re.compile(
    r"deepspeed|^--ds[_-](?:config|cfg|stage)|^--zero[_-]stage|^--trainer\.strategy|\.ya?ml$"
)
_COMMITTED_ROLES = ("config", "accelerate", "recipe", "script")


class ScriptContents(NamedTuple):
    script: Script
    launches: list[Launch]
    loose_configs: list[Document]
    """The configs that it writes, and that none of its launches is seen to use."""


class LaunchReader:
    """`walked` holds the directories that the user named, which bound a project that is not in git."""

    def __init__(self, files: ProjectFiles, walked: Sequence[str] = ()) -> None:
        self.files = files
        self._walked = walked
        self.leading: set[str] | None = None
        """The walk's scripts that may lead to a launch, once they are known."""
        self._starts: dict[str, list[str]] = {}

    def recipe(self, path: str) -> Document:
        return self.files.document(path, "hjson" if path.lower().endswith(".json") else "yaml")

    def in_recipe(self, recipe: Document, overridden: Collection[str] = ()) -> Launch:
        """`overridden` holds the keys that a command may give other values, which are then unknown."""
        starts = self._starts_for(recipe.name)
        keys = document_keys(recipe).given
        own = keys.get("deepspeed") or keys.get("trainer.strategy")
        place = own.place if own else Place(recipe, Span(0, 0))
        unknown = {
            name: Given(name, UNKNOWN, keys[name].place if name in keys else place) for name in overridden
        }
        launch = with_recipe(Launch(place, None, arguments=Arguments(unknown)), recipe)
        names = [text for given in keys.values() if (text := written_text(given))]
        locator = Locator(starts[-1], starts, "", _witnesses(names))
        launcher = FRAMEWORK_LAUNCHERS.get(launch.framework or "", launch.framework)
        launch = replace(launch, launcher=launcher)
        return completed(launch, LaunchFiles(self.files, locator, None, EarlierCommands()))

    def in_script(self, document: Document, runs_here: bool = False) -> ScriptContents:
        """`runs_here` is for a command line, which starts in the working directory and nowhere else."""
        from ds_guard.launch.shell.reader import read_script  # recipes need no shell parser

        starts = self._starts_for(document.name)
        script = read_script(
            document, starts[-1], follows_scripts=True, name_of=self.files.name, is_idle=self._is_idle
        )
        if any(problem.over_limit for _, problem in script.problems):  # a sweep may start hundreds
            script = read_script(document, starts[-1], name_of=self.files.name)
        launches = list(self._launches(script, starts, runs_here=runs_here))
        places = {_place_of(launch) for launch in launches if launch.uses_deepspeed}
        if tested := variables_to_open(script, document.text, len(places)):
            other = read_script(document, starts[-1], name_of=self.files.name, without_default=tested)
            more = [one for one in self._launches(other, starts, runs_here) if one.uses_deepspeed]
            launches += [launch for launch in more if _place_of(launch) not in places]
        return ScriptContents(script, launches, _loose_configs(script, launches))

    def in_page(self, page: Document) -> Iterator[ScriptContents]:
        """Yield what each block of a page holds. Raises what `read_page` does."""
        from ds_guard.launch.shell.reader import read_script

        starts = self._starts_for(page.name)
        read = partial(read_script, root=starts[-1], name_of=self.files.name)

        def is_wanted(text: str) -> bool:
            may_show = may_show_launch(text, is_script=page.name.endswith(".py"))
            return may_show or self.files.starts_deepspeed_program(page.name, text)

        for script in read_page(page, read, is_wanted):
            launches = list(map(_as_example, self._launches(script, starts, in_page=True)))
            # A notebook's own code is not read, and may change a config that it loads.
            is_used_as_written = is_notebook(page) and "json.load" not in page.text
            yield ScriptContents(
                script, launches, _loose_configs(script, launches) if is_used_as_written else []
            )

    def _launches(
        self, script: Script, starts: list[str], runs_here: bool = False, in_page: bool = False
    ) -> Iterator[Launch]:
        earlier = EarlierCommands()
        commands = [command for command in script.commands if command.words]

        def launch_of(command: Command, following: list[Command]) -> Launch | None:
            invocation = read_invocation(command.words)
            if not invocation or _is_prose(invocation, in_page):
                return None
            is_meant = lost_its_flag(following) or may_get_its_flag(command)
            if not is_meant and not self._may_be_launch(command, invocation):
                return None
            directory = _directory(command, invocation)
            launch = built(command, invocation, directory)
            if directory and not (launch.uses_deepspeed or is_meant) and _has_files_elsewhere(launch):
                # The project's files of the same names tell what it is for, and no more.
                return replace(launch, uses_deepspeed=built(command, invocation, "").uses_deepspeed)
            if is_meant and (launch.launcher or launch.script):
                return replace(launch, uses_deepspeed=True)
            return launch

        def built(command: Command, invocation: Invocation, directory: str) -> Launch:
            bases = starts[:1] if runs_here else starts
            anchor = _anchor(invocation) if in_page else None
            locator = Locator(starts[-1], bases, directory, _witnesses(_names_in(command)), anchor)
            files = LaunchFiles(self.files, locator, command, earlier)
            return completed(with_program(_begun(command, invocation), invocation, files, starts), files)

        for index, command in enumerate(commands, 1):
            launch = launch_of(command, commands[index : index + _MAX_CUT_LINES])
            if launch and (launch.uses_deepspeed or launch.launcher not in (None, "srun", "mpirun")):
                yield launch
            earlier.add(command)

    def _may_be_launch(self, command: Command, invocation: Invocation) -> bool:
        """Plain `python` starts many things, so its words or its program must speak of DeepSpeed."""
        if invocation.launcher or LIGHTNING_VARIABLE in command.environment:
            return True
        if any(_MENTION.search(word.text) for word in invocation.words):
            return True
        program = invocation.program.text if invocation.program else ""
        settings = " ".join(word.text for word in invocation.words if word.text.endswith(".json"))
        return bool(ALWAYS_DEEPSPEED.fullmatch(program)) or self.files.starts_deepspeed_program(
            command.place.document.name, f"python {'-m ' * invocation.is_module}{program} {settings}"
        )

    def _is_idle(self, path: str) -> bool:
        """Whether a script that another starts neither leads to a launch, nor may edit a config."""
        if self.leading is None or not self.walks_project_of(path) or self.files.name(path) in self.leading:
            return False
        return path.endswith(SCRIPT_SUFFIXES) and not _NAMES_SETTINGS.search(self.files.text(path).text)

    def walks_project_of(self, name: str) -> bool:
        """Whether the walk meets every script that this file may start."""
        return self._starts_for(name)[-1] in map(os.path.abspath, self._walked)

    def _starts_for(self, name: str) -> list[str]:
        """Where a file's launches may start: in its own directory, or above it. The last is the root."""
        directory = os.path.dirname(os.path.abspath(name))
        if directory not in self._starts:
            self._starts[directory] = directories_above(name, project_root(name, self._walked))
        return self._starts[directory]


def _place_of(launch: Launch) -> tuple[str, Span]:
    return launch.place.document.name, launch.place.span


def _has_files_elsewhere(launch: Launch) -> bool:
    """Return whether it names a script or settings that lie in a directory which is not here."""
    return any(not (one.path or one.is_missing) and one.role in _COMMITTED_ROLES for one in launch.paths)


def _anchor(invocation: Invocation) -> str | None:
    """Return a page's script. A page may be about any directory or project, and only that tells which."""
    return invocation.program.text if invocation.program and invocation.program.text.endswith(".py") else None


def _names_in(command: Command) -> list[str]:
    return [word.text.rpartition("=")[2] for word in command.words if word.is_known]


def _witnesses(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(_WITNESS_SUFFIXES)][:_MAX_WITNESSES]


def _is_prose(invocation: Invocation, in_page: bool) -> bool:
    """As in "deepspeed is installed", or a row of `pip list`."""
    if invocation.launcher != "deepspeed" or invocation.is_module:
        return False
    program = invocation.program
    if not in_page:
        return program is not None and re.fullmatch(r"[\d.]+", program.text) is not None
    return program is None or (program.is_known and ".py" not in program.text)


def _as_example(launch: Launch) -> Launch:
    """The reader of a page brings files of their own, so only a slip in a name shows one to be missing."""
    paths = [
        replace(path, is_missing=bool(path.near) and path.role in _COMMITTED_ROLES) for path in launch.paths
    ]
    return replace(launch, paths=tuple(paths))


def _directory(command: Command, invocation: Invocation) -> str:
    if starts_inside_container(command, invocation.srun):
        return "${CONTAINER}/elsewhere"
    if invocation.srun and "chdir" in invocation.srun.given:
        return "${OLDPWD}/" + (written_text(invocation.srun.given["chdir"]) or "")
    return command.directory_text


def _begun(command: Command, invocation: Invocation) -> Launch:
    header, unread = launcher_flags(command.slurm, SYNTAX["srun"])
    options, step = dict(header.given), invocation.srun or Arguments()
    if not {"nodes", "ntasks_per_node"}.isdisjoint(step.given):
        options.pop("ntasks", None)  # the job's count does not hold for a step of another shape
    slurm = Arguments({**options, **step.given}, header.is_complete and step.is_complete and not unread)
    return Launch(command.place, invocation.launcher, invocation.launcher_flags, slurm=slurm, command=command)


def _loose_configs(script: Script, launches: list[Launch]) -> list[Document]:
    used = {_where(launch.config) for launch in launches if launch.config}
    written = (written_document(file, "hjson") for file in script.written if is_config_text(file.text))
    return [config for config in written if config and _where(config) not in used]


def _where(config: Document) -> tuple[str, object]:
    return config.name, config.entries.get(()) or config.unreadable
