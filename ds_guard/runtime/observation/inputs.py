"""Sanitizes a model's usual keyword inputs, and keeps the evidence for the step's one sync."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.config.guard_config import GuardConfig
from ds_guard.runtime.callbacks import BackwardPass, Callback, ForwardCall, Step
from ds_guard.runtime.data.rows import Rows
from ds_guard.runtime.observation.kernels import FusedKernel
from ds_guard.runtime.observation.sanitizing import blank_bad_tokens, log_poisoned, token_dimension
from ds_guard.runtime.reporting.rate_limit import RateLimit
from ds_guard.runtime.tensors.copies import map_tensors
from ds_guard.runtime.tensors.stats import TensorStats, device_counts, is_finite
from ds_guard.runtime.tensors.trees import named_tensors

IGNORED_LABEL = -100
_UNSHIFTED_HEADS = ("ForMaskedLM", "ForTokenClassification", "ForPreTraining")


@dataclass
class _Feature:
    """One feature of one forward call. The tensors stay on the device."""

    name: str
    numel: int
    counts: Tensor
    bad_tokens: Tensor
    """By row and token. A feature without tokens has one column."""
    is_masked: bool


@dataclass(eq=False)
class _CallInputs:
    """What one forward call was given."""

    features: list[_Feature] = field(default_factory=list)
    supervised_tokens: float | Tensor = 0.0
    masked_tokens: float | Tensor = 0.0


@dataclass(frozen=True)
class PoisonedFeature:
    """A non-finite feature that a backward pass went through."""

    name: str
    micro_batch: int
    stats: TensorStats
    rows: Rows


def poisoned_features(passes: Sequence[BackwardPass]) -> list[PoisonedFeature]:
    """Reads the evidence from the device, so call it only after a fault."""
    found = []
    for backward in passes:
        for feature in (feature for inputs in backward.notes(_CallInputs) for feature in inputs.features):
            nan, inf, absmax = feature.counts.tolist()
            if nan or inf:
                stats = TensorStats(int(nan), int(inf), feature.numel, absmax)
                rows = Rows.of_tokens(feature.bad_tokens)
                rows.positions = rows.positions if feature.bad_tokens.shape[1] > 1 else {}
                found.append(PoisonedFeature(feature.name, backward.micro_batch, stats, rows))
    return found


class InputSanitizer(Callback):
    """Masks bad tokens in every call. A call counts toward a step once a backward pass has reached it."""

    def __init__(self, engine: Any, settings: GuardConfig, kernel: FusedKernel) -> None:
        self._engine = engine
        self._names = settings.feature_names
        self._may_alter = settings.on_nonfinite != "warn"
        self._kernel = kernel
        self._label_shift = _label_shift(engine.module)
        self._evaluation_reports = RateLimit(burst=5, refill_steps=100)
        self._running: _CallInputs | None = None
        self._trains_in_train_mode = False
        self._without_outputs: list[_CallInputs] = []

    def before_forward(self, call: ForwardCall) -> None:
        given = {name: call.kwargs[name] for name in self._names if call.kwargs.get(name) is not None}
        if not given or not call.through_engine:
            return
        features = {name: t for name, t in named_tensors(given, by_keys=True) if _is_feature(t)}
        if not features:
            return
        trains = torch.is_grad_enabled()
        evaluates = not trains or (self._trains_in_train_mode and not self._engine.module.training)
        if evaluates or self._kernel.reads_are_free:
            features = {name: feature for name, feature in features.items() if not is_finite(feature)}
        masks = self._masks(call.kwargs)
        cleaned, remaining = self._mask_all(features, masks)
        if trains:
            self._running = _CallInputs(_describe(features, cleaned), *self._count_tokens(masks, remaining))
        if evaluates and features and self._evaluation_reports.take(self._engine.global_steps):
            log_poisoned(features, "masked in evaluation" if cleaned else "left as they are in evaluation")
        if cleaned:
            changed = {name: value for name, value in given.items() if _holds_any(value, cleaned)}
            changed = map_tensors(lambda tensor: cleaned.get(id(tensor), tensor), changed)
            call.kwargs = {**call.kwargs, **changed, **remaining}

    def after_forward(self, call: ForwardCall) -> None:
        inputs, self._running = self._running, None
        if inputs is None:
            return

        def note(backward: BackwardPass, _path: str, _gradient: Tensor) -> None:
            if inputs not in backward.notes(_CallInputs):
                backward.note(inputs)

        call.listeners.append(note)
        # A model that keeps its loss in an attribute shows no output that a pass could be seen to reach.
        if not call.outputs and self._engine.module.training:
            self._without_outputs = [*self._without_outputs[-15:], inputs]

    def before_backward(self, backward: BackwardPass) -> None:
        for inputs in self._without_outputs:
            backward.note(inputs)
        self._without_outputs = []
        self._trains_in_train_mode = self._engine.module.training

    def before_update(self, step: Step) -> None:
        reading = step.reading
        for inputs in dict.fromkeys(one for backward in step.passes for one in backward.notes(_CallInputs)):
            reading.supervised_tokens = reading.supervised_tokens + inputs.supervised_tokens
            reading.masked_tokens = reading.masked_tokens + inputs.masked_tokens
            for feature in inputs.features:
                bad = feature.counts[0] + feature.counts[1]
                if feature.is_masked:
                    reading.masked_features = reading.masked_features + bad
                else:
                    reading.unmasked_features = reading.unmasked_features + bad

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

    def _count_tokens(
        self, masks: dict[str, Tensor], remaining: dict[str, Tensor]
    ) -> tuple[float | Tensor, float | Tensor]:
        """Those that were supervised, and those of them that are masked now."""
        name = next(iter(masks), None)
        if name is None:
            return 0.0, 0.0
        before = self._supervised(name, masks[name])
        return before, 0.0 if remaining[name] is masks[name] else before - self._supervised(
            name, remaining[name]
        )

    def _supervised(self, name: str, mask: Tensor) -> Tensor:
        if name == "loss_mask":
            return mask.count_nonzero()
        return (mask[..., 1:] if name == "labels" and self._label_shift else mask).ne(IGNORED_LABEL).sum()


def _is_feature(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_floating_point() and tensor.numel() > 0 and tensor.ndim > 0


def _holds_any(tree: Any, tensors: dict[int, Tensor]) -> bool:
    return any(id(tensor) in tensors for _, tensor in named_tensors(tree, by_keys=True))


def _describe(features: dict[str, Tensor], cleaned: dict[int, Tensor]) -> list[_Feature]:
    described = []
    for name, feature in features.items():
        values = feature.detach()
        tokens = values.shape[1] if values.ndim == 3 else 1
        bad_tokens = ~values.isfinite().reshape(len(values), tokens, -1).all(dim=2)
        described.append(
            _Feature(name, values.numel(), device_counts(values), bad_tokens, id(feature) in cleaned)
        )
    return described


def _label_shift(model: Module) -> bool | None:
    """Whether labels are shifted by one, as in a causal model. None if they follow another sequence."""
    for module in model.modules():
        if getattr(vars(module).get("config"), "is_encoder_decoder", False) is True:
            return None
        if type(module).__name__.endswith(_UNSHIFTED_HEADS):
            return False
    return True
