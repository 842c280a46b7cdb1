"""Masks the tokens whose precomputed features are non-finite."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.reporting.rate_limit import RateLimit
from ds_guard.runtime.reporting.wording import describe_features
from ds_guard.runtime.tensors.copies import map_tensors
from ds_guard.runtime.tensors.stats import is_finite, tensor_stats
from ds_guard.runtime.tensors.trees import named_tensors

Features = TypeVar("Features", Tensor, Mapping[str, Any])
logger = logging.getLogger("ds_guard")
_calls = itertools.count(1)
_reports = RateLimit(burst=20, refill_steps=100)


def sanitize(features: Features, loss_mask: Tensor) -> tuple[Features, Tensor]:
    """Zero the mask of each token that has a non-finite value in any feature, and that feature's token.

    A masked NaN would still leak through attention, hence the replacement. Each feature loses only its own
    bad tokens, so a bad target leaves the context as it was. Nothing is changed in place, and clean input
    comes back as the same objects.
    """
    if not isinstance(features, Tensor | Mapping) or not isinstance(loss_mask, Tensor):
        raise TypeError("sanitize takes a tensor or a mapping of tensors, and a loss mask tensor")
    call = next(_calls)
    poisoned = {
        name or "features": t for name, t in named_tensors(features, by_keys=True) if not is_finite(t)
    }
    if not poisoned:
        return features, loss_mask
    cleaned, mask = {}, loss_mask
    for name, feature in poisoned.items():
        first = token_dimension(feature, loss_mask)
        if first is None:
            raise ValueError(
                f"{name} has shape {tuple(feature.shape)}, which does not hold the tokens of a loss mask "
                f"of shape {tuple(loss_mask.shape)}"
            )
        cleaned[id(feature)], bad = blank_bad_tokens(feature, first, loss_mask)
        mask = mask.masked_fill(bad, 0)
    if _reports.take(call):
        log_poisoned(poisoned, f"masked {int((mask != loss_mask).sum())} of {loss_mask.numel()} tokens")
    return map_tensors(lambda tensor: cleaned.get(id(tensor), tensor), features), mask


def log_poisoned(features: Mapping[str, Tensor], outcome: str) -> None:
    stats = {name: tensor_stats(feature) for name, feature in features.items()}
    logger.warning(
        "ds_guard: non-finite inputs on rank %d, %s: %s", own_rank(), outcome, describe_features(stats)
    )


def _token_shape(mask: Tensor) -> tuple[int, ...]:
    """A mask of shape (batch, tokens, 1) is made for broadcasting over the features."""
    return tuple(mask.shape[:-1] if mask.ndim > 2 and mask.shape[-1] == 1 else mask.shape)


def token_dimension(feature: Tensor, mask: Tensor) -> int | None:
    """Where the mask's dimensions begin in the feature: 1 for a stack of layers, else 0. None if nowhere."""
    shape = _token_shape(mask)
    starts = range(feature.ndim - len(shape) + 1)
    return next((first for first in starts if feature.shape[first : first + len(shape)] == shape), None)


def blank_bad_tokens(feature: Tensor, first: int, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The feature with its bad tokens zeroed, and those tokens in the mask's shape. No host sync."""
    last = first + len(_token_shape(mask))
    bad = ~feature.detach().isfinite()
    if last < feature.ndim:
        bad = bad.flatten(last).any(dim=-1)
    # A clone keeps the memory layout, on which the bits of a matrix product can depend.
    blanked = feature.clone().masked_fill_(bad.view(*bad.shape, *[1] * (feature.ndim - last)), 0)
    if first:
        bad = bad.flatten(0, first - 1).any(dim=0)
    return blanked, bad.reshape(mask.shape).to(mask.device)
