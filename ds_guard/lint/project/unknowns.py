"""Says what could not be known of a launch, so that a clean result is not taken for more than it is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.launchers import RELAYS
from ds_guard.launch.command import Place, Script
from ds_guard.launch.launch import Launch
from ds_guard.lint.job import Job
from ds_guard.lint.passed_over import PassedOver, What

_ELSEWHERE = re.compile(r".*ssh|pdsh|docker|podman|gcloud|kubectl")
_STARTS_DEEPSPEED = re.compile(
    r"--deepspeed|(?:^|[\s;&])deepspeed +(?:-|\S+\.py)|\.py\s+\$\{"
    r"|(?:accelerate launch|torchrun|train) .{0,4000}\.ya?ml",
    re.DOTALL,
)


def passed_over_at(place: Place, what: What, reason: str) -> PassedOver:
    return PassedOver(place.document.name, place.document.position(place.span.start)[0], what, reason)


def unknown_elsewhere(script: Script) -> Iterator[PassedOver]:
    """Yield the launches that a script hands to another machine, a container or a job that it writes."""
    for command in script.commands:
        texts = [word.text for word in command.words]
        program = os.path.basename(texts[0]) if texts and texts[1:2] != ["build"] else ""
        if _ELSEWHERE.fullmatch(program):
            handed_on = [*texts, command.input]
        else:
            jobs = (command.written.get(os.path.normpath(text)) for text in texts[1:] if program in RELAYS)
            handed_on = [job.text for job in jobs if job]
        if _STARTS_DEEPSPEED.search(" ".join(handed_on)):
            yield passed_over_at(command.place, "commands", f"a launch inside {program} is not read")


def unknown_in_launch(job: Job) -> Iterator[PassedOver]:
    launch = job.launch
    if launch.config is None and not job.is_inline:
        yield passed_over_at(launch.place, "config", _why_no_config(launch))
        return
    if (
        launch.command
        and any(word.may_split for word in launch.command.words)
        and not launch.arguments.is_complete
    ):
        yield passed_over_at(launch.place, "flags", "a variable or an argument from outside may add flags")
    if type(job.written("train_batch_size")) is int and not job.options.world_size:
        reason = "train_batch_size was not held against the number of ranks; give --world-size"
        yield passed_over_at(launch.place, "world-size", reason)


def _why_no_config(launch: Launch) -> str:
    for path in launch.paths:
        if path.role in ("config", "accelerate", "recipe") and path.path is None:
            why = "depends on a value from outside" if path.given.value is UNKNOWN else "was not found"
            return f"the file that {path.given.name} names {why}"
    return "the program builds its config, or is given it in a way that cannot be followed"
