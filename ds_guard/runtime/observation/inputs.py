"""Sanitizes a model's usual keyword inputs, and keeps the evidence for the step's one sync."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.config.guard_config import GuardConfig
from ds_guard.runtime.reporting.rate_limit import Allowance
from ds_guard.runtime.tensors.sanitizing import blank_bad_tokens, log_poisoned, token_dimension
from ds_guard.runtime.tensors.stats import TensorStats, device_counts, is_finite
from ds_guard.runtime.tensors.trees import map_tensors, named_tensors

IGNORED_LABEL = -100
_UNSHIFTED_HEADS = ("ForMaskedLM", "ForTokenClassification", "ForPreTraining")
_MOST_KEPT = 1024


@dataclass
class _Evidence:
    """One feature of one forward call. The tensors stay on the device."""

    name: str
    micro_batch: int
    numel: int
    counts: Tensor
    bad_rows: Tensor


@dataclass(frozen=True)
class PoisonedFeature:
    name: str
    micro_batch: int
    stats: TensorStats
    rows: list[int]


class InputGuard:
    """`bad_values` to `supervised_tokens` are this step's totals, possibly on the device."""

    def __init__(self, model: Module, settings: GuardConfig, deferred: bool) -> None:
        self._names = settings.feature_names if settings.sanitize_inputs else []
        self._may_alter = settings.on_nonfinite != "warn"
        self._deferred = deferred
        self._label_shift = _label_shift(model)
        self._evaluation_reports = Allowance(burst=5, refill_steps=100)
        self.end_step()

    def end_step(self) -> None:
        self.bad_values: float | Tensor = 0.0
        self.unmasked_values: float | Tensor = 0.0
        self.masked_tokens: float | Tensor = 0.0
        self.supervised_tokens: float | Tensor = 0.0
        self._evidence: list[_Evidence] = []

    def clean(self, kwargs: dict[str, Any], step: int, micro_batch: int | None) -> dict[str, Any]:
        """The keyword inputs to use. `micro_batch` is None outside training, where no step will report."""
        given = {name: kwargs[name] for name in self._names if kwargs.get(name) is not None}
        features = {
            name: t for name, t in named_tensors(given) if t.is_floating_point() and t.numel() and t.ndim
        }
        if not features:
            return kwargs
        masks = self._masks(kwargs)
        if not self._deferred or micro_batch is None:
            features = {name: feature for name, feature in features.items() if not is_finite(feature)}
        cleaned, remaining = self._mask_all(features, masks)
        if micro_batch is not None:
            self._record(features, cleaned, micro_batch)
            self._count_tokens(masks, remaining)
        elif features and self._evaluation_reports.take(step):
            log_poisoned(features, "masked in evaluation" if cleaned else "left as they are in evaluation")
        if not cleaned:
            return kwargs
        return {**kwargs, **map_tensors(lambda tensor: cleaned.get(id(tensor), tensor), given), **remaining}

    def _masks(self, kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """`labels` are left alone where a loss mask exists, since they may then be used as indices."""
        if isinstance(kwargs.get("loss_mask"), Tensor):
            return {"loss_mask": kwargs["loss_mask"]}
        names = ("shift_labels", "labels") if self._label_shift is not None else ()
        labels = {name: kwargs[name] for name in names if isinstance(kwargs.get(name), Tensor)}
        return {name: t for name, t in labels.items() if t.dtype is torch.int64 and t.ndim >= 2}

    def _mask_all(
        self, features: dict[str, Tensor], masks: dict[str, Tensor]
    ) -> tuple[dict[int, Tensor], dict[str, Tensor]]:
        cleaned: dict[int, Tensor] = {}
        remaining = dict(masks)
        for feature in features.values() if self._may_alter else ():
            for name, mask in remaining.items():
                first = token_dimension(feature, mask)
                if first is None:
                    continue
                cleaned[id(feature)], bad = blank_bad_tokens(feature, first, mask)
                if name == "labels" and self._label_shift:
                    # The output at a token is scored against the label of the next one.
                    bad = torch.nn.functional.pad(bad[..., :-1], (1, 0))
                remaining[name] = mask.masked_fill(bad, 0 if name == "loss_mask" else IGNORED_LABEL)
        return cleaned, remaining

    def _record(self, features: dict[str, Tensor], cleaned: dict[int, Tensor], micro_batch: int) -> None:
        for name, feature in features.items():
            values = feature.detach()
            counts = device_counts(values)
            bad = counts[0] + counts[1]
            self.bad_values = self.bad_values + bad
            if id(feature) not in cleaned:
                self.unmasked_values = self.unmasked_values + bad
            if len(self._evidence) < _MOST_KEPT:
                bad_rows = ~values.isfinite().reshape(len(values), -1).all(dim=1)
                self._evidence.append(_Evidence(name, micro_batch, values.numel(), counts, bad_rows))

    def _count_tokens(self, masks: dict[str, Tensor], remaining: dict[str, Tensor]) -> None:
        name = next(iter(masks), None)
        if name is None:
            return
        before = self._supervised(name, masks[name])
        self.supervised_tokens = self.supervised_tokens + before
        if remaining[name] is not masks[name]:
            self.masked_tokens = self.masked_tokens + before - self._supervised(name, remaining[name])

    def _supervised(self, name: str, mask: Tensor) -> Tensor:
        if name == "loss_mask":
            return mask.count_nonzero()
        return (mask[..., 1:] if name == "labels" and self._label_shift else mask).ne(IGNORED_LABEL).sum()

    def poisoned(self) -> list[PoisonedFeature]:
        """Reads the evidence from the device, so call it only after a fault."""
        found = []
        for evidence in self._evidence:
            nan, inf, absmax = evidence.counts.tolist()
            if nan or inf:
                stats = TensorStats(int(nan), int(inf), evidence.numel, absmax)
                rows = evidence.bad_rows.nonzero().flatten().tolist()
                found.append(PoisonedFeature(evidence.name, evidence.micro_batch, stats, rows))
        return found


def _label_shift(model: Module) -> bool | None:
    """Whether labels are shifted by one, as in a causal model. None if they follow another sequence."""
    for module in model.modules():
        if getattr(vars(module).get("config"), "is_encoder_decoder", False) is True:
            return None
        if type(module).__name__.endswith(_UNSHIFTED_HEADS):
            return False
    return True
