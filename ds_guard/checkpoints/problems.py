"""What a scan can find."""

from __future__ import annotations

from typing import Literal

from ds_guard.events.incident import Record


class Problem(Record):
    kind: Literal[
        "non-finite",
        "truncated",
        "missing",
        "empty",
        "torn",
        "corrupt",
        "unreadable",
        "unsafe",
        "diverged",
        "unverified",
        "unloadable",
        "unmatched",
    ]
    """The last two are found in choosing a resume point, and never by a scan."""
    file: str
    message: str = ""
    tensor: str | None = None
    role: str | None = None
    nan: int = 0
    inf: int = 0
    numel: int = 0

    @property
    def is_damage(self) -> bool:
        """Whether it rules a resume out. What is unverified may well be whole."""
        return self.kind != "unverified"

    @property
    def beats_starting_over(self) -> bool:
        """Whether the checkpoint is still tried where there is no other."""
        # Trainer resumes without a random state, though not exactly as it would have gone on.
        return self.kind == "unloadable" or (self.kind == "missing" and self.file.startswith("rng_state_"))

    def __str__(self) -> str:
        if self.kind == "torn":
            return f"{self.file} is from another save: {self.message}"
        if self.kind == "diverged":
            return f"it was saved after the run had diverged; delete its {self.file} to use it anyway"
        if self.kind == "unmatched":
            return "an engine that trains with this one has no usable checkpoint from the same moment"
        if self.tensor is None:
            return f"{self.file} is {self.kind}" + (f": {self.message}" if self.message else "")
        if self.kind == "empty":
            return f"{self.tensor} is empty in {self.file}"
        if self.kind == "missing":
            return f"{self.tensor} is missing from {self.file}"
        return (
            f"{self.tensor} ({self.role}) has {self.nan} nan, {self.inf} inf of {self.numel} in {self.file}"
        )
