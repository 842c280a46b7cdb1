"""What to try after an incident, and whether a lower loss scale could help."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ds_guard.events.incident import Findings, NoOrigin
from ds_guard.runtime.policy import StepVerdict
from ds_guard.runtime.reporting.wording import NEVER_WRITTEN


@dataclass(frozen=True)
class Precision:
    """How an engine computes, as far as a hint depends on it."""

    fp16: bool
    scaled: bool
    """Whether a loss scale really multiplies the loss."""
    dynamic: bool


def hint_for(incident: Findings, verdict: StepVerdict, precision: Precision | None) -> str:
    """Return what to try. Under fp16 it first says whether a lower loss scale could help."""
    if incident.kind == "divergence" or precision is None:
        return _divergence_hint(verdict)
    if incident.kind == "buffer":
        return "check this batch; if it repeats, keep that buffer in fp32 or clamp what goes into it"
    if incident.kind == "overflow" and precision.scaled:
        return "a lower loss scale can help, and DeepSpeed is backing off; nothing to do unless it persists"
    advice = _to_try(incident, precision)
    return f"{_about_scale(incident, precision)}; {advice}" if precision.fp16 else advice


def _divergence_hint(verdict: StepVerdict) -> str:
    if verdict.rolled_back_to is not None:
        return "the data and the schedule move on; if this repeats, lower the learning rate"
    advice = "go back with a lower learning rate, a longer warm-up or tighter clipping"
    if verdict.is_untested:
        return f"if the data have not become harder, {advice}"
    return advice if verdict.stop else f'{advice}; on_divergence="rollback" goes back by itself'


def _about_scale(incident: Findings, precision: Precision) -> str:
    causes = {
        "spike": "the values were finite",
        "input": "the inputs arrived non-finite",
        "loss": "the gradients were finite",
    }
    if incident.kind in causes:
        return f"{causes[incident.kind]}, so a lower loss scale will not help"
    if not precision.scaled:
        return "this DeepSpeed never scales the loss under ZeRO-0, so a lower loss scale will not help"
    if incident.loss is not None and not math.isfinite(incident.loss):
        value = "NaN" if math.isnan(incident.loss) else "inf"
        return f"the loss was already {value}, so a lower loss scale will not help"
    if incident.origin and incident.origin.phase in ("input", "forward", "reference", "generation"):
        return "the fault arose before the loss was scaled, so a lower loss scale will not help"
    if precision.dynamic or (incident.loss_scale or 1) <= 1:
        return "the loss scale is at its minimum, so a lower loss scale will not help"
    return 'the loss was finite, so a lower loss scale could help; "loss_scale": 0 finds one by itself'


def _to_try(incident: Findings, precision: Precision) -> str:
    if incident.kind == "spike":
        return "check this batch"
    if incident.kind == "input":
        is_unwritten = any(tensor.finite_absmax == 0 for tensor in incident.tensors)
        return "check what produced these inputs" + (f"; {NEVER_WRITTEN}" if is_unwritten else "")
    if any(example.holds_nan for example in incident.examples):
        return "the loader gave NaN or inf in this example's inputs or targets; fix it, or leave it out"
    if incident.kind == "loss" and not (
        incident.origin and incident.origin.phase in ("reference", "generation")
    ):
        return "a batch whose tokens are all masked gives 0/0, which ds_guard.token_weighted_loss avoids"
    if incident.origin is None:
        if incident.no_origin is NoOrigin.NOT_REPRODUCIBLE:
            return "if it recurs on the same rank, test that device"
        if incident.no_origin is NoOrigin.RATE_LIMITED:
            return "the last incident with an origin says what to try"
        return "try bf16" if precision.fp16 else "try a lower learning rate, and check this step's batch"
    if incident.is_data_fault and incident.origin.phase == "forward" and not precision.fp16:
        return "other examples pass on these weights, so look at what sets this one apart"
    return {
        "input": "check the data pipeline for these samples",
        "forward": "try bf16" if precision.fp16 else "check that module's weights and what it is fed",
        "loss": "look for a bad target, a log, root or division at zero, or a batch with no supervised token",
        "backward": "look for a root, norm or division at zero there, and add an epsilon",
        "reduction": "try a lower learning rate, or accumulating and communicating gradients in fp32",
        "reference": "check the reference model's weights and dtype; the model in training is not at fault",
        "generation": "check the reward functions and the sampler; the model's own pass was clean",
    }[incident.origin.phase]
