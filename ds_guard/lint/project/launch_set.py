"""The launches of one run of the linter, and their findings by the file that each points into."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from ds_guard.config.document import Document
from ds_guard.knowledge.frontends import Frontend
from ds_guard.launch.command import Script
from ds_guard.launch.job_file import JobFileError
from ds_guard.launch.launch import Launch
from ds_guard.launch.notebook import NotebookError
from ds_guard.launch.pages import is_template
from ds_guard.launch.recipes import is_recipe
from ds_guard.lint.api import lint_document
from ds_guard.lint.derived.precision import asks_for_fp16
from ds_guard.lint.finding import Finding
from ds_guard.lint.launch_api import job_of, lint_launch, lint_script
from ds_guard.lint.options import LintOptions
from ds_guard.lint.passed_over import PassedOver
from ds_guard.lint.project.callers import scripts_to_judge
from ds_guard.lint.project.discovery import is_config_data, page_text
from ds_guard.lint.project.files import ProjectFiles
from ds_guard.lint.project.launches import LaunchReader, ScriptContents
from ds_guard.lint.project.overrides import Overrides
from ds_guard.lint.project.own_settings import deepspeed_key
from ds_guard.lint.project.project_code import ProjectCode
from ds_guard.lint.project.repeats import Repeats
from ds_guard.lint.project.unknowns import passed_over_at, unknown_elsewhere, unknown_in_launch

_OWN_SETTINGS = "the program reads this file in its own way"
_EDITS_TEXT = re.compile(r"\b(?:sed|envsubst|awk|perl)\b")


@dataclass
class _Linted:
    """A launch, linted when its findings are first asked for."""

    launch: Launch
    options: LintOptions

    @cached_property
    def findings(self) -> list[Finding]:
        return lint_launch(self.launch, self.options)

    def with_file(self, document: Document) -> _Linted:
        """The same launch with an edited config or Accelerate file."""
        launch = self.launch
        if launch.config and launch.config.name == document.name and launch.config.text != document.text:
            launch = replace(launch, config=document)
        if (
            launch.accelerate
            and launch.accelerate.name == document.name
            and launch.accelerate.text != document.text
        ):
            launch = replace(launch, accelerate=document)
        return self if launch is self.launch else _Linted(launch, self.options)


class LaunchSet:
    """Add every script and page before any recipe, then call `settle`. Files are known by their `name`."""

    def __init__(
        self, paths: Sequence[str], walked: Sequence[str], warn: Callable[[str], None], code: ProjectCode
    ) -> None:
        self._files = ProjectFiles(paths, code=code)
        self._reader = LaunchReader(self._files, walked)
        self._warn = warn
        self._rewritten: set[str] = set()
        """The names of the files that scripts change before their launches."""
        self._scripts: list[Document] = []
        self._linted: list[_Linted] = []
        self._configs_of_recipe: dict[str, set[str | None]] = {}
        """The recipes that scripts run, with the configs that they have there."""
        self._overrides = Overrides()
        self._repeats = Repeats()
        self._concerned: dict[str, list[int]] = {}
        """The launches that use a file, or have a finding in it."""
        self._other_findings: dict[str, list[Finding]] = {}
        self.listed: dict[str, list[Launch]] = {}
        """The launches that each script or recipe holds."""
        self.documents: dict[str, Document] = {}
        """Every file to report on."""
        self.configs: set[str] = set()
        """The configs and Accelerate files that launches name. They are linted under those, not alone."""
        self.shown: dict[str, set[Frontend]] = {}
        """The configs and Accelerate files that pages name, with the front ends there."""
        self.passed_over: list[PassedOver] = []

    def name(self, path: str) -> str:
        return self._files.name(path)

    def add_script_files(self, files: Sequence[tuple[str, LintOptions, bool]]) -> None:
        """Each path comes with its options, and whether the user named it."""
        documents = [self._files.text(path) for path, _, _ in files]
        self._scripts += documents
        named = {self.name(path) for path, _, is_named in files if is_named}
        contents = scripts_to_judge([one for one in documents if not one.unreadable], named, self._reader)
        for document, (_, options, is_named) in zip(documents, files, strict=True):
            if document.unreadable:
                self._add_findings(document, lint_document(document, options))
            elif document.name in contents:
                self._add_contents(document, contents[document.name], options, is_named)

    def add_typed(self, document: Document, options: LintOptions, runs_here: bool = False) -> None:
        """A command line, or a script from stdin."""
        if document.unreadable:
            self._add_findings(document, lint_document(document, options))
        else:
            self._add_contents(document, self._reader.in_script(document, runs_here), options, is_named=True)

    def _add_contents(
        self, document: Document, contents: ScriptContents, options: LintOptions, is_named: bool
    ) -> None:
        script, launches, loose_configs = contents
        commands = [launch.command for launch in launches if launch.command]
        self._rewritten.update(os.path.basename(path) for command in commands for path in command.written)
        is_ours = any(launch.uses_deepspeed for launch in launches) or bool(loose_configs)
        for launch in launches:
            self._overrides.add(launch)
        if is_named or is_ours or "deepspeed" in document.text:
            self._note_unfollowed(script)
        self.passed_over += unknown_elsewhere(script)
        # A script that bash cannot read may hide its launch.
        may_be_ours = script.problems and "deepspeed" in document.text.replace("\0", "")
        if not (is_named or is_ours or may_be_ours):
            return
        self.listed[document.name] = [launch for launch in launches if is_named or launch.uses_deepspeed]
        self._add_findings(document, lint_script(script, options))
        for config in loose_configs:
            self._add_findings(document, lint_document(config, options))
        for launch in launches:
            if launch.uses_deepspeed:
                self._add(launch, options)
                if launch.recipe:
                    self._configs_of_recipe.setdefault(launch.recipe.name, set()).add(_config_name(launch))
        if is_named and not is_ours and not script.problems and not script.unfollowed:
            self._warn(f"found no DeepSpeed launch in {document.name}")

    def add_page(self, path: str, options: LintOptions, is_named: bool) -> None:
        """A page's launches are examples: they give at most warnings, and stand in for no other check."""
        try:
            page = Document(self.name(path), None, page_text(path))
            blocks = list(self._reader.in_page(page))
        except (OSError, NotebookError, JobFileError) as error:
            self.pass_over(path, getattr(error, "strerror", None) or str(error))
            return
        if page.name.endswith(".py"):
            self._list_commands_in_python(page, blocks, is_named)
            return
        options = replace(options, is_example=True)
        shown: list[Launch] = []
        for script, launches, loose_configs in blocks:
            for config in loose_configs:
                self._add_findings(page, lint_document(config, options))
            self._note_unfollowed(script)
            self.passed_over += unknown_elsewhere(script)
            ours = [launch for launch in launches if launch.uses_deepspeed]
            whole = [launch for launch in ours if launch.command and not is_template(launch.command)]
            if whole and len(whole) == len(ours):
                self._add_findings(page, lint_script(_cut_from(script, whole), options)[:1])
            for launch in ours:
                self._overrides.add(launch, is_example=True)
                if launch.command and is_template(launch.command):
                    self.passed_over.append(passed_over_at(launch.place, "template", "it has placeholders"))
            shown += whole
        for launch in shown:
            self._add(launch, options)
        self.listed[page.name] = shown
        if is_named and not shown and not any(block.loose_configs for block in blocks):
            self._warn(f"found no DeepSpeed launch in {page.name}")
            self._add_findings(page, [])

    def _list_commands_in_python(
        self, program: Document, blocks: list[ScriptContents], is_named: bool
    ) -> None:
        """List a program's launches without judging them, since it may change any part of a command."""
        found = [launch for block in blocks for launch in block.launches if launch.uses_deepspeed]
        if found or is_named:
            bare = [Launch(launch.place, launch.launcher) for launch in found]
            self._list_as_unknown(program, bare, "a Python program builds this command")
        if is_named and not found:
            self._warn(f"found no DeepSpeed launch in {program.name}")

    def pass_over(self, path: str, reason: str) -> None:
        self._warn(f"passed over {path}: {reason}")
        self.passed_over.append(PassedOver(path, None, "file", reason))

    def _note_unfollowed(self, script: Script) -> None:
        reason = "the commands from here on cannot be followed"
        self.passed_over += [passed_over_at(place, "commands", reason) for place in script.unfollowed]

    def add_recipe(self, path: str, options: LintOptions, is_named: bool) -> bool:
        """False for a named file that is to be linted as a config after all."""
        recipe = self._reader.recipe(path)
        if recipe.unreadable and not is_named and recipe.name not in self.documents:
            self.pass_over(path, recipe.unreadable.message)
        if not is_recipe(recipe.data):
            return self._add_settings(path, recipe, is_named)
        overridden = self._overrides.of(recipe)
        launch = self._reader.in_recipe(recipe, overridden)
        if launch.uses_deepspeed:
            runs = self._configs_of_recipe.get(recipe.name, set())
            if not runs or _config_name(launch) in runs:
                self.listed[recipe.name] = [launch]
            # A script that runs it may override its keys, or edit it first.
            if not runs and (is_named or os.path.basename(path) not in self._rewritten):
                self._add(launch, options)
                if overridden:
                    reason = f"a command may override {', '.join(overridden)}"
                    self.passed_over.append(passed_over_at(launch.place, "flags", reason))
        elif key := deepspeed_key(recipe):
            self._list_as_unknown(recipe, [Launch(key.place, None)], _OWN_SETTINGS)
        elif is_named and recipe.name not in self.documents:
            self._warn(f"found no DeepSpeed launch in {recipe.name}")
            self._add_findings(recipe, [])
        return True

    def _add_settings(self, path: str, file: Document, is_named: bool) -> bool:
        """Take a file that is no known recipe, and return what `add_recipe` does."""
        if not isinstance(file.data, dict) or _is_config(file):
            return not is_named
        is_yaml = file.syntax == "yaml"
        # JSON that holds nothing else, or that a launch takes for its config, is a config in a wrapper.
        is_wrapper = not is_yaml and (len(file.data) == 1 or file.name in self.configs)
        if not is_wrapper and (key := deepspeed_key(file)):
            self._list_as_unknown(file, [Launch(key.place, None)], _OWN_SETTINGS)
            return True
        if is_named and is_yaml:
            self.pass_over(path, "it is no DeepSpeed config, Accelerate file or known recipe")
        return is_yaml or not is_named

    def _list_as_unknown(self, document: Document, launches: list[Launch], reason: str) -> None:
        """List launches whose config cannot be known, and judge nothing of them."""
        self.listed[document.name] = launches
        self._add_findings(document, [])
        self.passed_over += [passed_over_at(launch.place, "config", reason) for launch in launches]

    def _add(self, launch: Launch, options: LintOptions) -> None:
        self._linted.append(_Linted(launch, options))
        self.passed_over += unknown_in_launch(job_of(launch, options))
        for own in (launch.place.document, launch.recipe):
            if own:
                self._add_findings(own, lint_document(own, options) if own.unreadable else [])
        for config in (launch.accelerate, launch.config):
            if config and self._files.is_whole_file(config):
                self.documents.setdefault(config.name, config)
                if options.is_example:
                    self.shown.setdefault(config.name, set()).add(launch.frontend)
                else:
                    self.configs.add(config.name)

    def _add_findings(self, document: Document, findings: list[Finding]) -> None:
        self.documents.setdefault(document.name, document)
        for finding in findings:
            self._other_findings.setdefault(finding.file, []).append(finding)

    def settle(self, is_reported: Callable[[Finding], bool]) -> None:
        """A finding that the settings hide must not stand in for its repeats, so `is_reported` is asked."""
        for index, linted in enumerate(self._linted):
            launch = linted.launch
            used = [
                file.name
                for file in (launch.place.document, launch.recipe, launch.config, launch.accelerate)
                if file
            ]
            for name in dict.fromkeys([*used, *(finding.file for finding in linted.findings)]):
                self._concerned.setdefault(name, []).append(index)
            for finding in linted.findings:
                if finding.cause is not None and is_reported(finding):
                    self._repeats.add(finding, linted.options.own_code)
        for name in [*self._concerned, *self._other_findings]:
            if name not in self.documents:  # such as a file that a script sources
                self.documents[name] = self._files.text(name)

    def is_filled_by_a_script(self, name: str) -> bool:
        """Return whether a script that edits text names this file or placeholder."""
        return any(name in script.text and _EDITS_TEXT.search(script.text) for script in self._scripts)

    @cached_property
    def asks_for_fp16(self) -> bool | None:
        """Whether one of the settled launches is known to ask for fp16. None if there are none."""
        asking = [asks_for_fp16(linted.launch, surely=True) for linted in self._linted]
        return any(asking) if asking else None

    def findings(self, document: Document) -> list[Finding]:
        """Those that point into this file, which may be an edited copy of a config."""
        launches = [self._linted[index] for index in self._concerned.get(document.name, ())]
        if document.name in self.configs or document.name in self.shown:
            launches = [linted.with_file(document) for linted in launches]
        found = [
            folded
            for linted in launches
            for finding in linted.findings
            if finding.file == document.name
            if (folded := self._repeats.folded(finding, linted.options.own_code))
        ]
        return self._other_findings.get(document.name, []) + found

    def update(self, document: Document) -> None:
        """Takes a fixed config, so that the scripts after it are judged by what it holds now."""
        for index in self._concerned.get(document.name, ()):
            self._linted[index] = self._linted[index].with_file(document)


def _cut_from(script: Script, launches: Sequence[Launch]) -> Script:
    """Of a page's commands, only one that follows a launch can be a part that was cut off from it."""
    starts = {id(launch.command) for launch in launches}
    return replace(
        script, commands=tuple(after for one, after in pairwise(script.commands) if id(one) in starts)
    )


def _config_name(launch: Launch) -> str | None:
    return launch.config.name if launch.config else None


def _is_config(document: Document) -> bool:
    return is_config_data(document.data) or isinstance(document.data.get("deepspeed_config"), dict)
