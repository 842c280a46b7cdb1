"""Chooses the description that holds for a launch, and applies it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ds_guard.fit import likely
from ds_guard.fit.estimate import Omission
from ds_guard.fit.frameworks import axolotl, llamafactory, script, swift, trl, unknown_values
from ds_guard.fit.frameworks.code import Code
from ds_guard.fit.frameworks.options import Options
from ds_guard.fit.frameworks.training import Training
from ds_guard.fit.step import Loss, Task
from ds_guard.launch.launch import TrainingScript
from ds_guard.lint.job import Job

_FRAMEWORKS = {"llamafactory": llamafactory, "swift": swift, "axolotl": axolotl}
_LOSS_METHODS = ("compute_loss", "_compute_loss", "concatenated_forward")
_FUSED_LOSSES: dict[str, Loss] = {"liger_kernel": "liger", "cut_cross_entropy": "cut"}
_TASK_WORDS: dict[str, Task] = {
    **dict.fromkeys(("dpo", "orpo", "cpo", "simpo"), "dpo"),
    **dict.fromkeys(("grpo", "rloo", "ppo", "rlhf"), "grpo"),
    **dict.fromkeys(("rm", "reward"), "reward"),
    "kto": "kto",
    "gkd": "distillation",
}


def describe(job: Job, task: Task | None = None) -> Training:
    """`task` goes before the launch's."""
    if framework := _FRAMEWORKS.get(job.launch.framework or ""):
        options = Options(job, framework.DEFAULTS, framework.SPELLINGS)
        training: Training = framework.describe(options)
    elif trainer := trl.trainer_of(job):
        options = _script_options(job, trl.defaults(job, trainer), trl.SPELLINGS)
        training = trl.describe(options, trainer)
    else:
        options = _script_options(job, script.DEFAULTS, script.SPELLINGS)
        training = script.describe(options)
        if not task:
            _assume_task(job, training)
    if job.launch.script and not framework:
        _allow_for_own_loss(job.launch.script, training)
    if task and task != training.step.task:
        training.step = likely.usual_step(task, training.step.loss)
    if training.step.loss == "liger" and training.step.task != "sft":  # one took 18% more on an H100
        training.assumed.append(likely.fused_loss("torch.compile adds no copies to Liger's chunked loss"))
    training.assumed += unknown_values.assumptions(options, training)
    return training


def fused_loss_settings(job: Job) -> dict[str, object]:
    """Return the arguments that turn on Liger's loss, with their values. Empty where there are none."""
    training = describe(job)
    step = training.step
    if not job.is_trainer or (step.task, step.loss) != ("sft", "logits") or training.sequence_parallel:
        return {}
    framework = _FRAMEWORKS.get(job.launch.framework or "", script)
    settings: dict[str, object] = {framework.FUSED_LOSS: True}
    if framework is axolotl:
        return axolotl.needed_for_fused_loss(Options(job, axolotl.DEFAULTS, axolotl.SPELLINGS)) | settings
    return settings


def _script_options(job: Job, defaults: dict[str, Any], spellings: Mapping[str, tuple[str, ...]]) -> Options:
    if job.launch.script is None:
        return Options(job, defaults, spellings)
    code = Code(job.launch.script.module, job.launch.arguments, defaults)
    return Options(job, defaults, spellings, code.fixed, code.defaults)


def _allow_for_own_loss(own: TrainingScript, training: Training) -> None:
    """Whether code that is imported or overridden takes effect cannot be seen, so that is an assumption."""
    if "unsloth" in own.imports:
        training.omissions.append(Omission("Unsloth", needs_more=False))
    imported = [name for name in _FUSED_LOSSES if name in own.imports]
    if imported and training.step.loss == "logits":
        training.step = replace(training.step, loss=_FUSED_LOSSES[imported[0]], trainer=None)
        training.assumed.append(
            likely.fused_loss(f"the fused loss of {imported[0]}, which the script imports")
        )
    elif training.step.loss != "logits" and any(own.code.mentions(f"def {name}(") for name in _LOSS_METHODS):
        training.assumed.append(likely.fused_loss("the script's own loss keeps no logits either"))


def _assume_task(job: Job, training: Training) -> None:
    """A trainer of the project's own shows its task only in names, so that task is an assumption."""
    launch = job.launch
    words = [word.text for word in launch.command.words] if launch.command else []
    names = [word.rpartition("/")[2] for word in words if word.endswith(".py")]
    names += [after for word, after in pairwise(words) if word in ("-m", "--module")]
    names += filter(None, map(launch.arguments.text, ("stage", "rl", "rlhf_type")))
    names += re.findall(r"\b\w+(?=Trainer\()", launch.script.source if launch.script else "")
    for name in names:
        if word := next((one for one in re.split("[^a-z]+", name.lower()) if one in _TASK_WORDS), None):
            plain, training.step = training.step, likely.usual_step(_TASK_WORDS[word], training.step.loss)
            what = f"the task {training.step.task}, going by the name {name}"
            training.assumed.append(likely.task(what, plain))
            if training.step.generation:
                training.omissions.append(Omission("the script's own reward and value models", True))
            return
