"""Files and directories that a launch names."""

from __future__ import annotations

import os
from dataclasses import replace

from ds_guard.config.values import show_path
from ds_guard.launch.launch import NamedPath
from ds_guard.lint.derived.purpose import is_named_for_inference
from ds_guard.lint.finding import Finding
from ds_guard.lint.job import Job
from ds_guard.lint.rules.launch.examples import trainer_config, trainer_script
from ds_guard.lint.rules.launch.report import (
    LaunchReports,
    advice,
    error,
    is_placeholder,
    launch_rule,
    locations,
    warning,
)

_WHAT = {"config": "DeepSpeed config", "accelerate": "Accelerate file", "script": "training script"}
_COMMITTED = ("config", "accelerate", "recipe", "script")
_CLONES = frozenset(
    {"llama-factory", "llamafactory", "axolotl", "ms-swift", "megatron-deepspeed", "megatron-lm"}
)
_FRAMEWORK_FOLDERS = {"llamafactory": "examples/deepspeed", "axolotl": "deepspeed_configs"}


def _is_committed(job: Job, named: NamedPath) -> bool:
    folder = os.path.dirname(os.path.normpath(str(named.given.value)))
    is_bundled = folder == _FRAMEWORK_FOLDERS.get(job.launch.framework or "")
    return named.role in _COMMITTED and not is_bundled and _CLONES.isdisjoint(folder.lower().split("/"))


@launch_rule(
    "error",
    {"launch.sh": trainer_script()["launch.sh"].replace("ds.json", "sd.json")} | trainer_config(),
    trainer_script(),
)
def missing_path(job: Job) -> LaunchReports:
    """A config, recipe, script, model, dataset, checkpoint or hostfile is not in the project.

    It is an error for a DeepSpeed config when a file with a near name shows a typo. Otherwise it is a
    warning, since the file may be fetched or written before the launch. Data, models and hostfiles are seldom
    committed, so without a near name they are advice, as is a config that comes with LLaMA-Factory or
    axolotl, any file in a clone of such a framework, and a path in settings whose reader is not known. Names
    on a hub, placeholders, and paths on another machine, in a container or in a submodule that is not checked
    out are not reported.

    Where the script is missing too, the launch gets one finding. That is advice if the project has the
    script's path under another directory, or lacks its first folder: the launch may start elsewhere.
    """
    missing = [named for named in job.launch.paths if named.is_missing and not is_placeholder(named.given)]
    script = next((named for named in missing if named.role == "script" and not named.near), None)
    with_script = [named for named in missing if script and not named.near and _is_committed(job, named)]
    for named in missing:
        if named is script:
            others = locations(*((one.given, "nor this") for one in with_script if one is not script))
            finding = _not_found(job, named)
            yield replace(finding, places=(*finding.places, *others))
        elif named not in with_script:
            yield _not_found(job, named)


def _may_start_elsewhere(job: Job, named: NamedPath) -> bool:
    """Return whether the path is right from another directory of the project, or is into another project."""
    path = os.path.normpath(str(named.given.value))
    is_right_there = named.elsewhere is not None and named.elsewhere.endswith(f"/{path}")
    if named.role == "script":
        return is_right_there or named.lacks_folder
    # Nothing shows where a launch starts if its program is not known to be here.
    return named.lacks_folder and not (job.launch.script or job.launch.framework or job.launch.recipe)


def _may_be_output(job: Job, named: NamedPath) -> bool:
    """An evaluation is often given the config that an earlier training wrote."""
    return (
        named.role == "config"
        and not named.elsewhere
        and is_named_for_inference(job.launch.place.document.name)
    )


def _may_be_unread(job: Job, named: NamedPath) -> bool:
    """Return whether the path stands in a file of settings that no command or framework is known to read."""
    return job.launch.command is None and job.launch.framework is None


def _not_found(job: Job, named: NamedPath) -> Finding:
    message = f"cannot find the {_WHAT.get(named.role, named.role)} {show_path(named.given.value)}"
    help = "correct the path, or create it before the launch"
    if named.near:
        help = f"did you mean {show_path(named.near)}?"
    elif named.elsewhere:
        help = f"from its root, the project has {show_path(named.elsewhere)}"
    if named.role == "config" and named.near:
        return error(named.given, message, help, "the run fails at its start")
    doubts = (_may_start_elsewhere, _may_be_output, _may_be_unread)
    is_likely = named.near or (_is_committed(job, named) and not any(doubt(job, named) for doubt in doubts))
    report = warning if is_likely else advice
    if named.role == "hostfile":
        label = "without it, DeepSpeed uses this node alone"
    else:
        label = "the launch fails unless it is there by then"
    # A bare name means another file in each directory.
    path = os.path.normpath(str(named.given.value))
    folder = os.path.dirname(path) or os.path.dirname(job.launch.place.document.name)
    return replace(report(named.given, message, help, label), cause=(folder, path))
