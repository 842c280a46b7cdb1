"""The DeepSpeed config that Accelerate builds when it is given no file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ds_guard.config.values import INVALID, as_int

# For each key of the built config, the setting behind it: a key of an Accelerate file, or a launcher's flag.
SETTING_BEHIND = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "zero_optimization.stage": "zero_stage",
    "zero_optimization.offload_optimizer": "offload_optimizer_device",
    "fp16.enabled": "mixed_precision",
    "bf16.enabled": "mixed_precision",
}


def built_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys for gradients and saving, without those that the script would fill in."""
    # The launcher hands each setting on as text.
    texts = {name: str(value).lower() for name, value in settings.items() if value is not None}
    zero = {
        "stage": _number(texts.get("zero_stage", "2")),
        "offload_optimizer": {"device": texts.get("offload_optimizer_device", "none")},
    }
    if texts.get("zero3_save_16bit_model") == "true":
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    config: dict[str, Any] = {
        "zero_optimization": zero,
        "fp16": {"enabled": texts.get("mixed_precision") == "fp16"},
        "bf16": {"enabled": texts.get("mixed_precision") in ("bf16", "fp8")},
    }
    if "gradient_accumulation_steps" in texts:
        config["gradient_accumulation_steps"] = _number(texts["gradient_accumulation_steps"])
    return config


def _number(text: str) -> Any:
    number = as_int(text)
    return text if number is INVALID else number
