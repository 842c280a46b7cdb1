"""What is known about one bad step."""

from __future__ import annotations

import enum
from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["gradient", "overflow", "loss", "input", "spike", "divergence", "buffer"]
Action = Literal["skipped", "raised", "masked", "applied", "rolled-back"]
Phase = Literal["input", "forward", "loss", "backward", "reduction", "reference", "generation"]


class NonFinite(str, enum.Enum):
    """The kind of a non-finite value. A tensor that holds both counts as NaN."""

    NAN = "nan"
    INF = "inf"
    """Of either sign."""


class NoOrigin(str, enum.Enum):
    """The reasons for a missing origin that change the advice."""

    NOT_REPRODUCIBLE = "not-reproducible"
    RATE_LIMITED = "rate-limited"


class Record(BaseModel):
    """The base of all that is stored as JSON. NaN and inf become "NaN", "Infinity" and "-Infinity"."""

    model_config = ConfigDict(ser_json_inf_nan="strings", extra="ignore")


class TensorReport(Record):
    """The counts of one non-finite tensor on one rank."""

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
    value: NonFinite | None = None
    """None if it is not known, as in the events of earlier releases."""
    source: str | None = None
    """The model's line that made it, as `file.py:12`."""
    detail: str = ""
    """For people to read. Nothing decides by it."""

    def is_same_fault_as(self, other: Origin) -> bool:
        """Whether the same line made the same kind of value, or without a line, the same module."""
        is_same_place = (self.source or self.module) == (other.source or other.module)
        return is_same_place and self.phase == other.phase and self.value == other.value


class Example(Record):
    """The example that stood in a faulty row. None stands for what is not known."""

    index: int | None = None
    """Its index in the dataset, or its place in a stream."""
    position: int | None = None
    """The first offending token, from 0 within the example."""
    rank: int = 0
    row: int = 0
    part: int | None = None
    """In a packed row, how many examples stand before it."""
    side: Literal["chosen", "rejected"] | None = None
    is_from_stream: bool = False
    loader_index: int | None = None
    """It differs from `index` where a trainer has packed or reordered the user's dataset."""
    dataset_size: int | None = None
    """The length of the loader's dataset."""
    dataset_rank: int | None = None
    """Where the ranks do not split one dataset: the rank in whose own the index counts."""
    holds_nan: bool = False
    """Whether the loader gave it with NaN or inf."""
    is_cause: bool = True
    """False where the fault may as well come from the rest of its batch, or from tokens sampled after it."""
    is_quarantined: bool = False
    text: str | None = None


class Findings(Record):
    """What diagnosis has found out about one bad step."""

    step: int
    kind: Kind
    ranks: list[int] = []
    """Where it arose. Bounded; `rank_count` is the full number."""
    rank_count: int = 0
    tensors: list[TensorReport] = []
    """Worst first. Bounded; `tensor_count` is the full number."""
    tensor_count: int = 0
    counts_from: Literal["hook", "replay", "reduced gradient", "none"] = "hook"
    origin: Origin | None = None
    origin_reason: str | None = None
    """Why `origin` is None, in words."""
    no_origin: NoOrigin | None = None
    """The same as a value, where the advice depends on it."""
    samples: list[int] = []
    """Rows of the faulty micro-batch, from 0."""
    examples: list[Example] = []
    is_data_fault: bool | None = None
    """Whether these examples fail where others do not. None if that was not tried."""
    loss: float | None = None
    loss_scale: float | None = None
    summary: str = ""
    replay_file: str | None = None


class Incident(Findings):
    """One bad step: what went wrong, where it arose, and what the guard did."""

    model_config = ConfigDict(frozen=True)

    action: Action
    consecutive: int = 0
    """Counted bad steps in a row, this one included."""
    hint: str = ""
    healthy_until: int | None = None
    """After divergence or a rollback: the last step whose weights were healthy."""
    is_untested: bool = False
    """A divergence that only the curve shows, so harder data may be the cause."""
    last_good_checkpoint: str | None = None
    rolled_back_to: int | None = None

    @property
    def is_only_a_doubt(self) -> bool:
        """Whether it is an untested verdict that no setting has asked to act on."""
        return self.is_untested and self.action == "applied"


def blames_the_data(incident: Findings) -> bool:
    """Whether the data caused the incident, which then says nothing against the weights or checkpoints."""
    is_in_inputs = incident.kind == "input" or (
        incident.origin is not None and incident.origin.phase == "input"
    )
    return is_in_inputs or bool(incident.is_data_fault)
