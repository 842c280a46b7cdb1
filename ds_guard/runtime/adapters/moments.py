"""Reads and resets what an optimizer has accumulated."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

# Optimizers also keep state that zero would break: bitsandbytes its quantisation maps, others a copy of
# the weights or a step size. So moments go by their names. bitsandbytes' are state1 and state2, with scales.
# Its 8-bit code 0 stands for about -1 times the scale, so the scale is zeroed too, as it is at the start.
_MOMENT = re.compile(
    r".*(exp_avg|moment).*|exp_inf|square_avg|grad_avg|acc_delta|sum|prev|variance|(row|col)_var"
    r"|(state|absmax|max|new_max)[12]|m1_m2|nu"
)


def inner_optimizers(engine: Any) -> Iterator[Any]:
    return filter(None, [engine.basic_optimizer, getattr(engine.optimizer, "backup_optimizer", None)])


def count_updates(engine: Any) -> int | None:
    """The optimizer's own count of its steps. Fused optimizers keep it in their groups."""
    holders = [
        holder for one in inner_optimizers(engine) for holder in (*one.state.values(), *one.param_groups)
    ]
    return max((int(holder["step"]) for holder in holders if "step" in holder), default=None)


def has_state(engine: Any) -> bool:
    """Whether the optimizer has accumulated anything, or made room for it."""
    states = (state for one in inner_optimizers(engine) for state in one.state.values())
    return any(isinstance(state, dict) and any(one is not None for one in state.values()) for state in states)


def reset_moments(engine: Any) -> bool:
    """Whether there were any. It zeroes them in place, since DeepSpeed holds views of them."""
    found = False
    for optimizer in inner_optimizers(engine):
        for state in optimizer.state.values():
            moments = [value for name, value in state.items() if _is_moment(name, value)]
            for moment in moments:
                moment.detach().zero_()
            # Bias correction would magnify moments that stay.
            if moments:
                found = True
                _restart_count(state)
        for group in optimizer.param_groups if found else ():
            _restart_count(group)
    return found


def _is_moment(name: Any, value: Any) -> bool:
    """One that is on NVMe has no values here."""
    return isinstance(value, Tensor) and value.numel() > 0 and bool(_MOMENT.fullmatch(str(name)))


def _restart_count(holder: dict[str, Any]) -> None:
    if "step" in holder:
        holder["step"] *= 0
