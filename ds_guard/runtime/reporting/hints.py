"""What to try after an incident, and whether a lower loss scale could help."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ds_guard.events.incident import Incident
from ds_guard.runtime.reporting.wording import NEVER_WRITTEN


@dataclass(frozen=True)
class Precision:
    """How an engine computes, as far as a hint depends on it."""

    fp16: bool
    scaled: bool
    """Whether a loss scale really multiplies the loss."""
    dynamic: bool


def hint_for(incident: Incident, precision: Precision) -> str:
    if incident.kind == "spike":
        return "the values were finite, so a lower loss scale will not help; check this batch"
    if incident.kind == "input":
        return _input_hint(incident)
    if incident.kind == "loss":
        return (
            "the gradients were finite, so a lower loss scale will not help; a batch whose tokens are all "
            "masked gives 0/0, which ds_guard.token_weighted_loss avoids"
        )
    if incident.kind == "overflow" and precision.scaled:
        return "a lower loss scale can help, and DeepSpeed is backing off; nothing to do unless it persists"
    return f"{_about_scale(incident, precision)}; {_to_try(incident, precision)}"


def _input_hint(incident: Incident) -> str:
    parts = ["the inputs arrived non-finite, so a lower loss scale will not help; check what produced them"]
    if any(tensor.finite_absmax == 0 for tensor in incident.tensors):
        parts.append(NEVER_WRITTEN)
    return "; ".join(parts)


def _about_scale(incident: Incident, precision: Precision) -> str:
    if not precision.scaled:
        cause = (
            "this DeepSpeed never scales the loss under ZeRO-0"
            if precision.fp16
            else "the loss is not scaled"
        )
        return f"{cause}, so a lower loss scale will not help"
    if incident.loss is not None and not math.isfinite(incident.loss):
        value = "NaN" if math.isnan(incident.loss) else "inf"
        return f"the loss was already {value}, so a lower loss scale will not help"
    if incident.origin and incident.origin.phase in ("input", "forward"):
        return "the fault arose before the loss was scaled, so a lower loss scale will not help"
    if precision.dynamic or (incident.loss_scale or 1) <= 1:
        return "the loss scale is at its minimum, so a lower loss scale will not help"
    return 'the loss was finite, so a lower loss scale could help; "loss_scale": 0 finds one by itself'


def _to_try(incident: Incident, precision: Precision) -> str:
    if incident.origin is None:
        if (incident.origin_reason or "").startswith("not reproducible"):
            return "if it recurs on the same rank, test that device"
        return "try bf16" if precision.fp16 else "try a lower learning rate, and check this step's batch"
    return {
        "input": "check the data pipeline for these samples",
        "forward": "try bf16" if precision.fp16 else "check that module's weights and what it is fed",
        "loss": "look for a log, root or division at zero in the loss, or a batch with no supervised token",
        "backward": "look for a root, norm or division at zero there, and add an epsilon",
        "reduction": "try a lower learning rate, or accumulating and communicating gradients in fp32",
    }[incident.origin.phase]
