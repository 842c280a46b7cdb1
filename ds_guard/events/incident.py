"""What is known about one bad step."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["gradient", "overflow", "loss", "input", "spike"]
Action = Literal["skipped", "raised", "masked", "applied"]
Phase = Literal["input", "forward", "loss", "backward", "reduction"]


class Record(BaseModel):
    """Strict JSON has no NaN or inf, so they are written as "NaN", "Infinity" and "-Infinity"."""

    model_config = ConfigDict(ser_json_inf_nan="strings", extra="ignore")


class TensorReport(Record):
    name: str
    rank: int
    nan: int
    inf: int
    numel: int
    finite_absmax: float


class Origin(Record):
    """Where the first non-finite value arose."""

    phase: Phase
    module: str | None = None
    rank: int | None = None
    micro_batch: int | None = None
    """Counts from 1 within the step."""
    detail: str = ""


class Incident(Record):
    step: int
    kind: Kind
    action: Action
    ranks: list[int] = []
    """Where it arose. Bounded; `rank_count` is the full number."""
    rank_count: int = 0
    tensors: list[TensorReport] = []
    """Worst first. Bounded; `tensor_count` is the full number."""
    tensor_count: int = 0
    counts_from: Literal["hook", "replay", "reduced gradient", "none"] = "hook"
    origin: Origin | None = None
    origin_reason: str | None = None
    """Why `origin` is None."""
    samples: list[int] = []
    """Rows of the faulty micro-batch, from 0."""
    loss: float | None = None
    loss_scale: float | None = None
    consecutive: int = 0
    """Counted bad steps in a row, this one included."""
    summary: str = ""
    hint: str = ""
    replay_file: str | None = None
