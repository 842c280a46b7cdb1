"""Samples a model's output, and estimates from two samples how its loss has changed."""

from __future__ import annotations

import torch
from torch import Tensor

_VALUES, _WIDEST_ROW = 2**16, 2**19
_FEWEST_ROWS = 16


def sample_rows(tensor: Tensor) -> Tensor | None:
    """Return a copy of evenly spaced rows. Tensors of one shape give the same rows."""
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return None
    values = tensor.detach()
    if values.numel() > _VALUES:
        rows, steps = max(_FEWEST_ROWS, _VALUES // values.shape[-1]), []
        for size in values.shape[:-1]:
            steps.append(-(-size // rows))
            rows = max(1, rows // -(-size // steps[-1]))
        steps.append(-(-values.shape[-1] // _WIDEST_ROW))
        # From the end, because a row of tokens begins with a prompt that has no loss.
        values = values[
            tuple(
                slice((size - 1 - step // 2) % step, None, step)
                for size, step in zip(values.shape, steps, strict=True)
            )
        ]
    return values.clone()


def estimate_worsening(before: Tensor, now: Tensor, gradient: Tensor, share: float) -> float:
    """Return by how much a cross-entropy rises as its logits go from `before` to `now`, given its gradient.

    The three are samples that hold `share` of the values. The result is 0 for a loss of any other kind.
    """
    width = before.shape[-1] if before.ndim > 1 else 1
    before, now, gradient = (one.float().reshape(-1, width) for one in (before, now, gradient))
    if not _is_through_softmax(gradient):
        return 0.0
    change = torch.where(now == before, 0.0, now - before)  # masked logits are -inf in both
    slope = float((gradient * change).sum()) / share
    log_before, log_now = before.log_softmax(-1), now.log_softmax(-1)
    chances = log_before.exp()
    divergence = torch.where(chances > 0, chances * (log_before - log_now), 0.0).sum(-1)
    # For all but the target, the gradient is the probability times the row's weight in the loss.
    target = gradient.argmin(-1, keepdim=True)
    weights = gradient.abs().scatter(-1, target, 0).sum(-1) / chances.scatter(-1, target, 0).sum(-1)
    return slope + float((weights.nan_to_num(0, 0, 0) * divergence).sum()) / share


def squared_change_and_size(before: Tensor, now: Tensor) -> tuple[float, float]:
    """Return the squared distance of two samples, and the first's from 0. Each row's mean is left out."""
    before, now = (one.float().masked_fill(before.isneginf(), 0) for one in (before, now))
    if before.ndim > 1 and before.shape[-1] > 1:
        before, now = (one - one.mean(-1, keepdim=True) for one in (before, now))
    return float((now - before).square().sum()), float(before.square().sum())


def _is_through_softmax(gradient: Tensor) -> bool:
    """Whether each row adds up to 0, and a few of its values stand out, as noise's do not."""
    total, width = float(gradient.abs().sum()), gradient.shape[-1]
    is_balanced = float(gradient.sum(-1).abs().sum()) < 0.1 * total
    return is_balanced and float(gradient.abs().amax(-1).sum()) >= min(0.25, 20 / width) * total
