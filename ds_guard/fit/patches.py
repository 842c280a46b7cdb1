"""Writes a choice into the job's files, wherever each setting is decided, and lints the result."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ds_guard.config.values import ABSENT
from ds_guard.errors import UsageError
from ds_guard.fit import editing
from ds_guard.fit.choices import Choice
from ds_guard.fit.frameworks.reading import fused_loss_settings
from ds_guard.fit.question import Flags, ask
from ds_guard.fit.source import Reading, Source
from ds_guard.fit.workload import Workload
from ds_guard.knowledge.launchers import SWIFT_PRESETS, TRL_PRESETS
from ds_guard.launch.launch import Given
from ds_guard.lint.derived import tuning
from ds_guard.lint.filling import MICRO, STEPS
from ds_guard.lint.fixes.writing import unified_diff
from ds_guard.lint.job import Job
from ds_guard.lint.job_inputs import ACCELERATE_OPTIONS
from ds_guard.lint.run import is_auto

_ZERO = "zero_optimization"
_GATHERS = f"{_ZERO}.stage3_gather_16bit_weights_on_model_save"
_CHECKPOINTING, _ATTENTION = "gradient_checkpointing", "attn_implementation"
_ARGUMENTS = {MICRO: "per_device_train_batch_size", STEPS: STEPS}
_FLAGS = {
    MICRO: "micro_batch",
    STEPS: "accumulation",
    _CHECKPOINTING: _CHECKPOINTING,
    _ATTENTION: "attention",
}
# Each edit moves what follows it, so it is given the job as the edits before it have left it.
_Edit = Callable[[Job], editing.Edited]


class Patch(NamedTuple):
    diff: str
    by_hand: list[str]
    """Settings that stand in none of the job's files, or cannot be edited there."""
    workload: Workload
    """The job afterwards. A framework may load the model in another way at another stage."""


def patch_by_hand(choice: Choice, workload: Workload) -> Patch | None:
    """For a job whose files are not known, and so neither is the setting that fuses its loss."""
    if choice.keeps_logits != Choice.of(workload).keeps_logits:
        return None
    settings = [f"{name} = {json.dumps(value)}" for name, value in _new_values(choice, workload).items()]
    return Patch("", settings, choice.applied_to(workload))


def _new_values(choice: Choice, workload: Workload) -> dict[str, Any]:
    """What a choice sets, by the config's dotted key or the Trainer's argument."""
    now = Choice.of(workload)
    settings = {".".join((_ZERO, *path)): value for path, value in choice.zero_changes(now).items()}
    if choice.stage == 3 and now.stage < 3:
        settings[_GATHERS] = True
    if choice.micro_batch != now.micro_batch:
        settings |= {MICRO: choice.micro_batch, STEPS: choice.applied_to(workload).accumulation}
    if choice.checkpointing != now.checkpointing:
        settings[_CHECKPOINTING] = True
    if choice.is_eager != now.is_eager:
        settings[_ATTENTION] = "sdpa"
    return settings


class Patcher:
    def __init__(self, source: Source, reading: Reading, flags: Flags, workload: Workload) -> None:
        self._source, self._reading, self._flags, self._workload = source, reading, flags, workload
        self._problems = _problems(reading)

    def patch_for(self, choice: Choice) -> Patch | None:
        """None if the linter would find something new in the edited files, or the job has no such setting."""
        if not self._can_take(choice):
            return None
        settings = self._settings(choice)
        fuses_loss = choice.keeps_logits != Choice.of(self._workload).keeps_logits
        if fuses_loss:
            if not (fusing := fused_loss_settings(self._reading.job)):
                return None
            settings |= fusing
        try:
            reading, before, after, left = self._edited(settings)
            # A flag of this command stays where its setting was not written into the files.
            flags: dict[str, Any] = {
                _FLAGS[name]: settings[name] if name in left else None for name in settings.keys() & _FLAGS
            }
            result = ask(reading, replace(self._flags, **flags)).workload
            made = Choice.of(result)
            if self._reading.job.is_inline and made.offloads and made.pins != choice.pins:
                return None  # DeepSpeed's default decides
            if _swift_preset(self._reading.job, choice):  # it brings its own buckets
                made = made._replace(has_large_buckets=choice.has_large_buckets)
            is_right = (
                made == choice and result.accumulation == choice.applied_to(self._workload).accumulation
            )
        except UsageError:
            is_right = False
        if not is_right:
            by_hand = [self._in_words(name, value) for name, value in settings.items()]
            return None if fuses_loss else Patch("", by_hand, choice.applied_to(self._workload))
        if _problems(reading) - self._problems:
            return None
        lines = (line for name, text in after.items() for line in unified_diff(name, before[name], text))
        return Patch("".join(lines), [self._in_words(name, settings[name]) for name in left], result)

    def _can_take(self, choice: Choice) -> bool:
        """Accelerate's own options and a framework's built-in configs have only some of DeepSpeed's keys."""
        job, now = self._reading.job, Choice.of(self._workload)
        has_same_buckets = choice.has_large_buckets == now.has_large_buckets
        if name := _swift_preset(job, choice):
            offloads_all = choice.offloads_parameters == (name == "zero3_offload")
            return (
                name in SWIFT_PRESETS and has_same_buckets and offloads_all and choice.pins == choice.offloads
            )
        if _uses_trl_preset(job):
            return has_same_buckets and choice.pins == choice.offloads
        return has_same_buckets or not job.is_inline

    def _in_words(self, name: str, value: Any) -> str:
        is_argument = name in _ARGUMENTS and is_auto(self._reading.job.written(name))
        return f"{_ARGUMENTS[name] if is_argument else name} = {json.dumps(value)}"

    def _settings(self, choice: Choice) -> dict[str, Any]:
        """The choice's new values, with what this job needs beside them."""
        job, now = self._reading.job, Choice.of(self._workload)
        settings = _new_values(choice, self._workload)
        if job.run.value(f"{_ZERO}.gather_16bit_weights_on_model_save"):
            settings.pop(_GATHERS, None)
        is_refused = not (job.run.is_for_hugging_face or "optimizer" in job.run.data)
        if choice.offloads_optimizer > now.offloads_optimizer and is_refused:
            settings["zero_force_ds_cpu_optimizer"] = False
        others = {key: value for key, value in settings.items() if not key.startswith("zero_")}
        if choice.zero_changes(now) and (name := _swift_preset(job, choice)):
            return others | {"deepspeed": name}
        if choice.stage != now.stage and _uses_trl_preset(job):
            return others | {"accelerate_config": f"zero{choice.stage}"}
        return {key: value for key, value in settings.items() if not (job.is_inline and "pin_memory" in key)}

    def _edited(self, settings: dict[str, Any]) -> tuple[Reading, dict[str, str], dict[str, str], list[str]]:
        """The job afterwards, the texts before and after, and the settings that could not be written."""
        reading, before, after, left = self._reading, dict[str, str](), dict[str, str](), []
        for name, value in settings.items():
            is_written = False
            for edit in list(_edits(reading, name, value)):
                if edited := edit(reading.job):
                    before.setdefault(edited[0].name, edited[0].text)
                    after[edited[0].name] = edited[1]
                    reading, is_written = self._source.read(after, reading.index), True
            if not is_written:
                left.append(name)
        return reading, before, after, left


def _swift_preset(job: Job, choice: Choice) -> str | None:
    """For a job with one of ms-swift's built-in configs, the name that the choice would have."""
    is_built_in = job.launch.preset and job.launch.framework == "swift"
    return f"zero{choice.stage}" + "_offload" * choice.offloads_optimizer if is_built_in else None


def _uses_trl_preset(job: Job) -> bool:
    return job.is_inline and job.launch.arguments.text("accelerate_config") in TRL_PRESETS


def _edits(reading: Reading, name: str, value: Any) -> Iterator[_Edit]:
    job = reading.job
    takes_arguments = reading.is_launch and job.is_trainer
    if not (name in _ARGUMENTS or name.startswith("zero_")):
        yield lambda job: _set_argument(job, name, value, takes_arguments)
        return
    if name in _ARGUMENTS and reading.is_launch:
        is_trainers = takes_arguments or _ARGUMENTS[MICRO] in job.launch.arguments.given
        yield lambda job: _set_argument(job, _ARGUMENTS[name], value, is_trainers)
    written = job.written(name)
    if job.is_inline or is_auto(written) or (written is ABSENT and name in job.filled):
        if _filler(job, name) or (job.is_inline and name in ACCELERATE_OPTIONS and name != STEPS):
            yield lambda job: _set_filler(job, name, value)
            return
        if name in _ARGUMENTS or job.is_inline:
            return
    if job.launch.config and not job.launch.preset:
        yield lambda job: editing.set_key(
            job.config, job.run.at(name) if job.run.has(name) else tuple(name.split(".")), value
        )


def _filler(job: Job, name: str) -> Given | None:
    derived = job.filled.get(name)
    return next((part.given for part in derived.parts if part.given), None) if derived else None


def _set_filler(job: Job, name: str, value: Any) -> editing.Edited:
    if given := _filler(job, name):
        return editing.set_given(given, value)
    file = job.launch.accelerate
    return editing.set_key(file, ("deepspeed_config", ACCELERATE_OPTIONS[name][0]), value) if file else None


def _set_argument(job: Job, name: str, value: Any, may_add: bool) -> editing.Edited:
    if name == _CHECKPOINTING:
        given = tuning.gradient_checkpointing(job).given
        value = not (given and ("disable" in given.name or "no_" in given.name))
    elif name == _ATTENTION:
        given, may_add = tuning.attention(job).given, False
    else:
        given = (
            job.trainer[name].given if name in _ARGUMENTS.values() else job.launch.arguments.given.get(name)
        )
    if given:
        return editing.set_given(given, value)
    return editing.add_argument(job.launch, name, value) if may_add else None


def _problems(reading: Reading) -> set[tuple[str, str]]:
    return {(finding.rule, finding.severity) for finding in reading.findings()}
