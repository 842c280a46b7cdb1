"""Reviews by what a config is used for: training, fp16, or only as a template."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ds_guard.config.values import UNKNOWN
from ds_guard.lint.derived.purpose import is_named_for_inference
from ds_guard.lint.finding import Finding
from ds_guard.lint.options import LintOptions
from ds_guard.lint.review import lowers
from ds_guard.lint.run import Run

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode

_TRAINING_KEYS = ("optimizer", "scheduler", "gradient_accumulation_steps", "gradient_clipping")


def named_for_inference(options: LintOptions, finding: Finding, run: Run) -> Finding:
    """The file's name raises the doubt, and a config that has no optimizer bears it out.

    In `initialize` it is known whether the run trains.
    """
    is_named = run.caller is None and is_named_for_inference(run.document.name)
    if finding.severity == "warning" and is_named and "optimizer" not in run.data:
        return replace(finding, severity="advice", label="this matters only in training")
    return finding


@lowers
def may_be_for_inference(code: OwnCode, finding: Finding, run: Run) -> bool:
    """Stage 3 also shards a model that only predicts. Such a config has no key of training."""
    has_no_training = run.is_for_hugging_face and run.data.keys().isdisjoint(_TRAINING_KEYS)
    return not code.is_launched and run.stage == 3 and has_no_training


def fp16_is_unused(options: LintOptions, finding: Finding, run: Run) -> Finding:
    """Lower a warning if the config leaves fp16 to the launch, and nothing asks for it."""
    if finding.severity != "warning" or run.value("fp16.enabled") is not UNKNOWN:
        return finding
    code = options.own_code
    if options.asks_for_fp16 is None:
        is_unused = code is not None and bool(code.frontends) and not code.gives_keyword("fp16")
    else:
        is_unused = not options.asks_for_fp16
    label = "this matters as soon as fp16 is switched on"
    return replace(finding, severity="advice", label=label) if is_unused else finding


def is_filled_in(options: LintOptions, finding: Finding, run: Run) -> Finding | None:
    """Drop a placeholder's finding if the project fills the file in."""
    text = str(run.written(finding.path)).removesuffix(",") if finding.path else ""
    return None if options.is_template and options.is_template(text) else finding
