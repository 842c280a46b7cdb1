"""Replays a saved micro-batch on the user's model, in one process and without DeepSpeed."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from ds_guard.errors import UsageError
from ds_guard.runtime.diagnosis.files import ReplayFile, fingerprint, load_replay, load_tensor_file
from ds_guard.runtime.diagnosis.rerun import Finding, Rerun
from ds_guard.runtime.tensors.stats import TensorStats, tensor_stats
from ds_guard.runtime.tensors.trees import tensors_in
from ds_guard.user_code import import_named


@dataclass
class Outcome:
    """What `ds-guard replay` prints."""

    replay: ReplayFile
    other_weights: list[str]
    """Parameters whose values are not those of the incident."""
    layers: list[tuple[str, TensorStats]]
    """Module outputs in the order they ran, up to that of the module at fault."""
    finding: Finding


def replay_file(path: Path, factory: str, weights: Path | None, device_name: str) -> Outcome:
    try:
        device = torch.empty(0, device=device_name).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"cannot use device {device_name}: {error}") from None
    replay = load_replay(path, device)
    model = _build_model(factory)
    if weights is not None:
        _load_weights(model, weights)
    _match_run(model, replay, device)
    parameters = dict(model.named_parameters())
    other_weights = [
        name
        for name, known in replay.fingerprints.items()
        if name not in parameters or fingerprint(parameters[name]) != known
    ]

    rerun = Rerun(model, device)
    layers: list[tuple[str, TensorStats]] = []
    blamed_at: dict[int, int] = {}

    def note_layer(name: str, _module: Module, outputs: Any) -> None:
        tensors = [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point()]
        culprits = [(tensor, culprit) for tensor in tensors if (culprit := rerun.tracer.blame(tensor))]
        if tensors:
            layers.append((name, tensor_stats(culprits[0][0] if culprits else tensors[0])))
        for _, culprit in culprits:
            blamed_at.setdefault(culprit.order, len(layers))

    rerun.tracer.on_module_exit = note_layer
    complete = not any(call.oversized_gradients for call in replay.calls)
    try:
        finding = rerun.run(replay.calls, complete, replay.loss_was_bad)
    except Exception as error:
        raise UsageError(f"the model failed on the saved batch: {type(error).__name__}: {error}") from None
    in_forward = finding.culprit and finding.culprit.phase in ("input", "forward")
    last = blamed_at.get(finding.culprit.order) if finding.culprit and in_forward else None
    return Outcome(replay, other_weights, layers[:last], finding)


def _build_model(factory: str) -> Module:
    home, _, name = factory.rpartition(":")
    if not home or not name:
        raise UsageError(f"--model takes FILE.py:NAME or MODULE:NAME, not {factory!r}")
    try:
        found = import_named(factory)
        model = found if isinstance(found, Module) else found()
    except Exception as error:
        raise UsageError(f"cannot build the model from {factory}: {type(error).__name__}: {error}") from None
    if not isinstance(model, Module):
        raise UsageError(f"{factory} gave {type(model).__name__}, not a torch module")
    return model


def _load_weights(model: Module, path: Path) -> None:
    state = _load_safetensors(path) if path.suffix == ".safetensors" else load_tensor_file(path)
    # DeepSpeed's model states file keeps the weights under this key.
    if isinstance(state, Mapping) and isinstance(state.get("module"), Mapping):
        state = state["module"]
    if not isinstance(state, Mapping) or not state.keys() & model.state_dict().keys():
        raise UsageError(f"{path} holds none of this model's weights")
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise UsageError(
            f"{path} does not fit this model (consolidate ZeRO-3 shards first): {error}"
        ) from None


def _load_safetensors(path: Path) -> Any:
    try:
        return importlib.import_module("safetensors.torch").load_file(path)
    except Exception as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _match_run(model: Module, replay: ReplayFile, device: torch.device) -> None:
    model.to(device=device, dtype=replay.dtype)
    evaluating = set(replay.evaluating_modules)
    for prefix, module in model.named_modules():
        module.training = prefix not in evaluating
        for name, _ in list(module.named_buffers(prefix, recurse=False)):
            if name in replay.buffers:
                setattr(module, name.rpartition(".")[2], replay.buffers[name].to(device))
