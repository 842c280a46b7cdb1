"""Launches that do not work with the releases that the project pins."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ds_guard.config.document import BOM
from ds_guard.config.values import UNKNOWN, as_int
from ds_guard.knowledge import trainer_flags
from ds_guard.knowledge.conflicts import CONSEQUENCES, Conflict, Match, find_conflicts
from ds_guard.knowledge.versions import Versions, show_number
from ds_guard.launch.launch import Given, TrainingScript
from ds_guard.launch.trainer_arguments import Value, as_text
from ds_guard.lint.derived import tuning
from ds_guard.lint.derived.triggers import CONFIG_TRIGGERS, config_triggers, is_about_config, releases_of
from ds_guard.lint.finding import Finding, Severity
from ds_guard.lint.job import Job, key_in
from ds_guard.lint.rule import RULES
from ds_guard.lint.rules.launch.examples import trainer_config, trainer_script
from ds_guard.lint.rules.launch.report import LaunchReports, finding_at, launch_rule, spelled

_LORA_FLAGS = ("use_peft", "use_lora", "lora_enable", "finetuning_type", "tuner_type", "train_type", "lora_r")
_STOCK_SCRIPT = """\
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
Trainer(model, args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 16).train()
"""


@launch_rule(
    "error",
    trainer_script() | trainer_config() | {"requirements.txt": "deepspeed==0.14.0\ntorch>=2.4\n"},
    {"requirements.txt": "deepspeed==0.14.4\ntorch>=2.4\n"},
)
def release_conflict(job: Job) -> LaunchReports:
    """The pinned releases do not work together, or not with this launch's settings.

    The conflicts are listed in the page on releases. One is reported only if every release that the
    requirements allow has it. It is an error if the run is sure to crash, and advice if it needs a setting
    that the launch does not show.
    """
    if not job.uses_deepspeed and job.launch.launcher != "deepspeed":
        return
    names = {match.conflict.name for match in _matches(job, None) if _is_left_to_this_rule(match.conflict)}
    if not names:
        return
    triggers = _triggers(job)
    for match in _matches(job, {name: trigger.value for name, trigger in triggers.items()}):
        conflict = match.conflict
        if conflict.name in names and not (_may_be_lifted(job, conflict) or _script_avoids(job, conflict)):
            yield _conflict_finding(job, match, [triggers[name] for name in match.conflict.when])


def _matches(job: Job, settings: dict[str, Any] | None) -> list[Match]:
    """DeepSpeed's own faults are those of the checked release.

    A conflict with another package needs the pins, since pip picks a DeepSpeed that fits that package.
    """
    own = find_conflicts({"deepspeed": releases_of(job.run)["deepspeed"]}, settings)
    pinned = find_conflicts(job.release.packages, settings)
    return own + [match for match in pinned if match.releases.keys() != {"deepspeed"}]


def _is_left_to_this_rule(conflict: Conflict) -> bool:
    """The config's own rule has DeepSpeed's silent faults, and a conflict may have a rule of its name."""
    return not is_about_config(conflict) and conflict.name not in RULES


def _may_be_lifted(job: Job, conflict: Conflict) -> bool:
    """Return whether the job turns on the switch that lifts the conflict, or gives it an unknown value."""
    given = job.variable(conflict.lifted_by)
    value = given.value if given else job.options.inherited.get(conflict.lifted_by, "")
    return value is UNKNOWN or value.lower() in ("1", "y", "yes", "true")


def _script_avoids(job: Job, conflict: Conflict) -> bool:
    script = job.launch.script
    return bool(conflict.uses and script and script.frontends and not script.code.uses(conflict.uses))


def _conflict_finding(job: Job, match: Match, causes: list[Value]) -> Finding:
    conflict = match.conflict
    is_pinned = all(affected.covers(job.pinned(name)) for name, affected in conflict.releases.items())
    is_sure = match.is_certain and is_pinned and all(cause.is_sure for cause in causes)
    severity: Severity = "error" if is_sure and conflict.effect == "crash" else "warning"
    # Before 4.35 the Trainer has no argument that chooses the kind of checkpointing.
    has_no_remedy = "reentrant" in conflict.when and job.pins_before("transformers", "4.35")
    if match.open_settings or conflict.is_rare or (has_no_remedy and conflict.effect == "memory"):
        severity = "advice"
    written = [cause.given for cause in causes if cause.given]
    also = [(given, "together with this") for given in written[1:]]
    at = written[0] if written else job.launch.place
    finding = finding_at(severity, at, match.message, conflict.remedy, CONSEQUENCES[conflict.effect], *also)
    return replace(finding, cause=match.message)


def _triggers(job: Job) -> dict[str, Value]:
    """Return each setting that the table may ask about, with the place that decides it."""
    launch = job.launch
    values: dict[str, Any] = config_triggers(job.run) if job.has_config else {}
    triggers = {
        name: Value(values.get(name, UNKNOWN), job.key(key) if key else None)
        for name, key in CONFIG_TRIGGERS.items()
    }
    resume = job.argument("resume_from_checkpoint", str, "")
    resumes = resume.given is not None and str(resume.value).lower() not in ("", "false", "none")
    model_type = key_in(launch.model, "model_type")
    return triggers | {
        "ranks": Value(job.world_size.value),
        "frontend": Value(next(iter(job.frontends)) if len(job.frontends) == 1 else UNKNOWN),
        "trl": Value(job.trainer.uses_trl),
        "lora": Value(tuning.uses_lora(job), tuning.first(job, _LORA_FLAGS, str).given, is_sure=False),
        "gradient_checkpointing": tuning.gradient_checkpointing(job),
        "reentrant": _is_reentrant(job),
        "model_type": Value(model_type.value if model_type else _named_model_type(job)),
        "resumes": Value(resumes, resume.given, is_sure=False),
        "main_process_port": job.accelerate_option("main_process_port", as_int, 29500),
    }


def _named_model_type(job: Job) -> Any:
    """Gemma 4 is the one model that the table names, and the hub has it under that name."""
    name = tuning.first(job, ("model_name_or_path", "model", "base_model"), as_text).value
    return "gemma4" if name and name.lower().startswith("google/gemma-4-") else UNKNOWN


def _is_reentrant(job: Job) -> Value:
    given = job.launch.arguments.given
    if keywords := given.get("gradient_checkpointing_kwargs") or given.get(
        "gradient_checkpointing_kwargs.use_reentrant"
    ):
        words = re.findall(r"true|false", str(keywords.value).lower())
        return Value(words[0] == "true" if len(words) == 1 else UNKNOWN, keywords)
    script = job.launch.script
    if job.launch.framework not in (None, "trl") or (script and "use_reentrant" in script.document.text):
        return Value()
    if job.release.packages.get("transformers") == Versions():
        return Value()  # a commit or a build of any age
    if not job.pins_before("transformers", "5"):
        return Value(False, is_sure=False)  # as in the release that a fresh installation gets
    return Value(UNKNOWN if job.trainer.uses_trl else True, is_sure=False)


@launch_rule(
    "error",
    trainer_script("--evaluation_strategy no")
    | trainer_config()
    | {"requirements.txt": "transformers==5.27.1\n", "train.py": _STOCK_SCRIPT},
    trainer_script("--eval_strategy no"),
)
def removed_trainer_flag(job: Job) -> LaunchReports:
    """A flag of the Trainer that the pinned Transformers has removed, or does not have yet.

    It is an error if every release that the requirements allow lacks the flag, and the script's parser takes
    only Transformers' own arguments and classes that stand in the script. It is a warning if a class from
    another module may declare the flag, and advice if only some of the allowed releases have removed it.
    Nothing is reported for a script that accepts unknown flags.
    """
    pinned = job.pinned("transformers")
    for name, given in job.launch.arguments.given.items() if job.is_trainer else ():
        for gap in trainer_flags.gaps(name):
            is_refused = gap.releases.covers(pinned)
            if is_refused or (gap.was_removed and gap.releases.overlaps(pinned)):
                yield from _flag_finding(job, name, given, gap, is_refused)


def _flag_finding(
    job: Job, name: str, given: Given, gap: trainer_flags.Gap, is_refused: bool
) -> Iterator[Finding]:
    script = job.launch.script
    source = script.document.text if script else ""
    declares_it = re.search(
        rf"""\b{name}\s*:|["']--{name}|return_remaining_strings|parse_known_args""", source
    )
    if declares_it or (script and _takes_any_flag_or(name, script)):
        return
    if script and given.place is job.launch.place and name not in script.arguments.keywords:
        return  # the launch does not give it, and an attribute of any name can be set
    if any(path.role == "script" and path.is_missing for path in job.launch.paths):
        return  # missing-path reports it
    if job.launch.framework in ("swift", "axolotl") or not job.trainer.takes_flags_as_they_are:
        return
    edge = show_number(gap.releases.first if gap.was_removed else gap.releases.end)
    message = f"{given.name} was {'removed' if gap.was_removed else 'added'} in Transformers {edge}"
    help = f"delete it, or pin transformers{'<' if gap.was_removed else '>='}{edge}"
    if gap.was_removed and name in trainer_flags.REPLACEMENTS:
        help = help.replace("delete it", f"use {spelled(job, trainer_flags.REPLACEMENTS[name])}")
    if not is_refused:
        yield finding_at("advice", given, message, help, "the script exits under a later release")
        return
    message += f", and the project pins {job.pinned('transformers')}"
    if _parses_only_visible_classes(source):
        yield finding_at("error", given, message, help, "the script exits on its arguments")
    else:
        label = "the script exits, unless it declares this itself"
        yield replace(finding_at("warning", given, message, help, label), cause=message)


def _takes_any_flag_or(name: str, script: TrainingScript) -> bool:
    """Return whether code that the script uses declares this argument, or accepts unknown flags."""
    code = script.code
    return (
        code.gives_keyword("return_remaining_strings") or code.uses("parse_known_args") or code.declares(name)
    )


def _parses_only_visible_classes(source: str) -> bool:
    """Return whether the command line goes to one HfArgumentParser, all of whose fields can be seen."""
    try:
        nodes = list(ast.walk(ast.parse(source.removeprefix(BOM))))
    except (SyntaxError, ValueError, RecursionError):
        return False
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    parsers = [call for call in calls if ast.unparse(call.func).endswith("HfArgumentParser") and call.args]
    if len(parsers) != 1 or "parse_args_into_dataclasses()" not in source or "allow_extra_keys" in source:
        return False
    classes = {node.name: node.bases for node in nodes if isinstance(node, ast.ClassDef)}
    stock = {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "transformers"
        for alias in node.names
    }

    def is_visible(node: ast.expr, seen: frozenset[str] = frozenset()) -> bool:
        if isinstance(node, ast.Tuple | ast.List):
            return all(is_visible(member) for member in node.elts)
        name = ast.unparse(node)
        if name in classes and name not in seen:
            return all(is_visible(base, seen | {name}) for base in classes[name])
        return name in stock or name.startswith("transformers.")

    return is_visible(parsers[0].args[0])
