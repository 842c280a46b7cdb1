"""The table of an incident: which tensors were non-finite, and how much of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ds_guard.events.incident import Findings, NonFinite, TensorReport
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.optimizers import full_size
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.diagnosis.rerun import Reason
from ds_guard.runtime.diagnosis.tracer import Culprit
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.tensors.stats import TensorStats, tensor_stats

# These two bound what an incident gathers, whatever the world size.
MAX_REPORTING_RANKS = 4
MAX_TENSORS = 16


@dataclass
class RankFaultReport:
    """What one rank tells the others about a fault."""

    tensors: list[TensorReport] = field(default_factory=list)
    tensor_count: int = 0
    uncounted: list[str] = field(default_factory=list)
    """Tensors known to be bad, whose values were not counted."""
    micro_batch: int | None = None
    samples: list[int] = field(default_factory=list)
    culprit: Culprit | None = None
    reason: Reason | None = None
    """Why there is no culprit."""

    @classmethod
    def of(cls, stats: Mapping[str, TensorStats], scale: float) -> RankFaultReport:
        rank = own_rank()
        tensors = [
            TensorReport(
                name=name,
                rank=rank,
                nan=s.nan,
                inf=s.inf,
                numel=s.numel,
                finite_absmax=s.finite_absmax / scale,
            )
            for name, s in stats.items()
        ]
        return cls(_worst_first(tensors)[:MAX_TENSORS], len(stats))


def _worst_first(tensors: Sequence[TensorReport]) -> list[TensorReport]:
    return sorted(tensors, key=lambda tensor: -(tensor.nan + tensor.inf))


def worst_value(tensors: Sequence[TensorReport]) -> NonFinite | None:
    if any(tensor.nan for tensor in tensors):
        return NonFinite.NAN
    return NonFinite.INF if any(tensor.inf for tensor in tensors) else None


def take_tensors(findings: Findings, reports: Sequence[RankFaultReport]) -> None:
    findings.tensors = _worst_first([tensor for report in reports for tensor in report.tensors])
    findings.tensor_count = sum(report.tensor_count for report in reports)


def named_reduced(adapter: EngineAdapter) -> list[tuple[str, Tensor, Tensor]]:
    """Name, parameter and this rank's part of the reduced gradient."""
    names = {id(parameter): name for name, parameter in adapter.engine.module.named_parameters()}
    return [
        (
            names.get(id(parameter)) or f"a parameter outside the model {list(parameter.shape)}",
            parameter,
            piece,
        )
        for parameter, piece in adapter.optimizer.named_reduced()
    ]


def count_in_reduced(
    findings: Findings, adapter: EngineAdapter, wanted: list[tuple[str, int]], scale: float
) -> None:
    """Each rank counts in its own slice, so all must call it. A name is listed under the first rank given."""
    blamed = dict(wanted[::-1])
    names = list(dict.fromkeys(name for name, _ in wanted))[:MAX_TENSORS]
    if not names or not adapter.shows_reduced_gradient:
        return
    counts = torch.zeros(len(names), 4, dtype=torch.float64)
    with never_failing("reading the reduced gradient"):
        for name, parameter, piece in named_reduced(adapter):
            if name in names:
                stats = tensor_stats(piece)
                row = [stats.nan, stats.inf, stats.finite_absmax, full_size(parameter)]
                counts[names.index(name)] = counts.new_tensor(row)
    table = adapter.ranks.gather(counts).cpu()
    largest = table.amax(dim=0).tolist()
    totals = table.sum(dim=0).tolist() if adapter.optimizer.partitioned else largest
    reports = [
        TensorReport(
            name=name,
            rank=blamed[name],
            nan=int(nan),
            inf=int(inf),
            numel=int(size),
            finite_absmax=top / scale,
        )
        for name, (nan, inf, _, _), (_, _, top, size) in zip(names, totals, largest, strict=True)
    ]
    findings.tensors, findings.counts_from = _worst_first(reports), "reduced gradient"
