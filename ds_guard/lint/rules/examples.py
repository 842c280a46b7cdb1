"""Pieces of the rules' example configs."""

from __future__ import annotations

from typing import Any

from ds_guard.lint.options import LintOptions

UNDER_TRAINER = LintOptions(frontend="transformers")
BF16 = {"enabled": True}
SAVES = {"stage3_gather_16bit_weights_on_model_save": True}


def on_release(version: str) -> LintOptions:
    return LintOptions(frontend="deepspeed", deepspeed_version=version)


def config(**keys: Any) -> dict[str, Any]:
    return {"train_micro_batch_size_per_gpu": 2, **keys}


def zero(stage: Any, **settings: Any) -> dict[str, Any]:
    return config(zero_optimization={"stage": stage, **settings})


def fp16(**settings: Any) -> dict[str, Any]:
    return config(fp16={"enabled": True, **settings}, zero_optimization={"stage": 1})


def optimizer(name: str, **params: Any) -> dict[str, Any]:
    return config(optimizer={"type": name, "params": params})


def adamw(**params: Any) -> dict[str, Any]:
    return optimizer("AdamW", **params, torch_adam=True)


def scheduler(name: str, **params: Any) -> dict[str, Any]:
    return config(scheduler={"type": name, "params": params})


def trainer(**keys: Any) -> dict[str, Any]:
    """A config for the Trainer; a key given as None is left out."""
    base = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2},
    }
    return {name: value for name, value in (base | keys).items() if value is not None}
