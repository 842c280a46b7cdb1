"""Tells which trained weights an export of Transformers or PEFT lacks.

Both rename weights on saving, in ways that differ by model. Nothing is called missing from an export
that has a name which the model does not know.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
_LORA_WEIGHT = re.compile(r"(.+\.lora_[AB])\.([^.]+)\.weight")


def missing_from_model(model: Any, saved: Collection[str]) -> list[str]:
    """Return the trained weights that `from_pretrained` would not find. A tied one needs only one name."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    known = parameters.keys() | dict(model.named_buffers(remove_duplicate=False)).keys()
    is_renamed = any(name not in known and _WRAPPERS.sub("", name) not in known for name in saved)
    if is_renamed or getattr(model, "_hf_peft_config_loaded", False):
        return []
    aliases = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            aliases[id(parameter)].append(name)
    # Weights can also be tied by their storage, or by the model on loading.
    left_out = [
        pattern
        for module in model.modules()
        for attribute in ("_tied_weights_keys", "_keys_to_ignore_on_save", "_keys_to_ignore_on_load_missing")
        for pattern in getattr(module, attribute, None) or ()
    ]
    absent = (names[0] for names in aliases.values() if not any(name in saved for name in names))
    return [name for name in absent if not any(re.search(pattern, name) for pattern in left_out)]


def is_frozen_adapter(model: Any, adapter: str) -> bool:
    """Whether another of the model's adapters is trained, and this one is not."""
    parts = {part for name, one in model.named_parameters() if one.requires_grad for part in name.split(".")}
    return adapter not in parts and not parts.isdisjoint(model.peft_config)


def missing_from_adapter(model: Any, adapter: str, saved: Collection[str]) -> list[str]:
    """Return the trained LoRA weights that an adapter lacks."""
    is_trained = {
        f"{match[1]}.weight": parameter.requires_grad
        for name, parameter in model.named_parameters()
        if (match := _LORA_WEIGHT.fullmatch(name)) and match[2] == adapter
    }
    halves = [name for name in saved if name.endswith((".lora_A.weight", ".lora_B.weight"))]
    if not halves or any(_WRAPPERS.sub("", name) not in is_trained for name in halves):
        return []
    return [name for name, trained in is_trained.items() if trained and name not in saved]
