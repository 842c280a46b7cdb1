"""What a rule is, and what it reports."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from ds_guard.config.document import KeyPath, Span
from ds_guard.lint.finding import Finding, Fix, Location, MoveKey, RemoveKey, SetValue, Severity, dotted
from ds_guard.lint.finding import Phase as Phase
from ds_guard.lint.options import LintOptions
from ds_guard.lint.review import Review
from ds_guard.lint.run import Run

Subject = Literal["text", "config", "accelerate", "launch", "script"]
Origin = Literal["config", "accelerate", "built"]
"""What a launch brings along: a config, an Accelerate file, or a config that its front end builds."""
Example = dict[str, Any] | str
"""A config, or its text. For a launch, the texts of its files by name, with the one to lint first."""

Reports = Iterable[Finding]
Check = Callable[[Run], Reports]
Merge = Callable[[list[Finding], Run], list[Finding]]
Revise = Callable[[Any, Finding], Finding | None]
"""Takes a `Job`, which linting a config alone does not import."""
_AnyCheck = TypeVar("_AnyCheck", bound=Callable[[Any], Reports])


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    """The worst that it reports."""
    summary: str
    explanation: str
    subject: Subject
    failing: Example
    passing: Example
    options: LintOptions = field(default_factory=LintOptions)
    """What the examples are linted with."""
    needs: str = ""
    """What running the examples takes, beyond one CPU rank."""
    reviews: Sequence[Review] = ()
    """What makes its errors and warnings in a config moot, in a project."""


RULES: dict[str, Rule] = {}
CHECKS: dict[Subject, list[tuple[str, Callable[[Any], Reports]]]] = defaultdict(list)
"""The functions that look at each subject, with the names of their rules."""
MERGES: list[Merge] = []
REVISIONS: dict[tuple[str, Origin], Revise] = {}
_PLAIN_OPTIONS = LintOptions(frontend="deepspeed")


def rule(
    severity: Severity,
    failing: Example,
    passing: Example,
    *,
    subject: Subject = "config",
    options: LintOptions = _PLAIN_OPTIONS,
    needs: str = "",
    reviews: Sequence[Review] = (),
) -> Callable[[_AnyCheck], _AnyCheck]:
    """Registers a check. Its name names the rule, and its docstring is the summary and the explanation."""

    def register(check: _AnyCheck) -> _AnyCheck:
        name = check.__name__.replace("_", "-")
        summary, *paragraphs = [" ".join(part.split()) for part in (check.__doc__ or "").split("\n\n")]
        explanation = "\n\n".join(paragraphs)
        shown = "launch" if subject == "script" else subject
        RULES[name] = Rule(
            name, severity, summary, explanation, shown, failing, passing, options, needs, reviews
        )
        CHECKS[subject].append((name, check))
        return check

    return register


def also_checks(name: str, subject: Subject) -> Callable[[_AnyCheck], _AnyCheck]:
    """Register a further check of an existing rule, for another subject."""

    def register(check: _AnyCheck) -> _AnyCheck:
        CHECKS[subject].append((RULES[name].name, check))
        return check

    return register


def merges(merge: Merge) -> Merge:
    """Register a function that folds a document's findings with one cause into one."""
    MERGES.append(merge)
    return merge


def revises(origin: Origin, *names: str) -> Callable[[Revise], Revise]:
    """Register what a launch changes about the findings of these rules. None drops a finding."""

    def register(revise: Revise) -> Revise:
        REVISIONS.update({(RULES[name].name, origin): revise for name in names})
        return revise

    return register


def _finding(
    severity: Severity,
    path: KeyPath | None,
    message: str,
    help: str,
    *,
    on_key: bool = False,
    span: Span | None = None,
    also: KeyPath | None = None,
    also_span: Span | None = None,
    **details: Any,
) -> Finding:
    """`also` is the other key of a conflict, and `also_span` an earlier spelling of the same key."""
    places = [Location(span=span, on_key=on_key)]
    if also_span:
        places.append(Location(span=also_span, label="first given here"))
    elif also:
        places.append(Location(path=also, label=f"{dotted(also)} is set here"))
    return Finding(severity, message, help, tuple(places), path=path, **details)


def error(phase: Phase, path: KeyPath | None, message: str, help: str, **details: Any) -> Finding:
    return _finding("error", path, message, help, phase=phase, **details)


def warning(path: KeyPath | None, message: str, help: str, **details: Any) -> Finding:
    return _finding("warning", path, message, help, **details)


def advice(path: KeyPath | None, message: str, help: str, **details: Any) -> Finding:
    return _finding("advice", path, message, help, **details)


def error_or_warning(phase: Phase | None, path: KeyPath, message: str, help: str, **details: Any) -> Finding:
    """An error if the run fails in `phase`. Otherwise a warning, whose fix changes a working run."""
    if not phase and details.get("fix"):
        details["fix"] = replace(details["fix"], safe=False)
    return _finding("error" if phase else "warning", path, message, help, phase=phase, **details)


def set_to(path: KeyPath, value: Any, *, safe: bool = True) -> Fix:
    return Fix((SetValue(path, value),), safe)


def move(path: KeyPath, to: KeyPath, *, safe: bool = True) -> Fix:
    return Fix((MoveKey(path, to),), safe)


def remove(path: KeyPath, *, safe: bool = True) -> Fix:
    return Fix((RemoveKey(path),), safe)
