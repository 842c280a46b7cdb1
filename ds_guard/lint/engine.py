"""Runs the rules, weighs their findings against the front ends, and places them in their files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ds_guard.config.document import Document, KeyPath, Span
from ds_guard.config.schema import known_releases, load_release
from ds_guard.knowledge.frontends import titles
from ds_guard.launch.accelerate_file import is_accelerate_file
from ds_guard.lint.finding import GRAVITY, Finding, Location, Severity
from ds_guard.lint.options import LintOptions
from ds_guard.lint.review import reviewed, stays_an_error
from ds_guard.lint.rule import CHECKS, MERGES, RULES, Subject
from ds_guard.lint.rules import catalog  # noqa: F401  (registers the rules)
from ds_guard.lint.run import Run
from ds_guard.lint.suppression import suppressed_rules

_CONSEQUENCES = {
    "config": "DeepSpeed refuses the config",
    "initialize": "deepspeed.initialize fails",
    "training": "the run crashes in training",
}


def apply_rules(subject: Subject, target: object) -> Iterator[Finding]:
    """Run every check of a subject on a `Run`, a `Job` or a `Script`, and name each finding's rule."""
    return (replace(finding, rule=name) for name, check in CHECKS[subject] for finding in check(target))


def shown(findings: Iterable[Finding], options: LintOptions, *documents: Document) -> list[Finding]:
    """Return the findings that the user asks for. An example has no error and no fix.

    A rule may be turned off by any file that its finding points into, and by `documents`.
    """
    kept = []
    for finding in findings:
        finding = replace(_at_most("warning", finding), fix=None) if options.is_example else finding
        is_default = finding.severity != "advice" or options.advice
        is_wanted = finding.rule in options.select if options.select else is_default
        if is_wanted and finding.rule not in options.ignore:
            files = (*documents, *(place.document for place in finding.places if place.document))
            if not any(finding.rule in suppressed_rules(file) for file in files):
                kept.append(finding)
    return kept


def lint_run(run: Run, options: LintOptions) -> list[Finding]:
    """Return the findings in one config or Accelerate file, in the order of their positions."""
    placed = (place(finding, run.document) for finding in findings_in_view_of(run, options))
    findings = shown(placed, options, run.document)
    return sorted(findings, key=lambda finding: (finding.line or 0, finding.column or 0))


def findings_in_view_of(run: Run, options: LintOptions) -> list[Finding]:
    """Return what `collect_reports` does, without what the project's launches and code make moot."""
    kept = (reviewed(one, run, options, RULES[one.rule].reviews) for one in _weighed(run, options))
    findings = _one_per_cause([finding for finding in kept if finding])
    return _as_in_the_oldest_release(findings, run) if options.pins_a_revision else findings


def _as_in_the_oldest_release(findings: list[Finding], run: Run) -> list[Finding]:
    """Lower each finding to its severity in the oldest known release, or to advice if that lacks it."""
    oldest = replace(load_release(known_releases()[0]), packages=run.release.packages)
    older = collect_reports(Run(run.document, oldest, run.frontends, run.world_size, run.caller, run.filled))
    there = {(one.rule, one.path): one.severity for one in older}
    return [_at_most(there.get((one.rule, one.path), "advice"), one) for one in findings]


def _at_most(severity: Severity, finding: Finding) -> Finding:
    return replace(finding, severity=severity) if GRAVITY[finding.severity] > GRAVITY[severity] else finding


def collect_reports(run: Run) -> list[Finding]:
    """Return what the rules say under the run's front ends, one finding a cause and not yet placed."""
    return _one_per_cause(_weighed(run, LintOptions()))


def _weighed(run: Run, options: LintOptions) -> list[Finding]:
    findings = _unweighed(run)
    causes = _failure_under_each(run, findings, options)
    return [_weigh(finding, run.frontends, causes) for finding in findings]


def _unweighed(run: Run) -> list[Finding]:
    findings = list(apply_rules("text", run))
    if isinstance(run.document.data, dict):
        is_accelerate = run.caller is None and is_accelerate_file(run.document)
        findings += apply_rules("accelerate" if is_accelerate else "config", run)
    findings = [finding for finding in findings if not finding.only.isdisjoint(run.frontends)]
    for merge in MERGES:
        findings = merge(findings, run)
    return findings


def _failure_under_each(run: Run, findings: list[Finding], options: LintOptions) -> dict[str, Finding]:
    """An error for each front end, if each has one but none is common to them all. Otherwise empty."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if not errors or any(finding.only >= run.frontends for finding in errors) or _is_autotuning_input(run):
        return {}
    causes = {}
    for name in sorted(run.frontends):
        own = [finding for finding in errors if name in finding.only]
        if not own:
            # An "auto" passes while any possible front end fills it, so this one is asked alone.
            alone = Run(run.document, run.release, frozenset({name}), run.world_size, run.caller)
            own = [finding for finding in _unweighed(alone) if finding.severity == "error"]
        own = [finding for finding in own if stays_an_error(finding, run, options)]
        if not own:
            return {}
        causes[name] = own[0]
    return causes


def _is_autotuning_input(run: Run) -> bool:
    """The autotuner rewrites such a config before any front end reads it."""
    block = run.data.get("autotuning")
    return isinstance(block, dict) and block.get("enabled") is not False


def _weigh(finding: Finding, frontends: frozenset[str], causes: dict[str, Finding]) -> Finding:
    """A fault that only some front ends hit names them. It is an error only if the others fail too."""
    if finding.only >= frontends:
        return finding
    message = f"under {titles(finding.only & frontends)}, {finding.message}"
    if causes and finding.severity == "error":
        other = min(frontends - finding.only)
        label = f"{titles(frozenset({other}))} fails too: {causes[other].message}"
        return replace(finding, message=message, label=label)
    return replace(
        finding,
        severity="warning" if finding.severity == "error" else finding.severity,
        phase=None,
        message=message,
        label=finding.label or ("the run fails there" if finding.phase else ""),
    )


def _one_per_cause(findings: list[Finding]) -> list[Finding]:
    failing = {finding.path for finding in findings if finding.severity == "error" and finding.path}
    unique: dict[object, Finding] = {}
    for finding in findings:
        if finding.severity == "error" or finding.path not in failing or finding.span:
            unique.setdefault((finding.rule, finding.path, finding.span), finding)
    return list(unique.values())


def place(finding: Finding, document: Document) -> Finding:
    """Look the finding's keys up in the document. A second key that is not written there is left out."""
    first, *others = finding.places
    span = first.span
    if span is None and finding.path is not None:
        span = _span_of(document, finding.path, first.on_key)
    # A dict has no text to show, and may hold what cannot be pickled with a ConfigError.
    places = [replace(first, document=document, span=span) if span else Location.of_file(document.name)]
    for other in others:
        if other.document:
            places.append(other)
        elif other.span:
            places.append(replace(other, document=document))
        elif other.path and other.path in document.entries:
            places.append(replace(other, document=document, span=document.entries[other.path].value))
    label = finding.label or (_CONSEQUENCES[finding.phase] if finding.phase else "")
    return replace(finding, places=tuple(places), label=label)


def _span_of(document: Document, path: KeyPath, on_key: bool) -> Span | None:
    """Where a key or its value stands. For an absent key, the block that lacks it."""
    for length in range(len(path), -1, -1):
        if entry := document.entries.get(path[:length]):
            is_block = document.text.find("\n", *entry.value) >= 0
            if entry.key and (on_key or is_block or length < len(path)):
                return entry.key
            return entry.value if length else Span(entry.value.start, entry.value.start + 1)
    return None
