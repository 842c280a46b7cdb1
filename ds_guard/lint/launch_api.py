"""Hands the engine a launch: its flags, its config once "auto" is filled, and its Accelerate file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ds_guard.knowledge.launchers import TRAINER_ONLY_FLAGS
from ds_guard.launch.command import Script
from ds_guard.launch.launch import Launch
from ds_guard.launch.own_code import OwnCode, TrainerCode
from ds_guard.lint.api import check_options
from ds_guard.lint.attribution import Attribution
from ds_guard.lint.derived.precision import asks_for_fp16
from ds_guard.lint.engine import apply_rules, findings_in_view_of, place, shown
from ds_guard.lint.finding import Finding, dotted
from ds_guard.lint.job import Job
from ds_guard.lint.options import LintOptions
from ds_guard.lint.rule import REVISIONS, Origin
from ds_guard.lint.rules import launch as _launch_rules  # noqa: F401  (registers them)
from ds_guard.lint.run import Run

_TRAINER_CODE = TrainerCode()
_TRAINERS_ALONE = TRAINER_ONLY_FLAGS | {"per_device_train_batch_size"}


def job_of(launch: Launch, options: LintOptions) -> Job:
    if launch.frontend == "transformers" and not (launch.framework or launch.script) and options.own_code:
        launch = _in_view_of_the_project(launch, options.own_code)
    options = replace(
        options,
        frontend=options.frontend if launch.frontend == "auto" else launch.frontend,
        world_size=launch.world_size or options.world_size,
        launched_by_accelerate=_goes_through_accelerate(launch),
        asks_for_fp16=asks_for_fp16(launch),
        own_code=_own_code(launch, options),
    )
    return Job(launch, options, check_options(options))


def lint_launch(launch: Launch, options: LintOptions) -> list[Finding]:
    """Return the findings of one launch, in its own file, its config and its Accelerate file."""
    job, own_file = job_of(launch, options), launch.place.document
    findings = shown(apply_rules("launch", job), job.options, own_file)
    findings += _config_findings(job, findings)
    findings += shown(_accelerate_findings(job), job.options, own_file)
    return sorted(
        findings, key=lambda one: (one.file != own_file.name, one.file, one.line or 0, one.column or 0)
    )


def lint_script(script: Script, options: LintOptions) -> list[Finding]:
    """Return the findings in a script that belong to none of its launches."""
    return shown(apply_rules("script", script), options)


def _in_view_of_the_project(launch: Launch, project: OwnCode) -> Launch:
    """Revise a launch for which only the names of its flags speak of the Trainer."""
    if "transformers" not in project.frontends:
        has_own_flags = project.is_at_hand and _TRAINERS_ALONE.isdisjoint(launch.arguments.given)
        if project.frontends or has_own_flags:
            return replace(launch, frontend="auto")
    scripts = [path for path in launch.paths if path.role == "script"]
    if project.is_at_hand and any(script.is_missing or script.elsewhere for script in scripts):
        # It is one of the project's own, whose defaults may be any.
        return replace(launch, arguments=replace(launch.arguments, is_complete=False))
    return launch


def _own_code(launch: Launch, options: LintOptions) -> OwnCode | None:
    """Return the script's code or, if that hides how it starts DeepSpeed, the Trainer's or the project's."""
    if launch.script and launch.script.frontends:
        return launch.script.code
    if launch.frontend == "transformers":
        return _TRAINER_CODE
    return options.own_code if launch.frontend in ("auto", "deepspeed") else None


def _goes_through_accelerate(launch: Launch) -> bool:
    """A script that has a flag of its own for the config may hand it to anything."""
    is_trainers = launch.frontend == "transformers" or not (launch.script and launch.script.arguments.parser)
    flags = [
        given for name, given in launch.arguments.given.items() if name != "deepspeed" or not is_trainers
    ]
    has_own_flag = any(path.role == "config" and path.given in flags for path in launch.paths)
    return launch.launcher == "accelerate" and launch.frontend != "deepspeed" and not has_own_flag


def _revised(job: Job, run: Run, origin: Origin) -> Iterator[Finding]:
    """Yield a document's findings as they hold in this launch. The user did not write a built config."""
    for finding in findings_in_view_of(run, job.options):
        if revise := REVISIONS.get((finding.rule, origin)):
            yield from filter(None, [revise(job, finding)])
        elif origin != "built":
            yield finding


def _config_findings(job: Job, of_launch: list[Finding]) -> list[Finding]:
    launch = job.launch
    if launch.config is None and not job.is_inline:
        return []
    documents = (job.config, launch.place.document, launch.accelerate or job.config)
    explained = {
        (key, grade) for one in of_launch for key in one.explains for grade in (one.severity, "warning")
    }
    attribution, findings = Attribution(job), []
    for finding in _revised(job, job.run, "built" if job.is_inline or launch.preset else "config"):
        if not shown([finding], job.options, *documents):
            continue  # attributing it would cost more runs of the rules
        flags = attribution.flags_behind(finding)
        if finding.severity == "error" and attribution.rests_on_a_guess(finding):
            message = f"{finding.message}, unless the script changes the Trainer's defaults"
            finding = replace(finding, severity="warning", message=message)
        for placed in shown([attribution.place(finding, flags)], job.options):
            paths = (finding.path, *(other.path for other in finding.places))
            if not any(path and (dotted(path), placed.severity) in explained for path in paths):
                findings.append(placed)
    return findings


def _accelerate_findings(job: Job) -> Iterator[Finding]:
    document = job.launch.accelerate
    if document is None:
        return
    has_flag = "mixed_precision" in job.launch.launcher_flags.given
    run = Run(document, job.release, job.frontends, job.options.world_size)
    for finding in _revised(job, run, "accelerate"):
        if not (has_flag and finding.key == "mixed_precision"):
            yield place(finding, document)
