"""The loss scale, wherever a release and a precision mode keep it."""

from __future__ import annotations

from typing import Any

from torch import Tensor


class LossScale:
    """DeepSpeed's own scaler, or torch's under `torch_autocast`."""

    def __init__(self, engine: Any) -> None:
        optimizer = engine.optimizer
        self._optimizer = optimizer
        self._outer_scaler = vars(engine).get("torch_autocast_z0_gradscaler")
        self._inner_scaler = getattr(optimizer, "torch_autocast_gradscaler", None)
        # Some releases also wrap a bf16 optimizer in the fp16 one, scale and all.
        self.kept_by_deepspeed = bool(engine.fp16_enabled()) or getattr(self._state, "cur_scale", 1) != 1
        # Since the engine took over the backward pass, it scales only through `scale_if_loss`.
        scales_in_engine = hasattr(type(engine), "_backward_post_hook")
        self.reaches_loss = not (
            self.kept_by_deepspeed and scales_in_engine and not hasattr(optimizer, "scale_if_loss")
        )
        """False where DeepSpeed keeps a scale but never multiplies the loss by it (fp16 with ZeRO-0)."""

    @property
    def torch_scaler(self) -> Any:
        scaler = self._outer_scaler or self._inner_scaler
        return scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def _state(self) -> Any:
        """Looked up each time, because loading a checkpoint replaces the object."""
        optimizer = self._optimizer
        return getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)

    @property
    def in_use(self) -> bool:
        return self.kept_by_deepspeed or self.torch_scaler is not None

    @property
    def dynamic(self) -> bool:
        if self.torch_scaler is not None:
            return True
        if not self.kept_by_deepspeed or getattr(self._optimizer, "custom_loss_scaler", False):
            return False
        return bool(
            getattr(self._state, "dynamic", False) or getattr(self._state, "dynamic_loss_scale", False)
        )

    @property
    def minimum(self) -> float:
        return float(
            getattr(self._state, "min_scale", None) or getattr(self._state, "min_loss_scale", None) or 1
        )

    def current(self) -> float | Tensor:
        """torch's own scaler keeps its scale on the device, where it stays until the step's sync."""
        if getattr(self._optimizer, "custom_loss_scaler", False):
            return float(self._optimizer.external_loss_scale)
        if (scaler := self.torch_scaler) is not None:
            return scaler._init_scale if scaler._scale is None else scaler._scale  # type: ignore[no-any-return]
        return float(self._state.cur_scale) if self.kept_by_deepspeed else 1.0

    @property
    def collapsed(self) -> bool:
        """Whether one more overflow would make DeepSpeed raise its bare exception."""
        state = self._state
        if not getattr(state, "raise_error_at_min_scale", False):
            return False
        return bool(state.cur_scale == state.min_scale and 1 in (state.delayed_shift, state.cur_hysteresis))

    def back_off_inside_zero(self) -> None:
        """ZeRO updates torch's scaler only within an applied step, so a skip has to do it."""
        scaler = self._inner_scaler
        if scaler is not None and scaler.is_enabled() and scaler._scale is not None:
            scaler.update(max(scaler.get_scale() * scaler.get_backoff_factor(), 1.0))
            scaler._growth_tracker.zero_()
