"""DeepSpeed's fp16 model, with checks that hold on every release. Imports DeepSpeed."""

from __future__ import annotations

import warnings
from typing import Any

from deepspeed.runtime.config_utils import DeepSpeedConfigModel
from pydantic import ValidationInfo, field_validator, model_validator

from ds_guard.config import fp16

try:
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config
except ImportError:

    class DeepSpeedFP16Config(DeepSpeedConfigModel):  # type: ignore[no-redef, misc]
        """The same fields, for the releases that read this block as a plain dict."""

        enabled: bool = fp16.DEFAULTS["enabled"]
        auto_cast: bool = False
        loss_scale: float = fp16.DEFAULTS["loss_scale"]
        initial_scale_power: int = fp16.DEFAULTS["initial_scale_power"]
        loss_scale_window: int = fp16.DEFAULTS["loss_scale_window"]
        hysteresis: int = fp16.DEFAULTS["hysteresis"]
        consecutive_hysteresis: bool = fp16.DEFAULTS["consecutive_hysteresis"]
        min_loss_scale: int = fp16.DEFAULTS["min_loss_scale"]
        fp16_master_weights_and_grads: bool = False


class LossScaleWarning(UserWarning):
    """Loss scaling will run, but not well."""


class GuardedFP16Config(DeepSpeedFP16Config):  # type: ignore[misc]
    """The `fp16` block. Settings that break loss scaling are refused; doubtful ones are warned of."""

    @field_validator(*fp16.PLAIN_NUMBER_FIELDS, mode="before")
    @classmethod
    def _guard_written_value(cls, value: Any, info: ValidationInfo) -> Any:
        if problem := fp16.written_problem(str(info.field_name), value):
            raise ValueError(f"fp16.{problem.message}")
        return value

    @model_validator(mode="after")
    def _guard_dynamic_scaling(self) -> GuardedFP16Config:
        problems = list(fp16.dynamic_problems({field: getattr(self, field) for field in fp16.DEFAULTS}))
        if fatal := [f"fp16.{problem.message}" for problem in problems if problem.fatal]:
            raise ValueError("; ".join(fatal))
        for problem in problems:
            warnings.warn(f"fp16: {problem.message}: {problem.help}", LossScaleWarning, stacklevel=4)
        return self
