"""Registers the rules about launches, and builds their findings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from ds_guard.config.placeholders import has_placeholder
from ds_guard.config.values import show
from ds_guard.launch.command import Place
from ds_guard.launch.launch import Given
from ds_guard.launch.trainer_arguments import Value
from ds_guard.lint.finding import Finding, Location, Severity
from ds_guard.lint.job import Job
from ds_guard.lint.options import LintOptions
from ds_guard.lint.rule import rule

Files = dict[str, str]
Pointer = tuple[Given | None, str]
"""Another place of a conflict, with its label. One that is None is left out."""
LaunchReports = Iterable[Finding]
LaunchCheck = Callable[[Job], LaunchReports]


def launch_rule(
    severity: Severity, failing: Files, passing: Files, options: LintOptions | None = None
) -> Callable[[LaunchCheck], LaunchCheck]:
    """Register a check, as `rule` does. `passing` holds the files that differ from `failing`."""
    return rule(severity, failing, failing | passing, subject="launch", options=options or LintOptions())


def locations(*pointers: Pointer) -> tuple[Location, ...]:
    """Return the places that are written somewhere, each once."""
    found = {
        (given.place.document.name, given.place.span): Location(given.place.document, given.place.span, label)
        for given, label in pointers
        if given
    }
    return tuple(found.values())


def finding_at(
    severity: Severity,
    at: Given | Place,
    message: str,
    help: str,
    label: str,
    *also: Pointer,
    explains: tuple[str, ...] = (),
) -> Finding:
    path, place = ((at.name,), at.place) if isinstance(at, Given) else (None, at)
    others = locations(*((given, text) for given, text in also if given and given.place != place))
    places = (Location(place.document, place.span), *others)
    return Finding(severity, message, help, places, path=path, label=label, explains=explains)


error = partial(finding_at, "error")
warning = partial(finding_at, "warning")
advice = partial(finding_at, "advice")


def refusal(
    job: Job, causes: Iterable[Value], message: str, help: str, label: str, *also: Pointer
) -> Finding:
    """Return an error at the first of `causes` that is written, or a warning if the script may change one.

    It is advice if the script is not seen to give one to the Trainer at all.
    """
    values = list(causes)
    written = [value.given for value in values if value.given]
    first = written[0] if written else job.launch.place
    also += tuple((given, "together with this") for given in written[1:])
    if all(value.is_sure for value in values):
        return error(first, message, help, label, *also)
    message += ", unless the script changes these arguments"
    report = warning if all(_is_passed_on(job, value) for value in values if not value.is_sure) else advice
    return report(first, message, help, label, *also)


def _is_passed_on(job: Job, value: Value) -> bool:
    """Return False for a flag of the script's own parser that is not seen to reach the Trainer."""
    script = job.launch.script
    if script is None or not script.has_own_parser or value.given is None:
        return True
    return value.given.name.lstrip("-").replace("-", "_") in script.arguments.own_defaults


def is_placeholder(given: Given) -> bool:
    """Return whether a value is left for the user to fill in, as in `--learning_rate ...`."""
    return isinstance(given.value, str) and has_placeholder(given.value)


def spelled(job: Job, name: str) -> str:
    """An argument as this launch writes it, or would."""
    given = job.launch.arguments.given
    if name in given:
        return given[name].name
    is_recipe = any(not one.name.startswith("-") for one in given.values())
    return name if is_recipe else f"--{name}"


def stated(job: Job, name: str, value: Value) -> str:
    """As in `--save_steps (500 by default)`."""
    number = value.value
    shown = show(int(number) if isinstance(number, float) and number.is_integer() else number)
    return f"{value.given.name} ({shown})" if value.given else f"{spelled(job, name)} ({shown} by default)"
