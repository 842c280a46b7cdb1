"""Averages across ranks that one empty or poisoned rank cannot spoil."""

from __future__ import annotations

import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor

from ds_guard.errors import NonFiniteError
from ds_guard.runtime.collectives import gather_rows, group_device, group_members, group_size, own_rank
from ds_guard.runtime.reporting.recorder import current_recorder
from ds_guard.runtime.reporting.wording import name_ranks

Value = TypeVar("Value", float, Tensor)
_calls = itertools.count(1)


def finite_mean(value: Value, group: Any = None, *, enabled: bool = True) -> Value:
    """The mean of `value` over the ranks where it is finite, element by element; NaN where it never is.

    Every rank of `group` must call it. The result carries no gradient. With `enabled=False` it is the
    plain mean. The ranks left out are logged and recorded.
    """
    call = next(_calls)
    device = group_device(group)
    if isinstance(value, Tensor):
        own = value.detach().to(device, torch.promote_types(value.dtype, torch.float32))
    else:
        own = torch.tensor(float(value), dtype=torch.float64, device=device)
    values = gather_rows(own.contiguous(), group)
    finite = values.isfinite()
    if enabled and not finite.all():
        mean = values.where(finite, 0).sum(dim=0) / finite.sum(dim=0)
        members = group_members(group)
        left_out = [members[place] for place, row in enumerate(finite) if not row.all()]
        if own_rank() == members[0]:
            message = (
                f"left the non-finite value of {name_ranks(left_out)} out of a mean over {len(members)} ranks"
            )
            current_recorder().notice("left-out", message, left_out, clock=call)
    else:
        mean = values.mean(dim=0)
    if isinstance(value, Tensor):
        return mean.to(value.device, value.dtype if value.is_floating_point() else mean.dtype)
    return float(mean)


def token_weighted_loss(token_losses: Tensor, loss_mask: Tensor, group: Any = None) -> Tensor:
    """The mean loss over the supervised tokens of all ranks, for `engine.backward`.

    Its gradient is scaled so that DeepSpeed's average over the ranks gives the gradient of that mean. A rank
    with no supervised token adds nothing and still takes part in backward. If no rank has one, every rank
    raises `NonFiniteError`.
    """
    if token_losses.numel() != loss_mask.numel():
        raise ValueError(
            f"token_losses has shape {tuple(token_losses.shape)} and loss_mask {tuple(loss_mask.shape)}; "
            'give one loss a token, as reduction="none" does'
        )
    wide = torch.promote_types(token_losses.dtype, torch.float32)
    weights = loss_mask.reshape(token_losses.shape).to(token_losses.device, wide)
    # Selected, not only multiplied: NaN times zero is NaN.
    own_sum = (token_losses.to(wide).where(weights != 0, 0) * weights).sum()
    own = torch.stack([own_sum.detach(), weights.sum()]).to(group_device(group))
    total, tokens = gather_rows(own, group).sum(dim=0).to(own_sum.device)
    if tokens == 0:
        recorder = current_recorder()
        message = f"step {recorder.step + 1}: no rank has a supervised token, so the loss would be 0/0"
        recorder.stop("nonfinite", message)
        raise NonFiniteError(message, recorder.step + 1)
    return (total + (own_sum - own_sum.detach()) * group_size(group)) / tokens  # type: ignore[no-any-return]
