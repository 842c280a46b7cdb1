"""The exceptions that ds_guard raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_guard.events.incident import Incident
    from ds_guard.lint.finding import Finding


def needs_extra(feature: str, missing: ModuleNotFoundError) -> str:
    return f"{feature} needs {missing.name}: install ds_guard with its extra, as ds_guard[train]"


class UsageError(ValueError):
    """A command or function cannot run as asked. Commands print it and exit with 2."""


class ConfigError(ValueError):
    """The config would fail the run. `findings` holds every error in it."""

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class NonFiniteError(RuntimeError):
    """The run cannot usefully go on because of NaN or inf values."""

    def __init__(self, message: str, step: int | None = None, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.step = step
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.step, self.incident)


class DivergenceError(NonFiniteError):
    """The values are finite, but the loss has gone wrong and stays wrong."""
