"""What the guard needs from a DeepSpeed engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.adapters.optimizers import adapter_for, mark_norm_as_overflowed, why_skipping_is_unsafe
from ds_guard.runtime.adapters.patching import wrap_method
from ds_guard.runtime.adapters.scaling import LossScale


def is_engine(candidate: Any) -> bool:
    return hasattr(type(candidate), "_take_model_step")


def can_train(engine: Any) -> bool:
    """For inference, DeepSpeed leaves None, a dummy, or ZeRO-3's gatherer in the optimizer's place."""
    return hasattr(engine.optimizer, "step") and type(engine.optimizer).__name__ != "DummyOptim"


def config_of(engine: Any) -> dict[str, Any]:
    return dict(engine._config._param_dict)


class EngineAdapter:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.optimizer = adapter_for(engine)
        self.scale = LossScale(engine)
        self.unsafe_to_skip = why_skipping_is_unsafe(engine)
        self.stage = int(engine.zero_optimization_stage())
        self.is_pipeline = hasattr(type(engine), "train_batch")
        self.device = torch.device(engine.device)
        autocasts = hasattr(type(engine), "torch_autocast_enabled") and engine.torch_autocast_enabled()
        self.autocast_dtype: torch.dtype | None = engine.torch_autocast_dtype() if autocasts else None
        self._flag_is_ours = False

    @property
    def computes_in_fp16(self) -> bool:
        return bool(self.engine.fp16_enabled()) or self.autocast_dtype is torch.float16

    @property
    def is_compiled(self) -> bool:
        return bool(vars(self.engine).get("_is_compiled")) or hasattr(self.engine.module, "_orig_mod")

    @property
    def uses_deepcompile(self) -> bool:
        return hasattr(type(self.engine), "is_deepcompile_enabled") and self.engine.is_deepcompile_enabled()

    @property
    def model_dtype(self) -> torch.dtype | None:
        engine = self.engine
        return (
            torch.float16 if engine.fp16_enabled() else torch.bfloat16 if engine.bfloat16_enabled() else None
        )

    def autocast_of_next_forward(self) -> torch.dtype | None:
        """Releases that know `torch_autocast` switch off a CUDA autocast that the caller opened."""
        kind = self.device.type
        overruled = kind == "cuda" and hasattr(type(self.engine), "torch_autocast_enabled")
        if self.autocast_dtype or overruled or not torch.is_autocast_enabled(kind):
            return self.autocast_dtype
        return torch.get_autocast_dtype(kind)

    @property
    def gradient_copies(self) -> int:
        """How many ranks hold each value of the reduced gradient."""
        return 1 if self.optimizer.partitioned else int(self.engine.dp_world_size)

    def describe(self) -> str:
        precision = {torch.float16: "fp16", torch.bfloat16: "bf16", None: "fp32"}[self.model_dtype]
        parts = [precision, f"ZeRO-{self.stage}"]
        parts += ["autocast"] if self.autocast_dtype else []
        parts += ["offload"] if self.engine.zero_cpu_offload() else []
        parts += ["pipeline"] if self.is_pipeline else []
        return ", ".join(parts)

    def wrap_optimizer_step(self, around: Callable[..., None]) -> None:
        """Plain loops, Accelerate and pipelines all come through here, once an optimizer step."""
        wrap_method(self.engine, "_take_model_step", around)

    def apply_step(self, take_step: Callable[[], None]) -> bool:
        """Returns False if DeepSpeed skipped the step of its own accord."""
        if self._flag_is_ours:
            # Plain optimizers and older releases never clear it.
            self.engine.optimizer.overflow = self._flag_is_ours = False
        take_step()
        return bool(self.engine.was_step_applied())

    def skip_step(self, take_step: Callable[[], None], non_finite: bool) -> None:
        """Run DeepSpeed's own bookkeeping for a skipped step, without the update."""
        back_off = non_finite and self.scale.dynamic and not self.scale.collapsed
        if non_finite:
            mark_norm_as_overflowed(self.engine.optimizer)
        with self.optimizer.skipping(back_off and self.scale.kept_by_deepspeed):
            take_step()
        if back_off:
            self.scale.back_off_inside_zero()
        self._flag_is_ours = True

    def pipeline_loss(self) -> Tensor | None:
        """The last stage calls the base class's backward, which no wrapper on the engine sees."""
        total = self.engine.total_loss if self.engine.is_last_stage() else None
        return total.float().mean() / self.engine.micro_batches if isinstance(total, Tensor) else None

    def write_to_monitor(self, values: dict[str, float]) -> None:
        monitor = self.engine.monitor
        monitor.write_events([(name, value, self.engine.global_samples) for name, value in values.items()])

    @property
    def has_monitor(self) -> bool:
        return bool(self.engine.monitor.enabled)

    def planned_steps(self) -> int | None:
        scheduler = self.engine.lr_scheduler
        planned = getattr(scheduler, "total_num_steps", None)
        # Transformers binds the length into its schedule function.
        for schedule in getattr(scheduler, "lr_lambdas", ()):
            planned = getattr(schedule, "keywords", {}).get("num_training_steps")
        return int(planned) if isinstance(planned, int | float) else None

    def learning_rate(self) -> float | None:
        groups = self.engine.optimizer.param_groups
        return float(groups[0]["lr"]) if groups and isinstance(groups[0].get("lr"), int | float) else None
