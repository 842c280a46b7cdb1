"""Turns the paths of a command line into the files to report on, one at a time."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ds_guard.config.document import MAX_BYTES, Document
from ds_guard.config.reading import YAML_SUFFIXES, parse_document, read_document
from ds_guard.errors import UsageError
from ds_guard.knowledge.frontends import LIGHTNING_VARIABLE
from ds_guard.launch.accelerate_file import is_accelerate_file
from ds_guard.lint.api import lint_document, referenced_config
from ds_guard.lint.finding import GRAVITY, Finding
from ds_guard.lint.options import LintOptions
from ds_guard.lint.passed_over import PassedOver
from ds_guard.lint.project.discovery import (
    Kind,
    is_config_data,
    is_script,
    kind_of_found,
    kind_of_named,
    mentions,
    walk,
)
from ds_guard.lint.project.project_code import ProjectCode
from ds_guard.lint.project.requirements import Pins
from ds_guard.lint.project.settings import FixedSettings, Settings, SettingsFinder

if TYPE_CHECKING:
    from ds_guard.launch.launch import Launch
    from ds_guard.lint.project.launch_set import LaunchSet

STDIN = "-"
COMMAND = "<command>"


@dataclass(frozen=True)
class Source:
    """One file. A config may run under several launches and Accelerate files, and is linted under each."""

    path: str
    document: Document
    settings: Settings
    contexts: Sequence[LintOptions]
    """The options to lint it with as a config of its own."""
    launch_set: LaunchSet | None = None
    launches: Sequence[Launch] = ()
    """Those that are written in it."""
    is_config: bool = True
    piped: bytes = b""
    """What was read from stdin, which a filter must hand on even if it is not text."""

    def lint(self, document: Document) -> list[Finding]:
        """Lints this file, or an edited copy of it."""
        found = [finding for options in self.contexts for finding in lint_document(document, options)]
        places = {(finding.rule, finding.line, finding.column) for finding in found}
        messages = {(finding.rule, finding.message) for finding in found}
        for finding in self.launch_set.findings(document) if self.launch_set else ():
            is_said = (finding.rule, finding.line, finding.column) in places
            if finding.severity == "error" or not (is_said or (finding.rule, finding.message) in messages):
                found.append(finding)
        ignored = self.settings.ignored_in(self.path)
        findings = _without_repeats([finding for finding in found if finding.rule not in ignored])
        if any(finding.fix for finding in findings) and not self._may_be_fixed():
            return [replace(finding, fix=None) for finding in findings]
        return findings

    def _may_be_fixed(self) -> bool:
        """A file is rewritten only if it surely is what the rules take it for."""
        data = self.document.data
        is_accelerate = is_accelerate_file(self.document) and not {
            "distributed_type",
            "compute_environment",
        }.isdisjoint(data)
        return self.is_config and (is_accelerate or is_config_data(data))


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """What one launch makes sure of is not also reported as a doubt under another."""
    gravest: dict[object, int] = {}
    for finding in findings:
        cause = (finding.line, finding.column, finding.rule, finding.key)
        gravest[cause] = max(gravest.get(cause, 0), GRAVITY[finding.severity])
    unique: dict[object, Finding] = {}
    for finding in findings:
        cause = (finding.line, finding.column, finding.rule, finding.key)
        if GRAVITY[finding.severity] == gravest[cause]:
            unique.setdefault((cause, finding.message), finding)
    return sorted(unique.values(), key=lambda finding: (finding.line or 0, finding.column or 0))


class _File(NamedTuple):
    path: str
    kind: Kind
    is_named: bool


@dataclass
class _Target:
    """A file that Accelerate files point at."""

    path: str
    name: str
    contexts: list[LintOptions]


class Sources:
    """With `discover`, a named file is judged by its content as if a walk had met it."""

    def __init__(
        self,
        paths: Sequence[str],
        settings: SettingsFinder | FixedSettings,
        discover: bool = False,
        warn: Callable[[str], None] = lambda message: None,
        command: str | None = None,
    ) -> None:
        missing = [path for path in paths if path != STDIN and not os.path.exists(path)]
        if missing:
            raise UsageError(f"no such file or directory: {', '.join(map(repr, missing))}")
        self._settings = settings
        self._warn = warn
        self._pins = Pins(path for path in paths if os.path.isdir(path))
        self.used_options: dict[LintOptions, None] = {}
        """Those of the configs and launches so far, in order. They say which releases were checked."""
        self._code = ProjectCode([path for path in paths if os.path.isdir(path)])
        self._unread: list[PassedOver] = []
        self._piped = _read_stdin() if STDIN in paths else None
        self._files = self._find([path for path in paths if path != STDIN], discover)
        self._named = {file.path for file in self._files if file.is_named}
        if discover:
            self._files += self._lightning_launches()
        self._has_piped_script = is_script("stdin.txt", (self._piped or b"").decode("utf-8-sig", "replace"))
        self._launches: LaunchSet | None = None
        if (
            command is not None
            or self._has_piped_script
            or any(file.kind is not Kind.CONFIG for file in self._files)
        ):
            self._launches = self._read_launches([path for path in paths if os.path.isdir(path)], command)
        self._targets: dict[str, _Target] = {}
        # A config must be checked with its Accelerate file's world size, whichever of the two comes first.
        for path, kind, _ in self._files:
            is_yaml = kind is Kind.CONFIG and path.lower().endswith(YAML_SUFFIXES)
            if (
                is_yaml and os.path.isfile(path) and not self._name_in_launches(path)
            ):  # a pipe is read only once
                self._note_reference(path, read_document(path))

    def __iter__(self) -> Iterator[Source]:
        if self._piped is not None and not self._has_piped_script:
            yield replace(self._config(STDIN, parse_document(self._piped, STDIN)), piped=self._piped)
        pending = dict(self._launches.documents) if self._launches else {}
        for path, kind, _ in self._files:
            if name := self._name_in_launches(path):
                if name in pending:
                    yield self._in_launches(pending.pop(name))
            elif kind is Kind.CONFIG:
                pending.pop(self._launches.name(path) if self._launches else path, None)
                yield self._config(path, read_document(path))
        reached = {os.path.realpath(file.path) for file in self._files} if self._targets else set()
        for target in [target for real, target in self._targets.items() if real not in reached]:
            if not (
                self._name_in_launches(target.path)
                or self._settings.for_file(target.path).excludes(target.path)
            ):
                pending.pop(self._launches.name(target.path) if self._launches else target.path, None)
                yield self._config(target.path, read_document(target.path, target.name))
        for name, document in pending.items():
            if name in (STDIN, COMMAND) or not self._settings.for_file(name).excludes(name):
                yield self._in_launches(document)

    def configs_first(self) -> Iterator[Source]:
        """For fixing: a script is reported after the configs that it names have been mended."""
        others = []
        for source in self:
            if source.is_config:
                yield source
            else:
                others.append(source)
        yield from others

    def update(self, source: Source, document: Document) -> None:
        """Takes a file as it stands after fixing."""
        if source.launch_set and source.is_config:
            source.launch_set.update(document)

    def findings(self) -> list[Finding]:
        return [finding for source in self for finding in source.lint(source.document)]

    def passed_over(self) -> list[PassedOver]:
        """What was met and could not be judged."""
        return list(dict.fromkeys(self._unread + (self._launches.passed_over if self._launches else [])))

    def _find(self, paths: Iterable[str], discover: bool) -> list[_File]:
        def passed_over(error: OSError) -> None:
            self._warn(f"passed over {error.filename}: {error.strerror}")
            self._unread.append(PassedOver(str(error.filename), None, "file", str(error.strerror)))

        files: dict[str, _File] = {}
        starts_program = self._code.starts_deepspeed_program
        for named in dict.fromkeys(paths):
            is_directory = os.path.isdir(named)
            is_named = not (is_directory or discover)
            for path in walk(named, passed_over) if is_directory else [named]:
                try:
                    kind = kind_of_named(path) if is_named else kind_of_found(path, starts_program)
                except OSError as error:
                    passed_over(error)
                    continue
                if kind and (is_named or not self._settings.for_file(path).excludes(path)):
                    files.setdefault(os.path.abspath(path), _File(path, kind, is_named))
        # A link to another file of the walk would repeat that file's findings.
        return [
            file
            for file in files.values()
            if file.is_named or not os.path.islink(file.path) or os.path.realpath(file.path) not in files
        ]

    def _lightning_launches(self) -> list[_File]:
        """Only Lightning runs a config without a batch size, and a hook is given just the changed files."""
        configs = [file.path for file in self._files if file.kind is Kind.CONFIG]
        names = [os.path.basename(path) for path in configs if not mentions(path, "batch_size")]
        known = {os.path.abspath(file.path) for file in self._files}
        return [
            file
            for file in (self._find([os.curdir], discover=True) if names else [])
            if file.kind is not Kind.CONFIG and os.path.abspath(file.path) not in known
            if mentions(file.path, "strategy") or mentions(file.path, LIGHTNING_VARIABLE)
            if any(mentions(file.path, name) for name in names)
        ]

    def _read_launches(self, walked: list[str], command: str | None) -> LaunchSet:
        # Linting plain configs must not pay for these.
        from ds_guard.lint.project.files import text_document
        from ds_guard.lint.project.launch_set import LaunchSet

        launches = LaunchSet([file.path for file in self._files], walked, self._warn, self._code)
        if command is not None:
            launches.add_typed(Document(COMMAND, None, command), self._options(COMMAND), runs_here=True)
        if self._piped and self._has_piped_script:
            launches.add_typed(text_document(self._piped, STDIN), self._options(STDIN))
        scripts = [file for file in self._files if file.kind is Kind.SCRIPT]
        launches.add_script_files([(path, self._options(path), is_named) for path, _, is_named in scripts])
        for path, kind, is_named in self._files:
            if kind is Kind.PAGE:
                launches.add_page(path, self._options(path), is_named)
        for index, (path, kind, is_named) in enumerate(self._files):
            if kind is Kind.RECIPE and not launches.add_recipe(path, self._options(path), is_named):
                self._files[index] = _File(path, Kind.CONFIG, is_named)
        launches.settle(self._is_reported)
        return launches

    def _is_reported(self, finding: Finding) -> bool:
        settings = self._settings.for_file(finding.file)
        return not settings.excludes(finding.file) and finding.rule not in settings.ignored_in(finding.file)

    def _options(self, path: str) -> LintOptions:
        options = self._pins.options_for(path, self._settings.for_file(path).options)
        if path in (STDIN, COMMAND):
            return options
        return replace(options, own_code=self._code.around(os.path.dirname(os.path.abspath(path))))

    def _name_in_launches(self, path: str) -> str | None:
        """None for a file that no launch concerns, and for a config that only pages name."""
        if self._launches is None:
            return None
        name = self._launches.name(path)
        is_only_shown = name in self._launches.shown and name not in self._launches.configs
        return name if name in self._launches.documents and not is_only_shown else None

    def _in_launches(self, document: Document) -> Source:
        assert self._launches is not None
        name = document.name
        target = self._targets.get(os.path.realpath(name))
        is_config = name in self._launches.configs
        if self._launches.listed.get(name):
            self.used_options[self._options(name)] = None
        return Source(
            name,
            document,
            self._settings.for_file(name),
            list(target.contexts) if target and is_config else [],
            self._launches,
            self._launches.listed.get(name, ()),
            is_config,
            self._piped or b"",
        )

    def _config(self, path: str, document: Document) -> Source:
        settings = self._settings.for_file(path)
        self._note_reference(path, document)
        target = self._targets.get(os.path.realpath(path)) if self._targets else None
        contexts = list(target.contexts) if target else [self._options(path)]
        self.used_options.update(dict.fromkeys(contexts))
        if self._launches:
            contexts = [replace(options, asks_for_fp16=self._launches.asks_for_fp16) for options in contexts]
        if self._launches and (frontends := self._launches.shown.get(self._launches.name(path))):
            if "lightning" in frontends and not target:  # "auto" leaves Lightning out
                contexts = [replace(self._options(path), frontend="lightning")]
            named = replace(document, name=self._launches.name(path))
            return Source(path, named, settings, contexts, self._launches)
        is_template = partial(self._is_template, path)
        return Source(path, document, settings, [replace(one, is_template=is_template) for one in contexts])

    def _is_template(self, path: str, placeholder: str) -> bool:
        """Return whether a config that a walk found, and no launch is given, is there to be filled in."""
        if path in self._named or path == STDIN or os.path.realpath(path) in self._targets:
            return False
        name, code = os.path.basename(path), self._options(path).own_code
        if "template" in name.lower() or (code and code.fills(name)):
            return True
        return bool(self._launches and any(map(self._launches.is_filled_by_a_script, (name, placeholder))))

    def _note_reference(self, path: str, document: Document) -> None:
        reference = referenced_config(document, self._options(path))
        if reference:
            new = _Target(os.fspath(reference.path), reference.name, [])
            target = self._targets.setdefault(os.path.realpath(reference.path), new)
            if reference.options not in target.contexts:
                target.contexts.append(reference.options)


def _read_stdin() -> bytes:
    if sys.stdin is None:
        raise UsageError("standard input is closed")
    return sys.stdin.buffer.read(MAX_BYTES + 1)
