"""Finds the flags that a finding in a launch's config depends on, by linting again without them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.frontends import TRAINER_ARGUMENTS
from ds_guard.launch.launch import Given
from ds_guard.launch.trainer_arguments import ARGUMENTS
from ds_guard.lint.engine import collect_reports, place
from ds_guard.lint.filling import STEPS
from ds_guard.lint.finding import Finding
from ds_guard.lint.job import Job, key_in
from ds_guard.lint.rules.launch.report import finding_at, locations, spelled
from ds_guard.lint.run import is_auto

# What a key holds when the launch says nothing of it. Any other key is then unknown.
_NEUTRAL = {STEPS: 1, "fp16.enabled": False, "bf16.enabled": False}


class Attribution:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._findings: dict[object, set[object]] = {}

    def rests_on_a_guess(self, finding: Finding) -> bool:
        """Return whether the finding needs a value that the training script may change."""
        guesses = {key: UNKNOWN for key, derived in self._job.filled.items() if not derived.is_sure}
        return bool(guesses) and not self._survives(finding, guesses)

    def place(self, finding: Finding, flags: list[Given]) -> Finding:
        """Place a finding in the config, unless the value at fault is written only in the launch."""
        job, key = self._job, finding.key or ""
        pointers = [(given, "with this") for given in flags]
        if finding.severity == "error" and (argument := self._absent_argument_behind(key)):
            finding = replace(finding, help=f"give {argument}, or write the value here")
            pointers.append(
                (Given(argument, None, job.launch.place), f'without {argument}, "auto" is its default')
            )
        is_left_open = job.launch.preset or (finding.severity == "error" and is_auto(job.written(key)))
        if not job.is_inline and not (is_left_open and job.key(key) in flags):
            return place(replace(finding, places=(*finding.places, *locations(*pointers))), job.config)
        at = job.key(key) or next(iter(flags), job.launch.place)
        filled = (key_in(job.config, *key.split(".")), "it fills this")
        words = (finding.message, finding.help, finding.label)
        return replace(finding_at(finding.severity, at, *words, filled, *pointers), rule=finding.rule)

    def _absent_argument_behind(self, key: str) -> str | None:
        """Return the Trainer's argument whose default fills this key, as the launch would spell it."""
        job, name = self._job, TRAINER_ARGUMENTS.get(key, "")
        derived = job.filled.get(key) if job.is_trainer and name in ARGUMENTS else None
        is_default = derived and is_auto(job.written(key)) and not any(part.given for part in derived.parts)
        return spelled(job, name) if is_default else None

    def flags_behind(self, finding: Finding) -> list[Given]:
        job = self._job
        written = {
            key: [part.given for part in derived.parts if part.given] for key, derived in job.filled.items()
        }
        neutral = {key: _NEUTRAL.get(key, UNKNOWN) for key, sources in written.items() if sources}
        if self._survives(finding, neutral, knows_ranks=False):
            return []
        found = [
            given
            for key, value in neutral.items()
            if not self._survives(finding, {key: value})
            for given in written[key]
        ]
        if job.world_size.given and not self._survives(finding, {}, knows_ranks=False):
            found.append(job.world_size.given)
        return list({given.name: given for given in found}.values())

    def _survives(self, finding: Finding, changes: dict[str, Any], *, knows_ranks: bool = True) -> bool:
        name = (tuple(changes.items()), knows_ranks)
        if name not in self._findings:
            others = collect_reports(self._job.run_with(changes, knows_ranks))
            self._findings[name] = {(other.rule, other.path, other.severity) for other in others}
        return (finding.rule, finding.path, finding.severity) in self._findings[name]
