"""How a command is to be supervised."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ds_guard.ops.monitor.text_log import DEFAULT_MAX_NONFINITE


@dataclass(frozen=True)
class Options:
    command: list[str]
    run_dir: Path
    max_restarts: int = 10
    max_fruitless: int = 3
    stall_timeout: float = 600.0
    phase_timeout: float | None = None
    max_nonfinite: int = DEFAULT_MAX_NONFINITE
    backoff: float = 1.0
    grace: float = 30.0
    recover: tuple[str, ...] = ()
    checkpoint_dirs: tuple[Path, ...] = ()
    on_success: str | None = None
    no_guard: bool = False

    @property
    def slow_phase_timeout(self) -> float:
        if self.phase_timeout is not None:
            return self.phase_timeout
        return max(6 * self.stall_timeout, 600.0) if self.stall_timeout else 0.0
