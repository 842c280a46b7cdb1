"""Replays a saved micro-batch on the user's model, in one process and without DeepSpeed."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from ds_guard.errors import UsageError
from ds_guard.runtime.diagnosis.files import ReplayFile, fingerprint, load_replay
from ds_guard.runtime.diagnosis.rerun import Finding, Rerun
from ds_guard.runtime.diagnosis.user_model import load_model
from ds_guard.runtime.tensors.stats import TensorStats, tensor_stats
from ds_guard.runtime.tensors.trees import tensors_in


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
    model = load_model(factory, weights)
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
    try:
        finding = rerun.run(replay.calls, replay.loss_was_bad)
    except Exception as error:
        raise UsageError(f"the model failed on the saved batch: {type(error).__name__}: {error}") from None
    in_forward = finding.culprit and finding.culprit.phase in ("input", "forward")
    last = blamed_at.get(finding.culprit.order) if finding.culprit and in_forward else None
    return Outcome(replay, other_weights, layers[:last], finding)


def _match_run(model: Module, replay: ReplayFile, device: torch.device) -> None:
    model.to(device=device, dtype=replay.dtype)
    evaluating = set(replay.evaluating_modules)
    for prefix, module in model.named_modules():
        module.training = prefix not in evaluating
        for name, _ in list(module.named_buffers(prefix, recurse=False)):
            if name in replay.buffers:
                setattr(module, name.rpartition(".")[2], replay.buffers[name].to(device))
