"""What a scan can find."""

from __future__ import annotations

from typing import Literal

from ds_guard.events.incident import Record


class Problem(Record):
    kind: Literal[
        "non-finite",
        "truncated",
        "missing",
        "torn",
        "corrupt",
        "unreadable",
        "unsafe",
        "diverged",
        "unverified",
    ]
    file: str
    message: str = ""
    tensor: str | None = None
    role: str | None = None
    nan: int = 0
    inf: int = 0
    numel: int = 0

    @property
    def is_damage(self) -> bool:
        """What is unverified may well be whole."""
        return self.kind != "unverified"

    @property
    def costs_only_random_state(self) -> bool:
        """Trainer resumes without one, though not exactly as it would have gone on."""
        return self.kind == "missing" and self.file.startswith("rng_state_")

    def __str__(self) -> str:
        if self.kind == "torn":
            return f"{self.file} is from another save: {self.message}"
        if self.kind == "diverged":
            return f"it was saved after the run had gone wrong; delete its {self.file} to use it anyway"
        if self.tensor is None:
            return f"{self.file} is {self.kind}" + (f": {self.message}" if self.message else "")
        return (
            f"{self.tensor} ({self.role}) has {self.nan} nan, {self.inf} inf of {self.numel} in {self.file}"
        )
