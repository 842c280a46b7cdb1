"""What is known about one bad step."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["gradient", "overflow", "loss", "input", "spike", "divergence"]
Action = Literal["skipped", "raised", "masked", "applied", "rolled-back"]
Phase = Literal["input", "forward", "loss", "backward", "reduction", "reference", "generation"]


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


class Example(Record):
    """The example that stood in a faulty row. None stands for what is not known."""

    index: int | None = None
    """In the dataset, or the place in a stream."""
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
    """Of the loader's dataset."""
    dataset_rank: int | None = None
    """Where the ranks do not split one dataset: the rank in whose own the index counts."""
    holds_nan: bool = False
    """Or inf, as the loader gave it."""
    is_cause: bool = True
    """False where the fault may as well come from the rest of its batch, or from tokens sampled after it."""
    is_quarantined: bool = False
    text: str | None = None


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
    examples: list[Example] = []
    is_data_fault: bool | None = None
    """Whether these examples fail where others do not. None if that was not tried."""
    loss: float | None = None
    loss_scale: float | None = None
    consecutive: int = 0
    """Counted bad steps in a row, this one included."""
    summary: str = ""
    hint: str = ""
    replay_file: str | None = None
    healthy_until: int | None = None
    """After divergence or a rollback: the last step whose weights were healthy."""
    last_good_checkpoint: str | None = None
    rolled_back_to: int | None = None


def blames_the_data(incident: Incident) -> bool:
    """Such an incident says nothing against the weights, or the checkpoints that hold them."""
    is_in_inputs = incident.kind == "input" or (
        incident.origin is not None and incident.origin.phase == "input"
    )
    return is_in_inputs or bool(incident.is_data_fault)
