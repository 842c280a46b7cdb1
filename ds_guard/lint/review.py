"""Drops or lowers the findings in a config that the project around it makes moot, whatever their rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from ds_guard.config.document import KeyPath
from ds_guard.config.raw_values import BATCH_KEYS
from ds_guard.config.values import ABSENT
from ds_guard.knowledge.frontends import AUTO, PLAIN
from ds_guard.lint.finding import Finding, Severity
from ds_guard.lint.options import LintOptions
from ds_guard.lint.run import Run

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode

Review = Callable[[LintOptions, Finding, Run], Finding | None]
"""Returns an error or a warning as it holds in the project, or None."""
CodeTest = Callable[["OwnCode", Finding, Run], bool]

_BATCH_PATHS: list[KeyPath] = [(key,) for key in BATCH_KEYS]
_REPLACED_BY: dict[object, str] = {"optimizer": "optimizer", "scheduler": "lr_scheduler"}


def reviewed(finding: Finding, run: Run, options: LintOptions, of_rule: Iterable[Review]) -> Finding | None:
    """Return the finding as it holds in this project, or None. `of_rule` holds its own rule's reviews."""
    reviews = (
        _is_for_another_frontend,
        _needs_an_unseen_frontend,
        _code_deletes_the_key,
        *of_rule,
        _if_the_code_sets_it,
    )
    return apply_reviews(reviews, options, finding, run)


def stays_an_error(finding: Finding, run: Run, options: LintOptions) -> bool:
    """Return whether the project's code uses some front end, and leaves the fault as it is written."""
    code = options.own_code
    if code and code.is_at_hand and not code.frontends:
        return False
    kept = apply_reviews((_code_deletes_the_key, _if_the_code_sets_it), options, finding, run)
    return kept is not None and kept.severity == "error"


def apply_reviews(
    reviews: Iterable[Review], options: LintOptions, finding: Finding, run: Run
) -> Finding | None:
    """Apply each in turn, until the finding is advice or dropped."""
    for review in reviews:
        if finding.severity == "advice":
            break
        if (kept := review(options, finding, run)) is None:
            return None
        finding = kept
    return finding


def drops(test: CodeTest) -> Review:
    """Make a review that drops a finding if the project's code passes the test."""

    def review(options: LintOptions, finding: Finding, run: Run) -> Finding | None:
        return None if options.own_code and test(options.own_code, finding, run) else finding

    return review


def lowers(test: CodeTest) -> Review:
    """Make a review that turns a warning into advice, if the code is at hand and passes the test."""

    def review(options: LintOptions, finding: Finding, run: Run) -> Finding:
        code = options.own_code
        is_moot = finding.severity == "warning" and code and code.is_at_hand and test(code, finding, run)
        return replace(finding, severity="advice") if is_moot else finding

    return review


def frontends_in(code: OwnCode, run: Run) -> frozenset[str]:
    """Return those that the run allows and the code uses. Lightning counts where nothing is known."""
    if len(run.frontends) == 1:
        return run.frontends
    return (code.frontends if run.frontends == AUTO else run.frontends & code.frontends) or run.frontends


@drops
def _is_for_another_frontend(code: OwnCode, finding: Finding, run: Run) -> bool:
    return not finding.only >= run.frontends and finding.only.isdisjoint(frontends_in(code, run))


@lowers
def _needs_an_unseen_frontend(code: OwnCode, finding: Finding, run: Run) -> bool:
    """The code uses no front end at all, and the config has no "auto" that speaks for one."""
    return not (code.frontends or run.is_for_hugging_face or finding.only >= run.frontends)


@drops
def _code_deletes_the_key(code: OwnCode, finding: Finding, run: Run) -> bool:
    return bool(finding.path and finding.places[0].on_key and code.removes(finding.path))


def _if_the_code_sets_it(options: LintOptions, finding: Finding, run: Run) -> Finding:
    code = options.own_code
    if code is None:
        return finding
    if any(code.changes(path) for path in _values_at_fault(finding)):
        # Only a launch shows that this code gets this file. A value that is left open shows it too.
        is_left_open = finding.path is not None and run.written(finding.path) in (ABSENT, "auto", None)
        is_moot = code.is_launched or is_left_open or finding.severity == "warning"
        return _lowered(finding, "advice" if is_moot else "warning", "the project's code sets it")
    blocks = [path[0] for path in (finding.path, *(place.path for place in finding.places)) if path]
    # Without a launch, a config is for the code that calls `deepspeed.initialize` unless it counts on "auto".
    is_for_initialize = code.is_launched or code.frontends == PLAIN or not run.is_for_hugging_face
    is_built = finding.phase != "config"
    for parameter in [_REPLACED_BY[block] for block in blocks if is_built and block in _REPLACED_BY]:
        unless = f"the script passes its own {parameter}"
        if code.passes(parameter) and (is_for_initialize or finding.severity == "error"):
            return _lowered(finding, "advice" if is_for_initialize else "warning", unless)
        if is_for_initialize and code.passes("**"):
            return _lowered(finding, "warning" if finding.severity == "error" else "advice", unless)
    return finding


def _lowered(finding: Finding, severity: Severity, unless: str) -> Finding:
    """The run may work as it is, so a fix is no longer safe."""
    fix = replace(finding.fix, safe=False) if finding.fix else None
    return replace(finding, severity=severity, message=f"{finding.message}, unless {unless}", fix=fix)


def _values_at_fault(finding: Finding) -> list[KeyPath]:
    """A key that is wrong by its name stays wrong under any value."""
    if not finding.path:
        return []
    own = [] if finding.places[0].on_key else [finding.path]
    paths = own + [place.path for place in finding.places if place.path]
    return paths + _BATCH_PATHS if finding.path in _BATCH_PATHS else paths
