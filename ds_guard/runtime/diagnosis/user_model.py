"""Builds the model that `ds-guard replay` runs, and loads its weights and adapter."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.nn import Module

from ds_guard.errors import UsageError
from ds_guard.runtime.diagnosis.files import load_tensor_file
from ds_guard.user_code import import_named

_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def load_model(source: str, weights: Path | None) -> Module:
    """`weights` may be PEFT's adapter, or the folder that holds it."""
    model = _build(source)
    if weights is None:
        return model
    folder = weights if weights.is_dir() else weights.parent
    if (folder / _ADAPTER_CONFIG).is_file() and (weights.is_dir() or weights.name.startswith("adapter_")):
        return _with_adapter(model, folder)
    if weights.is_dir():
        weights = next((weights / name for name in _WEIGHT_FILES if (weights / name).is_file()), weights)
    if not weights.is_file():
        raise UsageError(f"{weights} is no file of weights, and holds none that is whole")
    _load_weights(model, weights)
    return model


def _build(source: str) -> Module:
    home, _, name = source.rpartition(":")
    try:
        found = import_named(source) if home and name else _pretrained(source)
        model = found if isinstance(found, Module) else found()
    except Exception as error:
        forms = "" if home else "; --model takes FILE.py:NAME, MODULE:NAME, or a Transformers folder or name"
        raise UsageError(
            f"cannot build the model from {source}: {type(error).__name__}: {error}{forms}"
        ) from None
    if not isinstance(model, Module):
        raise UsageError(f"{source} gave {type(model).__name__}, not a torch module")
    return model


def _pretrained(source: str) -> Any:
    if source.endswith(".py"):
        raise ValueError("the name of its function is missing")
    transformers = importlib.import_module("transformers")
    names = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).architectures
    return getattr(transformers, names[0] if names else "AutoModelForCausalLM").from_pretrained(source)


def _with_adapter(model: Any, folder: Path) -> Module:
    try:
        peft = importlib.import_module("peft")
        if isinstance(model, peft.PeftModel):
            peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), device="cpu"))
        else:
            model = peft.PeftModel.from_pretrained(model, str(folder), is_trainable=True)
    except Exception as error:
        raise UsageError(f"cannot load the adapter in {folder}: {type(error).__name__}: {error}") from None
    result: Module = model
    return result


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
