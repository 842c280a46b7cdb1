"""The errors that a log shows."""

from __future__ import annotations

from dataclasses import dataclass, field

from ds_guard.liveness.stacks import Frame
from ds_guard.logs.lines import Heard

_LAUNCHER_ERRORS = ("ChildFailedError", "SignalException", "ProcessExitedException")


@dataclass
class Raised:
    """One exception. Its name is empty if Python did not raise it, as for a usage error."""

    name: str
    lines: list[str]
    frames: list[Frame] = field(default_factory=list)
    """Outermost first."""
    module: str = ""
    is_tangled: bool = False
    """Several ranks printed it at once, so only its name is sure."""

    @property
    def text(self) -> str:
        return ": ".join(filter(None, [self.name, "\n".join(self.lines).strip()]))

    @property
    def first_line(self) -> str:
        return ": ".join(filter(None, [self.name, self.lines[0].strip()]))

    @property
    def is_nonfinite(self) -> bool:
        """Whether the guard or DeepSpeed gave up on NaN or inf."""
        at_minimum = self.lines[0].startswith("Current loss scale already at minimum")
        return at_minimum or self.name.endswith("NonFiniteError")

    @property
    def is_config_error(self) -> bool:
        is_guards = self.name == "ConfigError" and self.module in ("", "ds_guard", "ds_guard.errors")
        return is_guards or self.name == "DeepSpeedConfigError"


@dataclass
class Error:
    """One traceback, with the exceptions that are chained in it."""

    rank: int | None
    chain: list[Raised]
    """Each was raised while the one before it was handled."""
    is_fatal: bool = False
    """Known to have been uncaught. Any other traceback may only have been logged."""
    heard: Heard = field(default_factory=Heard)
    """Of the line that names the last exception."""

    @property
    def is_bare(self) -> bool:
        """Whether it is an exception's line with no traceback, as a job logs it or as grep leaves it."""
        return bool(self.chain[-1].name) and not any(one.frames or one.is_tangled for one in self.chain)

    @property
    def is_launchers(self) -> bool:
        """Whether a launcher raised it as it gave up on its ranks."""
        last = self.chain[-1]
        is_accelerates = any(frame.path.endswith("accelerate/commands/launch.py") for frame in last.frames)
        return last.name in _LAUNCHER_ERRORS or (last.name == "CalledProcessError" and is_accelerates)
