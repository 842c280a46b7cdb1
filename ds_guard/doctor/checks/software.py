"""Checks what the job's Python has installed."""

from __future__ import annotations

from dataclasses import replace

from ds_guard.doctor.check import Findings, check, problem
from ds_guard.doctor.machine.libraries import minor_release
from ds_guard.doctor.situation import Situation
from ds_guard.knowledge.conflicts import find_conflicts
from ds_guard.knowledge.versions import TITLES, Versions, release_number
from ds_guard.lint.launch_api import lint_launch


@check("error")
def not_installed(situation: Situation) -> Findings:
    """The launcher is not on PATH, or the job's Python lacks a package that the job imports."""
    start, python = situation.start, situation.python
    if start.other_software or not situation.is_here:
        return
    if start.program and not situation.shell.which(start.program):
        message = f"{start.program} is not {'a program' if '/' in start.program else 'on PATH'}"
        yield problem(True, None, message, "activate the job's environment", "the job does not start")
    if python is None:
        return
    needed = {"torch", "deepspeed"}
    if situation.job.is_trainer:
        needed |= {"transformers", "accelerate"}
    if missing := sorted(needed - python.folders.keys()):
        message = f"{python.path} has no {' and no '.join(TITLES[name] for name in missing)}"
        help = f"activate the job's environment, or run `pip install {' '.join(missing)}`"
        yield problem(True, None, message, help, "the job fails as it starts")


@check("error")
def release_conflict(situation: Situation) -> Findings:
    """The installed releases do not work together, or with this job's settings."""
    versions = situation.python.versions if situation.python else {}
    releases = {name: Versions.exactly(text) for name, text in versions.items() if release_number(text)}
    if situation.job.has_config and "deepspeed" in releases:
        # The job's own release is the one with a schema, which for an older installation is a stand-in.
        options = replace(situation.job.options, deepspeed_version=None, requirements=tuple(releases.items()))
        start = situation.start
        inherited = {name: value for name, value in start.variables.items() if name not in start.unknown}
        found = lint_launch(situation.launch, replace(options, inherited=inherited))
        yield from (finding for finding in found if finding.rule in ("release-conflict", "upstream-bug"))
        return
    for match in find_conflicts(releases):
        if match.is_certain:
            fails = match.conflict.effect in ("crash", "hang")
            yield problem(fails, None, match.message, match.conflict.remedy, f"see {match.conflict.source}")


@check("error")
def prebuilt_op(situation: Situation) -> Findings:
    """An op was built with DeepSpeed for another release of torch or CUDA than is installed now."""
    deepspeed, torch = situation.deepspeed, situation.torch
    prebuilt = [op for op in situation.ops if op not in situation.jit_ops]
    if not (deepspeed and torch):
        return
    for op in prebuilt:
        pairs = [("torch", deepspeed.prebuilt_with("version"), torch.version)]
        if situation.accelerator == "cuda" and deepspeed.builds_with_cuda(op.name):
            pairs.append(("CUDA", deepspeed.prebuilt_with("cuda_version"), torch.cuda or ""))
        for what, then, now in pairs:
            if then and now and then != minor_release(now):
                message = f"{op.name} was pre-built for {what} {then}, and the job has {minor_release(now)}"
                help = "build it again: pip install --force-reinstall --no-deps --no-cache-dir deepspeed"
                yield problem(op.is_sure, op.given, message, help, "DeepSpeed refuses to load the op")
                return
