"""Lint a config from Python."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ds_guard.config.document import Document
from ds_guard.config.schema import (
    Release,
    installed_version,
    is_newer_than_known,
    known_releases,
    load_release,
    parse_version,
)
from ds_guard.errors import UsageError
from ds_guard.knowledge.frontends import FRONTENDS
from ds_guard.knowledge.versions import Versions, show_number
from ds_guard.launch import accelerate_file as accelerate
from ds_guard.lint.engine import lint_run
from ds_guard.lint.finding import Finding
from ds_guard.lint.options import LintOptions, possible_frontends
from ds_guard.lint.rule import RULES, Rule
from ds_guard.lint.rules.catalog import every_rule, is_rule
from ds_guard.lint.run import Run
from ds_guard.lint.spelling import nearest

__all__ = [
    "LintOptions",
    "Reference",
    "all_rules",
    "check_options",
    "checked_release",
    "lint_document",
    "referenced_config",
    "release_note",
    "target_release",
]


class Reference(NamedTuple):
    """The DeepSpeed config that an Accelerate file names, and how to lint it."""

    path: Path
    name: str
    options: LintOptions


def lint_document(document: Document, options: LintOptions) -> list[Finding]:
    """The findings in this one document, in the order of their positions."""
    run = Run(document, check_options(options), possible_frontends(options), options.world_size)
    return lint_run(run, options)


def referenced_config(document: Document, options: LintOptions) -> Reference | None:
    path = accelerate.find_deepspeed_file(document)
    if path is None:
        return None
    world_size = accelerate.world_size_for_config(document, options.world_size)
    return Reference(path, str(path), replace(options, world_size=world_size, launched_by_accelerate=True))


@lru_cache(maxsize=64)
def check_options(options: LintOptions) -> Release:
    """Raises UsageError for options that make no sense, and returns the release to lint for."""
    size = options.world_size
    if size is not None and (not isinstance(size, int) or isinstance(size, bool) or size < 1):
        raise UsageError(f"the world size must be a whole number of at least 1, not {size!r}")
    if options.frontend not in FRONTENDS:
        raise UsageError(f"unknown front end {options.frontend!r}: choose from {', '.join(FRONTENDS)}")
    for name in (*options.select, *options.ignore):
        find_rule(name)
    packages = dict(options.requirements)
    if options.deepspeed_version is None:
        version = _allowed_release(packages.get("deepspeed", Versions()))
    else:
        version = str(options.deepspeed_version)
        packages["deepspeed"] = Versions.exactly(load_release(version).name)
    _learn_if_installed(version)
    release = release_for(version)
    return replace(release, packages=packages) if packages else release


def _allowed_release(allowed: Versions) -> str:
    """Return the installed release if the pins allow it, or else the newest that they allow."""
    for version in (installed_version(), *reversed(known_releases())):
        if version and allowed.covers(Versions.exactly(version)):
            return version
    return show_number(allowed.first)


def _learn_if_installed(version: str) -> str | None:
    """Read a release that is newer than the data from its installation. Return why that failed, or None."""
    installed = installed_version()
    if not (
        installed and is_newer_than_known(installed) and parse_version(installed) == parse_version(version)
    ):
        return None
    from ds_guard.config.learning import learn_installed_release

    return learn_installed_release()


def release_for(installed: str) -> Release:
    """An installation older than the data is linted as the oldest known release."""
    oldest = known_releases()[0]
    return load_release(oldest if parse_version(installed) < parse_version(oldest) else installed)


def target_release(options: LintOptions) -> str:
    return check_options(options).name


def checked_release(options: LintOptions) -> str:
    """Name the release for a summary. One whose keys are not known is named with its stand-in."""
    release = check_options(options)
    return f"{release.name}, checked as {release.data_from}" if release.is_newer_than_data else release.name


def release_note(options: LintOptions) -> str | None:
    """Return what to tell the user, once, if the project's pin chose the release or the data lacks it."""
    release, oldest = check_options(options), known_releases()[0]
    if release.is_newer_than_data:
        failure = _learn_if_installed(release.name)
        reason = f", and its installation could not be read ({failure})" if failure else ""
        return (
            f"DeepSpeed {release.name} is newer than ds_guard's data{reason}: "
            f"checking as {release.data_from}, with unknown keys as warnings unless they are typos"
        )
    if options.deepspeed_version:
        return None
    if options.pins_a_revision:
        return f"the project pins a revision of DeepSpeed: checking it for both {oldest} and {release.name}"
    pinned, installed = release.packages.get("deepspeed", Versions()), installed_version()
    if not pinned.covers(Versions.exactly(installed or known_releases()[-1])):
        older = ", which is older than ds_guard's data" * (pinned.end <= Versions.exactly(oldest).first)
        return f"the project pins DeepSpeed {pinned}{older}: checking it for {release.name}"
    if installed and parse_version(installed) < parse_version(oldest):
        return f"DeepSpeed {installed} is older than ds_guard's data: checking as {oldest}"
    return None


def all_rules() -> Mapping[str, Rule]:
    return every_rule()


def find_rule(name: str) -> Rule:
    if not is_rule(name):
        close = nearest(str(name), RULES)
        hint = f"did you mean {close[0]}?" if close else "`ds-guard rule` lists them"
        raise UsageError(f"unknown rule {name!r}: {hint}")
    return RULES[name]
