"""Where this process is in its training. The training thread keeps it with a few counts a step."""

from __future__ import annotations

import statistics
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ds_guard.liveness.heartbeats import Phase

_STEPS_REMEMBERED = 50
_MAX_PACE_SAMPLES = 1000


class Position:
    """Shared by the process's engines. It keeps none of them alive."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.marks = 0
        self.marks_in_step = 0
        self.step = 0
        self._step_began = time.monotonic()
        self.declared: Phase | None = None
        self.until_next_step: Phase | None = "start-up"
        self.pace_samples: deque[tuple[float, float]] = deque(maxlen=_MAX_PACE_SAMPLES)
        self._step_lengths: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._engine: Callable[[], Any] = lambda: None
        self._trains_in_train_mode = True
        self._forward_without_grad = False

    def mark(self, through_engine: bool = True) -> None:
        """Count an entry to the model, or a return from it. Only the engine's are alike on all ranks."""
        self.marks += 1
        self.marks_in_step += through_engine and not self._forward_without_grad

    def mark_forward(self, module: torch.nn.Module, through_engine: bool) -> None:
        # In eval mode the module itself tells when evaluation is over.
        in_training_mode = module.training == self._trains_in_train_mode
        self._forward_without_grad = in_training_mode and not torch.is_grad_enabled()
        if self.until_next_step and not self.marks_in_step:
            self._step_began = time.monotonic()
        self.mark(through_engine)

    def mark_training(self, through_engine: bool = True) -> None:
        self._forward_without_grad = False
        self.mark(through_engine)

    def note_step(self, engine: Any) -> None:
        now = time.monotonic()
        self.marks += 1
        self._step_lengths.append(now - self._step_began)
        self.step, self._step_began, self.marks_in_step = engine.global_steps, now, 0
        self.thread = threading.get_ident()
        self._engine = weakref.ref(engine)
        self._trains_in_train_mode = engine.module.training
        self.until_next_step = None

    def usual_step_seconds(self) -> float | None:
        lengths = self._step_lengths.copy()
        return statistics.median_low(lengths) if lengths else None

    def phase(self) -> Phase:
        if phase := self.declared or self.until_next_step:
            return phase
        engine = self._engine()
        if engine is None:
            return "finishing"
        if self._forward_without_grad or (self._trains_in_train_mode and not engine.module.training):
            return "evaluation"
        guard = vars(engine).get("ds_guard")
        return "finishing" if guard and guard.progress.total_steps == self.step else "training"
